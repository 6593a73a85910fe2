package change

import "time"

// Txn identifies a committed source transaction. A restored copy of the source
// can repeat an id at a position, but not at the same microsecond.
type Txn struct {
	XID  uint32
	LSN  LSN // where its commit record starts
	Time time.Time
}

// Same reports whether both are one transaction.
func (t Txn) Same(other Txn) bool {
	return t.XID == other.XID && t.LSN == other.LSN && t.Time.Equal(other.Time)
}
