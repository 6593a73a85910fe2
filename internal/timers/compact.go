package timers

import (
	"bytes"
	"context"
	"encoding/json"
	"math/bits"
	"slices"
	"time"

	"github.com/RoaringBitmap/roaring/v2"

	"waybill/internal/bucket"
	"waybill/internal/ledger"
	"waybill/internal/pg"
)

const (
	// A ledger is pinned when at most one in pinnedRatio of its messages is left, and they are dead or distant.
	pinnedRatio = 4
	distant     = 30 * time.Second

	// A trickle of messages makes many small ledgers. Joining smallCrowd of
	// like size at a time rewrites each message only a few times.
	smallCrowd    = 32
	smallMessages = maxLedgerMessages / 5
	smallBytes    = maxLedgerBytes / 16

	// A fold reads every keyed ledger, so it is followed by a rest this many times as long.
	foldRest = 15
)

// compactor keeps what a topic stores in proportion to the messages that are pending.
type compactor struct{ s *session }

// run folds cancels and compacts ledgers. They take turns, so that
// no message moves past a fold.
func (k compactor) run(ctx context.Context) error {
	var nextFold time.Time
	return every(ctx, 2*upkeepEvery, func() error {
		if began := time.Now(); began.After(nextFold) {
			k.s.report(ctx, "folding cancels", k.foldCancels(ctx))
			nextFold = time.Now().Add(foldRest * time.Since(began))
		}
		k.s.report(ctx, "compacting ledgers", k.compact(ctx))
		return nil
	})
}

// moved is a message on its way to a new ledger.
type moved struct {
	ledger.Message
	from  *ledgerRecord
	index uint32
	shard int64 // that it was sent on
}

// compact rewrites the unsettled messages of pinned and small ledgers forward, so that those can be deleted.
func (k compactor) compact(ctx context.Context) error {
	var candidates []*ledgerRecord
	k.s.catalog.with(func() { candidates = k.s.catalog.worthCompacting(k.s.clock.now()) })
	for len(candidates) > 0 {
		messages, used, err := k.gather(ctx, candidates)
		if err == nil && len(messages) > 0 {
			err = k.forward(ctx, messages)
		}
		if err != nil {
			return err
		}
		candidates = candidates[used:]
	}
	return nil
}

func (c *catalog) worthCompacting(now int64) (candidates []*ledgerRecord) {
	bySize := map[int][]*ledgerRecord{}
	for _, r := range c.ledgers {
		var most int64
		var pending, lent bool
		for _, s := range c.subscriptions {
			if a := s.accounts[r.ID]; a != nil {
				most, pending, lent = max(most, a.size()), pending || !a.pending.IsEmpty(), lent || a.lent > 0
			}
		}
		few := func(n int64) bool { return n*pinnedRatio <= int64(r.messages) }
		switch soon := pending && r.dues[dueSteps] < now+distant.Microseconds(); {
		case lent || r.damage != "":
		case !soon && few(most) && few(count(c.unsettled(r.ID))):
			candidates = append(candidates, r)
		case soon && r.dues[dueSteps] > now-distant.Microseconds(): // about to be settled, unless a sink is behind
		case r.messages < smallMessages && r.bytes < smallBytes && r.messages*r.largest < maxLedgerBytes/4:
			class := bits.Len(uint(r.messages)) / 4
			bySize[class] = append(bySize[class], r)
		}
	}
	for _, crowd := range bySize {
		if len(crowd) >= smallCrowd {
			candidates = append(candidates, crowd...)
		}
	}
	slices.SortFunc(candidates, func(a, b *ledgerRecord) int { return a.sealed.Compare(b.sealed) })
	return candidates
}

// gather reads the unsettled messages of as many candidates as fill a ledger, and says how many it used.
func (k compactor) gather(ctx context.Context, candidates []*ledgerRecord) (messages []moved, used int, err error) {
	size := 0
	for _, r := range candidates {
		// The new ledger expires with its youngest message, so the oldest must not be much older.
		apart := k.s.spec.Retention > 0 && r.sealed.Sub(candidates[0].sealed) > k.s.spec.Retention/20
		if apart || len(messages) >= maxLedgerMessages/2 || size >= maxLedgerBytes/2 {
			break
		}
		used++
		l, err := k.s.shelf.Read(ctx, r.Ref)
		if k.s.noteDamage(r.ID, err) {
			continue
		} else if err != nil {
			return nil, 0, err
		}
		n, err := decodeNote(l.Note)
		if err != nil {
			return nil, 0, err
		}
		var unsettled *roaring.Bitmap
		k.s.catalog.with(func() { unsettled = k.s.catalog.unsettled(r.ID) })
		for index := range roaring.Values(unsettled) {
			m := l.Messages[index]
			m.Key, m.Payload = bytes.Clone(m.Key), bytes.Clone(m.Payload) // lets the rest of the block go
			messages, size = append(messages, moved{m, r, index, n.shardOf(m.ID)}), size+m.Size()
		}
	}
	slices.SortStableFunc(messages, func(a, b moved) int { return a.Compare(b.Message) })
	return messages, used, nil
}

