package bucket

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"waybill/internal/bucket/frame"
)

// filled returns a tracker with n stored buckets, each of two ledgers of five entries.
func filled(t *testing.T, maxBuckets, n int) (*Tracker, *memory) {
	storage := newMemory()
	tracker, err := Open(t.Context(), storage, Options{SealEntries: 10, SegmentEntries: 4, MaxBuckets: maxBuckets, Tag: "a"}, nil)
	must(t, err)
	for range 2 * n {
		tracker.Add(storage.newLedger(10, 20, 30, 40, 50))
	}
	must(t, tracker.Seal(t.Context()))
	storage.writes()
	return tracker, storage
}

func expectStats(t *testing.T, tracker *Tracker, want Stats) {
	t.Helper()
	got := tracker.Stats()
	if got.Loaded = 0; got != want {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func expectWrites(t *testing.T, storage *memory, want ...string) {
	t.Helper()
	if got := storage.writes(); !slices.Equal(got, want) {
		t.Fatalf("storage saw %v, want %v", got, want)
	}
}

// expectDrain pops everything, which must be the ledgers from first on, in order.
func expectDrain(t *testing.T, tracker *Tracker, storage *memory, first LedgerID) {
	t.Helper()
	var want []Entry
	for id, entries := range storage.ledgers {
		if id >= first {
			want = append(want, entries...)
		}
	}
	slices.SortFunc(want, Entry.Compare)
	got, err := tracker.Pop(t.Context(), Never, len(want)+1)
	if must(t, err); !slices.Equal(got, want) || tracker.Stats().Delayed != 0 {
		t.Fatalf("popped %v, leaving %d; want %v", got, tracker.Stats().Delayed, want)
	}
}

func TestOrphanedBucketsAreTrimmed(t *testing.T) {
	tracker, storage := filled(t, 3, 5)
	storage.first = 5
	must(t, tracker.Tidy(t.Context()))
	expectStats(t, tracker, Stats{Delayed: 30, Buckets: 3, Trimmed: 2})
	expectWrites(t, storage, "delete", "delete")
	for _, b := range tracker.buckets {
		if b.first < storage.first {
			t.Errorf("a bucket starts at ledger %d", b.first)
		}
	}
	expectDrain(t, tracker, storage, 5)
}

func TestTrimSubtractsWhatWasStillHeldAndSparesAStraddler(t *testing.T) {
	tracker, storage := filled(t, 2, 3)
	_, err := tracker.Pop(t.Context(), 20, 100)
	must(t, err)
	storage.first = 4
	must(t, tracker.Tidy(t.Context()))
	expectStats(t, tracker, Stats{Delayed: 12, Buckets: 2, Trimmed: 1})
}

func TestAFailedDeleteStopsTheChainAndRestoresTheBucket(t *testing.T) {
	tracker, storage := filled(t, 1, 4)
	storage.first = 7
	storage.before = func(operation, name string) error {
		if operation == "delete" && strings.HasPrefix(name, "000000000003") {
			return errInjected
		}
		return nil
	}
	if err := tracker.Tidy(t.Context()); !errors.Is(err, errInjected) {
		t.Fatal(err)
	}
	expectStats(t, tracker, Stats{Delayed: 30, Buckets: 3, Trimmed: 1})
	expectWrites(t, storage, "delete")
	tracker.Add(storage.newLedger(5))
	expectDrain(t, tracker, storage, 3)
}

func TestWithNoOrphansTheMergeRunsAndWritesFirst(t *testing.T) {
	tracker, storage := filled(t, 2, 3)
	must(t, tracker.Tidy(t.Context()))
	expectStats(t, tracker, Stats{Delayed: 30, Buckets: 2, Merged: 2})
	expectWrites(t, storage, "put", "delete", "delete")
	expectDrain(t, tracker, storage, 1)
}

func TestWithinTheLimitNothingIsTrimmedOrMerged(t *testing.T) {
	tracker, storage := filled(t, 3, 3)
	storage.first = 3
	must(t, tracker.Tidy(t.Context()))
	expectStats(t, tracker, Stats{Delayed: 30, Buckets: 3})
	expectWrites(t, storage)
}

func TestClearWaitsForAFailingTrimAndLeavesNothing(t *testing.T) { synctest.Test(t, clearDuringATrim) }

func clearDuringATrim(t *testing.T) {
	tracker, storage := filled(t, 1, 4)
	storage.first = 7
	deleting, fail := make(chan struct{}), make(chan error, 1)
	storage.before = func(operation, _ string) (err error) {
		if operation == "delete" {
			select {
			case deleting <- struct{}{}:
				err = <-fail
			case <-fail: // closed
			}
		}
		return err
	}
	first, cleared := make(chan error), make(chan error, 1)
	go func() { first <- tracker.Tidy(t.Context()) }()
	<-deleting
	go func() { cleared <- tracker.Clear(t.Context()) }()
	synctest.Wait() // until Clear has gone as far as it can
	if len(cleared) > 0 || tracker.Stats().Delayed != 30 {
		t.Fatalf("clear did not wait: %+v", tracker.Stats())
	}
	if fail <- errInjected; !errors.Is(<-first, errInjected) {
		t.Fatal("the trim did not fail")
	}

	<-deleting // now it is Clear that deletes
	if len(tracker.chain) == 0 {
		t.Fatal("a chain could start during clear")
	}
	close(fail)
	must(t, <-cleared)
	expectStats(t, tracker, Stats{})
	if expectDrain(t, tracker, storage, 100); len(storage.snapshots) > 0 {
		t.Errorf("%d snapshots are left", len(storage.snapshots))
	}
}

func TestDeliveryGoesOnDuringASeal(t *testing.T) {
	tracker, storage := filled(t, 5, 0)
	tracker.Add(storage.newLedger(1, 2, 3, 4, 5, 6, 7, 8, 9))
	if len(tracker.buckets) > 0 {
		t.Fatal("sealed below the limit")
	}
	tracker.Add(storage.newLedger(10, 11, 12))
	storage.before = func(operation, _ string) error {
		if operation == "put" {
			if due, err := tracker.Pop(t.Context(), 5, 100); len(due) != 5 || err != nil {
				t.Errorf("popped %v, %v", due, err)
			}
		}
		return nil
	}
	must(t, tracker.Seal(t.Context()))
	if got := tracker.Stats(); got != (Stats{Delayed: 7, Loaded: 3, Buckets: 1}) { // the ledger was not split
		t.Errorf("%+v", got)
	}
}

func TestDefaultsBoundBucketsAndSegments(t *testing.T) {
	storage := newMemory()
	tracker, err := Open(t.Context(), storage, Options{}, nil)
	must(t, err)
	dues := make([]int64, 49_999)
	tracker.Add(storage.newLedger(dues...))
	must(t, tracker.Seal(t.Context()))
	expectStats(t, tracker, Stats{Delayed: 49_999})
	tracker.Add(storage.newLedger(0, 1e6, 300e6, 301e6))
	must(t, tracker.Seal(t.Context()))
	for _, step := range []struct{ pop, loaded int }{{0, 5000}, {50_000, 2}, {2, 1}} {
		_, err := tracker.Pop(t.Context(), 301e6-1, step.pop)
		if must(t, err); tracker.Stats().Loaded != int64(step.loaded) {
			t.Errorf("after popping %d: %+v", step.pop, tracker.Stats())
		}
	}
}

func TestARestartReadsOneSegmentOfEachBucketAndNoSealedLedger(t *testing.T) {
	tracker, storage := filled(t, 5, 3)
	tracker.Add(storage.newLedger(60))
	_, err := tracker.Pop(t.Context(), 40, 100)
	must(t, err)
	rest, err := tracker.Pop(t.Context(), Never, 100)
	must(t, err)

	storage.log = nil
	tracker, err = Open(t.Context(), storage, tracker.options, pendingOf(rest))
	must(t, err)
	got, err := tracker.Pop(t.Context(), Never, 100)
	must(t, err)
	// For each bucket: the trailer, the footer and the last of three segments.
	if want := "list" + strings.Repeat(" read", 9) + " replay"; !slices.Equal(got, rest) || strings.Join(storage.log, " ") != want {
		t.Errorf("popped %v after %v", got, storage.log)
	}
}

func TestEveryDamagedByteOfASnapshotIsSurvived(t *testing.T) {
	tracker, storage := filled(t, 5, 1)
	name := tracker.buckets[0].snapshot.name
	sound := storage.snapshots[name]
	for at := range sound {
		storage.snapshots[name] = bytes.Clone(sound)
		storage.snapshots[name][at] ^= 1
		tracker, err := Open(t.Context(), storage, Options{}, pendingOf(append(storage.ledgers[1], storage.ledgers[2]...)))
		must(t, err)
		if expectDrain(t, tracker, storage, 1); tracker.Stats().Rebuilt != 1 {
			t.Fatalf("a change to byte %d went unnoticed", at)
		}
	}
}

func TestVersion1SnapshotStillOpens(t *testing.T) {
	_, storage := filled(t, 5, 1)
	fixture, err := os.ReadFile("testdata/v1.bucket")
	must(t, err)
	storage.snapshots = map[string][]byte{"v1.bucket": fixture}
	tracker, err := Open(t.Context(), storage, Options{}, pendingOf(append(storage.ledgers[1], storage.ledgers[2]...)))
	must(t, err)
	if expectDrain(t, tracker, storage, 1); slices.Contains(storage.log, "replay") {
		t.Error("the snapshot was not used")
	}
}

// The checksums would turn nearly every input away, so this goes in behind them.
func FuzzDecode(f *testing.F) {
	f.Add([]byte{1, 7, 3, 0, 0, 1, 0, 9, 9, 2, 4})
	f.Fuzz(func(t *testing.T, data []byte) {
		_, _, errFooter := decodeFooter(frame.NewDecoder(data))
		_, errPage := decodePage(frame.NewDecoder(data), 0)
		for _, err := range []error{errFooter, errPage} {
			if err != nil && !errors.Is(err, frame.ErrDamaged) {
				t.Error(err)
			}
		}
	})
}
