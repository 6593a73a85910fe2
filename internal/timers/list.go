package timers

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/jackc/pgx/v5"

	"waybill/internal/ledger"
)

// Selection picks some of a topic's messages. The zero value picks all.
type Selection struct {
	Subscription string  `json:"subscription,omitempty"`
	ID           *int64  `json:"id,omitempty"`
	Key          *string `json:"key,omitempty"`
	Dead         bool    `json:"dead,omitempty"` // only dead letters
	Lost         bool    `json:"lost,omitempty"` // only those whose ledger is damaged or missing
}

// needsContents reports that only a message itself can say whether it is picked.
func (sel Selection) needsContents() bool { return sel.ID != nil || sel.Key != nil }

func (sel Selection) matches(m ledger.Message) bool {
	return (sel.ID == nil || m.ID == *sel.ID) && (sel.Key == nil || m.Key != nil && string(m.Key) == *sel.Key)
}

// within returns a new set of those of an account's messages that may be picked. The account may be nil.
func (sel Selection) within(a *account) *roaring.Bitmap {
	switch {
	case a == nil:
		return roaring.New()
	case sel.Dead:
		return a.dead.Clone()
	}
	return roaring.Or(a.pending, a.dead)
}

// subscriptions returns the picked ones of some names.
func (sel Selection) subscriptions(names []string) ([]string, error) {
	switch {
	case sel.Subscription == "":
		return names, nil
	case slices.Contains(names, sel.Subscription):
		return []string{sel.Subscription}, nil
	}
	return nil, fmt.Errorf("it has no subscription %q; it has %q", sel.Subscription, names)
}

// candidates lists the ledgers in which some subscriptions may have picked messages.
func (c *catalog) candidates(sel Selection, names []string) (found []*ledgerRecord) {
	for _, id := range c.ids() {
		r := c.ledgers[id]
		holds := func(name string) bool { return !sel.within(c.subscriptions[name].accounts[id]).IsEmpty() }
		if (sel.Key == nil || r.keyed) && slices.ContainsFunc(names, holds) {
			found = append(found, r)
		}
	}
	return found
}

// matching is the set of a ledger's messages that pass a test.
func matching(l *ledger.Ledger, test func(ledger.Message) bool) *roaring.Bitmap {
	set := roaring.New()
	for i, m := range l.Messages {
		if test(m) {
			set.AddInt(i)
		}
	}
	return set
}

// MessageState is what a subscription will do about a message.
type MessageState string

// The states of a message that is not settled.
const (
	Pending MessageState = "pending"
	Dead    MessageState = "dead"
)

// Message is a message as one subscription has it.
type Message struct {
	Topic        string          `json:"topic"`
	Subscription string          `json:"subscription"`
	ID           int64           `json:"id"`
	Key          *string         `json:"key"`
	Due          time.Time       `json:"due"`
	State        MessageState    `json:"state"`
	Attempts     int             `json:"attempts"` // that have failed
	Error        *string         `json:"error"`    // of the last of them
	Payload      json.RawMessage `json:"payload"`

	shard int // whose outbox has the payload, while that is nil
}

func (m Message) compare(other Message) int {
	return cmp.Or(m.Due.Compare(other.Due), cmp.Compare(m.ID, other.ID), cmp.Compare(m.Subscription, other.Subscription))
}

// Listing is the result of List.
type Listing struct {
	Messages []Message `json:"messages"`
	More     bool      `json:"more"`             // the limit left some out
	Unread   []string  `json:"unread,omitempty"` // ledgers and shards whose messages are left out, and why
}

// errMovedOn reports that a row left the outbox while it was being listed.
var errMovedOn = errors.New("its messages are moving too fast to be listed; try again")

// List returns the picked messages that are due first, whether or not a node is running. It changes nothing.
func List(ctx context.Context, spec Spec, sel Selection, limit int) (Listing, error) {
	spec = spec.withDefaults().AtWriter(ctx)
	for attempt := 0; ; attempt++ {
		l := &lister{survey: survey{spec: spec, key: sel.Key}, sel: sel, wanted: limit + 1, found: []Message{}, latest: math.MaxInt64}
		err := l.take(ctx, statusPatience, func(home *pgx.Conn) error { return l.list(ctx, home) })
		if errors.Is(err, errMovedOn) && attempt < 5 {
			continue
		}
		if errors.Is(err, ErrNotSetUp) {
			err = fmt.Errorf("%w; run %s", err, spec.command("setup"))
		}
		if err != nil {
			return Listing{}, fmt.Errorf("list topic %s: %w", spec.Name, err)
		}
		return Listing{Messages: l.found[:min(len(l.found), limit)], More: len(l.found) > limit, Unread: l.unread}, nil
	}
}

// lister keeps the earliest messages that it has met. A ledger is in order, so it reads little more than each one's start.
type lister struct {
	survey
	sel    Selection
	wanted int
	found  []Message
	latest int64 // nothing that is due after this can be among the wanted
}

