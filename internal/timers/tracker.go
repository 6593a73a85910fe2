package timers

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"strings"

	"waybill/internal/blob"
	"waybill/internal/bucket"
	"waybill/internal/ledger"
	"waybill/internal/task"
)

// Snapshots keeps a tracker's snapshots in a store, under a prefix that ends in
// a slash. It is the half of bucket.Storage that knows nothing of ledgers.
type Snapshots struct {
	Store  blob.Store
	Prefix string
}

// List implements bucket.Storage.
func (s Snapshots) List(ctx context.Context) (map[string]int64, error) {
	objects, err := s.Store.List(ctx, s.Prefix)
	sizes := make(map[string]int64, len(objects))
	for _, object := range objects {
		sizes[strings.TrimPrefix(object.Key, s.Prefix)] = object.Size
	}
	return sizes, err
}

// Put implements bucket.Storage. It streams, since a merged snapshot can outgrow memory.
func (s Snapshots) Put(ctx context.Context, name string, write func(io.Writer) error) error {
	return blob.Stream(ctx, s.Store, s.Prefix+name, write)
}

// Reader implements bucket.Storage.
func (s Snapshots) Reader(ctx context.Context, name string) io.ReaderAt {
	return readerFunc(func(p []byte, offset int64) (int, error) {
		object, err := s.Store.Open(ctx, s.Prefix+name)
		if errors.Is(err, blob.ErrNotFound) {
			return 0, io.EOF
		} else if err != nil {
			return 0, err
		}
		defer object.Close()
		n, err := object.ReadAt(p, offset)
		if errors.Is(err, blob.ErrNotFound) {
			return n, io.EOF
		}
		return n, err
	})
}

type readerFunc func(p []byte, offset int64) (int, error)

func (f readerFunc) ReadAt(p []byte, offset int64) (int, error) { return f(p, offset) }

// Delete implements bucket.Storage.
func (s Snapshots) Delete(ctx context.Context, name string) error {
	return s.Store.Delete(ctx, s.Prefix+name)
}

// Damaged implements bucket.Storage.
func (s Snapshots) Damaged(name string, cause error) {
	slog.Warn("rebuilding a bucket from its ledgers", "snapshot", s.Prefix+name, "cause", cause)
}

func (s *session) snapshots(subscription string) Snapshots {
	return Snapshots{s.store, s.place.Prefix + "buckets/" + subscription + "/"}
}

// trackerStorage is a subscription's bucket.Storage.
type trackerStorage struct {
	Snapshots
	s *session
}

func (t trackerStorage) FirstLedger() (first ledger.ID) {
	t.s.catalog.with(func() { first = t.s.catalog.first() })
	return first
}

// Replay yields nothing for a damaged ledger. Its messages stay in the accounts,
// and come back to the tracker when it is restored.
func (t trackerStorage) Replay(ctx context.Context, id ledger.ID) ([]bucket.Entry, error) {
	var r *ledgerRecord
	if t.s.catalog.with(func() { r = t.s.catalog.ledgers[id] }); r == nil {
		return nil, nil
	}
	entries, err := t.s.shelf.Entries(ctx, r.Ref)
	if t.s.noteDamage(id, err) {
		return nil, nil
	}
	return entries, err
}

func (d *deliverer) sealingPart() string { return "sealing a bucket of " + d.Name }

func (d *deliverer) keepSealing(ctx context.Context) error {
	return whenever(ctx, d.tracker.SealWanted(), func() error {
		defer d.showTracker()
		return d.s.persist(ctx, d.sealingPart(), func() error { return d.tracker.Seal(ctx) })
	})
}

func (d *deliverer) keepTidying(ctx context.Context) error {
	return whenever(ctx, d.tracker.TidyWanted(), func() error {
		return d.s.persist(ctx, "trimming and merging the buckets of "+d.Name, func() error {
			defer d.showTracker()
			return d.tracker.Tidy(ctx)
		})
	})
}

// add gives the tracker a ledger's entries. Ledgers come in order.
func (d *deliverer) add(id ledger.ID, entries []bucket.Entry) {
	d.tracker.Add(entries)
	d.tracked.Store(uint64(id + 1))
	d.showTracker()
	task.Signal(d.wake)
}

// showTracker copies the tracker's figures into the catalog.
func (d *deliverer) showTracker() {
	d.showing.Lock()
	defer d.showing.Unlock()
	stats := d.tracker.Stats()
	d.s.catalog.with(func() {
		t := &d.book.totals
		before := *t
		t.LoadedMessages, t.Buckets = stats.Loaded, stats.Buckets
		t.BucketsTrimmed += stats.Trimmed - d.shown.Trimmed
		t.BucketsMerged += stats.Merged - d.shown.Merged
		t.BucketsRebuilt += stats.Rebuilt - d.shown.Rebuilt
		d.book.changed = d.book.changed || *t != before
	})
	d.shown = stats
}
