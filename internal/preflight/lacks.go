package preflight

import (
	"context"
	_ "embed" // the catalog query
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

//go:embed lacks.sql
var lacksSQL string

// needs is what a source's schema expects to find on a target.
type needs struct {
	roles, collations, extensions, schemas, names []string
	tables                                        map[pg.Name]bool
}

// lacks is how a target falls short of the needs.
type lacks struct {
	Roles      []string `json:"roles"`
	Collations []string `json:"collations"`
	Extensions []string `json:"extensions"`  // not installed in the database
	Schemas    []string `json:"schemas"`     // they exist, and the role may not create in them
	NamesTaken bool     `json:"names_taken"` // some relation has the name of a needed table

	unavailable []string // extensions whose files the server does not have
	forbidden   []string // extensions that the role may not create
	existing    []table  // needed tables that the target has already
	occupied    []table  // those of them that hold rows
	err         error
}

func (c *check) needs(ignored pg.IgnoreList) needs {
	objects := c.home.objects
	n := needs{roles: slices.Clone(objects.Roles), tables: make(map[pg.Name]bool, len(c.tables))}
	n.collations = where(objects.Collations, func(name string) bool { return !ignored.Has(pg.KindCollation, name) })
	n.extensions = where(objects.Extensions, func(name string) bool { return !ignored.Has(pg.KindExtension, name) })
	for _, t := range c.tables {
		n.names = append(n.names, t.name.SQL())
		n.roles = append(append(n.roles, t.owner), t.grantees...)
		n.schemas = append(n.schemas, t.name.Schema)
		n.tables[t.name] = true
	}
	slices.Sort(n.roles)
	// Nobody can create a predefined role that an older server lacks.
	n.roles = where(slices.Compact(n.roles), func(role string) bool {
		return !strings.HasPrefix(role, "pg_") && !ignored.Has(pg.KindRole, role)
	})
	n.schemas = slices.Compact(n.schemas) // tables come in order of schema
	return n
}

func (s *shard) readLacks(ctx context.Context, n needs, mayHoldRows bool) {
	l := &s.lacks
	l.err = s.conn.QueryRow(ctx, lacksSQL, n.roles, n.collations, n.extensions, n.schemas, n.names).Scan(l)
	l.existing = where(s.tables, func(t table) bool { return n.tables[t.name] })
	if l.err == nil && len(l.Extensions) > 0 {
		l.err = s.probeExtensions(ctx)
	}
	if l.err == nil && !mayHoldRows {
		l.err = s.findOccupied(ctx)
	}
}

func (s *shard) probeExtensions(ctx context.Context) error {
	l := &s.lacks
	err := s.conn.QueryRow(ctx, "SELECT ARRAY(SELECT unnest($1::text[]) EXCEPT SELECT name FROM pg_available_extensions ORDER BY 1)",
		l.Extensions).Scan(&l.unavailable)
	if err != nil || s.server.Superuser || s.server.Standby {
		return err
	}
	if !s.rights.create { // every try would fail for that reason, so go by what each extension declares
		return s.conn.QueryRow(ctx, `SELECT ARRAY(SELECT name FROM pg_available_extension_versions WHERE name = ANY ($1::text[])
			GROUP BY name HAVING bool_and(superuser AND NOT trusted) ORDER BY 1)`, l.Extensions).Scan(&l.forbidden)
	}
	for _, name := range l.Extensions {
		if slices.Contains(l.unavailable, name) {
			continue
		}
		refusal, err := s.try(ctx, fmt.Sprintf("CREATE SCHEMA waybill_probe_%d; SET LOCAL search_path = waybill_probe_%[1]d; CREATE EXTENSION %s CASCADE",
			s.server.PID, pg.Ident(name)))
		if err != nil {
			return err
		}
		if refusal != nil {
			l.forbidden = append(l.forbidden, name)
		}
	}
	return nil
}

// findOccupied looks into the existing tables. One that the role cannot see into is an obstacle on other grounds.
func (s *shard) findOccupied(ctx context.Context) error {
	const tablesPerTransaction = 200 // each holds its locks until the transaction ends
	visible := where(leaves(s.lacks.existing), func(t table) bool { return t.readable && !t.filtered })
	for tables := range slices.Chunk(visible, tablesPerTransaction) {
		var batch pgx.Batch
		batch.Queue("SELECT set_config('lock_timeout', '10s', true)")
		for _, t := range tables {
			batch.Queue("SELECT FROM ONLY " + t.name.SQL() + " LIMIT 1").Query(func(rows pgx.Rows) error {
				if rows.Next() {
					s.lacks.occupied = append(s.lacks.occupied, t)
				}
				return rows.Err()
			})
		}
		if err := s.conn.SendBatch(ctx, &batch).Close(); err != nil {
			return fmt.Errorf("look for rows in the existing tables: %w", err)
		}
	}
	return nil
}