func (l *lister) list(ctx context.Context, home *pgx.Conn) error {
	c := l.catalog
	for _, sub := range l.spec.Subscriptions {
		c.subscribe(sub.Name)
	}
	names, err := l.sel.subscriptions(slices.Sorted(maps.Keys(c.subscriptions)))
	if err != nil {
		return err
	}
	if l.shards[0].migrated {
		if err := c.loadCauses(ctx, home, l.shards[0].number); err != nil {
			return err
		}
	}
	if !l.sel.Dead {
		l.addWaiting(names)
	}
	candidates := c.candidates(l.sel, names)
	slices.SortStableFunc(candidates, func(a, b *ledgerRecord) int { return cmp.Compare(a.dues[0], b.dues[0]) })
	for _, r := range candidates {
		if r.dues[0] > l.latest {
			break
		}
		if err := l.addLedger(ctx, r, names); isDamage(err) {
			l.unread = append(l.unread, err.Error())
		} else if err != nil {
			return err
		}
	}
	l.trim()
	return l.readPayloads(ctx, home)
}

func (l *lister) addWaiting(names []string) {
	for i, s := range l.shards {
		for _, row := range s.waiting {
			if !l.sel.matches(row.Message) {
				continue
			}
			for _, name := range names {
				l.add(row.Message, Message{Subscription: name, State: Pending, shard: i})
			}
		}
	}
}

func (l *lister) addLedger(ctx context.Context, r *ledgerRecord, names []string) error {
	read := func(index uint32) (ledger.Message, error) { return l.shelf.Message(ctx, r.Ref, index) }
	var matched *roaring.Bitmap
	if l.sel.needsContents() {
		whole, err := l.shelf.Read(ctx, r.Ref)
		if err != nil {
			return err
		}
		matched = matching(whole, l.sel.matches)
		read = func(index uint32) (ledger.Message, error) { return whole.Messages[index], nil }
	}
	for _, name := range names {
		a := l.catalog.subscriptions[name].accounts[r.ID]
		picked := l.sel.within(a)
		if matched != nil {
			picked.And(matched)
		}
		added := 0
		for index := range roaring.Values(picked) {
			m, err := read(index)
			if err != nil {
				return err
			}
			if m.Due > l.latest || added == l.wanted {
				break
			}
			if l.add(m, a.describe(name, index)) {
				added++
			}
		}
	}
	return nil
}

func (a *account) describe(subscription string, index uint32) Message {
	f := a.failures[index]
	m := Message{Subscription: subscription, State: Pending, Attempts: f.attempts}
	if a.dead.Contains(index) {
		m.State = Dead
	}
	if f.cause != "" {
		m.Error = &f.cause
	}
	return m
}

// add completes an entry with its message, and reports false if that is cancelled or too late.
func (l *lister) add(m ledger.Message, entry Message) bool {
	if m.Due > l.latest || l.cancels.covers(m) {
		return false
	}
	entry.Topic, entry.ID, entry.Due, entry.Payload = l.spec.Name, m.ID, time.UnixMicro(m.Due).UTC(), slices.Clone(m.Payload)
	if m.Key != nil {
		entry.Key = new(string(m.Key))
	}
	l.found = append(l.found, entry)
	if len(l.found)/2 >= l.wanted || len(l.found) == l.wanted {
		l.trim()
	}
	return true
}

func (l *lister) trim() {
	slices.SortFunc(l.found, Message.compare)
	if len(l.found) >= l.wanted {
		l.found = l.found[:l.wanted]
		l.latest = l.found[l.wanted-1].Due.UnixMicro()
	}
}

// readPayloads completes the messages that are in an outbox.
func (l *lister) readPayloads(ctx context.Context, home *pgx.Conn) error {
	waiting := map[int]map[int64][]*Message{} // by shard and id
	for i := range l.found {
		if m := &l.found[i]; m.Payload == nil {
			if waiting[m.shard] == nil {
				waiting[m.shard] = map[int64][]*Message{}
			}
			waiting[m.shard][m.ID] = append(waiting[m.shard][m.ID], m)
		}
	}
	for shard, byID := range waiting {
		with := lender(l.spec.Site.Shards[shard].With)
		if shard == 0 {
			with = only(home)
		}
		err := with(ctx, func(conn *pgx.Conn) error {
			var id int64
			var payload string
			rows, _ := conn.Query(ctx, "SELECT id, payload FROM "+l.shards[shard].outbox.rows()+" AND id = ANY ($1)",
				slices.Collect(maps.Keys(byID))) // ForEachRow reports the error
			_, err := pgx.ForEachRow(rows, []any{&id, &payload}, func() error {
				for _, m := range byID[id] {
					m.Payload = json.RawMessage(payload)
				}
				delete(byID, id)
				return nil
			})
			return err
		})
		if err != nil {
			return err
		}
		if len(byID) > 0 {
			return errMovedOn
		}
	}
	return nil
}
