package schema

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// Descriptions are stored as bytea, since the target's encoding may lack some of their characters.
var mirrorComponent = pg.Component{Name: "mirror", Steps: []string{`
CREATE TABLE waybill.mirror (
  link text, source text, phase int2 NOT NULL, revision int8 NOT NULL,
  tables text[], exclude text[], hold boolean NOT NULL, hold_security boolean NOT NULL, released boolean NOT NULL,
  PRIMARY KEY (link, source));
CREATE TABLE waybill.mirror_object (
  link text, source text, key text COLLATE "C",
  wanted bytea,
  applied bytea, -- empty if it equals wanted
  problem bytea, needs_rows boolean NOT NULL,
  PRIMARY KEY (link, source, key));
CREATE INDEX ON waybill.mirror_object (link) WHERE problem IS NOT NULL;
-- Events behind one that waits for other source shards. Only its own lane writes a row, so it needs no lock.
CREATE TABLE waybill.mirror_queue (link text, source text, events bytea[] NOT NULL, PRIMARY KEY (link, source));
`}, Drop: "DROP TABLE waybill.mirror, waybill.mirror_object, waybill.mirror_queue"}

// loadHeads reads each of a link's mirrors, without its objects.
func loadHeads(ctx context.Context, q pg.Querier, link string) ([]*plan.State, error) {
	rows, _ := q.Query(ctx, `SELECT source, phase, revision, tables, exclude, hold, hold_security, released
		FROM waybill.mirror WHERE link = $1 ORDER BY source`, link) // CollectRows reports the error
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (*plan.State, error) {
		s := plan.NewState("")
		return s, row.Scan(&s.Source, (*int16)(&s.Phase), &s.Revision, &s.Selection.Tables, &s.Selection.Exclude,
			&s.Holding.All, &s.Holding.ForcedSecurity, &s.Released)
	})
}

func loadObjects(ctx context.Context, q pg.Querier, link string, s *plan.State) error {
	rows, _ := q.Query(ctx, "SELECT key, wanted, applied, problem, needs_rows FROM waybill.mirror_object WHERE link = $1 AND source = $2",
		link, s.Source) // ForEachRow reports the error
	var row plan.Row
	_, err := pgx.ForEachRow(rows, []any{&row.Key, &row.Wanted, &row.Applied, &row.Problem, &row.NeedsRows}, func() error { return s.Load(row) })
	return err
}

const objectsPerStatement = 5000

func save(ctx context.Context, q pg.Querier, link string, s *plan.State, rows []plan.Row) error {
	// Past every revision that an earlier life of this link could have left in someone's memory.
	err := q.QueryRow(ctx, `INSERT INTO waybill.mirror VALUES ($1, $2, $3, pg_current_xact_id()::text::int8 << 16, $4, $5, $6, $7, $8)
		ON CONFLICT (link, source) DO UPDATE SET phase = $3, revision = greatest(mirror.revision + 1, excluded.revision),
			tables = $4, exclude = $5, hold = $6, hold_security = $7, released = $8
		RETURNING revision`, link, s.Source, int16(s.Phase), s.Selection.Tables, s.Selection.Exclude,
		s.Holding.All, s.Holding.ForcedSecurity, s.Released).Scan(&s.Revision)
	for chunk := range slices.Chunk(rows, objectsPerStatement) {
		if err == nil {
			err = saveObjects(ctx, q, link, s.Source, chunk)
		}
	}
	if err != nil {
		return fmt.Errorf("store the mirrored schema: %w", err)
	}
	return nil
}

