package state

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/pg"
)

// Besides its machine's states, a lane's owner reports these.
const (
	Stopped      = "stopped"         // it ships nothing
	AwaitingMove = "awaiting a move" // a range is between two owners
)

// The subjects of the notes that a lane's owner leaves for status.
const (
	LoadNote     = "load"             // why the last attempt at a first copy or a recovery failed
	TopicsNote   = "topics"           // why the standbys of the source's topics are out of date
	WALLimitNote = "max_retained_wal" // of the node that last ran the lane, in bytes
)

// LaneKey names a lane within its target shard.
type LaneKey struct{ Link, Source string }

// Job is the lane as something to own. Its epoch is in its cursor, so that each batch checks it at no cost.
func (k LaneKey) Job() job.Job {
	return job.Job{
		Name: "lane " + k.CopyID(), Table: "waybill.cursor",
		Where: "link = " + pg.Literal(k.Link) + " AND source = " + pg.Literal(k.Source),
	}
}

// CopyID names the lane's first copy.
func (k LaneKey) CopyID() string { return k.Link + "/" + k.Source }

// Ensure gives the lane its rows. One that has lost its cursor starts afresh.
// It fails for a link that has been stopped since the caller read it, and keeps that from happening before tx ends.
func (k LaneKey) Ensure(ctx context.Context, tx pg.Querier, mayBeStopped bool) error {
	var stopped bool
	err := tx.QueryRow(ctx, `WITH earlier AS (SELECT FROM waybill.cursor WHERE link = $1 AND source = $2),
		cursor AS (INSERT INTO waybill.cursor (link, source) VALUES ($1, $2) ON CONFLICT DO NOTHING),
		lane AS (INSERT INTO waybill.lane (link, source, phase) VALUES ($1, $2, 'new')
			ON CONFLICT (link, source) DO UPDATE SET phase = 'new' WHERE NOT EXISTS (SELECT FROM earlier))
		SELECT paused OR dropping FROM waybill.link WHERE id = $1 FOR SHARE`, pg.Once, k.Link, k.Source).Scan(&stopped)
	if err == nil && stopped && !mayBeStopped {
		return ErrRestart
	}
	return err
}

// Read returns what is stored of the lane, less its publication. That is zero if either of its rows is missing.
func (k LaneKey) Read(ctx context.Context, q pg.Querier) (cursor.Stored, error) {
	return k.read(ctx, q, false)
}

// ReadWhole is Read for the lane's owner.
func (k LaneKey) ReadWhole(ctx context.Context, q pg.Querier) (cursor.Stored, error) {
	return k.read(ctx, q, true)
}

func (k LaneKey) read(ctx context.Context, q pg.Querier, whole bool) (s cursor.Stored, err error) {
	err = q.QueryRow(ctx, `SELECT (c.lsn - '0/0')::int8, c.xid, c.commit_time, c.ship_time, c.rows_applied, c.decision,
			to_jsonb(l) - 'published', CASE WHEN $3 THEN l.published END
		FROM waybill.cursor c JOIN waybill.lane l USING (link, source) WHERE link = $1 AND source = $2`, pg.Once, k.Link, k.Source, whole).
		Scan(&s.Last.LSN, &s.Last.XID, (*zeronull.Timestamptz)(&s.Last.Time), (*zeronull.Timestamptz)(&s.ShipTime),
			&s.RowsApplied, &s.Decision, &s.Record, &s.Published)
	if err != nil && !errors.Is(err, pgx.ErrNoRows) {
		return s, fmt.Errorf("read a lane's position: %w", err)
	}
	return s, nil
}

// Progress is what a commit stores of a lane.
type Progress struct {
	Position cursor.Position
	Record   *cursor.Record   // nil if it is unchanged
	Global   *cursor.Landmark // the oldest of all lanes from the same source shard; nil to leave it
	Durable  bool
}

// Advance stores progress in one statement, which fails unless the epoch is still the latest.
func (k LaneKey) Advance(epoch int64, p Progress) apply.Statement {
	at := p.Position
	s := apply.Statement{SQL: "SELECT waybill.advance($1, $2, $3, $4, $5, $6, $7, $8, $9)", Args: []string{
		k.Link, k.Source, strconv.FormatInt(epoch, 10), at.Last.LSN.String(), strconv.FormatUint(uint64(at.Last.XID), 10),
		timeText(at.Last.Time), timeText(at.ShipTime), strconv.FormatInt(at.RowsApplied, 10), at.Decision,
	}}
	if p.Durable {
		s.SQL += ", (" + job.Durably + ")"
	}
	if p.Record == nil {
		return s
	}
	with := "record AS (" + storeRecordSQL("$10") + ")"
	s.Args = append(s.Args, asJSON(p.Record))
	if m := p.Global; m != nil {
		with += "," + storeGlobalSQL
		s.Args = append(s.Args, m.Cluster, strconv.FormatInt(m.Timeline, 10), m.Heartbeat, strconv.FormatUint(uint64(m.Horizon), 10))
	}
	s.SQL = "WITH " + with + " " + s.SQL
	return s
}

