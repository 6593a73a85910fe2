package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"waybill/internal/pg"
)

const (
	defaultPatience = 5 * time.Second
	patienceRounds  = 12 // times Patience, for rows that keep changing
	unlinkedTries   = 3

	// The keys that are watched at once. Each table gets a few even when the rest are taken.
	maxWatched      = 200_000
	minWatched      = 100
	rememberedLooks = 16
)

// errCaughtUp means that the watched keys were all lag, which says nothing of the others.
var errCaughtUp = errors.New("more rows were in flight than could be watched")

// CompareUnlinked compares two databases that have no common instant, since
// something else keeps one up to date, or nothing does. It only reads.
//
// A row that differs is watched. It was lag if the target comes to hold a version
// that the source was seen to have. It is a difference if it stands still on the
// target for options.Patience, and no other watched row arrives meanwhile. A row
// that does neither is an error.
func CompareUnlinked(ctx context.Context, source, target pg.Endpoint, scopes []Scope, options CompareOptions) (*Report, error) {
	j := Job{Source: Side{Endpoint: source}, Target: Side{Endpoint: target}}
	for try := 1; ; try++ {
		report, err := j.compare(ctx, scopes, options, func(ctx context.Context, first *worker, pairs []*pair, found *findings) error {
			watches, err := first.startWatches(ctx, pairs, found)
			if err != nil {
				return err
			}
			return first.settle(ctx, watches, options, found)
		})
		if try == unlinkedTries || !errors.Is(err, ErrRewritten) && !errors.Is(err, errCaughtUp) {
			return report, err
		}
	}
}

// watch is one table's keys that have differed at every look so far.
type watch struct {
	*pair
	keys      map[int64]*watchedKey // by hash
	unwatched TableReport           // the counts of the differences beyond keys
	arrivedAt time.Time             // when a key last turned out to be lag
}

type watchedKey struct {
	source  []Digest // its latest versions
	target  Digest
	movedAt time.Time // when the target's version was first seen
}

func (w *worker) startWatches(ctx context.Context, pairs []*pair, found *findings) ([]*watch, error) {
	var mu sync.Mutex
	var watches []*watch
	var watched int
	err := w.eachUnequal(ctx, pairs, found, func(ctx context.Context, w *worker, p *pair, filters []filter) error {
		next := &watch{pair: p, keys: map[int64]*watchedKey{}}
		mu.Lock()
		room := max((maxWatched-watched)/2, minWatched)
		mu.Unlock()
		err := w.diff(ctx, p, filters, func(d difference) error {
			if next.keys[d.key] != nil || len(next.keys) < room {
				next.keys[d.key] = &watchedKey{}
			} else {
				next.unwatched.count(d)
			}
			return nil
		})
		if err != nil {
			return err
		}
		mu.Lock()
		watches, watched = append(watches, next), watched+len(next.keys)
		mu.Unlock()
		return w.look(ctx, next)
	})
	return watches, err
}

// filter picks the rows whose keys have these hashes.
func (t *watch) filter(keys []int64) filter {
	hashes := hashArray(keys)
	return filter{sql: func(on *session) string { return t.keyHash(on) + " = ANY (" + hashes + ")" }}
}

// look reads the watched keys on both sides, and forgets those that have arrived.
func (w *worker) look(ctx context.Context, t *watch) error {
	watched := t.filter(slices.Collect(maps.Keys(t.keys)))
	versions, err := onBoth(ctx, w, func(ctx context.Context, s *session) (map[int64]Digest, error) {
		versions := make(map[int64]Digest, len(t.keys))
		sql := "SELECT " + t.keyHash(s) + ", " + s.digest(t.columns) + t.from(s) + " AND " + watched.sql(s) + " GROUP BY 1"
		return versions, s.scan(ctx, sql, func(values [][]byte) error {
			versions[int64(wrapped(values[0]))] = parseDigest(values[1], values[2])
			return nil
		})
	})
	if err != nil {
		return err
	}
	now := time.Now()
	for hash, key := range t.keys {
		source, target := versions.source[hash], versions.target[hash]
		if key.source == nil || key.target != target {
			key.target, key.movedAt = target, now
		}
		if !slices.Contains(key.source, source) {
			key.source = append(key.source[max(len(key.source)-rememberedLooks+1, 0):], source)
		}
		if slices.Contains(key.source, target) {
			delete(t.keys, hash)
			t.arrivedAt = now
		}
	}
	return nil
}

// settle looks again and again, until every watch has a verdict.
func (w *worker) settle(ctx context.Context, watches []*watch, options CompareOptions, found *findings) error {
	patience := cmp.Or(options.Patience, defaultPatience)
	deadline := time.Now().Add(patienceRounds * patience)
	arrivedAt := time.Now()
	for round := 0; ; round++ {
		began := time.Now()
		// While rows are still arriving, in any table, the rest may be queued behind them.
		stillSince := began.Add(-patience)
		if arrivedAt.After(stillSince) {
			stillSince = time.Time{}
		}
		var open []*watch
		for _, t := range watches {
			if err := w.holding(ctx, []*pair{t.pair}, func() error { return w.recheck(ctx, t, stillSince, options.MaxKeys, found) }); err != nil {
				return fmt.Errorf("recheck table %s: %w", t.Table, err)
			}
			if len(t.keys) > 0 {
				open = append(open, t)
			}
			if t.arrivedAt.After(arrivedAt) {
				arrivedAt = t.arrivedAt
			}
		}
		if watches = open; len(open) == 0 {
			return nil
		}
		if began.After(deadline) {
			return unsettled(open[0])
		}
		// Rest at least as long as the round took, to leave the servers half their time.
		if err := pg.Sleep(ctx, max(min(time.Since(began), patience), pg.Backoff(round, patience/500, patience/20))); err != nil {
			return err
		}
	}
}

func unsettled(t *watch) error {
	return &pg.UserError{
		What:  fmt.Sprintf("could not tell lag from loss in table %s", t.Table),
		Cause: fmt.Sprintf("the target kept changing, and %d of its rows were never seen equal", len(t.keys)),
		Next:  "try again when it has fewer writes, or when the target is less far behind",
	}
}

// recheck looks once more. If some keys have not moved since stillSince, it
// reports them, which ends the watch.
func (w *worker) recheck(ctx context.Context, t *watch, stillSince time.Time, maxKeys int, found *findings) error {
	if err := w.look(ctx, t); err != nil {
		return err
	}
	if len(t.keys) == 0 && t.unwatched.Differences() > 0 {
		return errCaughtUp
	}
	var lost []int64
	for hash, key := range t.keys {
		if key.movedAt.Before(stillSince) {
			lost = append(lost, hash)
		}
	}
	if lost == nil || t.arrivedAt.After(stillSince) {
		return nil
	}
	clear(t.keys)
	report, err := w.describe(ctx, t.pair, []filter{t.filter(lost)}, maxKeys)
	report.Missing += t.unwatched.Missing
	report.Extra += t.unwatched.Extra
	report.Changed += t.unwatched.Changed
	found.add(Report{Tables: []TableReport{report}})
	return err
}