func saveObjects(ctx context.Context, q pg.Querier, link, source string, chunk []plan.Row) error {
	n := len(chunk)
	keys, wanted, applied, problems, needsRows := make([]string, n), make([][]byte, n), make([][]byte, n), make([][]byte, n), make([]bool, n)
	for i, row := range chunk {
		keys[i], wanted[i], applied[i], problems[i], needsRows[i] = row.Key, row.Wanted, row.Applied, row.Problem, row.NeedsRows
	}
	_, err := q.Exec(ctx, `WITH new AS (SELECT * FROM unnest($3::text[], $4::bytea[], $5::bytea[], $6::bytea[], $7::bool[]) n(key, wanted, applied)),
		gone AS (DELETE FROM waybill.mirror_object WHERE link = $1 AND source = $2
			AND key = ANY (ARRAY(SELECT key FROM new WHERE coalesce(wanted, applied) IS NULL)))
		INSERT INTO waybill.mirror_object SELECT $1, $2, * FROM new WHERE coalesce(wanted, applied) IS NOT NULL
		ON CONFLICT (link, source, key) DO UPDATE
		SET wanted = excluded.wanted, applied = excluded.applied, problem = excluded.problem, needs_rows = excluded.needs_rows`,
		link, source, keys, wanted, applied, problems, needsRows)
	return err
}

func loadQueue(ctx context.Context, q pg.Querier, link, source string) ([]Event, error) {
	rows, _ := q.Query(ctx, "SELECT unnest(events) FROM waybill.mirror_queue WHERE link = $1 AND source = $2", link, source)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (Event, error) {
		var text []byte
		if err := row.Scan(&text); err != nil {
			return Event{}, err
		}
		return plan.ParseEvent(string(text))
	})
}

func saveQueue(ctx context.Context, q pg.Querier, link, source string, events []Event) error {
	texts := make([][]byte, len(events))
	for i, e := range events {
		texts[i] = []byte(e.Text)
	}
	_, err := q.Exec(ctx, `INSERT INTO waybill.mirror_queue VALUES ($1, $2, $3)
		ON CONFLICT (link, source) DO UPDATE SET events = $3`, link, source, texts)
	if err != nil {
		return fmt.Errorf("store the DDL that waits: %w", err)
	}
	return nil
}

// NotFollowed names each object that the target does not have as the source
// has it, with the reason. Each is tried again by every Converge and Settle.
func NotFollowed(ctx context.Context, q pg.Querier, link string) (lines []string, err error) {
	err = pg.IfInstalled(ctx, q, mirrorComponent, func() (err error) {
		lines, err = listProblems(ctx, q, link)
		return err
	})
	return lines, err
}

func listProblems(ctx context.Context, q pg.Querier, link string) ([]string, error) {
	rows, _ := q.Query(ctx, `SELECT problem, count(*) OVER () FROM (
		SELECT DISTINCT o.problem FROM waybill.mirror_object o JOIN waybill.mirror m USING (link, source)
		WHERE link = $1 AND o.problem IS NOT NULL AND m.phase = $2) p ORDER BY 1 LIMIT $3`, link, int16(Complete), plan.MaxProblems)
	var total int
	lines, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (string, error) {
		var text []byte
		err := row.Scan(&text, &total)
		return string(text), err
	})
	if err != nil {
		return nil, fmt.Errorf("list the schema changes that were not followed: %w", err)
	}
	if total > len(lines) {
		lines = append(lines, fmt.Sprintf("and %d more objects", total-len(lines)))
	}
	return lines, nil
}

// Forget removes a link's mirrors, and their tables if no other link has any. Call Release first.
func Forget(ctx context.Context, conn *pgx.Conn, link string) error {
	return pg.IfInstalled(ctx, conn, mirrorComponent, func() error {
		var others bool
		err := conn.QueryRow(ctx, `WITH heads AS (DELETE FROM waybill.mirror WHERE link = $1),
			objects AS (DELETE FROM waybill.mirror_object WHERE link = $1),
			queues AS (DELETE FROM waybill.mirror_queue WHERE link = $1)
			SELECT EXISTS (SELECT FROM waybill.mirror WHERE link <> $1)`, link).Scan(&others)
		if err != nil {
			return fmt.Errorf("forget the mirrored schema: %w", err)
		}
		if others {
			return nil
		}
		return pg.Remove(ctx, conn, mirrorComponent)
	})
}
