package reader

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/sequence"
	"waybill/internal/unstreamed"
)

const (
	// Upkeep runs this often, or less if that would take more than a twentieth of the time.
	upkeepEvery = 2 * time.Second
	upkeepShare = 20

	// A source that commits nothing is looked at ever less often, down to this. A sequence can move without a commit.
	quietUpkeepEvery = 20 * time.Second

	pollEvery = time.Minute // for tables that cannot be streamed

	// A straggler that applies a fresh heartbeat this quickly can rejoin the others.
	caughtUpWithin = time.Second
)

// upkeep watches for what the stream does not carry: new tables, DDL without an
// event, sequences and large objects. It also answers the commands that wait for all of that.
type upkeep struct {
	feed   *feed
	source *source.Shard
	conn   *pgx.Conn

	cost           time.Duration // of the last look at the catalogs
	polledAt       time.Time
	expiredAt      time.Time
	carries        carries
	hasTopics      bool
	retried        bool
	nextUnsupplied time.Time // when the every-shard tables may be compared again

	refusedRoles map[int][]pg.Finding // by target shard
}

func (f *feed) keepUp(ctx context.Context) error {
	return f.source.Endpoint.With(ctx, func(conn *pgx.Conn) error {
		u := &upkeep{feed: f, source: f.source, conn: conn, polledAt: time.Now(), refusedRoles: map[int][]pg.Finding{}}
		for pause, unsettled := time.Duration(0), 0; ; {
			if err := u.rest(ctx, pause, unsettled == 0); err != nil {
				return err
			}
			began := time.Now()
			settled, err := u.round(ctx)
			switch {
			case err != nil:
				return err
			case settled:
				pause, unsettled = max(upkeepEvery, upkeepShare*u.cost), 0
			default:
				pause, unsettled = pg.Backoff(unsettled, 20*time.Millisecond, 5*time.Second), unsettled+1
				if u.feed.isStuck() { // each try may read large tables, with the lanes held
					pause = max(pause, upkeepShare*time.Since(began))
				}
			}
		}
	})
}

// rest waits for a signal, or else for one pause. If nothing is owed, it adds more while the source stays quiet.
func (u *upkeep) rest(ctx context.Context, pause time.Duration, settled bool) error {
	for began := time.Now(); ; {
		select {
		case <-u.feed.upkeep:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause):
		}
		quietBefore := began.Sub(u.source.Beats.LastStirred())
		if pause == 0 || !settled || time.Since(began) >= min(quietBefore, quietUpkeepEvery) {
			return nil
		}
	}
}

// round reports whether nothing is left owing.
func (u *upkeep) round(ctx context.Context) (settled bool, err error) {
	asked := map[*lane.Handle][]job.Asked[state.None, state.None]{}
	for _, h := range u.feed.lanes() {
		if requests := state.Settle.Pending(h.Lease); len(requests) > 0 {
			asked[h] = requests
		}
	}
	thorough := len(asked) > 0
	if err := u.followRoles(ctx, thorough); err != nil {
		return false, err
	}
	u.expireHistory(ctx, thorough)
	current, err := u.bringUpToDate(ctx, thorough)
	if err != nil {
		return false, err
	}
	now, err := u.readUnsent(ctx)
	if err != nil {
		return false, err
	}
	if err := u.followSequences(ctx, now.sequences, current, thorough); err != nil {
		return false, err
	}
	problem, err := u.carryUnstreamed(ctx, now.activity, current, thorough)
	if err != nil {
		return false, err
	}
	if u.source.Index != 0 && len(current) > 0 && (thorough || time.Now().After(u.nextUnsupplied)) {
		began := time.Now()
		if problem, err = u.feed.unsupplied.Check(ctx, current); err != nil {
			return false, err
		}
		u.nextUnsupplied = time.Now().Add(upkeepShare * time.Since(began))
	}
	problem = errors.Join(problem, u.followTopics(ctx, now.hasTopics, thorough && len(current) == len(u.feed.lanes())))
	for _, h := range current {
		for _, r := range asked[h] {
			// If the target is away the request stays pending.
			if err := state.Lasting(r.Answer(ctx, state.None{}, problem)); err != nil {
				return false, err
			}
		}
	}
	if u.feed.borrowed && !u.source.Memory.ForCommand && u.feed.session.busy.Load() == 0 {
		return false, u.rejoin(ctx)
	}
	return len(current) == len(u.feed.lanes()), nil
}

