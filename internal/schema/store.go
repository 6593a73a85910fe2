package schema

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// MirrorComponent is what a target stores of its sources' schemas.
// Descriptions are stored as bytea, since the target's encoding may lack some of their characters.
var MirrorComponent = pg.Component{Name: "mirror", Steps: []string{`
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
`, `
ALTER TABLE waybill.mirror ADD ignored jsonb;
ALTER TABLE waybill.mirror_object ADD alarm bytea; -- unless it is empty, the entry that would ignore a problem which makes the link unhealthy
`}, Drop: "DROP TABLE waybill.mirror, waybill.mirror_object, waybill.mirror_queue"}

// alarmSQL also reads a table that is not migrated yet, since status only reads.
const alarmSQL = "CASE WHEN o.problem IS NOT NULL THEN (to_jsonb(o) ->> 'alarm')::bytea END"

// loadHeads reads each of a link's mirrors, without its objects.
func loadHeads(ctx context.Context, q pg.Querier, link string) ([]*plan.State, error) {
	rows, _ := q.Query(ctx, `SELECT source, phase, revision, tables, exclude, to_jsonb(m) -> 'ignored', hold, hold_security, released
		FROM waybill.mirror m WHERE link = $1 ORDER BY source`, pg.Once, link) // CollectRows reports the error
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (*plan.State, error) {
		s := plan.NewState("")
		return s, row.Scan(&s.Source, (*int16)(&s.Phase), &s.Revision, &s.Selection.Tables, &s.Selection.Exclude,
			&s.Selection.Ignore, &s.Holding.All, &s.Holding.ForcedSecurity, &s.Released)
	})
}

func loadObjects(ctx context.Context, q pg.Querier, link string, s *plan.State) error {
	rows, _ := q.Query(ctx, `SELECT key, wanted, applied, problem, needs_rows, `+alarmSQL+`
		FROM waybill.mirror_object o WHERE link = $1 AND source = $2`, pg.Once, link, s.Source) // ForEachRow reports the error
	var row plan.Row
	fields := []any{&row.Key, &row.Wanted, &row.Applied, &row.Problem, &row.NeedsRows, &row.Alarm}
	_, err := pgx.ForEachRow(rows, fields, func() error { return s.Load(row) })
	return err
}

// WouldConvert lists the tables that a Converge of one source shard's mirror would report as Converted. It only reads.
func WouldConvert(ctx context.Context, q pg.Querier, link, source string, catalog *Catalog) ([]change.OID, error) {
	s := plan.NewState(source)
	if err := pg.IfInstalled(ctx, q, MirrorComponent, func() error { return loadObjects(ctx, q, link, s) }); err != nil {
		return nil, fmt.Errorf("load the mirrored schema: %w", err)
	}
	return s.Disturbed(catalog.objects), nil
}

// knownRoots spares a node, which asks every second, from reading a whole mirror that has not changed.
var knownRoots sync.Map // of *revisedRoots, by link

type revisedRoots struct {
	revision int64
	roots    []pg.Name
}

// MirroredRoots lists the tables and partition trees that a link has made on a target.
// It is nil while there are none. The caller must not change it.
func MirroredRoots(ctx context.Context, q pg.Querier, link string) (roots []pg.Name, err error) {
	err = pg.IfInstalled(ctx, q, MirrorComponent, func() error {
		heads, err := loadHeads(ctx, q, link)
		if err != nil || len(heads) == 0 {
			return err
		}
		head := heads[0] // every source shard has the same tables
		if known, ok := knownRoots.Load(link); ok && known.(*revisedRoots).revision == head.Revision {
			roots = known.(*revisedRoots).roots
			return nil
		}
		if err := loadObjects(ctx, q, link, head); err != nil {
			return err
		}
		for _, leaf := range head.Leaves() {
			roots = append(roots, leaf.Root)
		}
		knownRoots.Store(link, &revisedRoots{head.Revision, roots})
		return nil
	})
	return roots, err
}

const objectsPerStatement = 5000

// save gives the steps that store a state's head, and some of its objects.
func save(ctx context.Context, link string, s *plan.State, rows []plan.Row) []pg.Step {
	steps := []pg.Step{func(q pg.Querier) error { return saveHead(ctx, q, link, s) }}
	for chunk := range slices.Chunk(rows, objectsPerStatement) {
		steps = append(steps, func(q pg.Querier) error { return saveObjects(ctx, q, link, s.Source, chunk) })
	}
	return steps
}

