package pg

import (
	"cmp"
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// LockClass is the first key of one of Waybill's advisory locks. This is the
// list of them all. A stored function may hold a number, so none ever changes.
type LockClass int32

// The classes.
const (
	LockSchema       LockClass = 1463900501 // changes to schema waybill
	LockLinks        LockClass = 1463900502 // on a target: 0 for its list of links, else one link's mirrored schema
	LockJobWriter    LockClass = 1463900503 // shared by the transactions of a job's owner
	LockJobOwner     LockClass = 1463900504 // held by a job's owner
	LockReaderAlive  LockClass = 1463900505 // shared by the nodes that run a link's reader
	LockTopic        LockClass = 1463900508 // the set-up of topics
	LockProcess      LockClass = 1463900509 // shared by the sessions of one process
	LockSession      LockClass = 1463900510 // held by one session, so that its process can find it
	LockCopy         LockClass = 1463900520 // one first copy's chunks
	LockHandover     LockClass = 1463900530 // switchovers, failovers and rejoins to one site
	LockRegistration LockClass = 1463900531 // on a source: its list of readers
	LockShardMap     LockClass = 1463900580 // 0 for edits of the map, 1 for asserts of a range, 2 for a new shard's set-up
)

// Holding runs work with the session's lock on key 0 of the class.
func (c LockClass) Holding(ctx context.Context, conn *pgx.Conn, work func() error) error {
	if _, err := conn.Exec(ctx, fmt.Sprintf("SELECT pg_advisory_lock(%d, 0)", c)); err != nil {
		return err
	}
	err := work()
	_, unlockErr := conn.Exec(ctx, fmt.Sprintf("SELECT pg_advisory_unlock(%d, 0)", c))
	return cmp.Or(err, unlockErr)
}

// HoldersSQL is a FROM clause for the sessions of this database that hold a lock. key must not be negative.
func (c LockClass) HoldersSQL(key int32) string {
	return fmt.Sprintf(`FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 2 AND classid = %d AND objid = %d
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`, c, key)
}

// Held reports whether any session holds a lock.
func (c LockClass) Held(ctx context.Context, q Querier, key int32) (held bool, err error) {
	err = q.QueryRow(ctx, "SELECT EXISTS (SELECT "+c.HoldersSQL(key)+")", Once).Scan(&held)
	return held, err
}
