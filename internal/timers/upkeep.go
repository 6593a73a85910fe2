package timers

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"waybill/internal/ledger"
	"waybill/internal/pg"
)

const (
	upkeepEvery = 500 * time.Millisecond

	// One ledger is read for each scrubEvery, until all have been read within scrubAge.
	scrubEvery = time.Second
	scrubAge   = 24 * time.Hour
)

// keepCollecting applies retention, and deletes the ledgers that have left the catalog.
func (s *session) keepCollecting(ctx context.Context) error {
	return every(ctx, upkeepEvery, func() error {
		s.catalog.with(s.expire)
		s.report(ctx, "deleting ledgers", s.collect(ctx))
		return nil
	})
}

func (s *session) expire() {
	if s.spec.Retention == 0 {
		return
	}
	var expired int64
	for id, r := range s.catalog.ledgers {
		if time.Since(r.sealed) > s.spec.Retention {
			s.catalog.retire(id, func(c *Counters, n int64) { c.Expired, expired = c.Expired+n, expired+n })
		}
	}
	if expired > 0 {
		slog.Warn("retention discarded messages that were not delivered", "topic", s.spec.Name, "expired", expired)
	}
}

// collect deletes ledgers once both the catalog and the roll say that they are retired.
func (s *session) collect(ctx context.Context) error {
	s.collecting.Lock()
	defer s.collecting.Unlock()
	c := s.catalog
	var garbage []ledger.Ref
	var roll ledger.Roll
	c.with(func() {
		if garbage, c.garbage = c.garbage, nil; len(garbage) > 0 {
			roll = ledger.Roll{Next: c.next, Live: c.ids()}
		}
	})
	if len(garbage) == 0 {
		return nil
	}
	err := s.commit()
	if err == nil {
		err = s.shelf.WriteRoll(ctx, roll)
	}
	for err == nil && len(garbage) > 0 {
		if err = s.shelf.Delete(ctx, garbage[0]); err == nil {
			garbage = garbage[1:]
		}
	}
	c.with(func() { c.garbage = append(c.garbage, garbage...) })
	return err
}

// keepScrubbing finds damage before its messages are due, and notices when a damaged ledger is restored.
func (s *session) keepScrubbing(ctx context.Context) error {
	for {
		var restored bool
		var err error
		for _, r := range s.toScrub() {
			healed, failure := s.scrub(ctx, r)
			restored, err = restored || healed, errors.Join(err, failure)
		}
		if s.report(ctx, "checking ledgers", err); restored {
			slog.Info("a damaged ledger is whole again", "topic", s.spec.Name)
			return errReload // gives its messages back to the trackers
		}
		if err := pg.Sleep(ctx, scrubEvery); err != nil {
			return err
		}
	}
}

// toScrub picks the longest unread of the sound ledgers, and a few of the damaged.
func (s *session) toScrub() (picked []*ledgerRecord) {
	s.catalog.with(func() {
		var stalest *ledgerRecord
		for _, r := range s.catalog.ledgers { // in random order, so each damaged one has its turn
			switch {
			case r.damage != "" && len(picked) < 8:
				picked = append(picked, r)
			case time.Since(r.verified) > scrubAge && (stalest == nil || r.verified.Before(stalest.verified)):
				stalest = r
			}
		}
		if stalest != nil {
			picked = append(picked, stalest)
		}
	})
	return picked
}

func (s *session) scrub(ctx context.Context, r *ledgerRecord) (restored bool, err error) {
	var damaged bool
	s.catalog.with(func() { damaged = r.damage != "" })
	if damaged && s.place.Former != "" {
		former, name := place{Prefix: s.place.Former}, r.String()
		if err := copyObject(ctx, s.store, former.ledgers()+name, s.store, s.place.ledgers()+name); err != nil {
			return false, err
		}
	}
	if _, err = s.shelf.Read(ctx, r.Ref); err != nil && !s.noteDamage(r.ID, err) {
		return false, err
	}
	s.catalog.with(func() {
		r.verified = time.Now()
		restored = err == nil && s.catalog.setDamage(r.ID, "")
	})
	return restored, nil
}
