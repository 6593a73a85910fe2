package bucket

import (
	"cmp"
	"context"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
)

// The defaults of Options.
const (
	DefaultSealEntries    = 50_000
	DefaultSegmentEntries = 5_000
	DefaultSegmentSpan    = 300 * time.Second
	DefaultMaxBuckets     = 50
)

// Options size a tracker. A zero means the default.
type Options struct {
	SealEntries    int           // the mutable bucket is sealed at the first ledger boundary with this many
	SegmentEntries int           // the most entries in a segment
	SegmentSpan    time.Duration // the longest time that a segment covers
	MaxBuckets     int           // more snapshots than this are trimmed, then merged

	// Tag goes into snapshots' names. No other tracker on the same storage may have used it.
	Tag string
}

// Storage is where a tracker keeps its snapshots, and reads ledgers.
type Storage interface {
	// List returns every snapshot's size, by name.
	List(ctx context.Context) (map[string]int64, error)
	// Put stores what write produces, or nothing if write fails.
	Put(ctx context.Context, name string, write func(io.Writer) error) error
	// Reader reads a snapshot. One that does not exist reads as empty.
	Reader(ctx context.Context, name string) io.ReaderAt
	// Delete removes a snapshot, if it exists.
	Delete(ctx context.Context, name string) error
	// Damaged is told of a snapshot that is being rebuilt. It must not call the tracker.
	Damaged(name string, cause error)

	// Replay returns a ledger's entries, or none if the ledger has nothing to deliver.
	Replay(ctx context.Context, ledger LedgerID) ([]Entry, error)
	// FirstLedger is the first ledger that survives.
	FirstLedger() LedgerID
}

// Stats describes a tracker. The totals count from when it was opened.
type Stats struct {
	Delayed int64 // entries not yet popped
	Loaded  int64 // those of them that are in memory
	Buckets int   // snapshots in use

	Trimmed, Merged, Rebuilt int64 // totals of buckets
}

// Tracker yields entries in order of due time. Its methods are safe for
// concurrent use, and none holds up Add or Pop while it writes to storage.
//
// The owner calls Seal and Tidy when SealWanted and TidyWanted say so, and
// again after an error.
type Tracker struct {
	storage                Storage
	options                Options
	sealWanted, tidyWanted chan struct{}

	chain   chan struct{} // a lock, full while Tidy or Clear runs; taken before sealing
	sealing sync.Mutex    // held by Seal and Clear

	mu      sync.Mutex // guards the rest; never held during I/O
	mutable mutable
	buckets []*bucket // by first ledger
	missing holdings  // in no bucket: to be read from the ledgers
	garbage []string  // snapshots to delete
	written int       // numbers the snapshots
	stats   Stats     // but Loaded and Buckets are computed
}

func newTracker(storage Storage, options Options) *Tracker {
	options.SealEntries = cmp.Or(options.SealEntries, DefaultSealEntries)
	options.SegmentEntries = cmp.Or(options.SegmentEntries, DefaultSegmentEntries)
	options.SegmentSpan = cmp.Or(options.SegmentSpan, DefaultSegmentSpan)
	options.MaxBuckets = cmp.Or(options.MaxBuckets, DefaultMaxBuckets)
	return &Tracker{
		storage: storage, options: options,
		sealWanted: make(chan struct{}, 1), tidyWanted: make(chan struct{}, 1),
		chain:   make(chan struct{}, 1),
		mutable: mutable{held: holdings{}}, missing: holdings{},
	}
}

// SealWanted signals that Seal has work.
func (t *Tracker) SealWanted() <-chan struct{} { return t.sealWanted }

// TidyWanted signals that Tidy has work.
func (t *Tracker) TidyWanted() <-chan struct{} { return t.tidyWanted }

func signal(wanted chan struct{}) {
	select {
	case wanted <- struct{}{}:
	default:
	}
}

// Add takes entries of one ledger that the tracker does not hold. It does no I/O.
func (t *Tracker) Add(entries []Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.add(entries)
}

func (t *Tracker) add(entries []Entry) {
	if len(entries) == 0 {
		return
	}
	indexes := roaring.New()
	for _, e := range entries {
		t.mutable.push(e)
		indexes.Add(e.Index)
	}
	indexes.RunOptimize()
	t.mutable.held.add(entries[0].Ledger, indexes)
	t.stats.Delayed += int64(len(entries))
	if len(t.mutable.heap) >= t.options.SealEntries {
		t.insert(t.mutable.freeze())
		signal(t.sealWanted)
	}
}

// Restore takes back entries that were popped. Pop reads them from their ledger.
func (t *Tracker) Restore(ledger LedgerID, indexes *roaring.Bitmap) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.missing.add(ledger, indexes)
	t.stats.Delayed += int64(indexes.GetCardinality())
}

// Earliest is a time before which no entry is due, or Never.
func (t *Tracker) Earliest() int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.missing) > 0 {
		return longAgo
	}
	earliest := int64(Never)
	if len(t.mutable.heap) > 0 {
		earliest = t.mutable.heap[0].Due
	}
	for _, b := range t.buckets {
		earliest = min(earliest, b.due())
	}
	return earliest
}

// Stats describes the tracker as it is now.
func (t *Tracker) Stats() Stats {
	t.mu.Lock()
	defer t.mu.Unlock()
	stats := t.stats
	stats.Buckets, stats.Loaded = len(t.stored()), int64(len(t.mutable.heap))
	for _, b := range t.buckets {
		stats.Loaded += int64(len(b.head))
	}
	return stats
}

func (t *Tracker) insert(b *bucket) {
	at, _ := slices.BinarySearchFunc(t.buckets, b, func(x, y *bucket) int { return cmp.Compare(x.first, y.first) })
	t.buckets = slices.Insert(t.buckets, at, b)
}

// remove takes a bucket out of use, and reports whether it was in use.
func (t *Tracker) remove(b *bucket) bool {
	at := slices.Index(t.buckets, b)
	if at >= 0 {
		t.buckets = slices.Delete(t.buckets, at, at+1)
	}
	return at >= 0
}

// discard has a snapshot deleted. A nil one was never written.
func (t *Tracker) discard(s *snapshot) {
	if s != nil {
		t.garbage = append(t.garbage, s.name)
		signal(t.tidyWanted)
	}
}

// stored lists the buckets whose snapshots are written.
func (t *Tracker) stored() []*bucket {
	return slices.DeleteFunc(slices.Clone(t.buckets), func(b *bucket) bool { return b.snapshot == nil })
}

// locked runs a step that needs mu between two that do I/O.
func (t *Tracker) locked(step func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	step()
}
