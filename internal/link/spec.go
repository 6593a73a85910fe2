// Package link replicates one site to another.
//
// Invariant: a lane's cursor commits in the same transaction as the rows that
// it covers, and every phase is derived from stored state. So any process can
// be killed at any instant, and any other can go on.
package link

import (
	"time"

	"waybill/internal/pg"
	"waybill/internal/site"
)

// Consistency says what commits together when a link has several target shards.
type Consistency string

// The two levels of consistency.
const (
	PerShard Consistency = "shard"  // each target shard commits on its own
	Atomic   Consistency = "atomic" // a batch commits on all of its shards or none
)

// The defaults of a Spec's limits.
const (
	DefaultMaxRetainedWAL = 8 << 30
	DefaultQueueLimit     = 64 << 20
	DefaultVerifyEvery    = time.Hour
)

// Spec is a link as its user describes it. A zero limit means the default.
type Spec struct {
	Name     string // a label; a link is identified by the databases that it joins
	File     string // the path of the file that describes it; "" if flags do
	From, To site.Site

	Tables, ExcludeTables []string // patterns; no Tables means all
	Ignore                pg.IgnoreList
	Consistency           Consistency
	MaxRetainedWAL        int64 // bytes
	QueueLimit            int64 // bytes
	MaxRowsPerSecond      int64 // 0 is unlimited
	VerifyEvery           time.Duration
	AutoRepair            bool

	DataDir string
	Node    string // how status names this process as an owner
}
