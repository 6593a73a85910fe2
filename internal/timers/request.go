package timers

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/jackc/pgx/v5"

	"waybill/internal/ledger"
	"waybill/internal/pg"
)

type action string

const (
	actionClear action = "clear"
	actionRetry action = "retry"

	requestPoll = 20 * time.Millisecond

	// openRequests is a FROM clause, with the topic as $1.
	openRequests = `waybill.topic_request r WHERE topic = $1 AND messages IS NULL
		AND EXISTS (SELECT FROM pg_stat_get_activity(r.pid) a WHERE coalesce(a.backend_start <= r.asked, true))`
)

// Clear discards the pending messages and dead letters of one subscription, or
// of all if it is "". That includes every message committed before the call. It
// returns how many it discarded, once for each subscription that had them.
func Clear(ctx context.Context, spec Spec, subscription string) (int64, error) {
	return ask(ctx, spec, actionClear, subscription)
}

// Retry makes the dead letters of one subscription pending again, or of all if it is "". It returns how many.
func Retry(ctx context.Context, spec Spec, subscription string) (int64, error) {
	return ask(ctx, spec, actionRetry, subscription)
}

// ask has the topic's owner do something. If there is none, this process owns the topic for that long.
func ask(ctx context.Context, spec Spec, what action, subscription string) (messages int64, err error) {
	if err := spec.Validate(); err != nil {
		return 0, err
	}
	spec = spec.withDefaults()
	err = spec.Site.Home().With(ctx, func(conn *pgx.Conn) error {
		home, err := findOutbox(ctx, conn, spec.Name)
		if errors.Is(err, ErrNotSetUp) {
			return fmt.Errorf("%w; run %s", err, spec.command("setup"))
		}
		if err == nil {
			err = home.checkPlace(nil)
		}
		if err != nil {
			return err
		}
		if err := pg.Migrate(ctx, conn, component); err != nil {
			return err
		}
		batch := &pgx.Batch{}
		batch.Queue("DELETE FROM waybill.topic_request WHERE pid = pg_backend_pid() OR pid NOT IN (SELECT pid FROM pg_stat_activity)")
		batch.Queue("INSERT INTO waybill.topic_request (topic, action, subscription) VALUES ($1, $2, $3)", home.number, what, subscription)
		if err := conn.SendBatch(ctx, batch).Close(); err != nil {
			return err
		}
		messages, err = awaitAnswer(ctx, conn, spec, home, what)
		return err
	})
	if err != nil {
		return messages, fmt.Errorf("%s topic %s: %w", what, spec.Name, err)
	}
	return messages, nil
}

func awaitAnswer(ctx context.Context, conn *pgx.Conn, spec Spec, home outbox, what action) (int64, error) {
	waiting, stop := context.WithCancelCause(ctx)
	var standIn sync.WaitGroup
	defer standIn.Wait()
	defer stop(nil)
	standIn.Go(func() {
		stop(spec.Site.Home().With(waiting, func(conn *pgx.Conn) error {
			l, err := awaitLease(waiting, conn, spec, home, func() {})
			if err != nil {
				return err
			}
			return own(waiting, spec, home, l, what)
		}))
	})
	for {
		var messages int64
		var failure *string
		err := conn.QueryRow(ctx, `DELETE FROM waybill.topic_request WHERE topic = $1 AND pid = pg_backend_pid() AND messages IS NOT NULL
			RETURNING messages, failure`, home.number).Scan(&messages, &failure)
		if failure != nil {
			return messages, errors.New(*failure)
		}
		if !errors.Is(err, pgx.ErrNoRows) {
			return messages, err
		}
		if err := pg.Sleep(waiting, requestPoll); err != nil {
			return 0, err
		}
	}
}