const storeGlobalSQL = `global AS (INSERT INTO waybill.global_horizon VALUES ($1, $2, $11, $12, $13, $14)
	ON CONFLICT (link, source) DO UPDATE SET cluster = $11, timeline = $12, heartbeat = $13, horizon = $14)`

const recordColumns = `phase, cluster, timeline, heartbeat, horizon, snapshot, snapshot_until, fingerprint, polled, stale,
	drift, careful_until, blocked, recovery, forked, recoveries, rows_recovered, rows_saved, rows_discarded, rows_drifted,
	ranges_gained, placed, seat, held`

// storeRecordSQL takes the record from a parameter, and the lane's key from $1 and $2.
func storeRecordSQL(parameter string) string {
	return `UPDATE waybill.lane SET (` + recordColumns + `) = (
		SELECT ` + recordColumns + ` FROM json_populate_record(NULL::waybill.lane, ` + parameter + `)) WHERE link = $1 AND source = $2`
}

// Record stores only the lane's record.
func (k LaneKey) Record(r cursor.Record) apply.Statement {
	return apply.Statement{SQL: storeRecordSQL("$3"), Args: []string{k.Link, k.Source, asJSON(r)}}
}

// Continues fails unless the cursor stands at a transaction.
func (k LaneKey) Continues(last change.Txn) apply.Statement {
	return apply.Statement{
		SQL: `SELECT waybill.require_epoch(EXISTS (
			SELECT FROM waybill.cursor WHERE link = $1 AND source = $2 AND lsn = $3::pg_lsn AND xid = $4::int8))`,
		Args: []string{k.Link, k.Source, last.LSN.String(), strconv.FormatUint(uint64(last.XID), 10)},
	}
}

func timeText(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(time.RFC3339Nano)
}

// Published stores the publication as the lane's target reflects it.
func (k LaneKey) Published(m cursor.Membership) apply.Statement {
	return apply.Statement{
		SQL:  "UPDATE waybill.lane SET published = $3 WHERE link = $1 AND source = $2",
		Args: []string{k.Link, k.Source, asJSON(m)},
	}
}

// ReadGlobalHorizon returns the first that any of some shards has, or none.
func (k LaneKey) ReadGlobalHorizon(ctx context.Context, shards []pg.Endpoint) cursor.Landmark {
	marks := make([]cursor.Landmark, len(shards))
	_ = Glance(ctx, shards, func(ctx context.Context, i int, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT to_jsonb(g) FROM waybill.global_horizon g WHERE link = $1 AND source = $2",
			k.Link, k.Source).Scan(&marks[i])
	})
	return cmp.Or(marks...)
}

// CountInPhase counts a link's lanes from some source shards that are in one of some phases.
func CountInPhase(ctx context.Context, q pg.Querier, link string, sources []string, phases []cursor.Phase) (n int, err error) {
	err = q.QueryRow(ctx, "SELECT count(*) FROM waybill.lane WHERE link = $1 AND source = ANY ($2) AND phase = ANY ($3)",
		link, sources, phases).Scan(&n)
	return n, err
}

// SafeTime is the oldest ship time of a link's lanes into one shard, or nil if any has none.
func SafeTime(ctx context.Context, q pg.Querier, link string) (safe *time.Time, err error) {
	err = q.QueryRow(ctx, "SELECT CASE WHEN bool_and(ship_time IS NOT NULL) THEN min(ship_time) END FROM waybill.cursor WHERE link = $1",
		link).Scan(&safe)
	return safe, err
}

// PreparedName names a transaction of an atomic batch. It has the shard too, since a cluster's databases share such names.
func (k LaneKey) PreparedName(target int, decision string) string {
	return fmt.Sprintf("%s%d:%s", k.preparedPrefix(), target, decision)
}

func (k LaneKey) preparedPrefix() string { return "waybill:" + k.Link + ":" + k.Source + ":" }

// SettleInDoubt finishes what an earlier owner left prepared on one target shard. first is the shard that decides.
func (k LaneKey) SettleInDoubt(ctx context.Context, conn pg.Querier, first pg.Endpoint) error {
	rows, _ := conn.Query(ctx, "SELECT gid FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, $1)", pg.Once,
		k.preparedPrefix()) // CollectRows reports the error
	inDoubt, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil || len(inDoubt) == 0 {
		return err
	}
	var decided cursor.Stored
	err = first.With(ctx, func(conn *pgx.Conn) error {
		// The new epoch makes the decision final: its owner can no longer commit.
		if err := conn.QueryRow(ctx, k.Job().InterruptSQL()).Scan(nil, nil); err != nil {
			return err
		}
		decided, err = k.Read(ctx, conn)
		return err
	})
	if err != nil {
		return fmt.Errorf("read the fate of a prepared transaction from %s: %w", first.Name, err)
	}
	for _, name := range inDoubt {
		command := "ROLLBACK PREPARED "
		if strings.HasSuffix(name, ":"+decided.Decision) {
			command = "COMMIT PREPARED "
		}
		if _, err := conn.Exec(ctx, command+pg.Literal(name)); err != nil {
			return fmt.Errorf("settle prepared transaction %s: %w", name, err)
		}
	}
	return nil
}
