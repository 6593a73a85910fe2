package timers

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/RoaringBitmap/roaring/v2"

	"waybill/internal/bucket"
	"waybill/internal/ledger"
)

// catalog is the owner's copy of what the home database records about a topic.
// Each change leaves it consistent and marks what it touched, and a commit
// stores all that is marked in one transaction. If a commit fails, the copy is
// given up. So to act on a change, make it, commit, and only then act.
type catalog struct {
	mu            sync.Mutex
	steps         int // that have begun and not ended; a panic leaves one
	restoredEpoch int64
	next          ledger.ID
	positions     []byte // a note
	ledgers       map[ledger.ID]*ledgerRecord
	subscriptions map[string]*subscriber
	problems      map[string]string // by the part that has them
	garbage       []ledger.Ref      // out of the catalog, and still in the store

	changed        bool // restoredEpoch, next, positions or problems
	changedLedgers map[ledger.ID]bool
	unsubscribed   []string
}

// ledgerRecord describes a ledger. Only the last three fields change.
type ledgerRecord struct {
	ledger.Ref
	sealed   time.Time // retention counts from here
	messages int
	bytes    int64
	largest  int
	keyed    bool
	dues     []int64

	cancelled *roaring.Bitmap
	damage    string
	verified  time.Time // when this owner last read all of it; not stored
}

// dueSteps is how finely a record describes its due times.
const dueSteps = 8

func describe(l *ledger.Ledger, bytes int64, sealed time.Time) *ledgerRecord {
	r := &ledgerRecord{Ref: l.Ref, sealed: sealed, messages: len(l.Messages), bytes: bytes, cancelled: roaring.New(), verified: time.Now()}
	for _, m := range l.Messages {
		r.largest, r.keyed = max(r.largest, m.Size()), r.keyed || m.Key != nil
	}
	for step := range dueSteps + 1 {
		r.dues = append(r.dues, l.Messages[step*(r.messages-1)/dueSteps].Due)
	}
	return r
}

// subscriber is one subscription's share of the catalog.
type subscriber struct {
	name     string
	totals   totals
	accounts map[ledger.ID]*account // none of them settled

	changed         bool // totals
	changedAccounts map[ledger.ID]bool
	changedFailures map[ledger.ID]bool
	restUntil       time.Time // before which no failures are stored
}

// totals is what is stored about a subscription besides its accounts.
type totals struct {
	Counters

	FailedInARow int   `json:"failed_in_a_row"` // attempts since the last that succeeded
	OverdueSince int64 `json:"overdue_since"`   // when a message that is long overdue was due; 0 if there is none

	// No pending message of a ledger before FloorLedger is due before Floor,
	// unless its account is revived. A restart skips segments by it.
	Floor       int64     `json:"floor"`
	FloorLedger ledger.ID `json:"floor_ledger"`
}

func newSubscriber(name string) *subscriber {
	return &subscriber{name: name, accounts: map[ledger.ID]*account{}, changedAccounts: map[ledger.ID]bool{}, changedFailures: map[ledger.ID]bool{}}
}

// with runs a step that reads or changes the catalog. The methods below need it.
func (c *catalog) with(step func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.steps++
	step()
	c.steps--
}

// subscribe adds a subscription, which starts with whatever any other has pending.
func (c *catalog) subscribe(name string) {
	if c.subscriptions[name] != nil {
		return
	}
	s := newSubscriber(name)
	for _, other := range c.subscriptions {
		for id, a := range other.accounts {
			if !a.pending.IsEmpty() {
				s.open(id).pending.Or(a.pending)
			}
		}
	}
	s.changed, c.subscriptions[name] = true, s
}

// open returns an account that the caller is about to change.
func (s *subscriber) open(id ledger.ID) *account {
	if s.accounts[id] == nil {
		s.accounts[id] = newAccount()
	}
	s.changedAccounts[id] = true
	return s.accounts[id]
}

// close forgets an account, and returns how many messages it held.
func (s *subscriber) close(id ledger.ID) int64 {
	a := s.accounts[id]
	if a == nil {
		return 0
	}
	delete(s.accounts, id)
	s.changed, s.changedAccounts[id] = true, true
	return a.size()
}

