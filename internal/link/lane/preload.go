package lane

import (
	"sync/atomic"

	"waybill/internal/change"
	"waybill/internal/cursor"
)

// Preload is the bulk of some stale tables' reconcile, done while the lane streams its other
// tables. They stay stale, so a crash loses only time. It lasts from one sync point to the next.
type Preload struct {
	// Of the snapshot that it loads.
	Fingerprint string
	Published   cursor.Membership
	Horizon     change.XID

	// Changed has each of the tables, and says whether the lane has since skipped a change to it.
	Changed map[change.OID]bool

	Done atomic.Bool // set by whoever does the loading
}

func (p *Preload) noteSkipped(table change.OID) {
	if p == nil {
		return
	}
	if _, loading := p.Changed[table]; loading {
		p.Changed[table] = true
	}
}
