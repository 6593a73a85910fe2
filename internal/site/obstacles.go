package site

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// Obstacle is a reason that a link between two sites cannot work, and its remedy.
type Obstacle struct {
	What, Fix string
	Table     pg.Name // that it is about, if one is
	Shard     string  // where it was found, if that matters
}

// Obstacles lists what stops rows from being routed from one site to another. It changes nothing.
func Obstacles(ctx context.Context, from, to Site) ([]Obstacle, error) {
	var found obstacles
	if err := errors.Join(found.note(from.Validate()), found.note(to.Validate())); err != nil || len(found) > 0 {
		return found, err
	}
	if len(from.Placements)+len(to.Placements) == 0 {
		return nil, nil
	}
	err := from.Home().With(ctx, func(home *pgx.Conn) error {
		source, err := from.Plan(ctx, home)
		if err := found.note(err); err != nil {
			return err
		}
		target, err := to.Plan(ctx, home)
		if err := found.note(err); err != nil || len(found) > 0 {
			return err
		}
		if err := errors.Join(found.keys(ctx, home, source, true), found.keys(ctx, home, target, false)); err != nil {
			return err
		}
		misplaced, err := from.Misplaced(ctx, source)
		found = append(found, misplaced...)
		return err
	})
	return found, err
}

// Hindrances lists what would stop a site from taking the writes, or its ranges from moving, if it
// had the tables that q sees and that covers accepts. None of it stops a link from filling the site.
func (s Site) Hindrances(ctx context.Context, q pg.Querier, m *Map, covers func(pg.Name) bool) ([]Obstacle, error) {
	var found obstacles
	if err := found.keys(ctx, q, m, true); err != nil {
		return nil, err
	}
	for _, p := range m.Placements() {
		heirs, err := p.StrandedHeirs(ctx, q)
		if err != nil {
			return nil, err
		}
		found = append(found, heirs...)
	}
	keys, err := ReadForeignKeys(ctx, q)
	for _, key := range keys {
		if !covers(key.Table) || !covers(key.Parent) {
			continue
		}
		if o, torn := m.Tears(key); torn {
			found = append(found, o)
		} else if m.Placed(key.Table) != nil && m.Placed(key.Parent) == nil && !slices.Contains(s.Reference, key.Parent) {
			found = append(found, Obstacle{
				What: fmt.Sprintf("%s refers to %s, which is on every shard, and nothing would keep its copies equal", key, key.Parent),
				Fix:  fmt.Sprintf("list %s under reference in site %s", key.Parent, s.Name),
			})
		}
	}
	return found, err
}

// StrandedHeirs lists the tables that inherit from one of the placement's, and are not in it. Their rows show in the parent, and would not move.
func (p *Placed) StrandedHeirs(ctx context.Context, q pg.Querier) ([]Obstacle, error) {
	var tables []string
	for _, table := range p.Tables {
		tables = append(tables, table.SQL())
	}
	rows, _ := q.Query(ctx, `WITH placed AS (SELECT to_regclass(name) FROM unnest($1::text[]) name)
		SELECT inhrelid::regclass::text, inhparent::regclass::text FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid AND NOT c.relispartition
		WHERE inhparent IN (TABLE placed) AND (inhrelid IN (TABLE placed)) IS NOT TRUE ORDER BY 1`, pg.Once, tables) // CollectRows reports the error
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (Obstacle, error) {
		var heir, parent string
		err := row.Scan(&heir, &parent)
		return Obstacle{
			What: fmt.Sprintf("%s inherits from %s, and its rows would not be placed with that table's", heir, parent),
			Fix:  fmt.Sprintf("add %s to placement %s", heir, p.Name),
		}, err
	})
}

// Plan is the map that Install would return. It checks the keys against the
// tables that it finds through types, and writes nothing.
func (s Site) Plan(ctx context.Context, types pg.Querier) (*Map, error) {
	m, err := s.Load(ctx)
	if errors.Is(err, ErrNoMap) {
		var stored *Map
		if stored, _, err = (Site{Shards: s.Shards}).load(ctx); err == nil {
			m, err = s.complete(ctx, stored, nil, types)
		}
	}
	if err != nil {
		return nil, err
	}
	if m, err = m.In(ctx, types); err != nil {
		return nil, err
	}
	if err := m.RequireWholeKeys(); err != nil {
		return nil, err
	}
	for _, p := range s.Placements {
		placed := m.Named(p.Name)
		key, err := s.typedKey(ctx, p.renamed(placed), types)
		if _, missing := errors.AsType[*pg.NoTableError](err); missing {
			continue
		}
		if err != nil {
			return nil, err
		}
		if !slices.Equal(key.Parts, placed.Key.Parts) {
			return nil, s.refuse(p, "its columns' types have changed since the map was stored", "restore the types; to change a key, replicate to a new site")
		}
	}
	return m, nil
}

// renamed is the placement with its tables and columns called as they are now.
func (p Placement) renamed(now *Placed) Placement {
	if len(now.Tables) > 0 {
		p.Tables, p.Keys = now.Tables, map[pg.Name][]string{}
	}
	for _, table := range now.Tables {
		p.Keys[table] = now.For(table).Columns()
	}
	if now.Key.Hashed {
		p.Hash = now.Columns()
		return p
	}
	p.Range = nil
	for _, part := range now.Key.Parts {
		p.Range = append(p.Range, RangeColumn{Name: part.Column, Descending: part.Descending})
	}
	return p
}

