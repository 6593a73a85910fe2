package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"time"

	"waybill/internal/blob"
	"waybill/internal/bucket"
	"waybill/internal/pg"
	"waybill/internal/timers"
)

// snapshotsOnly is a tracker's storage with no ledgers behind it.
type snapshotsOnly struct{ timers.Snapshots }

func (snapshotsOnly) FirstLedger() bucket.LedgerID { return 1 }

func (snapshotsOnly) Replay(context.Context, bucket.LedgerID) ([]bucket.Entry, error) {
	return nil, errors.New("a snapshot was lost")
}

// timersTracker adds entries that are due at random over a year, and pops the first week's.
func timersTracker(ctx context.Context, e *env) error {
	const (
		perLedger = 10_000
		week      = int64(7 * 24 * time.Hour / time.Microsecond)
	)
	dir := filepath.Join(e.dir, "snapshots")
	defer os.RemoveAll(dir)
	store, err := blob.Open(ctx, dir)
	if err != nil {
		return err
	}
	tracker, err := bucket.Open(ctx, snapshotsOnly{timers.Snapshots{Store: store}}, bucket.Options{}, nil)
	if err != nil {
		return err
	}
	peak := watchMemory(ctx)
	began, soon := time.Now(), 0
	entries := make([]bucket.Entry, perLedger)
	for id := range bucket.LedgerID(e.scaled(100_000_000 / perLedger)) {
		for i := range entries {
			if entries[i] = (bucket.Entry{Due: rand.Int64N(52 * week), Origin: id + 1, Ledger: id + 1, Index: uint32(i)}); entries[i].Due <= week {
				soon++
			}
		}
		tracker.Add(entries)
		if err := errors.Join(tracker.Seal(ctx), tracker.Tidy(ctx)); err != nil {
			return err
		}
	}
	stats, elapsed := tracker.Stats(), time.Since(began)
	due, err := tracker.Pop(ctx, week, perLedger)
	for ; len(due) > 0 && err == nil && slices.IsSortedFunc(due, bucket.Entry.Compare); due, err = tracker.Pop(ctx, week, perLedger) {
		soon -= len(due)
	}
	if err != nil || soon != 0 {
		return errors.Join(err, fmt.Errorf("%d entries did not come out in order", soon))
	}
	e.atMost(fmt.Sprintf("%d entries added in %s, in %d buckets; peak memory", stats.Delayed, duration(elapsed), stats.Buckets), float64(peak())/mebibyte, " MiB", 256)
	return nil
}

// watchMemory samples all that this process has from the system, until peak is called.
func watchMemory(ctx context.Context) (peak func() uint64) {
	debug.FreeOSMemory()
	ctx, stop := context.WithCancel(ctx)
	result := make(chan uint64, 1)
	go func() {
		var most uint64
		for more := true; more; more = pg.Sleep(ctx, 20*time.Millisecond) == nil {
			var stats runtime.MemStats
			runtime.ReadMemStats(&stats)
			most = max(most, stats.Sys-stats.HeapReleased)
		}
		result <- most
	}()
	return func() uint64 { stop(); return <-result }
}
