// Package publish keeps a source's publications, and the replica identities that they need.
//
// Invariant: no table is published without an identity, so publishing never makes an update fail.
package publish

import (
	"context"
	_ "embed"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// Result is the state in which Tables left a publication.
type Result struct {
	Created bool         // it did not exist, or had been set to leave out some operations
	Added   []change.OID // the users' tables that were not safely in it before

	// Polled lists the selected tables that cannot be published, with the reason.
	Polled map[change.OID]string

	// Membership gives each published user table's pg_publication_rel OID,
	// which changes if the table is taken out and put back.
	Membership map[change.OID]change.OID

	Binary bool // every published column can travel in binary
}

// tablesPerTransaction keeps a transaction's locks well within the server's lock table.
const tablesPerTransaction = 200

//go:embed candidates.sql
var candidatesSQL string

var allCandidatesSQL, someCandidatesSQL = candidatesWhere("true"), candidatesWhere("c.oid = ANY ($2)")

func candidatesWhere(which string) string {
	return strings.NewReplacer("{{identity}}", schema.IdentitySQL, "{{user_schemas}}", pg.UserSchemas,
		"{{user_relation}}", pg.UserRelation, "{{which}}", which).Replace(candidatesSQL)
}

type candidate struct {
	oid           change.OID
	name, root    pg.Name
	own           bool
	membership    change.OID // 0 if it is not published
	lacksIdentity bool
	obstacle      string
}

type publisher struct {
	conn   *pgx.Conn
	name   string
	sel    schema.Selection
	always []pg.Name
}

// Tables makes a publication list the selected tables that hold rows, Waybill's
// tables in always, and schema.LogTable. It returns only when every transaction that
// wrote to a table before it was added has ended: a snapshot taken afterwards
// and the stream then miss nothing between them. It takes no table out for
// having been renamed, and returns a *RenamedError instead.
func Tables(ctx context.Context, conn *pgx.Conn, publication string, sel schema.Selection, always []pg.Name) (Result, error) {
	p := publisher{conn: conn, name: publication, sel: sel, always: append(slices.Clone(always), schema.LogTable)}
	published, err := p.publish(ctx)
	if pg.Code(err) == pg.InsufficientPrivilege {
		return Result{}, &pg.UserError{What: "cannot publish the source's tables", Err: err,
			Next: "connect as a role that owns them and has CREATE on the database; waybill check lists what is missing"}
	}
	if err != nil {
		return Result{}, fmt.Errorf("publish the source's tables: %w", err)
	}
	return published, nil
}

// look is a publication as it stands.
type look struct {
	creation  string // see creationSQL
	chosenBy  []string
	tables    []candidate
	unawaited []change.OID // see awaitWriters
	binary    bool
}

func (p publisher) look(ctx context.Context) (seen look, err error) {
	err = pg.Together(ctx, p.conn, pg.Into(ctx, &seen.creation, p.creationSQL), func(q pg.Querier) (err error) {
		seen.chosenBy, err = readPatterns(ctx, q, p.name)
		return err
	}, func(q pg.Querier) (err error) {
		seen.tables, err = collectCandidates(q.Query(ctx, allCandidatesSQL, p.name))
		return err
	}, func(q pg.Querier) error {
		return q.QueryRow(ctx, "SELECT array_agg(relation::oid ORDER BY relation::oid) FROM waybill.publishing WHERE publication = $1",
			p.name).Scan(&seen.unawaited)
	}, pg.Into(ctx, &seen.binary, p.binary))
	return seen, err
}

func (p publisher) publish(ctx context.Context) (Result, error) {
	if err := p.widenIdentities(ctx); err != nil {
		return Result{}, err
	}
	for created := false; ; {
		seen, err := p.look(ctx)
		if err == nil && seen.creation != "" {
			created = true
			err = pg.ChangeWithShortLocks(ctx, p.conn, "create the publication", schema.SourceLock, func(q pg.Querier) (string, error) {
				return p.creationSQL(ctx, q)
			})
		}
		if err == nil {
			err = requireNames(p.sel, seen.tables, seen.chosenBy)
		}
		if err != nil {
			return Result{}, err
		}
		amiss := slices.DeleteFunc(slices.Clone(seen.tables), p.inOrder)
		if !slices.Equal(seen.chosenBy, p.sel.Tables) {
			now := p.sel.Tables
			if len(amiss) > 0 {
				now = nil // until they are mended, no patterns describe the tables
			}
			if err := p.writePatterns(ctx, now); err != nil {
				return Result{}, err
			}
		}
		if len(amiss) == 0 {
			return p.conclude(seen, created), p.awaitWriters(ctx, seen.unawaited)
		}
		// A table that was renamed or dropped meanwhile fails its turn, and the next look has it right.
		if err := p.mendAll(ctx, amiss); err != nil && !pg.Missing(err) {
			return Result{}, err
		}
	}
}

// creationSQL makes the publication, or has it send every operation again. It is "" if all is in order.
func (p publisher) creationSQL(ctx context.Context, q pg.Querier) (sql string, err error) {
	options := "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"
	if pg.Major(p.conn.PgConn()) >= 18 {
		options += ", publish_generated_columns = stored" // or a generated column in an identity fails every update
	}
	err = q.QueryRow(ctx, `SELECT coalesce((SELECT CASE WHEN pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot
		AND coalesce(to_jsonb(p) ->> 'pubgencols', 's') = 's' THEN '' ELSE 'ALTER PUBLICATION %s SET (%s)' END
		FROM pg_publication p WHERE pubname = $1), 'CREATE PUBLICATION %s WITH (%s)')`, p.name).Scan(&sql)
	if err != nil || sql == "" {
		return "", err
	}
	return fmt.Sprintf(sql, pg.Ident(p.name), options), nil
}

func collectCandidates(rows pgx.Rows, _ error) ([]candidate, error) { // CollectRows reports the error
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (c candidate, err error) {
		err = row.Scan(&c.oid, &c.name.Schema, &c.name.Name, &c.root.Schema, &c.root.Name, &c.own, &c.membership, &c.lacksIdentity, &c.obstacle)
		return c, err
	})
}