func (s *session) answerRequests(ctx context.Context) error {
	return whenever(ctx, s.requested, func() error {
		var pid int
		var what action
		var subscription string
		err := s.lease.use(func(ctx context.Context, conn *pgx.Conn) error {
			rows, _ := conn.Query(ctx, "SELECT pid, action, subscription FROM "+openRequests+" ORDER BY asked LIMIT 1", s.lease.topic) // ForEachRow reports the error
			_, err := pgx.ForEachRow(rows, []any{&pid, &what, &subscription}, func() error { return nil })
			return err
		})
		if err != nil || pid == 0 {
			return err
		}
		messages, failure := s.perform(ctx, what, subscription)
		if err := errors.Join(context.Cause(ctx), s.commit()); err != nil {
			return err // the next owner does it again
		}
		var text *string
		if failure != nil {
			text = new(storable(failure.Error()))
		}
		return s.lease.use(func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, "UPDATE waybill.topic_request SET messages = $3, failure = $4 WHERE topic = $1 AND pid = $2", s.lease.topic, pid, messages, text)
			return err
		})
	})
}

func (s *session) perform(ctx context.Context, what action, subscription string) (int64, error) {
	var names []string
	s.catalog.with(func() { names = slices.Sorted(maps.Keys(s.catalog.subscriptions)) })
	if subscription != "" && !slices.Contains(names, subscription) {
		return 0, fmt.Errorf("it has no subscription %q; it has %q", subscription, names)
	} else if subscription != "" {
		names = []string{subscription}
	}
	switch what {
	case actionClear:
		return s.clear(ctx, names)
	case actionRetry:
		return s.retry(names), nil
	}
	return 0, fmt.Errorf("node %s cannot %s; upgrade it", s.spec.Node, what)
}

// deliverer is nil for a subscription that is no longer in the file.
func (s *session) deliverer(name string) *deliverer {
	for _, d := range s.deliverers {
		if d.Name == name {
			return d
		}
	}
	return nil
}

func (s *session) clear(ctx context.Context, names []string) (cleared int64, err error) {
	if err := s.catchUp(ctx); err != nil {
		return 0, err
	}
	// No ledger may reach the accounts or a tracker between the clearing of the one and of the other.
	s.journal.sealing.Lock()
	defer s.journal.sealing.Unlock()
	for _, name := range names {
		d := s.deliverer(name)
		s.catalog.with(func() { cleared += s.catalog.clear(name, d == nil) })
		if d == nil {
			err = errors.Join(err, deleteAll(ctx, s.store, s.snapshots(name).Prefix))
			continue
		}
		err = errors.Join(err, d.tracker.Clear(ctx))
		d.showTracker()
		d.forgetRetries.Store(true)
		signal(d.wake)
	}
	return cleared, errors.Join(err, s.collect(ctx))
}

func (c *catalog) clear(name string, unsubscribe bool) (cleared int64) {
	s := c.subscriptions[name]
	for id := range s.accounts {
		cleared += s.close(id)
		c.retireIfSettled(id)
	}
	if s.totals.Cleared += cleared; unsubscribe {
		delete(c.subscriptions, name)
		c.unsubscribed = append(c.unsubscribed, name)
	}
	return cleared
}

func (s *session) retry(names []string) (revived int64) {
	s.journal.sealing.Lock() // keeps compaction from moving them meanwhile
	defer s.journal.sealing.Unlock()
	for _, name := range names {
		var dead map[ledger.ID]*roaring.Bitmap
		s.catalog.with(func() { dead = s.catalog.subscriptions[name].revive() })
		d := s.deliverer(name)
		for id, indexes := range dead {
			if revived += count(indexes); d != nil {
				d.tracker.Restore(id, indexes)
				signal(d.wake)
			}
		}
	}
	return revived
}

// revive makes the dead letters pending, and returns them.
func (s *subscriber) revive() map[ledger.ID]*roaring.Bitmap {
	dead := map[ledger.ID]*roaring.Bitmap{}
	for id, a := range s.accounts {
		if !a.dead.IsEmpty() {
			s.open(id).pending.Or(a.dead)
			dead[id], a.dead, a.revived = a.dead, roaring.New(), true
			s.changedFailures[id], s.restUntil = true, time.Time{} // their old attempts must not come back
		}
	}
	return dead
}
