package site

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// The file lists a placement's tables by name, and a migration can change names. So each database records which of
// its tables have joined a placement. A table stays in it, under any name, while the file lists the name it joined by.

// membersComponent is also on the source of a link to a sharded site, which stores no map.
var membersComponent = pg.Component{Name: "members", Steps: []string{`
CREATE TABLE waybill.members (
  relation regclass,
  placement text,
  key text[],              -- as the map, or the file's keys, name it; two sites may have placements of one name
  listed text,             -- the file's name for the table
  columns int2[] NOT NULL, -- the key's
  numbered_in oid,         -- a restored table has another OID, and may number its columns anew
  PRIMARY KEY (relation, placement, key, listed));
GRANT SELECT ON waybill.members TO PUBLIC`}, Drop: "DROP TABLE waybill.members"}

// member is a table of one database that has joined a placement.
type member struct {
	OID       change.OID `json:"oid"`
	Table     pg.Name    `json:"table"` // as it is called now
	Placement string     `json:"placement"`
	Key       []string   `json:"key"`
	Listed    pg.Name    `json:"listed"`
	Columns   []string   `json:"columns"` // the key's, as they are called now
}

const membersSQL = `
SELECT json_build_object('oid', c.oid::int8, 'table', format('%I.%I', n.nspname, c.relname),
  'placement', m.placement, 'key', m.key, 'listed', m.listed, 'columns', ARRAY(
    SELECT coalesce(a.attname::text, k.name) FROM unnest(m.key, m.columns) WITH ORDINALITY k(name, number, place)
    LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attrelid = m.numbered_in AND a.attnum = k.number AND NOT a.attisdropped
    ORDER BY k.place))
FROM waybill.members m JOIN pg_class c ON c.oid = m.relation JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
ORDER BY c.oid, m.placement, m.listed`

func readMembers(ctx context.Context, q pg.Querier) ([]member, error) {
	members, err := pg.Stored[member](ctx, q, membersComponent, membersSQL)
	if err != nil {
		return nil, fmt.Errorf("read which tables are placed: %w", err)
	}
	return members, nil
}

// has reports whether a member's record is about p, and still holds.
func (p *Placed) has(m member) bool {
	return m.Placement == p.Name && slices.Equal(m.Key, p.recordedKey(m.Listed)) && slices.Contains(p.listed, m.Listed)
}

// recordedKey is the Key of a member that joins by a listed name.
func (p *Placed) recordedKey(listed pg.Name) []string {
	if own := p.keys[listed]; own != nil {
		return own
	}
	return p.storedKey().Columns()
}

// joiner is the member that a table would be if it joined by a listed name.
func (p *Placed) joiner(table, listed pg.Name) member {
	return member{Table: table, Placement: p.Name, Key: p.recordedKey(listed), Listed: listed, Columns: p.calling(p.keys[listed]).Columns()}
}

// alike lists the members that call the key as the placement does.
func (p *Placed) alike() []member {
	return slices.DeleteFunc(slices.Clone(p.members), func(m member) bool { return p.keys[m.Listed] != nil })
}

// placementOf returns nil for a record that no longer holds, or is another site's.
func (m *Map) placementOf(table member) *Placed {
	if p := m.Named(table.Placement); p != nil && p.has(table) {
		return p
	}
	return nil
}

// following returns m with its tables and key columns called as the members are.
func (m *Map) following(members []member) *Map {
	next := &Map{version: m.version}
	members = slices.DeleteFunc(slices.Clone(members), func(table member) bool { return m.placementOf(table) == nil })
	for _, p := range m.placements {
		next.placements = append(next.placements, p.following(members))
	}
	return next
}

