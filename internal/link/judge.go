package link

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/schema"
	"waybill/internal/trust"
)

// judge puts the slot to the trust decision for each lane, and pins the WAL that the lane needs.
func (s *session) judge(ctx context.Context, lanes []*lane) error {
	return s.source.Briefly(ctx, func(conn *pgx.Conn) error {
		for _, l := range lanes {
			if err := l.judge(ctx, conn); err != nil {
				return err
			}
		}
		return nil
	})
}

func (l *lane) judge(ctx context.Context, source *pgx.Conn) error {
	if err := l.loadOwnership(ctx); err != nil {
		return err
	}
	slot, err := capture.ReadSlot(ctx, source, l.slot)
	if err != nil {
		return err
	}
	if !slot.Usable {
		l.restart(errRestart) // the next session makes a new one
		return errRestart
	}
	l.floor = l.pins.holdSlot(l.index, slot.Confirmed)
	if l.recordWasLost() {
		if err := l.fallBackOnGlobalHorizon(ctx); err != nil {
			return err
		}
	}
	if l.record.Phase == phaseNew {
		return nil
	}
	if l.evidence, err = l.gather(ctx, source, slot); err != nil {
		return err
	}
	l.evidence.SlotStart = l.floor
	return l.decide(ctx)
}

// recordWasLost reports a lane that starts afresh on a target that has been loaded before.
func (l *lane) recordWasLost() bool {
	r := &l.record
	return r.Phase == phaseNew && l.mirror.Phase() == schema.Complete && (r.Fingerprint == "" || r.Horizon != 0)
}

func (l *lane) gather(ctx context.Context, source *pgx.Conn, slot capture.Slot) (trust.Evidence, error) {
	e := trust.Evidence{History: l.history, SlotUsable: slot.Usable, SlotStart: slot.Confirmed}
	err := source.QueryRow(ctx, "SELECT EXISTS (SELECT FROM waybill.heartbeat WHERE id = $1), (pg_current_wal_lsn() - '0/0')::int8",
		l.record.Heartbeat).Scan(&e.HasHeartbeat, &e.History.End)
	if e.Read = err == nil; err != nil {
		return e, fmt.Errorf("look for the cursor's heartbeat on %s: %w", l.source.Name, err)
	}
	return e, nil
}

func (l *lane) shipped() trust.Shipped {
	return trust.Shipped{Cluster: l.record.Cluster, Timeline: l.record.Timeline, Last: l.cursor.last}
}

// decide acts on the evidence so far. A recovery is stored before it is begun, so no crash can forget it.
func (l *lane) decide(ctx context.Context) error {
	verdict, reason := trust.Decide(l.shipped(), l.evidence)
	l.listening = verdict == trust.Listen
	switch verdict {
	case trust.Wait:
		return errors.New(reason)
	case trust.Trust, trust.Listen:
		if verdict == trust.Trust && l.record.Recovery == "" {
			l.record.Source = l.sourceNow()
		}
		l.record.Timeline = l.history.Timeline // the cursor lies on the part that both timelines share
		return nil
	}
	if l.record.Phase != phaseReady && verdict == trust.ByHorizon {
		return nil // a first copy that resumes ends with just such a recovery
	}
	l.record.Recovery, l.record.Forked = reason, l.record.Forked || verdict == trust.ByDigest
	return l.save(ctx)
}

// hear completes the evidence with the first transaction at or after the cursor.
func (l *lane) hear(ctx context.Context, first change.Txn) error {
	l.evidence.Listened, l.evidence.First = true, &first
	if err := l.decide(ctx); err != nil || l.record.Recovery == "" {
		return err
	}
	return fmt.Errorf("%s: %w", l.record.Recovery, errRestart)
}

// fallBackOnGlobalHorizon stands in for a record that is gone from a target that was once loaded.
func (l *lane) fallBackOnGlobalHorizon(ctx context.Context) error {
	marks := make([]landmark, len(l.link.To.Shards))
	// Any shard's copy will do, and with none the recovery goes by digest.
	_ = glance(ctx, l.link.To.Shards, func(ctx context.Context, i int, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT to_jsonb(g) FROM waybill.global_horizon g WHERE link = $1 AND source = $2",
			l.key.link, l.key.source).Scan(&marks[i])
	})
	l.record.landmark = marks[l.index]
	for _, mark := range marks {
		if l.record.Horizon == 0 {
			l.record.landmark = mark
		}
	}
	l.record.Phase, l.record.Recovery, l.cursor.last = phaseReady, "the lane's record is gone", change.Txn{}
	return l.save(ctx)
}
