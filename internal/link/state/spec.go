// Package state is all that a link keeps in its databases, and the SQL that reads and writes it.
//
// Invariant: everything that a process does about a link follows from what is
// stored here. So any process can be killed at any instant, and any other can go on.
package state

import (
	"slices"
	"time"

	"waybill/internal/pg"
	"waybill/internal/rows"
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

// HistoryOff turns off the history that a link remembers to keep.
const HistoryOff time.Duration = -1

// Spec is a link as its user describes it. A zero limit means the default.
type Spec struct {
	Name     string // a label; a link is identified by the databases that it joins
	File     string // the path of the file that describes it; "" if flags do
	From, To site.Site

	Tables, ExcludeTables []string // patterns; no Tables means all
	Create                bool     // make the target's database, and keep its roles in step
	Adopt                 bool     // start on a target that holds rows
	Ignore                pg.IgnoreList
	Rules                 rows.Rules
	Consistency           Consistency
	MaxRetainedWAL        int64 // bytes
	QueueLimit            int64 // bytes
	MaxRowsPerSecond      int64 // 0 is unlimited
	VerifyEvery           time.Duration
	AutoRepair            bool
	History               time.Duration // how long the target keeps old rows, or HistoryOff

	Topics Topics // nil carries none

	DataDir string
	Node    string // how status names this process as an owner
}

// Reversed is the link the other way.
func (s Spec) Reversed() Spec {
	s.From, s.To = s.To, s.From
	return s
}

// Titles names the sites: as in the file, or else by address, since "source" changes its meaning at a handover.
func (s Spec) Titles() (from, to string) {
	if s.Name == "" {
		return s.From.Home().Address(), s.To.Home().Address()
	}
	return s.From.Name, s.To.Name
}

// Command is a command on this link, complete enough to paste. It leaves out passwords.
func (s Spec) Command(words ...string) string {
	if s.File != "" {
		return pg.Command(slices.Concat(words, []string{"-c", s.File, s.Name})...)
	}
	words = slices.Concat(words, []string{"--from", s.From.Home().WithoutSecrets(), "--to", s.To.Home().WithoutSecrets()})
	if words[0] == "resync" { // its --table narrows the work, and does not choose the link
		return pg.Command(words...)
	}
	for _, pattern := range s.Tables {
		words = append(words, "--table", pattern)
	}
	for _, pattern := range s.ExcludeTables {
		words = append(words, "--exclude-table", pattern)
	}
	return pg.Command(words...)
}
