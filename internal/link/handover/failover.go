package handover

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/cursor"
	"waybill/internal/fault"
	"waybill/internal/link/health"
	"waybill/internal/link/share"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/sequence"
)

// A failover spends at most this long trying to fence a source that may be gone.
const fenceAttempt = 3 * time.Second

// FailoverOptions say where a failover goes.
type FailoverOptions struct {
	Back           bool  // open the link's From
	SequenceMargin int64 // each sequence is advanced this far past the highest value seen
}

// FailedOver is the result of a Failover.
type FailedOver struct {
	From string `json:"from"` // the old source
	To   string `json:"to"`   // the old target, which takes the writes

	// Everything that the old source committed before SafeTime is on the new
	// one. It is nil if nothing was lost, or if no such time is known.
	SafeTime *time.Time `json:"safe_time"`
	Lossless bool       `json:"lossless"` // it finished a switchover that had already drained
	Fenced   bool       `json:"fenced"`   // the old source was reached, and refuses writes
	Already  bool       `json:"already"`  // To had the writes before, and From has rejoined

	Warnings []string `json:"warnings,omitempty"`
}

func (f FailedOver) String() string {
	if f.Already {
		return f.To + " takes the writes already, and " + f.From + " follows it. Nothing was changed."
	}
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

// Failover opens the target for writes, and needs nothing of the source. If it is killed, run it again.
func Failover(ctx context.Context, spec state.Spec, options FailoverOptions) (result FailedOver, err error) {
	if options.SequenceMargin < 0 {
		return result, &pg.UserError{What: "the sequence margin is negative", Next: "give 0 or more"}
	}
	d := state.Orient(ctx, spec)
	if options.Back && (d.Last == nil || d.Turned && d.Last.Phase != state.Joined) {
		from, _ := spec.Titles()
		return result, &pg.UserError{
			What: "cannot fail back", Cause: from + " does not follow the other side",
			Next: "to lift any fence there and use it as it is, run " + spec.Command("drop"),
		}
	}
	again := isRepeat(d, options)
	t := &turn{Direction: state.Direction{Spec: d.Spec}}
	if !again {
		t.Spec = d.Reversed()
	}
	if t.leader, err = connectAndLock(ctx, t.From); err != nil {
		return result, err
	}
	defer t.leader.close()
	now := state.Orient(ctx, spec)
	if now.Generation() != d.Generation() {
		return result, &pg.UserError{
			What: "the link's direction changed, or one side stopped answering, while this command waited",
			Next: "see " + spec.Command("status"),
		}
	}
	if again {
		t.Last, err = now.Last, t.leader.makeRoomForHandover(ctx)
	} else {
		t.Last, err = decideFailover(ctx, now, t.leader.home())
	}
	if err != nil {
		return result, err
	}
	if t.Last.Phase.Before(state.Opened) {
		if err := t.finishFailover(ctx, options.SequenceMargin); err != nil {
			return result, &pg.UserError{What: "the failover is decided but not finished", Err: err, Next: "run the same command again"}
		}
	}
	result = FailedOver{SafeTime: t.Last.SafeTime, Lossless: t.Last.Planned, Already: t.Last.Phase == state.Joined}
	result.To, result.From = t.Titles()
	result.Fenced = t.Last.Phase == state.Joined || tryToFence(ctx, t.Direction) || t.Last.Planned
	if result.Fenced {
		result.Warnings = t.leftBehind(ctx)
	}
	return result, nil
}

// isRepeat reports that the link's last handover is the one that is asked for.
func isRepeat(d state.Direction, options FailoverOptions) bool {
	switch {
	case d.Last == nil:
		return false
	case options.Back:
		return !d.Turned
	case d.Name == "":
		return d.Turned
	case d.Last.Phase != state.Joined:
		return true // only a side that has rejoined can be failed back to
	}
	// A file reads the same whichever side writes. To run a failover twice must not take the writes from a side that is well.
	isWell := d.Last.Leads && !slices.ContainsFunc(d.From.Shards, func(shard pg.Endpoint) bool { return !d.Saw(shard) })
	return d.Turned && !d.Last.Planned && isWell
}

func decideFailover(ctx context.Context, d state.Direction, home *pgx.Conn) (*state.Handover, error) {
	l, err := state.Find(ctx, d.Spec)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(l.RefusePartial(), sequence.RequireChoice(ctx, d.To)); err != nil {
		return nil, fmt.Errorf("cannot fail over: %w", err)
	}
	l.KeepSelection() // every table of the link needs its fence, and its sequences advanced
	err = state.OnEach(ctx, d.To, "prepare the failover", func(conn *pgx.Conn) error {
		for i, key := range l.Lanes() {
			stored, err := key.Read(ctx, conn)
			if err != nil {
				return err
			}
			from := l.Sources[i].Name
			if stored.Phase != cursor.Ready {
				return &pg.UserError{
					What: "the first copy from " + from + " is not complete, so rows and indexes are missing",
					Next: "to use the target as it is, run " + d.Command("drop"),
				}
			}
			if share.AssignsRule(stored.Placed) || len(l.Ruled) > 0 && len(stored.Stale) > 0 {
				return &pg.UserError{
					What: "the target has only part of a table, since a rule was removed and its other rows have yet to come from " + from,
					Next: "finish " + d.Command("sync", "--once") + "; or, to use the target as it is, run " + d.Command("drop"),
				}
			}
			if stored.Recovery != "" && stored.Held == "" || len(stored.Stale) > 0 {
				slog.Warn("a recovery or a table's reload was under way, so rows may be from different moments after the safe time", "from", from)
			}
		}
		return pg.Migrate(ctx, conn, state.HandoverTable)
	})
	if err != nil {
		return nil, err
	}
	h := next(d, l)
	if err := h.Decide(ctx, home); err != nil {
		return nil, fmt.Errorf("record the failover: %w", err)
	}
	return h, fault.At(ctx, "decided")
}

func (t *turn) finishFailover(ctx context.Context, sequenceMargin int64) error {
	if err := t.stopRetired(ctx); err != nil {
		return err
	}
	if !t.Last.Planned && t.Last.Phase == state.Decided { // the cursors may be gone by a later run
		if err := t.coverLoss(ctx, sequenceMargin); err != nil {
			return err
		}
	}
	if err := openShards(ctx, t.From); err != nil {
		return err
	}
	if err := t.wakeTopics(ctx); err != nil {
		return err
	}
	if err := t.release(ctx); err != nil {
		return err
	}
	if err := t.open(ctx); err != nil {
		return err
	}
	if err := fault.At(ctx, "opened"); err != nil {
		return err
	}
	if err := t.forgetRetired(ctx); err != nil {
		return err
	}
	return t.advance(ctx, state.Opened)
}

// coverLoss stores the safe time, and moves the sequences past values that the source may have handed out.
func (t *turn) coverLoss(ctx context.Context, sequenceMargin int64) error {
	h := t.Last
	shipTimes := make([]*time.Time, len(t.From.Shards))
	err := t.leader.each("advance the sequences", func(i int, conn *pgx.Conn) (err error) {
		if shipTimes[i], err = state.SafeTime(ctx, conn, h.Retired.ID); err != nil {
			return err
		}
		// A switchover that was killed may have left a slot, which nothing would read until the source returns.
		if err := state.Discard(ctx, conn, t.Spec, state.SuccessorID(h.Retired.ID)); err != nil {
			return err
		}
		return sequence.Advance(ctx, conn, h.Retired.Selection(), sequenceMargin)
	})
	if err != nil {
		return err
	}
	h.SafeTime = health.Oldest(shipTimes)
	return t.advance(ctx, state.Ready)
}

func tryToFence(ctx context.Context, d state.Direction) bool {
	ctx, cancel := context.WithTimeout(ctx, fenceAttempt)
	defer cancel()
	err := fenceFollower(ctx, d, fenceAttempt)
	if err != nil {
		slog.Info("the old source will be fenced when a sync reaches it", "reason", err)
	}
	return err == nil
}
