// Package source is one source shard, as all of a reader's lanes know it for the length of a session.
//
// Invariant: once Prepare has returned, the shard's tables are published and its
// slot is usable, and no field changes. Whatever would change one ends the session.
package source

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/link/share"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/trust"
)

// Memory is what a reader carries from one session to the next. All of it can be learnt again.
type Memory struct {
	// ForCommand is set when the reader runs only to answer a command. It then
	// fails where a node would keep trying, and verifies nothing unasked.
	ForCommand bool

	Throttle *rate.Limiter // nil if unlimited
	TextOnly atomic.Bool   // a type with no safe binary form has turned up

	// Overlapped is the source as of the last overlap. No later stream tries one on a transaction that had ended by then.
	Overlapped atomic.Pointer[change.Snapshot]

	// Weighed is the source against which a recovery was last held.
	Weighed atomic.Pointer[Weighing]
}

// Weighing tells one state of a source from another, cheaply.
type Weighing struct {
	Server string
	At     time.Time
}

// NewMemory is for a reader that is starting.
func NewMemory(spec state.Spec, forCommand bool) *Memory {
	m := &Memory{ForCommand: forCommand}
	if spec.MaxRowsPerSecond > 0 {
		share := max(1, spec.MaxRowsPerSecond/int64(len(spec.From.Shards)))
		m.Throttle = rate.NewLimiter(rate.Limit(share), int(max(1, share/10)))
	}
	return m
}

// Admit waits until max_rows_per_second allows this many rows.
func (m *Memory) Admit(ctx context.Context, rows int) error {
	for m.Throttle != nil && rows > 0 {
		n := min(rows, m.Throttle.Burst())
		if err := m.Throttle.WaitN(ctx, n); err != nil {
			return err
		}
		rows -= n
	}
	return nil
}

// Shard is a source shard in one session. It is safe for concurrent use once prepared.
type Shard struct {
	Link     *state.Link
	Index    int // in the source site
	Endpoint pg.Endpoint
	Key      state.LaneKey
	Slot     string
	Log      *slog.Logger
	Memory   *Memory
	Pins     *Pins

	// Restart ends the session.
	Restart func(error)

	// These are set by Prepare. Locate sets the first three.
	Seat      trust.Seat
	Layout    share.Layout
	Echoes    []pg.Origin // the target shards' identities
	History   trust.History
	LogsDDL   bool
	Beats     *state.Heartbeats
	Unguarded bool // max_slot_wal_keep_size is not set

	publishing sync.Mutex
	published  publication
}

// New begins a session. The caller must Close it.
func New(l *state.Link, index int, memory *Memory) *Shard {
	return &Shard{
		Link: l, Index: index, Endpoint: l.From.Shards[index], Key: l.Lane(index), Slot: l.Slot(index),
		Log: Logger(l.Spec, index), Memory: memory, Pins: newPins(len(l.To.Shards)), Restart: func(error) {},
	}
}

// Logger names a reader in each line.
func Logger(spec state.Spec, index int) *slog.Logger {
	if spec.Name == "" {
		return slog.With("from", spec.From.Shards[index].Name)
	}
	return slog.With("link", spec.Name, "from", spec.From.Shards[index].Name)
}

// Close ends the session.
func (s *Shard) Close() {
	if s.Beats != nil {
		s.Beats.Close()
	}
}

// Origin marks the rows that come from this shard.
func (s *Shard) Origin() pg.Origin { return pg.Origin(s.Seat.Identity) }

// IsEcho reports a marker that names one of the link's own targets.
func (s *Shard) IsEcho(marker change.Change) bool {
	origin := OriginOf(marker)
	return origin != "" && slices.Contains(s.Echoes, origin)
}

// OriginOf reads a change to pg.MarkerTable.
func OriginOf(marker change.Change) pg.Origin {
	if values := marker.New.Values(nil); len(values) >= 2 {
		return pg.Origin(values[1].Data)
	}
	return ""
}

// Stream is how to read the slot from its start.
func (s *Shard) Stream() capture.Stream {
	return capture.Stream{
		Source: s.Endpoint, Slot: s.Slot, Publication: s.Link.Publication(), SpoolDir: filepath.Join(s.Link.DataDir, "spool"),
	}
}

// Evidence is what the shard shows a lane whose cursor rests on a heartbeat. The caller adds what it knows of the slot.
func (s *Shard) Evidence(ctx context.Context, q pg.Querier, heartbeat string) (trust.Evidence, error) {
	has, end, err := state.HasHeartbeat(ctx, q, heartbeat)
	if err != nil {
		return trust.Evidence{}, fmt.Errorf("look for the cursor's heartbeat on %s: %w", s.Endpoint.Name, err)
	}
	e := trust.Evidence{Read: true, History: s.History, HasHeartbeat: has}
	e.History.End = end
	return e, nil
}

// StartOver ends the session, so that the next one reads everything again.
func (s *Shard) StartOver() error {
	s.Restart(state.ErrRestart)
	return state.ErrRestart
}