func (p *Placed) following(members []member) *Placed {
	next := *p
	next.stored, next.Key, next.Tables, next.members = p.storedKey(), p.storedKey(), nil, nil
	for _, table := range members {
		if p.has(table) {
			next.members = append(next.members, table)
		}
	}
	for _, name := range p.listed {
		// A listed name that no member has yet is kept for a table to come, unless its own table has left it.
		taken := slices.ContainsFunc(members, func(m member) bool { return m.Table == name })
		left := slices.ContainsFunc(next.members, func(m member) bool { return m.Listed == name })
		if !taken && !left {
			next.Tables = append(next.Tables, name)
		}
	}
	for _, table := range next.members {
		if !slices.Contains(next.Tables, table.Table) {
			next.Tables = append(next.Tables, table.Table)
		}
	}
	if alike := next.alike(); len(alike) > 0 && next.halfRenamed() == nil {
		return next.calling(alike[0].Columns)
	}
	return &next
}

// halfRenamed reports a key whose columns are not called alike in all of the placement's tables.
func (p *Placed) halfRenamed() error {
	alike := p.alike()
	for _, table := range alike {
		if first := alike[0]; !slices.Equal(table.Columns, first.Columns) {
			return &pg.UserError{
				What: "a key column of placement " + p.Name + " has been renamed in only some of its tables",
				Cause: fmt.Sprintf("the key is (%s) in %s, and (%s) in %s",
					pg.Idents(first.Columns), first.Table, pg.Idents(table.Columns), table.Table),
				Next: "give it one name in all of them, or list the others under keys",
			}
		}
	}
	return nil
}

// RequireWholeKeys fails if some placement's key has no one name, so that its conditions would not fit every table.
func (m *Map) RequireWholeKeys() error {
	for _, p := range m.placements {
		if err := p.halfRenamed(); err != nil {
			return err
		}
	}
	return nil
}

// KeyRenamed reports that the key's columns are no longer called as the stored map has them.
func (p *Placed) KeyRenamed() bool { return !sameKey(p.Key, p.storedKey()) }

// In returns the map as it applies to the tables that q sees, whether or not they are those of the map's own site.
func (m *Map) In(ctx context.Context, q pg.Querier) (*Map, error) {
	recorded, joining, err := m.survey(ctx, q)
	if err != nil {
		return nil, err
	}
	return m.following(append(recorded, joining...)), nil
}

// PlacedByOID is Placed for a map that In has returned.
func (m *Map) PlacedByOID(root change.OID) *Placed {
	for _, p := range m.placements {
		if at := slices.IndexFunc(p.members, func(table member) bool { return table.OID == root }); at >= 0 {
			return p.forMember(p.members[at])
		}
	}
	return nil
}

// SameMembers reports whether two maps that In has returned place the same tables by the same columns.
func (m *Map) SameMembers(other *Map) bool {
	alike := func(a, b member) bool { return a.OID == b.OID && slices.Equal(a.Columns, b.Columns) }
	return slices.EqualFunc(m.placements, other.placements, func(p, q *Placed) bool {
		return slices.EqualFunc(p.sortedMembers(), q.sortedMembers(), alike)
	})
}

func (p *Placed) sortedMembers() []member {
	return slices.SortedFunc(slices.Values(p.members), func(a, b member) int { return cmp.Compare(a.OID, b.OID) })
}

// survey lists a database's recorded members, and the tables that join by their names.
func (m *Map) survey(ctx context.Context, q pg.Querier) (recorded, joining []member, err error) {
	if len(m.Placements()) == 0 {
		return nil, nil, nil
	}
	if recorded, err = readMembers(ctx, q); err != nil {
		return nil, nil, err
	}
	recorded = slices.DeleteFunc(recorded, func(table member) bool { return m.placementOf(table) == nil })
	candidates := m.candidates()
	if len(recorded) == 0 {
		fenced, err := m.fencedUnderOldNames(ctx, q)
		if err != nil {
			return nil, nil, err
		}
		candidates = append(candidates, fenced...)
	}
	// A node asks every second, and nearly always all are recorded.
	candidates = slices.DeleteFunc(candidates, func(c member) bool {
		return slices.ContainsFunc(recorded, func(known member) bool { return known.Table == c.Table })
	})
	if len(candidates) == 0 {
		return recorded, nil, nil
	}
	names := make([]pg.Name, len(candidates))
	for i, c := range candidates {
		names[i] = c.Table
	}
	tables, err := pg.LoadTables(ctx, q, names...)
	if err != nil {
		return nil, nil, err
	}
	for _, c := range candidates {
		table, known := tables[c.Table], slices.Concat(recorded, joining)
		if table == nil || slices.ContainsFunc(known, func(m member) bool { return m.OID == table.OID }) {
			continue
		}
		lacksKey := slices.ContainsFunc(c.Columns, func(column string) bool { return table.Column(column) == nil })
		usurps := slices.ContainsFunc(known, func(m member) bool { return m.Listed == c.Listed })
		if lacksKey && usurps {
			continue // it has a name that a placed table gave up, and is no successor to it
		}
		c.OID = table.OID
		joining = append(joining, c)
	}
	return recorded, joining, nil
}