type obstacles []Obstacle

// note records an error that the user can mend, and returns any other.
func (o *obstacles) note(err error) error {
	refusal, ok := errors.AsType[*pg.UserError](err)
	if !ok || pg.Unavailable(err) {
		return err
	}
	*o = append(*o, Obstacle{What: (&pg.UserError{What: refusal.What, Cause: refusal.Cause, Err: refusal.Err}).Error(), Fix: refusal.Next})
	return nil
}

// uniqueIndex is a unique or exclusion index on a table that holds rows.
type uniqueIndex struct {
	Table, Name string
	Columns     []string
	Identity    bool
}

const uniqueIndexesSQL = `
SELECT c.oid::regclass::text, i.indexrelid::regclass::text,
  ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (i.indkey[:i.indnkeyatts - 1])),
  i.indimmediate AND (c.relreplident = 'd' AND i.indisprimary OR c.relreplident = 'i' AND i.indisreplident)
FROM pg_class c JOIN pg_index i ON i.indrelid = c.oid AND (i.indisunique OR i.indisexclusion)
WHERE c.relkind = 'r' AND coalesce(pg_partition_root(c.oid), c.oid) = to_regclass($1)
ORDER BY 1, 2`

// keys requires that a delete can be routed, and that a source's shards cannot hold rows that collide when merged.
func (o *obstacles) keys(ctx context.Context, q pg.Querier, m *Map, source bool) error {
	for _, p := range m.Placements() {
		for _, table := range p.Tables {
			rows, _ := q.Query(ctx, uniqueIndexesSQL, table.SQL()) // CollectRows reports the error
			indexes, err := pgx.CollectRows(rows, pgx.RowToStructByPos[uniqueIndex])
			if err != nil {
				return fmt.Errorf("read the indexes of %s: %w", table, err)
			}
			for _, index := range indexes {
				o.index(p.For(table), index, source)
			}
		}
	}
	return nil
}

func (o *obstacles) index(p *Placed, index uniqueIndex, source bool) {
	lacks := strings.Join(slices.DeleteFunc(p.Columns(), func(c string) bool { return slices.Contains(index.Columns, c) }), ", ")
	switch {
	case lacks == "":
	case source:
		*o = append(*o, Obstacle{
			What: fmt.Sprintf("unique key %s of %s lacks %s of placement %s, so two source shards could write the same key", index.Name, index.Table, lacks, p.Name),
			Fix:  fmt.Sprintf("add %s to that key, or place the table by columns that all of its unique keys have", lacks),
		})
	case index.Identity:
		*o = append(*o, Obstacle{
			What: fmt.Sprintf("the replica identity of %s lacks %s of placement %s, so its updates and deletes cannot be routed", index.Table, lacks, p.Name),
			Fix:  fmt.Sprintf("ALTER TABLE %s REPLICA IDENTITY FULL", index.Table),
		})
	}
}

// Misplaced names, for each table and shard, one row that m puts elsewhere. A
// shard that stores a map is judged by its own copy, so a move raises no alarm.
func (s Site) Misplaced(ctx context.Context, m *Map) ([]Obstacle, error) {
	if len(s.Placements) == 0 {
		return nil, nil
	}
	var found obstacles
	for _, shard := range s.Shards {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			return pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}, func(tx pgx.Tx) error {
				own, err := ReadMap(ctx, tx, s)
				if errors.Is(err, ErrNoMap) {
					own, err = m, nil
				}
				if err != nil {
					return err
				}
				return found.misplaced(ctx, conn, own, shard.Name)
			})
		})
		if err != nil {
			return nil, err
		}
	}
	return found, nil
}

func (o *obstacles) misplaced(ctx context.Context, conn *pgx.Conn, m *Map, shard string) error {
	for _, p := range m.Placements() {
		tables, err := pg.LoadTables(ctx, conn, p.Tables...)
		if err != nil {
			return err
		}
		for _, table := range p.Tables {
			if tables[table] == nil {
				continue
			}
			p := p.For(table)
			var key string
			sql := fmt.Sprintf("SELECT ROW(%s)::text FROM %s WHERE %s LIMIT 1", pg.Idents(p.Columns()), table.SQL(), p.Misplaced(shard).Where())
			err := pg.ReadWithShortLocks(ctx, conn, "read "+table.String(), func() error { return conn.QueryRow(ctx, sql).Scan(&key) })
			if errors.Is(err, pgx.ErrNoRows) {
				continue
			}
			if err != nil {
				return fmt.Errorf("look for misplaced rows of %s on %s: %w", table, shard, err)
			}
			*o = append(*o, Obstacle{
				Table: table, Shard: shard,
				What: fmt.Sprintf("table %s has rows on the wrong shard: %s holds (%s)=%s, which placement %s puts elsewhere",
					table, shard, strings.Join(p.Columns(), ", "), key, p.Name),
				Fix: fmt.Sprintf("correct the placement, or move the rows that this finds on %s to their owners: SELECT * FROM %s WHERE %s", shard, table.SQL(), p.Misplaced(shard).Where()),
			})
		}
	}
	return nil
}
