// Package ledger stores a topic's messages as immutable, compressed objects.
//
// A ledger holds its messages in the order of delivery, in small blocks, so
// delivery reads each ledger from front to back, a block at a time. A separate
// section has only the due times, which is all that a tracker needs.
//
// Invariant: Write returns only after it has read the object back, and a read
// returns what was written or an error, never fewer messages.
package ledger

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"waybill/internal/bucket"
	"waybill/internal/bucket/frame"
)

// ID numbers a topic's ledgers, from 1 upwards.
type ID = bucket.LedgerID

// ErrDamaged reports a ledger that is missing, or not as it was written.
var ErrDamaged = frame.ErrDamaged

// Ref names a ledger's object. The epoch of the owner that wrote it keeps a
// deposed owner from overwriting its successor's ledger of the same number.
type Ref struct {
	ID    ID
	Epoch int64
}

const suffix = ".ledger"

// String is the object's name. Names sort by ID, then by epoch.
func (r Ref) String() string { return fmt.Sprintf("%012d-%016x%s", r.ID, r.Epoch, suffix) }

func parseRef(name string) (Ref, bool) {
	number, epoch, _ := strings.Cut(strings.TrimSuffix(name, suffix), "-")
	id, errID := strconv.ParseUint(number, 10, 63)
	e, errEpoch := strconv.ParseInt(epoch, 16, 64)
	ref := Ref{ID(id), e}
	return ref, errID == nil && errEpoch == nil && ref.String() == name
}

// Message is one call of waybill.send. Times are microseconds since 1970.
type Message struct {
	ID      int64
	Due     int64
	Sent    int64
	Origin  ID     // the ledger that first held it
	Key     []byte // nil if it has none
	Payload []byte
}

// Size estimates the memory that the message holds.
func (m Message) Size() int { return 80 + len(m.Key) + len(m.Payload) }

// Compare orders messages for a ledger. A stable sort keeps equals in commit order.
func (m Message) Compare(other Message) int {
	return cmp.Or(cmp.Compare(m.Due, other.Due), cmp.Compare(m.Origin, other.Origin))
}

// Ledger is the whole of one object.
type Ledger struct {
	Ref
	Messages []Message // sorted by Compare
	Note     []byte    // the writer's own
}

// Entries indexes the messages for a tracker.
func (l *Ledger) Entries() []bucket.Entry {
	entries := make([]bucket.Entry, len(l.Messages))
	for i, m := range l.Messages {
		entries[i] = bucket.Entry{Due: m.Due, Origin: m.Origin, Ledger: l.ID, Index: uint32(i)}
	}
	return entries
}

func (l *Ledger) check() error {
	if !slices.IsSortedFunc(l.Messages, Message.Compare) {
		return fmt.Errorf("the messages of ledger %d are not in order", l.ID)
	}
	return nil
}