// discard settles some of a ledger's messages, and returns how many of them were unsettled.
func (s *subscriber) discard(id ledger.ID, indexes *roaring.Bitmap) int64 {
	a := s.accounts[id]
	if a == nil || !a.pending.Intersects(indexes) && !a.dead.Intersects(indexes) {
		return 0
	}
	before := a.size()
	a.pending.AndNot(indexes)
	a.dead.AndNot(indexes)
	a.forgetFailures(indexes)
	s.changed, s.changedAccounts[id] = true, true
	if a.settled() {
		s.close(id)
	}
	return before - a.size()
}

// list records a ledger, with no accounts.
func (c *catalog) list(r *ledgerRecord) {
	c.ledgers[r.ID], c.changedLedgers[r.ID] = r, true
	c.next, c.changed = max(c.next, r.ID+1), true
}

// add records a ledger whose messages are all pending for everyone.
func (c *catalog) add(r *ledgerRecord) {
	c.list(r)
	for _, s := range c.subscriptions {
		s.open(r.ID).pending.AddRange(0, uint64(r.messages))
	}
}

// retireIfSettled takes a ledger out of the catalog if no account refers to it.
func (c *catalog) retireIfSettled(id ledger.ID) {
	for _, s := range c.subscriptions {
		if s.accounts[id] != nil {
			return
		}
	}
	if r := c.ledgers[id]; r != nil {
		delete(c.ledgers, id)
		c.changedLedgers[id], c.garbage = true, append(c.garbage, r.Ref)
	}
}

// retire takes a ledger out of the catalog. tally says where its unsettled messages are counted.
func (c *catalog) retire(id ledger.ID, tally func(*Counters, int64)) {
	for _, s := range c.subscriptions {
		tally(&s.totals.Counters, s.close(id))
	}
	c.retireIfSettled(id)
}

func (c *catalog) ids() []ledger.ID { return slices.Sorted(maps.Keys(c.ledgers)) }

// first is the first ledger that survives, which may be one that is yet to be written.
func (c *catalog) first() ledger.ID {
	first := c.next
	for id := range c.ledgers {
		first = min(first, id)
	}
	return first
}

// unsettled is the set of a ledger's messages that some subscription still needs.
func (c *catalog) unsettled(id ledger.ID) *roaring.Bitmap {
	needed := roaring.New()
	for _, s := range c.subscriptions {
		if a := s.accounts[id]; a != nil {
			needed.Or(a.pending)
			needed.Or(a.dead)
		}
	}
	return needed
}

// setDamage records what is wrong with a ledger, or "" for nothing. It reports whether that is news.
func (c *catalog) setDamage(id ledger.ID, damage string) bool {
	r := c.ledgers[id]
	if r == nil || (r.damage == "") == (damage == "") {
		return false
	}
	r.damage, c.changedLedgers[id] = damage, true
	for _, s := range c.subscriptions {
		if s.accounts[id] != nil {
			s.open(id).revived = true
		}
	}
	return true
}

// forTracker lists what a subscription's tracker must hold.
func (c *catalog) forTracker(s *subscriber) map[ledger.ID]bucket.Pending {
	pending := make(map[ledger.ID]bucket.Pending, len(s.accounts))
	for id, a := range s.accounts {
		p := bucket.Pending{Indexes: a.pending.Clone(), NotBefore: math.MinInt64}
		if id < s.totals.FloorLedger && !a.revived {
			p.NotBefore = s.totals.Floor
		}
		p.NotBefore = max(p.NotBefore, c.ledgers[id].dues[0])
		pending[id] = p
	}
	return pending
}

// setProblem records why a part of the topic is not working, or nil once it works. It reports whether that is news.
func (c *catalog) setProblem(part string, err error) bool {
	text := ""
	if err != nil {
		text = storable(fmt.Sprintf("%s: %v", part, err))
	}
	if c.problems[part] == text {
		return false
	}
	if c.problems[part], c.changed = text, true; err == nil {
		delete(c.problems, part)
	}
	return true
}
