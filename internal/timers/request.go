package timers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/ledger"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// An action is asked for a subscription, or "" for all, and answered with a number of messages.
type action = job.Kind[string, int64]

const (
	actionClear action = "clear"
	actionRetry action = "retry"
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
		messages, err = awaitAnswer(ctx, conn, spec, home, what, subscription)
		return err
	})
	if err != nil {
		return messages, fmt.Errorf("%s topic %s: %w", what, spec.Name, err)
	}
	return messages, nil
}

func awaitAnswer(ctx context.Context, conn *pgx.Conn, spec Spec, home outbox, what action, subscription string) (int64, error) {
	waiting, fail := context.WithCancelCause(ctx)
	stopStandIn := task.Background(waiting, func(ctx context.Context) {
		fail(task.Guard(func() error { return own(ctx, spec, home, what) }))
	})
	defer stopStandIn()
	messages, err := what.Ask(waiting, conn, home.job(spec.Name), subscription, func(job.Wait) error { return nil })
	if err != nil {
		err = cmp.Or(context.Cause(waiting), err)
	}
	return messages, err
}

func (s *session) answerRequests(ctx context.Context) error {
	requested := make(chan struct{}, 1)
	s.lease.OnRequest(func() { task.Signal(requested) })
	task.Signal(requested)
	return whenever(ctx, requested, func() error {
		for _, what := range []action{actionClear, actionRetry} {
			// One at a time, since the next one's asker may leave meanwhile.
			if pending := what.Pending(s.lease); len(pending) > 0 {
				task.Signal(requested)
				return s.answer(ctx, what, pending[0])
			}
		}
		return nil
	})
}

func (s *session) answer(ctx context.Context, what action, asked job.Asked[string, int64]) error {
	messages, failure := s.perform(ctx, what, asked.Question)
	if err := errors.Join(context.Cause(ctx), s.commit()); err != nil {
		return err // the next owner does it again
	}
	return asked.Answer(ctx, messages, failure)
}

func (s *session) perform(ctx context.Context, what action, subscription string) (int64, error) {
	var names []string
	s.catalog.with(func() { names = slices.Sorted(maps.Keys(s.catalog.subscriptions)) })
	if subscription != "" && !slices.Contains(names, subscription) {
		return 0, fmt.Errorf("it has no subscription %q; it has %q", subscription, names)
	} else if subscription != "" {
		names = []string{subscription}
	}
	if what == actionClear {
		return s.clear(ctx, names)
	}
	return s.retry(names), nil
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
		task.Signal(d.wake)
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
				task.Signal(d.wake)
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
