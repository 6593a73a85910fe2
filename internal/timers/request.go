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

// An action is answered with a number of messages.
type action = job.Kind[question, int64]

type question struct {
	Selection
	Store string `json:"store,omitempty"` // for actionMove
}

const (
	actionClear action = "clear"
	actionRetry action = "retry"
	actionMove  action = "move"
)

// Clear discards the picked messages, be they pending or dead. That includes those that were
// committed just before the call. It returns how many it discarded, once for each subscription that had them.
func Clear(ctx context.Context, spec Spec, sel Selection) (int64, error) {
	return ask(ctx, spec, actionClear, question{Selection: sel})
}

// Retry makes the picked dead letters pending again, and returns how many.
func Retry(ctx context.Context, spec Spec, sel Selection) (int64, error) {
	sel.Dead = true
	return ask(ctx, spec, actionRetry, question{Selection: sel})
}

// ask has the topic's owner do something. If there is none, this process owns the topic for that long.
func ask(ctx context.Context, spec Spec, what action, q question) (messages int64, err error) {
	if err := spec.Validate(); err != nil {
		return 0, err
	}
	spec = spec.withDefaults().AtWriter(ctx)
	err = withHome(ctx, spec, func(conn *pgx.Conn, home outbox) error {
		messages, err = awaitAnswer(ctx, conn, spec, home, what, q)
		return err
	})
	if errors.Is(err, ErrNotSetUp) {
		err = fmt.Errorf("%w; run %s", err, spec.command("setup"))
	}
	if err != nil {
		return messages, fmt.Errorf("%s topic %s: %w", what, spec.Name, err)
	}
	return messages, nil
}

// withHome is for a command that changes a topic.
func withHome(ctx context.Context, spec Spec, work func(*pgx.Conn, outbox) error) error {
	return spec.Site.Home().With(ctx, func(conn *pgx.Conn) error {
		home, err := findOutbox(ctx, conn, spec.Name)
		if err != nil {
			return err
		}
		if err := home.requireHome(); err != nil {
			return err
		}
		if err := pg.Migrate(ctx, conn, component); err != nil {
			return err
		}
		if err := home.requireWriter(ctx, conn); err != nil {
			return err
		}
		return work(conn, home)
	})
}

func awaitAnswer(ctx context.Context, conn *pgx.Conn, spec Spec, home outbox, what action, q question) (int64, error) {
	waiting, fail := context.WithCancelCause(ctx)
	stopStandIn := task.Background(waiting, func(ctx context.Context) {
		fail(task.Guard(func() error { return own(ctx, spec, home, what) }))
	})
	defer stopStandIn()
	messages, err := what.Ask(waiting, conn, home.job(spec.Name), q, func(job.Wait) error { return nil })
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
		for _, what := range []action{actionClear, actionRetry, actionMove} {
			// One at a time, since the next one's asker may leave meanwhile.
			if pending := what.Pending(s.lease); len(pending) > 0 {
				task.Signal(requested)
				return s.answer(ctx, what, pending[0])
			}
		}
		return nil
	})
}

func (s *session) answer(ctx context.Context, what action, asked job.Asked[question, int64]) error {
	messages, failure := s.perform(ctx, what, asked.Question)
	if q := asked.Question; failure == nil && what == actionClear && !q.Dead && !q.Lost {
		if err := refuseAbsent(ctx, s.spec); err != nil {
			failure = fmt.Errorf("that is done for %d messages, but there may be more: %w", messages, err)
		}
	}
	if err := errors.Join(context.Cause(ctx), s.commit()); err != nil {
		return err // the next owner does it again
	}
	return asked.Answer(ctx, messages, failure)
}

