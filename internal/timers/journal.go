package timers

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"waybill/internal/change"
	"waybill/internal/ledger"
	"waybill/internal/pg"
	"waybill/internal/task"
)

const (
	maxLedgerMessages = 10_000
	maxLedgerBytes    = 4 << 20

	// Only sealed ledgers are delivered from. So the open one is sealed every
	// sealEvery, and as often as sealGap allows while it holds a message due soon.
	sealEvery = time.Second
	sealGap   = 20 * time.Millisecond
	dueSoon   = 2 * sealEvery
)

// journal is the open ledger, which every shard's intake appends to.
type journal struct {
	s      *session
	urgent chan struct{}

	sealing sync.Mutex // held while a ledger is written; taken before mu
	err     error      // once messages are dropped, no later position may be stored

	mu        sync.Mutex
	open      []ledger.Message
	from      rowSet // as in a note
	bytes     int
	positions map[int]*position // including the open ledger
}

func newJournal(s *session) (*journal, error) {
	n, err := decodeNote(s.catalog.positions)
	return &journal{s: s, urgent: make(chan struct{}, 1), from: rowSet{}, positions: n.Positions}, err
}

// begin puts a shard that has no position yet at the start of its first slot.
func (j *journal) begin(shard int, start change.LSN) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.positions[shard] == nil {
		j.positions[shard] = &position{Cursor: start, Taken: rowSet{}}
	}
}

// at runs a step that reads or changes a shard's position.
func (j *journal) at(shard int, step func(*position)) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.positions[shard] == nil {
		j.positions[shard] = &position{Taken: rowSet{}}
	}
	step(j.positions[shard])
}

// haul is outbox rows on their way to the journal. They go in together, so
// that a small transaction is not split between two ledgers.
type haul struct {
	journal *journal
	shard   int
	rows    []outboxRow
	bytes   int
}

type outboxRow struct {
	ledger.Message
	run int64
}

func (h *haul) add(ctx context.Context, row outboxRow) error {
	h.rows, h.bytes = append(h.rows, row), h.bytes+row.Size()
	if len(h.rows) < maxLedgerMessages/10 && h.bytes < maxLedgerBytes/10 {
		return nil
	}
	return h.flush(ctx)
}

// flush appends the rows that are not repeats. It blocks while the ledger is full.
func (h *haul) flush(ctx context.Context) error {
	j, soon := h.journal, time.Now().Add(dueSoon).UnixMicro()
	var full, urgent bool
	j.at(h.shard, func(p *position) {
		for _, row := range h.rows {
			if !p.Taken.add(row.run, row.ID) {
				continue
			}
			j.open, j.bytes, urgent = append(j.open, row.Message), j.bytes+row.Size(), urgent || row.Due < soon
			if h.shard != 0 {
				j.from.add(int64(h.shard), row.ID)
			}
		}
		full = len(j.open) >= maxLedgerMessages || j.bytes >= maxLedgerBytes
	})
	clear(h.rows)
	if h.rows, h.bytes = h.rows[:0], 0; full {
		return j.seal(ctx)
	}
	if urgent {
		task.Signal(j.urgent)
	}
	return nil
}

func (j *journal) run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-j.urgent:
		case <-time.After(sealEvery):
		}
		if err := j.seal(ctx); err != nil {
			return err
		}
		if err := pg.Sleep(ctx, sealGap); err != nil {
			return err
		}
	}
}

// seal returns once all that was taken is in the store and the catalog. It
// waits out a failing store, so ctx must be the session's.
func (j *journal) seal(ctx context.Context) error {
	j.sealing.Lock()
	defer j.sealing.Unlock()
	if j.err != nil {
		return j.err
	}
	j.mu.Lock()
	l := &ledger.Ledger{Messages: j.open}
	l.Note, j.err = json.Marshal(note{Version: noteVersion, Positions: j.positions, From: j.from})
	j.open, j.from, j.bytes = nil, rowSet{}, 0
	j.mu.Unlock()
	if j.err == nil {
		j.err = task.Guard(func() error { return j.store(ctx, l) })
	}
	return j.err
}

func (j *journal) store(ctx context.Context, l *ledger.Ledger) error {
	s, c := j.s, j.s.catalog
	var record *ledgerRecord
	if len(l.Messages) > 0 {
		l.Ref = j.nextRef()
		for i := range l.Messages {
			l.Messages[i].Origin = l.ID
		}
		slices.SortStableFunc(l.Messages, ledger.Message.Compare)
		err := s.persist(ctx, "writing a ledger", func() error {
			size, err := s.shelf.Write(ctx, l)
			record = describe(l, size, time.Now())
			return err
		})
		if err != nil {
			return err
		}
	}
	var changed bool
	c.with(func() {
		if changed = record != nil || !slices.Equal(c.positions, l.Note); changed {
			c.positions, c.changed = l.Note, true
		}
		if record != nil {
			c.add(record)
		}
	})
	if !changed {
		return nil
	}
	if err := s.commit(); err != nil || record == nil {
		return err
	}
	entries := l.Entries()
	for _, d := range s.deliverers {
		d.add(l.ID, entries)
	}
	for _, d := range s.deliverers {
		if err := s.persist(ctx, d.sealingPart(), func() error { return d.tracker.MakeRoom(ctx) }); err != nil {
			return err
		}
	}
	return nil
}

// nextRef names the next ledger. The caller holds sealing.
func (j *journal) nextRef() (ref ledger.Ref) {
	j.s.catalog.with(func() { ref = ledger.Ref{ID: j.s.catalog.next, Epoch: j.s.lease.Epoch()} })
	return ref
}
