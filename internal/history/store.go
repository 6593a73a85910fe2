package history

import (
	"context"
	"crypto/rand"
	_ "embed" // the tables
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// partsPerKeep bounds what is kept past its time: an eighth more.
const partsPerKeep = 8

//go:embed store.sql
var storeSQL string

// Component is history's share of the waybill schema.
var Component = pg.Component{Name: "history", Steps: []string{storeSQL}, Drop: `
	DROP FUNCTION waybill.history_seal, waybill.history_protect, waybill.history_mention;
	DROP TABLE waybill.history_part, waybill.history_shape, waybill.history_gap`}

// pagesSQL makes a part. A page is compressed already. summary is NULL if no transaction ends on the page.
const pagesSQL = `CREATE TABLE %[1]s (
	number int8 NOT NULL, first_lsn pg_lsn NOT NULL, last_lsn pg_lsn NOT NULL,
	first_time timestamptz NOT NULL, last_time timestamptz NOT NULL, terms int4[] NOT NULL, summary bytea, changes bytea NOT NULL);
ALTER TABLE %[1]s ALTER terms SET STORAGE EXTERNAL, ALTER summary SET STORAGE EXTERNAL, ALTER changes SET STORAGE EXTERNAL;
CREATE INDEX ON %[1]s (last_time) WHERE summary IS NOT NULL;
CREATE INDEX ON %[1]s USING gin (terms)`

// Statement is SQL that must run in the transaction of the batch that it describes. Its arguments are text.
type Statement struct {
	SQL  string
	Args []string
}

// Lane says whose history a Recorder keeps, and for how long.
type Lane struct {
	Link, Key string
	Source    string // the source shard's name in the ids of its transactions
	Keep      time.Duration
	Omissions []string // what the link does not carry, in words
}

func (l Lane) keepText() string { return fmt.Sprintf("%d milliseconds", l.Keep.Milliseconds()) }

// partSpan is how long one part takes pages.
func (l Lane) partSpan() time.Duration { return max(l.Keep/partsPerKeep, time.Second) }

func newPartName(kind string) string {
	return "history_" + kind + "_" + strings.ToLower(rand.Text()[:10])
}

func partTable(name string) pg.Name { return pg.Name{Schema: "waybill", Name: name} }

// Open takes up a lane's history, on the connection that applies its batches. shipped is how far
// the lane has come, or zero if it is new.
func Open(ctx context.Context, conn *pgx.Conn, lane Lane, shipped time.Time) (*Recorder, error) {
	if err := pg.Migrate(ctx, conn, Component); err != nil {
		return nil, err
	}
	r := newRecorder(conn, lane)
	if err := r.resume(ctx, shipped); err != nil {
		return nil, fmt.Errorf("open the history: %w", err)
	}
	return r, r.Tend(ctx)
}

func (r *Recorder) resume(ctx context.Context, shipped time.Time) error {
	var left float64
	err := r.conn.QueryRow(ctx, `WITH kept AS (UPDATE waybill.history_part SET keep = $3::interval WHERE link = $1 AND lane = $2 AND keep <> $3::interval)
		SELECT name, CASE WHEN keep = $3::interval AND source = $4 AND omissions = coalesce($5::text[], '{}')
			THEN extract(epoch FROM closes_at - now()) ELSE 0 END
		FROM waybill.history_part WHERE link = $1 AND lane = $2 AND latest`,
		pg.Once, r.lane.Link, r.lane.Key, r.lane.keepText(), r.lane.Source, r.lane.Omissions).Scan(&r.part, &left)
	r.closesAt = time.Now().Add(time.Duration(left * float64(time.Second)))
	switch {
	case !errors.Is(err, pgx.ErrNoRows):
		return err
	case shipped.IsZero():
		return nil
	}
	var since *time.Time // where the lane's earlier history ends, if it has any
	err = r.conn.QueryRow(ctx, "SELECT max(closes_at) FROM waybill.history_part WHERE link = $1 AND lane = $2 AND paged",
		pg.Once, r.lane.Link, r.lane.Key).Scan(&since)
	if err != nil {
		return err
	}
	return r.execute(ctx, r.gapStatement(Gap{Since: since, Until: shipped, Reason: "history was off"}))
}

// Suspend notes that a lane goes on without history. What it has kept still expires.
func Suspend(ctx context.Context, conn *pgx.Conn, link, lane string, shipped time.Time) error {
	if shipped.IsZero() { // as just after a recovery
		shipped = time.Now()
	}
	err := pg.IfInstalled(ctx, conn, Component, func() error {
		_, err := conn.Exec(ctx, "UPDATE waybill.history_part SET latest = false, closes_at = least(closes_at, $3) WHERE link = $1 AND lane = $2 AND latest",
			pg.Once, link, lane, shipped)
		return err
	})
	if err != nil {
		return fmt.Errorf("turn the history off: %w", err)
	}
	return nil
}

// Tend starts a new part when one is due. No transaction may be open. It seldom has anything to do.
func (r *Recorder) Tend(ctx context.Context) error {
	due := !time.Now().Before(r.closesAt)
	if !due && !r.newTables {
		return nil
	}
	err := pgx.BeginFunc(ctx, r.conn, func(tx pgx.Tx) error {
		if due {
			if err := r.startPart(ctx); err != nil {
				return err
			}
		}
		return pg.SetRights(ctx, tx)
	})
	if err != nil {
		return fmt.Errorf("start a part of the history: %w", err)
	}
	r.newTables = false
	return nil
}

func (r *Recorder) startPart(ctx context.Context) error {
	name, span := newPartName("pages"), r.lane.partSpan()
	if _, err := r.conn.Exec(ctx, fmt.Sprintf(pagesSQL, partTable(name).SQL())); err != nil {
		return err
	}
	// A batch may have run past the old part's end.
	_, err := r.conn.Exec(ctx, `UPDATE waybill.history_part SET latest = false, closes_at = CASE WHEN $2 THEN now() ELSE least(closes_at, now()) END
		WHERE name = $1`, pg.Once, r.part, r.pages > 0)
	if err != nil {
		return err
	}
	r.part, r.closesAt, r.mentioned = name, time.Now().Add(span), map[int64]bool{}
	return r.register(ctx, name, true)
}

// register enters a new table in the list of parts. It expires with the present part's pages.
func (r *Recorder) register(ctx context.Context, name string, paged bool) error {
	_, err := r.conn.Exec(ctx, `WITH added AS (INSERT INTO waybill.history_part
		VALUES ($1, $2, $3, $4, $5, $5, clock_timestamp() + make_interval(secs => $6), $7::interval, coalesce($8::text[], '{}')))
		SELECT waybill.history_seal($1)`, pg.Once,
		name, r.lane.Link, r.lane.Key, r.lane.Source, paged, max(0, time.Until(r.closesAt).Seconds()), r.lane.keepText(), r.lane.Omissions)
	return err
}

// Protect follows DDL, which may have hidden rows from roles that could read them so far.
func (r *Recorder) Protect(ctx context.Context) error {
	_, err := r.conn.Exec(ctx, "SELECT waybill.history_protect(ARRAY(SELECT name FROM waybill.history_part WHERE link = $1 AND lane = $2), NULL)",
		pg.Once, r.lane.Link, r.lane.Key)
	return err
}

// Purge is for a column that the target must no longer have. Pages mix tables, so it empties
// each part that has any of its values, and leaves a gap up to an instant. A partition that was dropped
// counts whatever its columns were called, since a rename after that left no trace in it.
func Purge(ctx context.Context, conn *pgx.Conn, loss Loss, root pg.Name, until time.Time) error {
	if version, err := pg.Version(ctx, conn, Component); err != nil || version == 0 {
		return err
	}
	reason := "a rule began to omit " + pg.Qualified(loss.Table.String(), loss.Column) + ", so earlier history was erased"
	var names []string
	err := conn.QueryRow(ctx, `WITH parts AS (SELECT * FROM waybill.history_part p WHERE to_regclass(format('waybill.%I', name)) IS NOT NULL
			AND EXISTS (SELECT FROM waybill.history_shape s JOIN pg_attribute a ON a.attrelid = to_regclass($1) AND a.attname = $2
				WHERE s.part = p.name AND CASE WHEN EXISTS (SELECT FROM pg_class WHERE oid = s.rel)
					THEN s.rel = a.attrelid AND (a.attnum = ANY (s.numbers) OR $2 = ANY (s.columns))
					ELSE s.tree = pg_partition_root(a.attrelid) OR s.root = $5 AND $2 = ANY (s.columns) END)),
		gaps AS (INSERT INTO waybill.history_gap (link, source, until, reason, expires_at)
			SELECT link, source, $3, $4, now() + max(keep) FROM parts GROUP BY link, source)
		SELECT ARRAY(SELECT format('waybill.%I', name) FROM parts)`, loss.Table.SQL(), loss.Column, until, reason, root.String()).Scan(&names)
	if err == nil && len(names) > 0 {
		_, err = conn.Exec(ctx, "TRUNCATE "+strings.Join(names, ", "))
	}
	if err != nil {
		return fmt.Errorf("erase the history of a column that is omitted: %w", err)
	}
	return nil
}

// Tend drops whatever any link has kept in a database for long enough, and protects the rest.
// A part that is being read is left for the next call.
func Tend(ctx context.Context, conn *pgx.Conn) error {
	// A lane's latest part outlives its time only while the lane is stopped. Its entry stays, to show that nothing was missed.
	due, err := pg.Stored[string](ctx, conn, Component, `WITH gaps AS (DELETE FROM waybill.history_gap g WHERE expires_at < now() AND NOT EXISTS (
			SELECT FROM waybill.history_part p WHERE p.link = g.link AND g.until + 2 * p.keep > now()))
		SELECT name FROM waybill.history_part WHERE closes_at + keep < now() AND to_regclass(format('waybill.%I', name)) IS NOT NULL
		UNION SELECT name FROM waybill.history_part WHERE closes_at + keep < now() AND NOT latest`)
	for _, name := range due {
		if _, err := conn.Exec(ctx, pg.ShortLocksSQL+";"+dropPartSQL(name, "NOT latest")); err != nil && !pg.Locked(err) {
			return fmt.Errorf("drop history that has expired: %w", err)
		}
	}
	if err != nil {
		return err
	}
	// Tables can gain row security while no lane records: after a switchover, or with history off.
	return pg.IfInstalled(ctx, conn, Component, func() error {
		_, err := conn.Exec(ctx, pg.ShortLocksSQL+"; SELECT waybill.history_protect(ARRAY(SELECT name FROM waybill.history_part), NULL)")
		if pg.Locked(err) {
			return nil
		}
		return err
	})
}

func dropPartSQL(name, forget string) string {
	return fmt.Sprintf(`DROP TABLE IF EXISTS %s; DELETE FROM waybill.history_shape WHERE part = %s;
		DELETE FROM waybill.history_part WHERE name = %[2]s AND %s`, partTable(name).SQL(), pg.Literal(name), forget)
}

// Remove drops all that some links have kept in a database, and history's own tables after the last link's.
func Remove(ctx context.Context, conn *pgx.Conn, links []string) error {
	return pg.IfInstalled(ctx, conn, Component, func() error {
		var names []string
		var others bool
		err := conn.QueryRow(ctx, `WITH gaps AS (DELETE FROM waybill.history_gap WHERE link = ANY ($1))
			SELECT ARRAY(SELECT name FROM waybill.history_part WHERE link = ANY ($1)), EXISTS (SELECT FROM waybill.history_part WHERE link <> ALL ($1))`,
			links).Scan(&names, &others)
		for _, name := range names {
			if err == nil {
				_, err = conn.Exec(ctx, dropPartSQL(name, "true"))
			}
		}
		if err != nil || others {
			return err
		}
		return pg.Remove(ctx, conn, Component)
	})
}

// Size is the bytes that some links' history takes in a database.
func Size(ctx context.Context, conn *pgx.Conn, links []string) (bytes int64, err error) {
	err = pg.IfInstalled(ctx, conn, Component, func() error {
		// A part that is locked is being dropped, or protected.
		return conn.QueryRow(ctx, `SELECT coalesce(sum(pg_total_relation_size(rel)), 0)::int8
			FROM waybill.history_part, to_regclass(format('waybill.%I', name)) rel WHERE link = ANY ($1)
				AND rel <> ALL (ARRAY(SELECT relation FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND relation IS NOT NULL))`, pg.Once, links).Scan(&bytes)
	})
	return bytes, err
}
