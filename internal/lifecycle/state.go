package lifecycle

import (
	"context"
	_ "embed" // the schema
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

//go:embed schema.sql
var schemaSQL string

//go:embed schema_guards.sql
var guardsSQL string

//go:embed schema_segment.sql
var segmentSQL string

//go:embed schema_catalog.sql
var catalogSQL string

//go:embed schema_monitor.sql
var monitorSQL string

var component = pg.Component{Name: "lifecycle", Steps: []string{schemaSQL, guardsSQL, segmentSQL, catalogSQL + monitorSQL}, Drop: `
DROP FUNCTION IF EXISTS waybill.monitor_group;
DROP FUNCTION IF EXISTS waybill.lifecycle_may_read_all CASCADE;
DROP TABLE waybill.lifecycle_groups, waybill.lifecycle_holds, waybill.lifecycle_tables, waybill.lifecycle_files, waybill.lifecycle_columns,
  waybill.lifecycle_parts, waybill.lifecycle_settled, waybill.lifecycle_receipts CASCADE`}

// part is one table's share of a segment on one shard: a whole partition, or
// one window of the default or the adopted partition. It is open from when it has an id until
// its rows have left.
type part struct {
	shard *shard
	table *partition.Table
	partition.Partition

	id       int64
	segment  string
	mirror   bool // it repeats rows that another shard supplies
	detached bool
	archived bool
	copies   []string
	obstacle string // why it must be left alone

	accounted *survey // what this run has copied and archived of it
}

func (p *part) String() string { return fmt.Sprintf("%s on %s", p.Name, p.shard.Name) }

func (p *part) whole() bool { return p.Clause != partition.DefaultClause }

// where selects the part's rows from its partition.
func (p *part) where() string {
	if p.whole() {
		return "true"
	}
	return p.table.Axis.Where(p.Window)
}

// openPart is a stored part whose rows have yet to leave.
type openPart struct {
	ID                 int64
	Segment, Root      string
	OID                uint32
	Schema, Name       string // empty if the table is gone
	Clause             string
	Starts, Ends       int64
	Detached, Archived bool
	Copies             []string
}

func (o openPart) window() segment.Window { return segment.Between(o.Starts, o.Ends) }

func (sh *shard) openParts(ctx context.Context, group string) ([]openPart, error) {
	if !sh.installed {
		return nil, nil
	}
	rows, _ := sh.control.Query(ctx, `SELECT id, segment, root, relation::oid, coalesce(n.nspname, ''), coalesce(c.relname, ''),
		clause, starts, ends, detached, archived, copies
		FROM waybill.lifecycle_open_parts LEFT JOIN pg_class c ON c.oid = relation LEFT JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE group_name = $1 ORDER BY id`, group) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowToStructByPos[openPart])
}

// Ids follow the clock as well as their counter, so a database that is restored
// from a backup cannot hand out the id of a file that exists.
const nextIDSQL = `UPDATE waybill.lifecycle_groups
	SET last_id = greatest(last_id + 1, (extract(epoch FROM clock_timestamp()) * 1000000)::int8) WHERE name = $1 RETURNING last_id`

func (s *session) nextID(ctx context.Context) (id int64, err error) {
	err = s.home().control.QueryRow(ctx, nextIDSQL, s.Name).Scan(&id)
	return id, err
}

// begin opens a part, unless it is open.
func (ac accountant) begin(ctx context.Context, p *part) error {
	if p.id != 0 {
		return nil
	}
	id, err := ac.nextID(ctx)
	if err != nil {
		return err
	}
	starts, ends := p.Window.Seconds()
	_, err = p.shard.control.Exec(ctx, `INSERT INTO waybill.lifecycle_parts (id, group_name, segment, root, relation, clause, starts, ends)
		VALUES ($1, $2, $3, $4, $5::oid, $6, $7, $8)`, id, ac.Name, p.segment, p.table.Name.String(), p.OID, p.Clause, starts, ends)
	if err == nil {
		p.id = id
	}
	return err
}

// announce records a file before it exists, so that a later pass can take it back.
func (p *part) announce(ctx context.Context, copy string) error {
	if slices.Contains(p.copies, copy) {
		return nil
	}
	p.copies = append(p.copies, copy)
	_, err := p.shard.control.Exec(ctx, "UPDATE waybill.lifecycle_parts SET copies = $2 WHERE id = $1", p.id, p.copies)
	return err
}

func (p *part) announceArchive(ctx context.Context) error {
	p.archived = true
	_, err := p.shard.control.Exec(ctx, "UPDATE waybill.lifecycle_parts SET archived = true WHERE id = $1", p.id)
	return err
}

// countOrphans replaces what any earlier pass counted for the part.
func (ac accountant) countOrphans(ctx context.Context, p *part, orphans map[string]int64) error {
	_, err := p.shard.control.Exec(ctx, "UPDATE waybill.lifecycle_parts SET pass = $2, orphans = $3 WHERE id = $1", p.id, ac.pass, orphans)
	if err == nil {
		ac.orphans[p.id] = orphans
	}
	return err
}

// resumeCounts takes over what the runs that this one resumes have counted.
func (s *session) resumeCounts(ctx context.Context, sh *shard) error {
	rows, _ := sh.control.Query(ctx, "SELECT id, orphans FROM waybill.lifecycle_parts WHERE group_name = $1 AND pass = $2 AND orphans <> '{}'",
		s.Name, s.pass) // ForEachRow reports the error
	var id int64
	var orphans map[string]int64
	_, err := pgx.ForEachRow(rows, []any{&id, &orphans}, func() error {
		s.orphans[id], orphans = orphans, nil
		return nil
	})
	return err
}

func settle(ctx context.Context, q pg.Querier, id, moved int64, dropped bool) error {
	_, err := q.Exec(ctx, "INSERT INTO waybill.lifecycle_settled VALUES ($1, $2, $3)", id, moved, dropped)
	return err
}

// claim registers the group as the one that moves its tables on a shard.
func (s *session) claim(ctx context.Context, sh *shard) error {
	for _, table := range s.Tables {
		var owner string
		err := sh.control.QueryRow(ctx, `WITH new AS (INSERT INTO waybill.lifecycle_tables VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING group_name)
			SELECT group_name FROM new UNION ALL SELECT group_name FROM waybill.lifecycle_tables WHERE name = $1`, table.String(), s.Name).Scan(&owner)
		if err != nil {
			return err
		}
		if owner != s.Name {
			return &pg.UserError{
				What: fmt.Sprintf("table %s on %s belongs to group %s", table, sh.Name, owner),
				Next: "if you renamed the group, give it that name again, since its cold files and holds go by it; " +
					"if it has ended for good, and those may be forgotten, run DELETE FROM waybill.lifecycle_tables WHERE name = " + pg.Literal(table.String()) + " there",
			}
		}
	}
	return nil
}
