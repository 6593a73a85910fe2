package timers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"waybill/internal/blob"
	"waybill/internal/ledger"
	"waybill/internal/pg"
)

// restore squares the catalog with the store, and opens the trackers.
//
// The store is ahead after a kill between writing a ledger and committing it,
// and when the home is a promoted standby that missed the last commits. Then
// ledgers that the catalog lacks may be the only copy of their messages, and
// ledgers that it lists may have been deleted on purpose.
func (s *session) restore(ctx context.Context) error {
	if err := s.claimPrefix(ctx); err != nil {
		return err
	}
	s.shelf = ledger.NewShelf(s.store, s.home.prefix(s.spec.Name)+"ledgers/")
	c := s.catalog
	c.with(func() {
		for _, sub := range s.spec.Subscriptions {
			c.subscribe(sub.Name)
		}
	})
	stored, err := s.shelf.List(ctx)
	if err != nil {
		return err
	}
	roll, err := s.readRoll(ctx, len(stored))
	if err != nil {
		return err
	}
	adopted, positions, err := s.readUnlisted(ctx, stored, roll)
	if err != nil {
		return err
	}
	c.with(func() {
		for _, r := range adopted {
			c.add(r)
		}
		if positions != nil {
			c.positions = positions
		}
		s.square(stored, roll)
	})
	if err := s.commit(); err != nil {
		return err
	}
	if err := s.shelf.Tidy(); err != nil {
		return err
	}
	if s.journal, err = newJournal(s); err != nil {
		return err
	}
	for _, sub := range s.spec.Subscriptions {
		d, err := newDeliverer(ctx, s, sub.withDefaults())
		if err != nil {
			return fmt.Errorf("subscription %s: %w", sub.Name, err)
		}
		s.deliverers = append(s.deliverers, d)
	}
	return nil
}

// readRoll also refuses a store that is not the one which holds the ledgers.
func (s *session) readRoll(ctx context.Context, stored int) (ledger.Roll, error) {
	roll, err := s.shelf.ReadRoll(ctx)
	if errors.Is(err, ledger.ErrDamaged) {
		slog.Warn("ignoring a damaged roll of ledgers", "topic", s.spec.Name, "cause", err)
		return ledger.Roll{}, s.shelf.WriteRoll(ctx, ledger.Roll{})
	}
	if !errors.Is(err, blob.ErrNotFound) {
		return roll, err
	}
	if stored == 0 {
		if err := s.refuseEmptyStore(); err != nil {
			return roll, err
		}
	}
	return roll, s.shelf.WriteRoll(ctx, roll)
}

// refuseEmptyStore is for a store that has nothing of the topic's.
func (s *session) refuseEmptyStore() error {
	listed := len(s.catalog.ledgers)
	if listed == 0 || s.errand == actionClear {
		return nil
	}
	return &pg.UserError{
		What: fmt.Sprintf("its %d ledgers are missing from %s", listed, s.spec.Store),
		Next: "use the store or data_dir that holds them, which all nodes must share; if they are lost, run " + s.spec.command("clear"),
	}
}

// readUnlisted returns the ledgers that the catalog never heard of, and the latest positions in them.
func (s *session) readUnlisted(ctx context.Context, stored map[ledger.Ref]int64, roll ledger.Roll) (adopted []*ledgerRecord, positions []byte, err error) {
	latest := map[ledger.ID]ledger.Ref{}
	for ref := range stored {
		// A lower epoch is a deposed owner's, whose commit was refused.
		if ref.ID >= s.catalog.next && ref.Epoch >= max(s.catalog.restoredEpoch, latest[ref.ID].Epoch) && !roll.Retired(ref.ID) {
			latest[ref.ID] = ref
		}
	}
	for _, ref := range slices.SortedFunc(maps.Values(latest), func(a, b ledger.Ref) int { return cmp.Compare(a.ID, b.ID) }) {
		l, err := s.shelf.Read(ctx, ref)
		if errors.Is(err, ledger.ErrDamaged) {
			err = &pg.UserError{What: "cannot adopt a ledger", Next: "restore it; or delete it, which loses nothing unless the home database has lost commits", Err: err}
		}
		if err != nil {
			return nil, nil, err
		}
		n, err := decodeNote(l.Note)
		if err != nil {
			return nil, nil, err
		}
		switch {
		case len(n.Replaces) == 0:
			positions = l.Note
		case slices.ContainsFunc(n.Replaces, func(id ledger.ID) bool { return !roll.Retired(id) }):
			continue // a compaction whose inputs are still there
		}
		r := describe(l, stored[ref], time.Now())
		r.cancelled.AddMany(n.Cancelled)
		adopted = append(adopted, r)
	}
	return adopted, positions, nil
}

// square drops from the catalog what the store retired, flags what it lacks, and lists what it need not keep.
func (s *session) square(stored map[ledger.Ref]int64, roll ledger.Roll) {
	c := s.catalog
	c.restoredEpoch, c.next, c.changed = s.lease.Epoch(), max(c.next, roll.Next), true
	for id, r := range c.ledgers {
		if size, found := stored[r.Ref]; roll.Retired(id) {
			slog.Warn("the home database has lost the commits that settled a ledger; its totals miss them", "topic", s.spec.Name, "ledger", id)
			c.retire(id, func(*Counters, int64) {})
		} else if !found || size != r.bytes {
			c.setDamage(id, fmt.Sprintf("ledger %s: damaged: the store has %d of its %d bytes", r.Ref, size, r.bytes))
			slog.Error("a ledger is damaged; its messages wait until it is restored", "topic", s.spec.Name, "cause", r.damage)
		}
	}
	for ref := range stored {
		if r := c.ledgers[ref.ID]; ref.Epoch < s.lease.Epoch() && (r == nil || r.Ref != ref) {
			c.next, c.garbage = max(c.next, ref.ID+1), append(c.garbage, ref) // a snapshot may name it, so its number is spent
		}
	}
}