func saveHead(ctx context.Context, q pg.Querier, link string, s *plan.State) error {
	ignored, err := json.Marshal(s.Selection.Ignore)
	if err != nil {
		return err
	}
	// Past every revision that an earlier life of this link could have left in someone's memory.
	err = q.QueryRow(ctx, `INSERT INTO waybill.mirror VALUES ($1, $2, $3, pg_current_xact_id()::text::int8 << 16, $4, $5, $6, $7, $8, $9)
		ON CONFLICT (link, source) DO UPDATE SET phase = $3, revision = greatest(mirror.revision + 1, excluded.revision),
			tables = $4, exclude = $5, hold = $6, hold_security = $7, released = $8, ignored = $9
		RETURNING revision`, link, s.Source, int16(s.Phase), s.Selection.Tables, s.Selection.Exclude,
		s.Holding.All, s.Holding.ForcedSecurity, s.Released, string(ignored)).Scan(&s.Revision)
	if err != nil {
		return fmt.Errorf("store the mirrored schema: %w", err)
	}
	return nil
}

func saveObjects(ctx context.Context, q pg.Querier, link, source string, chunk []plan.Row) error {
	n := len(chunk)
	keys, wanted, applied := make([]string, n), make([][]byte, n), make([][]byte, n)
	problems, needsRows, alarms := make([][]byte, n), make([]bool, n), make([][]byte, n)
	for i, row := range chunk {
		keys[i], wanted[i], applied[i] = row.Key, row.Wanted, row.Applied
		problems[i], needsRows[i], alarms[i] = row.Problem, row.NeedsRows, row.Alarm
	}
	_, err := q.Exec(ctx, `WITH new AS (
			SELECT * FROM unnest($3::text[], $4::bytea[], $5::bytea[], $6::bytea[], $7::bool[], $8::bytea[]) n(key, wanted, applied)),
		gone AS (DELETE FROM waybill.mirror_object WHERE link = $1 AND source = $2
			AND key = ANY (ARRAY(SELECT key FROM new WHERE coalesce(wanted, applied) IS NULL)))
		INSERT INTO waybill.mirror_object SELECT $1, $2, * FROM new WHERE coalesce(wanted, applied) IS NOT NULL
		ON CONFLICT (link, source, key) DO UPDATE
		SET wanted = excluded.wanted, applied = excluded.applied, problem = excluded.problem, needs_rows = excluded.needs_rows,
			alarm = excluded.alarm`,
		link, source, keys, wanted, applied, problems, needsRows, alarms)
	return err
}

func loadQueue(ctx context.Context, q pg.Querier, link, source string) ([]Event, error) {
	rows, _ := q.Query(ctx, "SELECT unnest(events) FROM waybill.mirror_queue WHERE link = $1 AND source = $2", pg.Once, link, source)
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

// Problems names each object that the target does not have as the source has it, with the reason.
type Problems struct {
	Lines []string
	Alarm string // the first of them that keeps a link from being healthy, if any does
}

// NotFollowed lists a link's problems. Each is tried again by every Converge and Settle.
// The ignore list may be newer than they are.
func NotFollowed(ctx context.Context, q pg.Querier, link string, ignored pg.IgnoreList) (problems Problems, err error) {
	err = pg.IfInstalled(ctx, q, MirrorComponent, func() (err error) {
		problems, err = listProblems(ctx, q, link, ignored)
		return err
	})
	return problems, err
}

func listProblems(ctx context.Context, q pg.Querier, link string, ignored pg.IgnoreList) (problems Problems, err error) {
	rows, _ := q.Query(ctx, `SELECT DISTINCT o.problem, `+alarmSQL+`
		FROM waybill.mirror_object o JOIN waybill.mirror m USING (link, source)
		WHERE link = $1 AND o.problem IS NOT NULL AND m.phase = $2 ORDER BY 1`, pg.Once, link, int16(Complete)) // ForEachRow reports the error
	var text, alarm []byte
	_, err = pgx.ForEachRow(rows, []any{&text, &alarm}, func() error {
		entry, err := pg.ParseIgnore(string(alarm))
		switch {
		case err != nil: // it is no alarm
			problems.Lines = append(problems.Lines, string(text))
		case !ignored.Covers(entry):
			line := string(text) + entry.Hint()
			problems.Lines, problems.Alarm = append(problems.Lines, line), cmp.Or(problems.Alarm, line)
		}
		return nil
	})
	if err != nil {
		return Problems{}, fmt.Errorf("list the schema changes that were not followed: %w", err)
	}
	if more := len(problems.Lines) - plan.MaxProblems; more > 0 {
		problems.Lines = append(problems.Lines[:plan.MaxProblems], fmt.Sprintf("and %d more objects", more))
	}
	return problems, nil
}

// Forget removes a link's mirrors. Call Release first.
func Forget(ctx context.Context, conn *pgx.Conn, link string) error {
	return pg.IfInstalled(ctx, conn, MirrorComponent, func() error {
		_, err := conn.Exec(ctx, `WITH heads AS (DELETE FROM waybill.mirror WHERE link = $1),
			objects AS (DELETE FROM waybill.mirror_object WHERE link = $1)
			DELETE FROM waybill.mirror_queue WHERE link = $1`, link)
		if err != nil {
			return fmt.Errorf("forget the mirrored schema: %w", err)
		}
		return nil
	})
}