func (p publisher) wants(c candidate) bool {
	if c.own && pg.HoldsMessages(c.name) {
		return c.obstacle == "" && slices.Contains(p.always, pg.OutboxTable) // which stands for all of them
	}
	if c.own {
		return slices.Contains(p.always, c.name) // an obstacle here must be an error
	}
	return c.obstacle == "" && p.sel.Includes(c.name, c.root)
}

func (p publisher) inOrder(c candidate) bool {
	if p.wants(c) {
		return c.membership != 0 && !c.lacksIdentity
	}
	return c.membership == 0
}

func (p publisher) mendAll(ctx context.Context, amiss []candidate) error {
	// schema.LogTable goes first: by it the event trigger knows the publications that it must look after.
	var own, keyed []candidate
	var groups [][]candidate
	for _, c := range amiss {
		switch {
		case c.own:
			own = append(own, c)
		case c.lacksIdentity: // needs an exclusive lock, which must not be held while waiting for another
			groups = append(groups, []candidate{c})
		default:
			keyed = append(keyed, c)
		}
	}
	chunks := slices.Collect(slices.Chunk(append(own, keyed...), tablesPerTransaction))
	for _, group := range slices.Concat(chunks, groups) {
		if err := p.mend(ctx, group); err != nil {
			return err
		}
	}
	return nil
}

// mend decides under the tables' locks, so that none is published after losing its key.
func (p publisher) mend(ctx context.Context, group []candidate) error {
	// Nothing relies on this commit until awaitWriters has made a later one.
	locks := []string{schema.SourceLock, "SET LOCAL synchronous_commit = off"}
	var oids []change.OID
	for _, c := range group {
		oids = append(oids, c.oid)
		if p.wants(c) {
			locks = append(locks, "LOCK ONLY "+c.name.SQL()+" IN SHARE UPDATE EXCLUSIVE MODE")
		}
	}
	what := "publish " + group[len(group)-1].name.String()
	return pg.ChangeWithShortLocks(ctx, p.conn, what, strings.Join(locks, ";"), func(q pg.Querier) (string, error) {
		locked, err := collectCandidates(q.Query(ctx, someCandidatesSQL, p.name, oids))
		return p.mendingSQL(locked), err
	})
}

func (p publisher) mendingSQL(group []candidate) string {
	var add, drop, sql []string
	for _, c := range slices.DeleteFunc(group, p.inOrder) {
		if !p.wants(c) {
			drop = append(drop, "ONLY "+c.name.SQL())
			continue
		}
		if c.lacksIdentity {
			sql = append(sql, fullIdentitySQL(c.name))
		}
		if c.membership == 0 {
			add = append(add, "ONLY "+c.name.SQL())
			sql = append(sql, fmt.Sprintf("INSERT INTO waybill.publishing VALUES (%s, %d::oid) ON CONFLICT DO NOTHING", pg.Literal(p.name), c.oid))
		}
	}
	if len(add) > 0 {
		sql = append(sql, "ALTER PUBLICATION "+pg.Ident(p.name)+" ADD TABLE "+strings.Join(add, ", "))
	}
	if len(drop) > 0 {
		sql = append(sql, "ALTER PUBLICATION "+pg.Ident(p.name)+" DROP TABLE "+strings.Join(drop, ", "))
	}
	return strings.Join(sql, ";")
}