// fencedUnderOldNames is for a database with no record yet. A table that has a placement's fence,
// while one of the placement's names has no table, was renamed.
func (m *Map) fencedUnderOldNames(ctx context.Context, q pg.Querier) (renamed []member, err error) {
	for _, p := range m.Placements() {
		var listed []string
		for _, name := range p.listed {
			listed = append(listed, name.SQL())
		}
		// The fence's arguments end in zero bytes, and the second is the placement.
		rows, _ := q.Query(ctx, `SELECT json_build_object('table', t.tgrelid::regclass::text, 'listed', gone.name)
			FROM pg_trigger t, (SELECT name FROM unnest($1::text[]) name WHERE to_regclass(name) IS NULL LIMIT 1) gone
			WHERE t.tgname = 'waybill_range_insert' AND t.tgparentid = 0
				AND position('\x00'::bytea || convert_to($2, getdatabaseencoding()) || '\x00'::bytea IN t.tgargs) > 0`,
			listed, p.Name) // CollectRows reports the error
		fenced, err := pgx.CollectRows(rows, pgx.RowTo[member])
		if err != nil {
			return nil, fmt.Errorf("read the fences of placement %s: %w", p.Name, err)
		}
		for _, table := range fenced {
			renamed = append(renamed, p.joiner(table.Table, table.Listed))
		}
	}
	return renamed, nil
}

// candidates lists the names by which a table joins: those that members have elsewhere, and the file's.
func (m *Map) candidates() []member {
	var known, listed []member
	for _, p := range m.placements {
		known = append(known, p.members...)
		for _, name := range p.listed {
			listed = append(listed, p.joiner(name, name))
		}
	}
	return append(known, listed...)
}

// Enrol records in a database which of its tables are in the map's placements, so that a rename cannot take them out.
func (m *Map) Enrol(ctx context.Context, conn *pgx.Conn) error {
	recorded, joining, err := m.survey(ctx, conn)
	if err != nil || len(recorded)+len(joining) == 0 {
		return err
	}
	if err := pg.Migrate(ctx, conn, membersComponent); err != nil {
		return err
	}
	_, err = conn.Exec(ctx, `
		WITH dropped AS (DELETE FROM waybill.members WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = relation))
		INSERT INTO waybill.members AS old
		SELECT m.oid, m.placement, m.key, m.listed, ARRAY(SELECT a.attnum FROM unnest(m.columns) WITH ORDINALITY k(name, place)
			LEFT JOIN pg_attribute a ON a.attrelid = m.oid AND a.attname = k.name ORDER BY k.place), m.oid
		FROM json_to_recordset($1) m(oid oid, placement text, key text[], listed text, columns text[]) JOIN pg_class USING (oid)
		ON CONFLICT (relation, placement, key, listed) DO UPDATE SET columns = excluded.columns, numbered_in = excluded.numbered_in
		WHERE (old.columns, old.numbered_in) <> (excluded.columns, excluded.numbered_in)`, append(recorded, joining...))
	if err != nil {
		return fmt.Errorf("record which tables are placed: %w", err)
	}
	return nil
}

// ForgetMembers removes what Enrol stored, unless the database is a shard that keeps a map.
func ForgetMembers(ctx context.Context, conn *pgx.Conn) error {
	if version, err := pg.Version(ctx, conn, Component); err != nil || version > 0 {
		return err
	}
	return pg.Remove(ctx, conn, membersComponent)
}