func (s *session) perform(ctx context.Context, what action, q question) (int64, error) {
	if what == actionMove {
		return 0, s.confirmMove(q.Store)
	}
	var names []string
	s.catalog.with(func() { names = slices.Sorted(maps.Keys(s.catalog.subscriptions)) })
	names, err := q.subscriptions(names)
	if err != nil {
		return 0, err
	}
	if !q.Dead && !q.Lost { // the messages may still be in an outbox
		if err := s.catchUp(ctx); err != nil {
			return 0, err
		}
	}
	// Meanwhile no message may move to another ledger, and no ledger may reach the accounts or a tracker.
	s.journal.sealing.Lock()
	defer s.journal.sealing.Unlock()
	if q.Selection == (Selection{Subscription: q.Subscription}) {
		return s.clearAll(ctx, names)
	}
	picked, unread, err := s.pick(ctx, q.Selection, names)
	if err != nil {
		return 0, err
	}
	var messages int64
	if what == actionRetry {
		messages = s.retry(picked, names)
	} else {
		messages, err = s.clearSome(picked, q.Selection, names), s.collect(ctx)
	}
	if q.Selection == (Selection{Lost: true}) {
		err = errors.Join(err, s.giveUpSpares(ctx))
	}
	// An id is one message, so the damaged ledgers cannot have another.
	if err == nil && unread > 0 && (messages == 0 || q.Key != nil) {
		err = fmt.Errorf("that is done for %d messages, but %d damaged or missing ledgers may hold more; "+
			"put them back and run this again, or run %s", messages, unread, s.spec.command("clear", "--lost"))
	}
	return messages, err
}

// confirmMove has nothing to move: an owner puts the topic in its own file's store as it starts.
func (s *session) confirmMove(store string) error {
	if s.place.Location == store {
		return nil
	}
	if s.spec.Store != store {
		return errors.New("a node has started meanwhile, with another store in its file")
	}
	return fmt.Errorf("some ledgers are missing from %s; put them back, or run %s",
		s.place.address(s.spec), s.spec.command("clear", "--lost"))
}

// pick returns the messages of each ledger that have the id, the key or the damage that is asked for.
// It counts the ledgers that it could not look into.
func (s *session) pick(ctx context.Context, sel Selection, names []string) (picked map[ledger.ID]*roaring.Bitmap, unread int, err error) {
	var candidates []*ledgerRecord
	s.catalog.with(func() { candidates = s.catalog.candidates(sel, names) })
	picked = map[ledger.ID]*roaring.Bitmap{}
	for _, r := range candidates {
		all := roaring.New()
		all.AddRange(0, uint64(r.messages))
		if !sel.needsContents() && !sel.Lost {
			picked[r.ID] = all
			continue
		}
		l, err := s.shelf.Read(ctx, r.Ref)
		switch damaged := s.noteDamage(r.ID, err); {
		case damaged && sel.Lost:
			picked[r.ID] = all
		case damaged:
			unread++
		case err != nil:
			return nil, 0, err
		case !sel.Lost:
			picked[r.ID] = matching(l, sel.matches)
		}
	}
	return picked, unread, nil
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

func (s *session) clearSome(picked map[ledger.ID]*roaring.Bitmap, sel Selection, names []string) (cleared int64) {
	c := s.catalog
	c.with(func() {
		for id, indexes := range picked {
			for _, name := range names {
				book := c.subscriptions[name]
				n := book.discard(id, roaring.And(indexes, sel.within(book.accounts[id])))
				book.totals.Cleared += n
				cleared += n
			}
			c.retireIfSettled(id)
		}
	})
	for _, d := range s.deliverers {
		d.forgetRetries.Store(true)
	}
	return cleared
}

func (s *session) clearAll(ctx context.Context, names []string) (cleared int64, err error) {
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

func (s *session) retry(picked map[ledger.ID]*roaring.Bitmap, names []string) (revived int64) {
	for _, name := range names {
		var dead map[ledger.ID]*roaring.Bitmap
		s.catalog.with(func() { dead = s.catalog.subscriptions[name].revive(picked) })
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

// revive makes the picked dead letters pending, and returns them.
func (s *subscriber) revive(picked map[ledger.ID]*roaring.Bitmap) map[ledger.ID]*roaring.Bitmap {
	dead := map[ledger.ID]*roaring.Bitmap{}
	for id, indexes := range picked {
		a := s.accounts[id]
		if a == nil || !a.dead.Intersects(indexes) {
			continue
		}
		dead[id] = roaring.And(a.dead, indexes)
		s.open(id).pending.Or(dead[id])
		a.dead.AndNot(dead[id])
		a.revived = true
		a.forgetFailures(dead[id])
		s.changedFailures[id], s.restUntil = true, time.Time{} // their old attempts must not come back
	}
	return dead
}
