package source

import (
	"slices"
	"sync"

	"waybill/internal/change"
	"waybill/internal/link/state"
)

// Unseen lists the transactions that a stream has passed on, and that no
// heartbeat's snapshot has yet shown to be visible on the source. It is safe for concurrent use.
type Unseen struct {
	Beats *state.Heartbeats

	mu   sync.Mutex
	txns []change.Txn
}

// Add takes each transaction as it begins.
func (u *Unseen) Add(txn change.Txn) {
	if !u.Beats.Latest().Sees(txn.XID) {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.txns = append(u.txns, txn)
	}
}

// List returns them.
func (u *Unseen) List() []change.Txn {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.txns)
}

// Bound keeps the slot from passing such a transaction: a recovery's snapshot would miss it too.
func (u *Unseen) Bound(at change.LSN) change.LSN {
	latest := u.Beats.Latest()
	u.mu.Lock()
	defer u.mu.Unlock()
	u.txns = slices.DeleteFunc(u.txns, func(txn change.Txn) bool { return latest.Sees(txn.XID) })
	if len(u.txns) > 0 {
		return min(at, u.txns[0].LSN)
	}
	return at
}