// forward writes messages to a new ledger, and moves their accounts there.
func (k compactor) forward(ctx context.Context, messages []moved) (err error) {
	k.s.journal.sealing.Lock()
	defer k.s.journal.sealing.Unlock()
	l := &ledger.Ledger{Ref: k.s.journal.nextRef()}
	var sources []ledger.ID
	var sealed time.Time
	for _, m := range messages {
		if l.Messages, sources = append(l.Messages, m.Message), append(sources, m.from.ID); m.from.sealed.After(sealed) {
			sealed = m.from.sealed
		}
	}
	slices.Sort(sources)
	sources = slices.Compact(sources)
	n := note{Version: noteVersion, Replaces: sources, From: rowSet{}}
	for _, m := range messages {
		if m.shard != 0 {
			n.From.add(m.shard, m.ID)
		}
	}
	k.s.catalog.with(func() {
		for i, m := range messages {
			if m.from.cancelled.Contains(m.index) {
				n.Cancelled = append(n.Cancelled, uint32(i))
			}
		}
	})
	if l.Note, err = json.Marshal(n); err != nil {
		return err
	}
	size, err := k.s.shelf.Write(ctx, l)
	if err != nil || !k.swap(ctx, l, describe(l, size, sealed), sources, messages) {
		k.s.catalog.with(func() {
			c := k.s.catalog
			c.next, c.changed, c.garbage = l.ID+1, true, append(c.garbage, l.Ref)
		})
	}
	return err
}

// swap puts a new ledger in place of its sources, unless one of their messages
// is being delivered: that would be delivered twice, or out of its order.
func (k compactor) swap(ctx context.Context, l *ledger.Ledger, r *ledgerRecord, sources []ledger.ID, messages []moved) (swapped bool) {
	// Queueing for the lock would make one subscription wait for another's storage.
	for attempt := 0; !k.s.moving.TryLock(); attempt++ {
		if attempt == 50 || pg.Sleep(ctx, time.Millisecond) != nil {
			return false
		}
	}
	defer k.s.moving.Unlock()
	c, entries := k.s.catalog, l.Entries()
	pending := make([][]bucket.Entry, len(k.s.deliverers))
	c.with(func() {
		if swapped = !slices.ContainsFunc(sources, c.busy); !swapped {
			return
		}
		c.move(r, sources, messages)
		for i, d := range k.s.deliverers {
			pending[i] = slices.DeleteFunc(slices.Clone(entries), func(e bucket.Entry) bool { return !d.book.owes(e) })
		}
	})
	for i, d := range k.s.deliverers {
		if swapped {
			d.add(l.ID, pending[i])
		}
	}
	return swapped
}

// busy reports that a ledger cannot be replaced now: it is gone, or a message of it is lent.
func (c *catalog) busy(id ledger.ID) bool {
	for _, s := range c.subscriptions {
		if a := s.accounts[id]; a != nil && a.lent > 0 {
			return true
		}
	}
	return c.ledgers[id] == nil
}

func (c *catalog) move(r *ledgerRecord, sources []ledger.ID, messages []moved) {
	c.list(r)
	for i, m := range messages {
		index := uint32(i)
		if m.from.cancelled.Contains(m.index) {
			r.cancelled.Add(index)
		}
		for _, s := range c.subscriptions {
			old := s.accounts[m.from.ID]
			if old == nil {
				continue
			}
			switch {
			case old.dead.Contains(m.index):
				s.open(r.ID).dead.Add(index)
			case old.pending.Contains(m.index):
				s.open(r.ID).pending.Add(index)
			}
			if f, failed := old.failures[m.index]; failed {
				s.accounts[r.ID].failures[index], s.changedFailures[r.ID], s.restUntil = f, true, time.Time{}
			}
		}
	}
	for _, id := range sources {
		c.retire(id, func(*Counters, int64) {})
	}
	c.retireIfSettled(r.ID) // a command may have discarded them all meanwhile
}