// unsent is the state of what no stream carries.
type unsent struct {
	sequences []sequence.Position
	activity  string // see unstreamed.Activity
	hasTopics bool
}

func (u *upkeep) readUnsent(ctx context.Context) (now unsent, err error) {
	err = pg.Together(ctx, u.conn, func(q pg.Querier) (err error) {
		now.sequences, err = sequence.Read(ctx, q, u.source.Link.Selection())
		return err
	}, pg.Into(ctx, &now.activity, unstreamed.Activity), pg.Into(ctx, &now.hasTopics, pg.HasOpenTopics))
	if err != nil {
		return now, fmt.Errorf("on %s: %w", u.source.Endpoint.Name, err)
	}
	return now, nil
}

// bringUpToDate returns the lanes that owe nothing. If thorough, they also have
// everything that was committed before the call.
func (u *upkeep) bringUpToDate(ctx context.Context, thorough bool) ([]*lane.Handle, error) {
	began := time.Now()
	published, fingerprint, err := u.source.Look(ctx, u.conn)
	if err != nil {
		return nil, err
	}
	u.cost = time.Since(began)
	lanes := u.feed.lanes()
	if thorough {
		if lanes, err = u.feed.points.catchUp(ctx); err != nil {
			return nil, err
		}
	}
	// DDL that was refused may be slow to try, so it waits for a command, a verification or a new session.
	retry := (thorough || !u.retried) && slices.ContainsFunc(lanes, (*lane.Handle).OwesDDL)
	u.retried = true
	poll := retry || len(published.Polled) > 0 && (thorough || time.Since(u.polledAt) > pollEvery)
	if !poll && !slices.ContainsFunc(lanes, func(h *lane.Handle) bool {
		s := h.Standing()
		return s.Owes() || s.Fingerprint != fingerprint || !maps.Equal(s.Published, published.Membership)
	}) {
		return lanes, nil
	}
	if poll {
		u.polledAt = time.Now()
	}
	lanes = nil
	err = u.source.Endpoint.With(ctx, func(conn *pgx.Conn) error {
		return u.feed.points.at(ctx, conn, poll, func(point *syncPoint) error {
			return point.each(func(l *lane.Lane) error {
				if l.Stored().Fingerprint == point.Fingerprint && !l.Stored().Owes() {
					lanes = append(lanes, l.Handle)
				}
				return nil
			})
		})
	})
	if err == nil && thorough {
		_, err = u.feed.points.catchUp(ctx) // so that the ship time passes the tables that were stale
	}
	return lanes, err
}

func (u *upkeep) rejoin(ctx context.Context) error {
	began := time.Now()
	if lanes, err := u.feed.points.catchUp(ctx); err != nil || len(lanes) == 0 || time.Since(began) > caughtUpWithin {
		return err
	}
	return errCaughtUp
}

func (f *feed) lastSequences() []sequence.Position {
	if last := f.sequences.Load(); last != nil {
		return *last
	}
	return nil
}

// followSequences never moves a sequence back, unless asked to be exact and there is one source to be exact to.
func (u *upkeep) followSequences(ctx context.Context, sequences []sequence.Position, lanes []*lane.Handle, exact bool) error {
	link := u.source.Link
	if len(sequences) == 0 || !exact && reflect.DeepEqual(u.feed.lastSequences(), sequences) {
		return nil
	}
	complete := len(lanes) == len(u.feed.lanes())
	for _, h := range lanes {
		err := h.Lease.Write(ctx, func(tx pgx.Tx) error {
			return sequence.Follow(ctx, tx.Conn(), link.To, sequences, exact && len(link.Keys) == 1)
		})
		if err != nil && exact || state.Lasting(err) != nil {
			return fmt.Errorf("set sequences on %s: %w", h.Target.Name, err)
		}
		complete = complete && err == nil
	}
	if complete {
		u.feed.sequences.Store(&sequences)
	}
	return nil
}
