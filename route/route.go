// Package route tells an application which shard of a Waybill site owns a key,
// and runs its transactions there.
//
// Invariant: a transaction that [Router.Do] reports as committed ran on the
// shard that owned its key. The Router's copy of the map is only a hint: the
// shards enforce ownership, and a refusal makes the Router load the map again.
package route

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/task"
)

// DB is one shard. A *pgxpool.Pool is a DB, and so is a *pgx.Conn if only one goroutine uses the Router.
type DB interface {
	Begin(ctx context.Context) (pgx.Tx, error)
	QueryRow(ctx context.Context, sql string, arguments ...any) pgx.Row
}

// Router routes the keys of one site. It is safe for concurrent use.
type Router struct {
	shards map[string]DB
	latest atomic.Pointer[site.Map]
}

const (
	firstPause, longestPause = 5 * time.Millisecond, 100 * time.Millisecond

	// loadTimeout keeps a shard that does not answer from holding up a reload.
	loadTimeout = 5 * time.Second
)

// Open loads a site's map. shards has the names that waybill.yaml gives them.
func Open(ctx context.Context, shards map[string]DB) (*Router, error) {
	r := &Router{shards: maps.Clone(shards)}
	if err := r.Reload(ctx); err != nil {
		return nil, err
	}
	return r, nil
}

// Reload takes the newest map that any shard holds. It fails only if none supplies one.
func (r *Router) Reload(ctx context.Context) error {
	failures := task.Each(slices.Collect(maps.Keys(r.shards)), func(_ int, name string) error { return r.load(ctx, name) })
	if !slices.Contains(failures, nil) {
		return errors.Join(errors.New("route: no shard supplied a map; waybill range setup stores one"), errors.Join(failures...))
	}
	return nil
}

func (r *Router) load(ctx context.Context, shard string) error {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	var document []byte
	if err := r.shards[shard].QueryRow(ctx, "SELECT document FROM waybill.shard_map").Scan(&document); err != nil {
		return fmt.Errorf("route: load the map from %s: %w", shard, err)
	}
	m, err := site.ParseMap(document)
	if err != nil {
		return fmt.Errorf("route: load the map from %s: %w", shard, err)
	}
	for {
		old := r.latest.Load()
		if old != nil && old.Version() >= m.Version() || r.latest.CompareAndSwap(old, m) {
			return nil
		}
	}
}

// ShardFor names the shard that owns a key, by the map that was last loaded. It does no I/O.
func (r *Router) ShardFor(placement string, key Key) (string, error) {
	encoded, err := key.json()
	if err != nil {
		return "", err
	}
	return r.find(placement, encoded)
}

func (r *Router) find(placement, key string) (string, error) {
	p := r.latest.Load().Named(placement)
	if p == nil {
		return "", fmt.Errorf("route: the site has no placement %q", placement)
	}
	values, err := keyspace.ParseJSON(key)
	if err != nil {
		return "", fmt.Errorf("route: %w", err)
	}
	position, err := p.Key.Encoder().Encode(values)
	if err != nil {
		return "", fmt.Errorf("route: placement %s: %w", placement, err)
	}
	holder := p.Ranges[p.Find(keyspace.Position(position))]
	if holder.Closed() {
		return holder.Move.To, nil // the next shard that can accept it
	}
	return holder.Shard, nil
}

// Do runs work in a transaction on the shard that owns key, and commits it if
// work returns nil. If that shard no longer owns the key, or does not own it yet,
// Do rolls back, loads the map and runs work again, until ctx ends. So work must
// have no effect outside its transaction, and should write only rows of this key.
func (r *Router) Do(ctx context.Context, placement string, key Key, work func(pgx.Tx) error) error {
	encoded, err := key.json()
	if err != nil {
		return err
	}
	for attempt := 0; ; attempt++ {
		shard, err := r.find(placement, encoded)
		if err != nil {
			return err
		}
		db := r.shards[shard]
		if db == nil {
			return fmt.Errorf("route: key %s belongs to shard %s, which Open was not given", encoded, shard)
		}
		assertOwner := func(q DB) error {
			return q.QueryRow(ctx, "SELECT waybill.assert_owner($1, $2::text::jsonb)", placement, encoded).Scan(nil)
		}
		worked := false
		refusal := pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
			// Without this, an UPDATE of a row that has moved away would match nothing and succeed.
			if err := assertOwner(tx); err != nil {
				return err
			}
			worked = true
			return work(tx)
		})
		if !IsWrongShard(refusal) || worked && attempt >= strayAttempts && assertOwner(db) == nil {
			return refusal
		}
		if err := r.learn(ctx, shard, placement, encoded, attempt); err != nil {
			return errors.Join(refusal, err)
		}
	}
}

// strayAttempts is how often work may be refused on a shard that owns its key,
// before Do concludes that it writes some other shard's rows.
const strayAttempts = 3

// learn loads the map from the shard that refused a key, which knows where it
// sent it. If that changes nothing, the range is between owners, and learn pauses.
func (r *Router) learn(ctx context.Context, shard, placement, key string, attempt int) error {
	if err := r.load(ctx, shard); err != nil {
		return err
	}
	if next, err := r.find(placement, key); err != nil || next != shard {
		return err
	}
	return pg.Sleep(ctx, pg.Backoff(attempt, firstPause, longestPause))
}

// IsWrongShard reports whether a shard refused a key that it does not own: SQLSTATE WB001.
func IsWrongShard(err error) bool { return pg.Code(err) == pg.WrongShard }

// Key is the values of a placement's columns, in order. Each is nil, an integer,
// a string, a bool, a []byte for bytea, a [16]byte for uuid, a time.Time, or a
// type that encoding/json writes as one of those.
type Key []any

func (k Key) json() (string, error) {
	values := make([]any, len(k))
	for i, value := range k {
		switch v := value.(type) {
		case []byte:
			if v != nil {
				values[i] = fmt.Sprintf(`\x%x`, v)
			}
		case [16]byte:
			values[i] = fmt.Sprintf("%x", v)
		case time.Time:
			values[i] = v.Truncate(time.Microsecond) // as pgx stores it
		default:
			values[i] = value
		}
	}
	encoded, err := json.Marshal(values)
	if err != nil {
		return "", fmt.Errorf("route: %w", err)
	}
	return string(encoded), nil
}
