package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/serial"
	"waybill/internal/site"
)

const (
	// atBarrier starts the reason of a lane that waits at an open.
	atBarrier = "at the barrier that opens "

	// standOff is how long a lane waits for a close that is itself behind DDL which waits for this lane.
	standOff = 5 * time.Second
)

// ownTables are the tables of Waybill's that the link's publications carry.
func (l *link) ownTables() []pg.Name {
	tables := []pg.Name{heartbeatTable, pg.MarkerTable}
	if len(l.From.Placements) > 0 {
		tables = append(tables, site.BarrierTable)
	}
	return tables
}

// noteBarrier makes the present transaction one that lanes put to their gates. The column is text, which is the same in binary.
func (f *feed) noteBarrier(c change.Change) error {
	values, at := c.New.Values(nil), c.Relation.Index(site.BarrierColumn)
	if at < 0 || at >= len(values) || f.barrier != nil {
		return errors.New("waybill.barriers has lost a column, or one transaction wrote two barriers")
	}
	b, err := serial.ParseBarrier(values[at].Data)
	if err == nil && slices.ContainsFunc(f.link.From.Placements, func(p site.Placement) bool { return p.Name == b.Placement }) {
		f.barrier = &b
	}
	return err
}

// cross ships what came before a barrier, and then takes each lane over it in a
// transaction of its own. That has no rows, so even atomic lanes need not commit it together.
func (a *applier) cross(ctx context.Context, e entry) error {
	if a.midTxn {
		return errors.New("a barrier shares its transaction with rows")
	}
	if err := a.commit(ctx); err != nil {
		return err
	}
	err := a.each(ctx, func(l *lane, ctx context.Context) error {
		if err := l.begin(ctx, e.txn); err != nil {
			return err
		}
		if l.treatment == repeated || l.treatment == covered {
			return nil // the stored epochs have it already
		}
		return l.awaitGate(ctx, e.barrier)
	})
	if err != nil {
		return err
	}
	err = a.each(ctx, func(l *lane, ctx context.Context) error {
		if l.treatment != repeated && l.treatment != covered {
			if err := l.pass(ctx, *e.barrier); err != nil {
				return err
			}
		}
		if err := l.ship(ctx, e, false); err != nil {
			return err
		}
		return l.commit(ctx)
	})
	if err != nil {
		return err
	}
	return a.each(ctx, (*lane).afterCommit)
}

// awaitGate holds the lane, with no transaction open, until a barrier may pass.
func (l *lane) awaitGate(ctx context.Context, b *serial.Barrier) error {
	if b.Kind == serial.Close && l.link.From.Index(b.Peer) < 0 {
		return &pg.UserError{
			What: fmt.Sprintf("%s has moved to shard %s, which this process's file does not list", l.describe(b), b.Peer),
			Next: "add the shard to the file, and restart Waybill",
		}
	}
	defer l.report()
	for attempt, began := 0, time.Now(); ; attempt++ {
		decision := l.gate.Admit(b, func(placement string) (serial.Reached, error) {
			return readReached(ctx, l.conn, l.key.link, placement, "")
		})
		if decision.Verdict == serial.Wait && (l.link.From.Index(b.Peer) < 0 || time.Since(began) > standOff && l.peerAwaitsDDL(ctx, b.Peer)) {
			decision.Verdict = serial.Recover // which needs nothing of the peer
		}
		switch decision.Verdict {
		case serial.Go:
			return nil
		case serial.Recover:
			return l.distrust(ctx, l.describe(b)+" has arrived, and "+decision.Reason)
		}
		if l.conn.IsClosed() {
			return fmt.Errorf("%s: %w", decision.Reason, errRestart) // the next session asks about the same barrier
		}
		l.attendant.set(Waiting, fmt.Sprintf("%sepoch %d of %s: %s", atBarrier, b.Epoch, l.describe(b), decision.Reason))
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 5*time.Millisecond, 250*time.Millisecond)); err != nil {
			return err
		}
	}
}

// peerAwaitsDDL reports that another source shard's lane is held by DDL that it
// sent before its close. If this shard sent it after its open, neither could ever go on.
func (l *lane) peerAwaitsDDL(ctx context.Context, peer string) bool {
	var waiting bool
	err := l.conn.QueryRow(ctx, `SELECT state = $3 AND NOT starts_with(reason, $4) FROM waybill.lane_status WHERE link = $1 AND source = $2`,
		l.key.link, l.link.keys[l.link.From.Index(peer)], Waiting, atBarrier).Scan(&waiting)
	return err == nil && waiting
}

// pass records a barrier in the transaction that moves the cursor over it.
func (l *lane) pass(ctx context.Context, b serial.Barrier) error {
	// A close leaves no later chance to mend the range, so it then falls to the next owner.
	owes, err := l.owesAny(ctx, b.Placement)
	if err != nil {
		return err
	}
	if err := l.write(ctx, l.head()); err != nil {
		return err
	}
	r, err := l.lockReached(ctx, b.Placement)
	if err != nil {
		return err
	}
	if b.Kind != serial.Close {
		l.record.RangesGained++
	}
	next, effect := r.Pass(l.source.Name, b, !owes)
	if len(effect.Reconcile) > 0 {
		return l.distrust(ctx, "the epochs of "+l.describe(&b)+" went back")
	}
	return l.storeReached(ctx, b.Placement, next)
}

// owesAny reports a table of the placement that the stream alone has not kept right.
func (l *lane) owesAny(ctx context.Context, placement string) (bool, error) {
	var now schema.Published
	err := l.source.With(ctx, func(conn *pgx.Conn) (err error) {
		now, err = l.publish(ctx, conn)
		return err
	})
	return slices.ContainsFunc(l.leavesOf(placement), func(leaf schema.Leaf) bool {
		_, drifted := l.record.Drift[leaf.OID]
		entry, streamed := l.published[leaf.OID]
		return drifted || l.record.isStale(leaf.OID) || !streamed || now.Membership[leaf.OID] != entry
	}), err
}

func (l *lane) describe(b *serial.Barrier) string {
	return fmt.Sprintf("range %s of %s", l.from.Named(b.Placement).Key.FormatInterval(b.Interval), b.Placement)
}

// fenceSource makes the source shard reject writes to other shards' keys. Order is kept without it, so a role that lacks the right only gets a warning.
func (s *session) fenceSource(ctx context.Context) error {
	err := s.link.From.FenceShard(ctx, s.source)
	if pg.Code(err) == pg.InsufficientPrivilege {
		setup := pg.Command("range", "setup", "-c", s.spec.File, s.link.From.Name)
		s.log.Warn("the source accepts writes to ranges that it does not own; as the tables' owner, run "+setup, "error", err)
		return nil
	}
	return err
}
