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
)

// restore squares the catalog with the store, and opens the trackers.
//
// The store is ahead after a kill between writing a ledger and committing it,
// and when the home is a promoted standby that missed the last commits. Then
// ledgers that the catalog lacks may be the only copy of their messages, and
// ledgers that it lists may have been deleted on purpose.
func (s *session) restore(ctx context.Context) error {
	if err := s.claimPlace(ctx); err != nil {
		return err
	}
	s.shelf = ledger.NewShelf(s.store, s.place.ledgers())
	c := s.catalog
	c.with(func() {
		for _, sub := range s.spec.Subscriptions {
			c.subscribe(sub.Name)
		}
		c.settleCancelled()
	})
	stored, err := s.shelf.List(ctx)
	if err != nil {
		return err
	}
	roll, err := s.readRoll(ctx)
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

// readRoll starts a new roll if there is none to go by.
func (s *session) readRoll(ctx context.Context) (ledger.Roll, error) {
	roll, err := s.shelf.ReadRoll(ctx)
	if errors.Is(err, ledger.ErrDamaged) {
		slog.Warn("ignoring a damaged roll of ledgers", "topic", s.spec.Name, "cause", err)
	} else if !errors.Is(err, blob.ErrNotFound) {
		return roll, err
	}
	return ledger.Roll{}, s.shelf.WriteRoll(ctx, ledger.Roll{})
}

// readUnlisted returns the ledgers that the catalog never heard of, and the latest positions in them.
func (s *session) readUnlisted(ctx context.Context, stored map[ledger.Ref]int64, roll ledger.Roll) (adopted []*ledgerRecord, positions []byte, err error) {
	var gap bool // later positions would count the rows of a damaged ledger as taken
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
			slog.Error("passing over a damaged ledger that the catalog never listed, "+
				"which loses nothing unless the home database has lost commits", "topic", s.spec.Name, "cause", err)
			gap = true
			continue
		}
		if err != nil {
			return nil, nil, err
		}
		n, err := decodeNote(l.Note)
		if err != nil {
			return nil, nil, err
		}
		switch {
		case len(n.Replaces) == 0 && !gap:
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
			c.setDamage(id, storable(fmt.Sprintf("ledger %s%s: damaged: %s has %d of its %d bytes",
				s.place.ledgers(), r.Ref, s.place.address(s.spec), size, r.bytes)))
			slog.Error("a ledger is damaged; its messages wait until it is restored", "topic", s.spec.Name, "cause", r.damage)
		}
	}
	for ref := range stored {
		if r := c.ledgers[ref.ID]; ref.Epoch < s.lease.Epoch() && (r == nil || r.Ref != ref) {
			c.next, c.garbage = max(c.next, ref.ID+1), append(c.garbage, ref) // a snapshot may name it, so its number is spent
		}
	}
}
