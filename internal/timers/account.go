package timers

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"

	"github.com/RoaringBitmap/roaring/v2"

	"waybill/internal/bucket/frame"
)

const (
	accountVersion = 1
	causesVersion  = 1
)

// account is what one subscription has yet to settle in one ledger. Its sets hold indexes into the ledger.
type account struct {
	pending  *roaring.Bitmap
	dead     *roaring.Bitmap
	failures map[uint32]failure // of pending messages and dead letters

	// revived is set once a message has come back to pending after the tracker
	// yielded it, so that it may be due before the subscription's floor.
	revived bool

	lent int // how many the deliverer is working on; not stored
}

// failure is a message's failed attempts so far.
type failure struct {
	attempts int
	retryAt  int64  // microseconds since 1970
	cause    string // the last one's error
}

func newAccount() *account {
	return &account{pending: roaring.New(), dead: roaring.New(), failures: map[uint32]failure{}}
}

func (a *account) settled() bool { return a.pending.IsEmpty() && a.dead.IsEmpty() }

func (a *account) size() int64 { return count(a.pending) + count(a.dead) }

func count(set *roaring.Bitmap) int64 { return int64(set.GetCardinality()) }

func (a *account) encode() []byte {
	data := []byte{accountVersion, 0}
	if a.revived {
		data[1] = 1
	}
	return frame.AppendSet(frame.AppendSet(data, a.pending), a.dead)
}

func (a *account) encodeFailures() []byte {
	data := frame.AppendUints(nil, uint64(len(a.failures)))
	for _, index := range slices.Sorted(maps.Keys(a.failures)) {
		f := a.failures[index]
		data = binary.AppendVarint(frame.AppendUints(data, uint64(index), uint64(f.attempts)), f.retryAt)
	}
	return data
}

// decodeAccount takes failures that may be nil, or older than messages.
func decodeAccount(messages, failures []byte) (*account, error) {
	d := frame.NewDecoder(messages)
	if version := d.Uint(); version != accountVersion {
		return nil, fmt.Errorf("it has version %d, and this program knows %d", version, accountVersion)
	}
	a := &account{revived: d.Uint() != 0, pending: d.Set(), dead: d.Set(), failures: map[uint32]failure{}}
	if err := d.Close(); err != nil || failures == nil {
		return a, err
	}
	d = frame.NewDecoder(failures)
	for range d.Count() {
		if index, f := uint32(d.Uint()), (failure{attempts: int(d.Uint()), retryAt: d.Int()}); a.pending.Contains(index) || a.dead.Contains(index) {
			a.failures[index] = f
		}
	}
	return a, d.Close()
}

func (a *account) forgetFailures(indexes *roaring.Bitmap) {
	maps.DeleteFunc(a.failures, func(index uint32, _ failure) bool { return indexes.Contains(index) })
}

// retrying counts the pending messages that have failed.
func (a *account) retrying() (n int64) {
	for index := range a.failures {
		if a.pending.Contains(index) {
			n++
		}
	}
	return n
}

// encodeCauses writes each error once, with the set of the messages that it befell.
func (a *account) encodeCauses() []byte {
	befell := map[string][]uint32{}
	for index, f := range a.failures {
		befell[f.cause] = append(befell[f.cause], index)
	}
	data := frame.AppendUints(nil, causesVersion, uint64(len(befell)))
	for cause, indexes := range befell {
		data = frame.AppendSet(frame.AppendBytes(data, cause), roaring.BitmapOf(indexes...))
	}
	return data
}

func (a *account) decodeCauses(data []byte) error {
	d := frame.NewDecoder(data)
	if version := d.Uint(); version != causesVersion {
		return fmt.Errorf("its errors have version %d, and this program knows %d", version, causesVersion)
	}
	for range d.Count() {
		cause := string(d.Bytes())
		for index := range roaring.Values(d.Set()) {
			if f, failed := a.failures[index]; failed {
				f.cause = cause
				a.failures[index] = f
			}
		}
	}
	return d.Close()
}