func (p publisher) conclude(seen look, created bool) Result {
	published := Result{Created: created, Binary: seen.binary, Polled: map[change.OID]string{}, Membership: map[change.OID]change.OID{}}
	for _, c := range seen.tables {
		switch {
		case c.own || !p.sel.Includes(c.name, c.root):
		case c.obstacle != "":
			published.Polled[c.oid] = c.obstacle
		default:
			published.Membership[c.oid] = c.membership
			if _, found := slices.BinarySearch(seen.unawaited, c.oid); found {
				published.Added = append(published.Added, c.oid)
			}
		}
	}
	return published
}

// binary looks at one table for each column type.
func (p publisher) binary(ctx context.Context, q pg.Querier) (bool, error) {
	tables, err := pg.QueryTables(ctx, q, `SELECT DISTINCT min(a.attrelid) AS oid FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
		JOIN pg_attribute a ON a.attrelid = r.prrelid AND a.attnum > 0 AND NOT a.attisdropped
		WHERE p.pubname = `+pg.Literal(p.name)+` AND r.prrelid NOT IN (SELECT oid FROM pg_class WHERE relnamespace = 'waybill'::regnamespace)
		GROUP BY a.atttypid`)
	return !slices.ContainsFunc(tables, func(t *pg.Table) bool { return !t.Binary() }), err
}

// awaitWriters waits out the transactions that have written to newly published tables. It watches their
// locks and takes none, so nobody queues behind it. The list of those tables is stored, so a crash cannot skip the wait.
func (p publisher) awaitWriters(ctx context.Context, tables []change.OID) error {
	if len(tables) == 0 {
		return nil
	}
	// By transaction id, which outlasts PREPARE TRANSACTION. A writer with no id yet has written nothing.
	const writers = `WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
		SELECT ARRAY(SELECT x.transactionid::text FROM locks x WHERE x.locktype = 'transactionid' AND x.mode = 'ExclusiveLock'
			AND (x.transactionid::text = ANY ($2) OR x.virtualtransaction IN (
				SELECT virtualtransaction FROM locks WHERE relation = ANY ($1) AND mode = 'RowExclusiveLock'
				AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))))`
	var running []string
	for attempt, watched := 0, tables; ; attempt, watched = attempt+1, nil {
		if err := p.conn.QueryRow(ctx, writers, pg.Once, watched, running).Scan(&running); err != nil {
			return err
		}
		if len(running) == 0 {
			break
		}
		if attempt%60 == 10 {
			slog.Info("waiting for transactions that wrote to a table before it was published", "transactions", running)
		}
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 5*time.Millisecond, 500*time.Millisecond)); err != nil {
			return err
		}
	}
	_, err := p.conn.Exec(ctx, "DELETE FROM waybill.publishing WHERE publication = $1 AND relation::oid = ANY ($2)", pg.Once, p.name, tables)
	return err
}

// Drop drops a publication, and gives tables back the replica identity
// that they had before Waybill, unless another publication needs the full one.
func Drop(ctx context.Context, conn *pgx.Conn, publication string) error {
	err := pg.WithShortLocks(ctx, conn, "drop the publication", func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, schema.SourceLock+"; DROP PUBLICATION IF EXISTS "+pg.Ident(publication))
		return err
	})
	if err == nil {
		err = pg.IfInstalled(ctx, conn, schema.SourceComponent, func() error { return restoreIdentities(ctx, conn, publication) })
	}
	if err != nil {
		return fmt.Errorf("remove publication %s: %w", publication, err)
	}
	return nil
}

func restoreIdentities(ctx context.Context, conn *pgx.Conn, publication string) error {
	if _, err := conn.Exec(ctx, "DELETE FROM waybill.publishing WHERE publication = $1", publication); err != nil {
		return err
	}
	const unneeded = `WITH published AS MATERIALIZED (SELECT format('%I.%I', t.schemaname, t.tablename) AS name
			FROM pg_publication_tables t JOIN pg_publication p USING (pubname) WHERE p.pubupdate OR p.pubdelete)
		SELECT format('DELETE FROM waybill.full_identity WHERE relation::oid = %s;', f.relation::oid) || coalesce((
			SELECT format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', f.relation, CASE f.previous WHEN 'n' THEN 'NOTHING' ELSE 'DEFAULT' END)
			FROM pg_class c WHERE c.oid = f.relation AND c.relreplident = 'f' AND pg_has_role(c.relowner, 'USAGE')), '')
		FROM waybill.full_identity f WHERE f.relation::text NOT IN (TABLE published) AND NOT EXISTS (
			SELECT FROM pg_partition_ancestors(f.relation) a WHERE a.relid::text IN (TABLE published)) LIMIT 1`
	for done := false; !done; {
		err := pg.WithShortLocks(ctx, conn, "restore a replica identity", func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, schema.SourceLock); err != nil {
				return err
			}
			var sql string
			if err := tx.QueryRow(ctx, "SELECT coalesce(("+unneeded+"), '')").Scan(&sql); err != nil {
				return err
			}
			done = sql == ""
			_, err := tx.Exec(ctx, sql)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}
