package bucket

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"testing"

	"github.com/RoaringBitmap/roaring/v2"
)

var errInjected = errors.New("injected fault")

// memory is a Storage with faults.
type memory struct {
	mu        sync.Mutex
	snapshots map[string][]byte
	ledgers   map[LedgerID][]Entry
	first     LedgerID
	log       []string // of operations that succeeded

	// before runs ahead of each operation, outside the lock. Its error fails the operation.
	before func(operation, name string) error
}

func newMemory() *memory {
	return &memory{snapshots: map[string][]byte{}, ledgers: map[LedgerID][]Entry{}, first: 1, before: func(string, string) error { return nil }}
}

func (m *memory) do(operation, name string, work func()) error {
	if err := m.before(operation, name); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.log = append(m.log, operation)
	work()
	return nil
}

func (m *memory) List(context.Context) (map[string]int64, error) {
	sizes := map[string]int64{}
	return sizes, m.do("list", "", func() {
		for name, data := range m.snapshots {
			sizes[name] = int64(len(data))
		}
	})
}

func (m *memory) Put(_ context.Context, name string, write func(io.Writer) error) error {
	var data bytes.Buffer
	if err := write(&data); err != nil {
		return err
	}
	if err := m.do("put", name, func() { m.snapshots[name] = data.Bytes() }); err != nil {
		return err
	}
	return m.before("confirm put", name)
}

type memoryReader struct {
	*memory
	name string
}

func (m *memory) Reader(_ context.Context, name string) io.ReaderAt { return memoryReader{m, name} }

func (r memoryReader) ReadAt(p []byte, offset int64) (int, error) {
	var data []byte
	if err := r.do("read", r.name, func() { data = r.snapshots[r.name] }); err != nil {
		return 0, err
	}
	return bytes.NewReader(data).ReadAt(p, offset)
}

func (m *memory) Delete(_ context.Context, name string) error {
	return m.do("delete", name, func() { delete(m.snapshots, name) })
}

func (m *memory) Damaged(string, error) {}

func (m *memory) Replay(_ context.Context, ledger LedgerID) (entries []Entry, err error) {
	err = m.do("replay", "", func() { entries = slices.Clone(m.ledgers[ledger]) })
	return entries, err
}

func (m *memory) FirstLedger() LedgerID { return m.first }

// writes lists the puts and deletes since the last call.
func (m *memory) writes() []string {
	log := m.log
	m.log = nil
	return slices.DeleteFunc(log, func(operation string) bool { return operation != "put" && operation != "delete" })
}

// newLedger stores the next ledger, and returns a copy of its entries.
func (m *memory) newLedger(dues ...int64) []Entry {
	id := LedgerID(len(m.ledgers) + 1)
	m.ledgers[id] = nil
	for i, due := range dues {
		m.ledgers[id] = append(m.ledgers[id], Entry{Due: due, Origin: id, Ledger: id, Index: uint32(i)})
	}
	return slices.Clone(m.ledgers[id])
}

func pendingOf(entries []Entry) map[LedgerID]Pending {
	pending := map[LedgerID]Pending{}
	for _, e := range entries {
		p, found := pending[e.Ledger]
		if !found {
			p = Pending{Indexes: roaring.New(), NotBefore: e.Due}
		}
		p.Indexes.Add(e.Index)
		pending[e.Ledger] = Pending{Indexes: p.Indexes, NotBefore: min(p.NotBefore, e.Due)}
	}
	return pending
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
