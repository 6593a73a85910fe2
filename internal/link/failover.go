package link

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

// A failover spends at most this long trying to fence a source that may be gone.
const fenceAttempt = 3 * time.Second

// FailedOver is the result of a Failover.
type FailedOver struct {
	From string `json:"from"` // the old source
	To   string `json:"to"`   // the old target, which takes the writes

	// Everything that the old source committed before SafeTime is on the new
	// one. It is nil if nothing was lost, or if no such time is known.
	SafeTime *time.Time `json:"safe_time"`
	Lossless bool       `json:"lossless"` // it finished a switchover that had already drained
	Fenced   bool       `json:"fenced"`   // the old source was reached, and refuses writes

	Warnings []string `json:"warnings,omitempty"`
}

func (f FailedOver) String() string {
	text := f.To + " takes the writes now. "
	switch {
	case f.Lossless:
		text += "Nothing was lost."
	case f.SafeTime == nil:
		text += "No safe time is known."
	default:
		text += "Safe time: it has everything committed before " + f.SafeTime.UTC().Format(time.RFC3339Nano) + "."
	}
	if !f.Fenced {
		text += "\n" + f.From + " is not fenced: keep applications away from it."
	}
	text += "\nWhen a sync reaches " + f.From + ", its unshipped rows are saved and it follows."
	return strings.Join(append([]string{text}, f.Warnings...), "\n")
}

// Failover opens the target for writes, and needs nothing of the source. Each
// sequence is advanced by sequenceMargin past the highest value seen. If it is
// killed, run it again.
func Failover(ctx context.Context, spec Spec, sequenceMargin int64) (result FailedOver, err error) {
	if sequenceMargin < 0 {
		return result, &pg.UserError{What: "the sequence margin is negative", Next: "give 0 or more"}
	}
	b := orient(ctx, spec)
	// With a file, only a link whose old source has rejoined can be failed back.
	again := b.last != nil && (b.turned && spec.Name == "" || spec.Name != "" && (!b.last.Finished || !b.last.Joined))
	leader := b.Spec
	if !again {
		leader = b.reversed()
	}
	err = withHandoverLock(ctx, leader.From, func(home *pgx.Conn) (err error) {
		if b, err = reorient(ctx, spec, b); err != nil {
			return err
		}
		if !again {
			h, err := b.decideFailover(ctx, home)
			if err != nil {
				return err
			}
			b = bearing{Spec: leader, last: h}
		}
		if !b.last.Finished {
			if err := b.finishFailover(ctx, sequenceMargin); err != nil {
				return &pg.UserError{What: "the failover is decided but not finished", Err: err, Next: "run the same command again"}
			}
		}
		result = FailedOver{SafeTime: b.last.SafeTime, Lossless: b.last.Planned, Fenced: b.last.Planned || b.last.Joined || b.tryToFence(ctx)}
		if result.To, result.From = leader.titles(); result.Fenced {
			result.Warnings = leftBehind(ctx, leader)
		}
		return nil
	})
	return result, err
}

func (b bearing) decideFailover(ctx context.Context, home *pgx.Conn) (*handover, error) {
	l, err := find(ctx, b.Spec)
	if err != nil {
		return nil, err
	}
	h := b.nextHandover(l)
	err = onEach(ctx, b.To, "prepare the failover", func(conn *pgx.Conn) error {
		for _, source := range l.Sources {
			_, r, _, err := readPosition(ctx, conn, laneKey{l.ID, source.Key})
			if err != nil {
				return err
			}
			if r.Phase != phaseReady {
				return &pg.UserError{
					What: "the first copy from " + source.Name + " is not complete, so rows and indexes are missing",
					Next: "to use the target as it is, run " + b.Command("drop"),
				}
			}
			if r.Recovery != "" || len(r.Stale) > 0 {
				slog.Warn("a recovery or a table's reload was under way, so rows may be from different moments after the safe time", "from", source.Name)
			}
		}
		return pg.Migrate(ctx, conn, handoverComponent)
	})
	if err != nil {
		return nil, err
	}
	if err := h.decide(ctx, home); err != nil {
		return nil, fmt.Errorf("record the failover: %w", err)
	}
	return h, passed(ctx, "decided")
}

func (b bearing) finishFailover(ctx context.Context, sequenceMargin int64) error {
	h := b.last
	if err := h.stopRetired(ctx, b); err != nil {
		return err
	}
	if !h.Planned {
		if err := b.coverLoss(ctx, sequenceMargin); err != nil {
			return err
		}
	}
	if err := passed(ctx, "stopped"); err != nil {
		return err
	}
	if err := h.open(ctx, b); err != nil {
		return err
	}
	if err := passed(ctx, "opened"); err != nil {
		return err
	}
	h.Finished = true
	return h.publish(ctx, b.From)
}

// coverLoss stores the safe time, and moves the sequences past values that the source may have handed out.
func (b bearing) coverLoss(ctx context.Context, sequenceMargin int64) error {
	h := b.last
	if h.Covered {
		return nil // the cursors may be gone by now
	}
	var shipTimes []*time.Time
	err := onEach(ctx, b.From, "advance the sequences", func(conn *pgx.Conn) error {
		var shipTime *time.Time
		err := conn.QueryRow(ctx, "SELECT CASE WHEN bool_and(ship_time IS NOT NULL) THEN min(ship_time) END FROM waybill.cursor WHERE link = $1",
			h.Retired.ID).Scan(&shipTime)
		if err != nil {
			return err
		}
		shipTimes = append(shipTimes, shipTime)
		// A switchover that was killed may have left a slot, which nothing would read until the source returns.
		if err := discard(ctx, conn, b.Spec, successorID(h.Retired.ID)); err != nil {
			return err
		}
		return schema.AdvanceSequences(ctx, conn, (&link{stored: h.Retired}).selection(), sequenceMargin)
	})
	if err != nil {
		return err
	}
	if h.SafeTime, h.Covered = oldest(shipTimes), true; h.SafeTime != nil {
		*h.SafeTime = h.SafeTime.UTC()
	}
	return h.publish(ctx, b.From)
}

func (b bearing) tryToFence(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, fenceAttempt)
	defer cancel()
	err := b.fenceFollower(ctx, fenceAttempt)
	if err != nil {
		slog.Info("the old source will be fenced when a sync reaches it", "reason", err)
	}
	return err == nil
}
