package site

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// The advisory locks of package site. The second is shared by waybill.assert_owner.
var (
	lockMapSQL      = fmt.Sprintf("SELECT pg_advisory_lock(%d, 0)", pg.LockShardMap)
	awaitAssertsSQL = fmt.Sprintf("SELECT pg_advisory_xact_lock(%d, 1)", pg.LockShardMap)
)

// Editor is the sole right to change a site's map. It holds a lock on every
// shard, in the sessions that it writes through, so an editor that has lost a
// lock cannot write there.
type Editor struct {
	site   Site
	conns  map[string]*pgx.Conn
	copies map[string]*Map
	latest *Map

	members []member // of every shard
}

// Enlist puts a session on a shard under the lease of the job that edits.
type Enlist func(ctx context.Context, shard string, conn *pgx.Conn) error

// Edit waits for the right to change the map. Every shard must be reachable,
// because any one of them may be alone in holding the newest version.
// Each enlist sees each session before it takes its lock.
func (s Site) Edit(ctx context.Context, enlist ...Enlist) (*Editor, error) {
	e, err := s.edit(ctx, enlist...)
	if err != nil {
		return nil, err
	}
	if err = e.requireRows(); err == nil {
		err = e.requireOneSite(ctx)
	}
	if err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

func (s Site) edit(ctx context.Context, enlist ...Enlist) (*Editor, error) {
	e := &Editor{site: s, conns: map[string]*pgx.Conn{}, copies: map[string]*Map{}, latest: &Map{}}
	if err := e.lock(ctx, enlist); err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

func (e *Editor) lock(ctx context.Context, enlist []Enlist) error {
	identities := map[string]string{}
	for _, name := range slices.Sorted(slices.Values(e.site.ShardNames())) {
		conn, err := e.site.Shards[e.site.Index(name)].Connect(ctx)
		if err != nil {
			return err
		}
		e.conns[name] = conn
		for _, enlist := range enlist {
			if err := enlist(ctx, name, conn); err != nil {
				return err
			}
		}
		// One database under two addresses would wait for itself.
		var identity string
		if err := conn.QueryRow(ctx, "SELECT concat_ws('/', pg_postmaster_start_time(), inet_server_port(), current_database())").Scan(&identity); err != nil {
			return fmt.Errorf("identify shard %s: %w", name, err)
		}
		if other, twice := identities[identity]; twice {
			return &pg.UserError{What: fmt.Sprintf("shards %s and %s are the same database", other, name), Next: "give each shard a database of its own"}
		}
		identities[identity] = name
		// A former source of a link lets only replica mode change its tables' triggers.
		if _, err := pg.EnterReplicaMode(ctx, conn); err != nil {
			return err
		}
		if _, err := conn.Exec(ctx, lockMapSQL); err != nil {
			return fmt.Errorf("lock the shard map on %s: %w", name, err)
		}
		if e.copies[name], err = readCopy(ctx, conn, name); err != nil {
			return err
		}
		e.latest = newest([]*Map{e.latest, e.copies[name]})
	}
	return e.readMembers(ctx)
}

func (e *Editor) readMembers(ctx context.Context) error {
	e.members = nil
	for _, name := range e.site.ShardNames() {
		members, err := readMembers(ctx, e.conns[name])
		if err != nil {
			return err
		}
		e.members = append(e.members, members...)
	}
	return nil
}

// enrol records each shard's placed tables.
func (e *Editor) enrol(ctx context.Context) error {
	m, err := e.Map()
	if err != nil {
		return err
	}
	for _, name := range e.site.ShardNames() {
		if err := m.Enrol(ctx, e.conns[name]); err != nil {
			return fmt.Errorf("shard %s: %w", name, err)
		}
	}
	return e.readMembers(ctx)
}

// Close gives up the right.
func (e *Editor) Close() {
	for name, conn := range e.conns {
		e.site.Shards[e.site.Index(name)].Release(conn)
	}
}

// Map is the newest map.
func (e *Editor) Map() (*Map, error) { return e.site.bind(e.latest, e.members) }

// Conn is the editor's connection to a shard.
func (e *Editor) Conn(shard string) *pgx.Conn { return e.conns[shard] }

func (e *Editor) install(ctx context.Context, types pg.Querier) (*Map, error) {
	m, err := e.site.complete(ctx, e.latest, e.members, types)
	if err != nil {
		return nil, err
	}
	e.latest = m
	if err := e.Publish(ctx); err != nil {
		return nil, err
	}
	if err := e.requireOneSite(ctx); err != nil { // which seats the new shards
		return nil, err
	}
	if err := e.enrol(ctx); err != nil {
		return nil, err
	}
	return e.Map()
}

// Commit makes next the map, by storing it on one shard. with runs first in the
// same transaction, under short locks, and may be nil. Publish tells the others.
func (e *Editor) Commit(ctx context.Context, shard string, next *Map, with func(pgx.Tx) error) error {
	if next.version <= e.latest.version {
		return fmt.Errorf("version %d of the shard map cannot follow version %d", next.version, e.latest.version)
	}
	if err := e.store(ctx, shard, next, with); err != nil {
		return err
	}
	e.latest = next
	return nil
}

// Publish brings every shard's copy up to date.
func (e *Editor) Publish(ctx context.Context) error {
	for _, name := range e.site.ShardNames() {
		if e.copies[name].version > 0 {
			continue
		}
		if err := pg.RefuseWidePublications(ctx, e.conns[name], e.site.Ignore); err != nil {
			return fmt.Errorf("store the first map on %s: %w", name, err)
		}
	}
	for _, name := range e.site.ShardNames() {
		if e.copies[name].version < e.latest.version {
			if err := e.store(ctx, name, e.latest, nil); err != nil {
				return err
			}
		}
	}
	return nil
}

func (e *Editor) store(ctx context.Context, shard string, m *Map, with func(pgx.Tx) error) error {
	if e.copies[shard].version == 0 {
		if err := pg.Migrate(ctx, e.conns[shard], Component); err != nil {
			return err
		}
	}
	err := pg.WithShortLocks(ctx, e.conns[shard], "change the shard map on "+shard, func(tx pgx.Tx) error {
		// Other shards act on this commit, so a crash must not take it back.
		if _, err := tx.Exec(ctx, durableSQL); err != nil {
			return err
		}
		if with != nil {
			if err := with(tx); err != nil {
				return err
			}
		}
		return Store(ctx, tx, shard, m)
	})
	if err == nil {
		e.copies[shard] = m
	}
	return err
}

// AwaitAsserts returns once the transactions that have called waybill.assert_owner on the shard have ended.
func AwaitAsserts(ctx context.Context, conn *pgx.Conn) error {
	return pg.WithShortLocks(ctx, conn, "outlast the callers of waybill.assert_owner", func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, awaitAssertsSQL)
		return err
	})
}

// durableSQL makes the present transaction wait for its commit to be flushed, even if the database's default does not.
const durableSQL = "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"
