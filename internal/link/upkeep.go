package link

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

const (
	// Upkeep runs this often, or less if that would take more than a twentieth of the time.
	upkeepEvery = 2 * time.Second
	upkeepShare = 20

	pollEvery = time.Minute // for tables that cannot be streamed

	// A straggler that applies a fresh heartbeat this quickly can rejoin the others.
	caughtUpWithin = time.Second
)

// upkeep watches for what the stream does not carry: new tables, DDL without an
// event, and sequences. It also answers the commands that wait for all of that.
func (f *feed) upkeep(ctx context.Context) error {
	return f.source.With(ctx, func(conn *pgx.Conn) error {
		u := &upkeep{feed: f, conn: conn, polledAt: time.Now()}
		for unsettled := 0; ; unsettled++ {
			settled, err := u.round(ctx)
			if err != nil {
				return err
			}
			pause := max(upkeepEvery, upkeepShare*u.cost)
			if settled {
				unsettled = -1
			} else {
				pause = pg.Backoff(unsettled, 20*time.Millisecond, 5*time.Second)
			}
			select {
			case <-f.chores:
			case <-time.After(pause):
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	})
}

type upkeep struct {
	*feed
	conn     *pgx.Conn
	cost     time.Duration // of the last look at the catalogs
	polledAt time.Time

	nextUnsupplied time.Time // when the every-shard tables may be compared again
}

// round reports whether nothing is left owing.
func (u *upkeep) round(ctx context.Context) (settled bool, err error) {
	asked := map[*lane][]request{}
	for _, l := range u.lanes() {
		if requests := l.attendant.pending(askSettle); len(requests) > 0 {
			asked[l] = requests
		}
	}
	thorough := len(asked) > 0
	current, err := u.bringUpToDate(ctx, thorough)
	if err != nil {
		return false, err
	}
	if err := u.followSequences(ctx, current, thorough); err != nil {
		return false, err
	}
	problem, err := u.checkUnsupplied(ctx, current, thorough)
	if err != nil {
		return false, err
	}
	for _, l := range current {
		for _, r := range asked[l] {
			// If the target is away the request stays pending, and the lane reports the outage.
			if err := l.attendant.answer(ctx, r, answer{Failure: problem}); err != nil && !pg.Unavailable(err) && !passing(err) {
				return false, err
			}
		}
	}
	if u.borrowed && !u.forCommand && u.busy.Load() == 0 {
		return false, u.rejoin(ctx)
	}
	return len(current) == len(u.lanes()), nil
}

// bringUpToDate returns the lanes that owe nothing. If thorough, they also have
// everything that was committed before the call.
func (u *upkeep) bringUpToDate(ctx context.Context, thorough bool) ([]*lane, error) {
	began := time.Now()
	published, err := u.publish(ctx, u.conn)
	if err != nil {
		return nil, err
	}
	fingerprint, err := schema.Fingerprint(ctx, u.conn)
	if err != nil {
		return nil, err
	}
	u.cost = time.Since(began)
	if !published.Binary {
		u.textOnly.Store(true)
	}
	lanes := u.lanes()
	if thorough {
		if lanes, err = u.reachAlone(ctx); err != nil {
			return nil, err
		}
	}
	poll := len(published.Polled) > 0 && (thorough || time.Since(u.polledAt) > pollEvery)
	if !poll && !slices.ContainsFunc(lanes, func(l *lane) bool {
		s := l.shared.Load()
		return s.owes || s.fingerprint != fingerprint || !maps.Equal(s.published, published.Membership)
	}) {
		return lanes, nil
	}
	if poll {
		u.polledAt = time.Now()
	}
	err = u.source.With(ctx, func(conn *pgx.Conn) error {
		return u.atSyncPoint(ctx, conn, poll, func(p *syncPoint) error {
			lanes = slices.DeleteFunc(p.lanes, func(l *lane) bool { return !l.matches(p) })
			return nil
		})
	})
	if err == nil && thorough {
		_, err = u.reachAlone(ctx) // so that the ship time passes the tables that were stale
	}
	return lanes, err
}

// matches reports that a held lane's target has everything in the sync point's snapshot.
func (l *lane) matches(p *syncPoint) bool {
	return l.record.Fingerprint == p.fingerprint && len(l.record.Stale)+len(l.record.Drift) == 0
}

func (f *feed) reachAlone(ctx context.Context) ([]*lane, error) {
	f.holding.Lock()
	defer f.holding.Unlock()
	return f.reach(ctx)
}

func (u *upkeep) rejoin(ctx context.Context) error {
	began := time.Now()
	if lanes, err := u.reachAlone(ctx); err != nil || len(lanes) == 0 || time.Since(began) > caughtUpWithin {
		return err
	}
	return errCaughtUp
}

// followSequences never moves a sequence back, unless asked to be exact and there is one source to be exact to.
func (u *upkeep) followSequences(ctx context.Context, lanes []*lane, exact bool) error {
	sequences, err := schema.ReadSequences(ctx, u.conn, u.link.selection())
	if err != nil {
		return fmt.Errorf("read sequences on %s: %w", u.source.Name, err)
	}
	last := u.sequences.Load()
	if len(sequences) == 0 || !exact && last != nil && reflect.DeepEqual(*last, sequences) {
		return nil
	}
	complete := len(lanes) == len(u.lanes())
	for _, l := range lanes {
		err := l.guarded(ctx, func(tx pgx.Tx) error {
			return schema.SetSequences(ctx, tx.Conn(), sequences, exact && len(u.link.keys) == 1)
		})
		if err != nil && (exact || !pg.Unavailable(err) && !passing(err)) {
			return fmt.Errorf("set sequences on %s: %w", l.target.Name, err)
		}
		complete = complete && err == nil
	}
	if complete {
		u.sequences.Store(&sequences)
	}
	return nil
}
