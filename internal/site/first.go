package site

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
)

// FirstMap is the map that Install would store on a new site. It reads the
// keys' types through types, and writes nothing.
func (s Site) FirstMap(ctx context.Context, types pg.Querier) (*Map, error) {
	return s.complete(ctx, &Map{}, nil, types)
}

// complete adds to m the placements that it lacks.
func (s Site) complete(ctx context.Context, m *Map, members []member, types pg.Querier) (*Map, error) {
	if err := s.Validate(); err != nil {
		return nil, err
	}
	for _, p := range s.Placements {
		if m.Named(p.Name) != nil {
			continue
		}
		key, err := s.typedKey(ctx, p, types)
		if _, missing := errors.AsType[*pg.NoTableError](err); missing {
			// A link's target may place tables that the link does not bring.
			err = s.Home().With(ctx, func(home *pgx.Conn) (err error) {
				key, err = s.typedKey(ctx, p, home)
				return err
			})
		}
		if err != nil {
			return nil, err
		}
		ranges, err := s.firstRanges(p, key)
		if err != nil {
			return nil, err
		}
		m = m.With(&Placed{Name: p.Name, Key: key, Ranges: ranges})
	}
	return s.bind(m, members)
}

func (s Site) firstRanges(p Placement, key keyspace.Key) ([]Range, error) {
	var ranges []Range
	add := func(shard string, start keyspace.Position) {
		ranges = append(ranges, Range{Interval: keyspace.Interval{Start: start}, Shard: shard, Epoch: 1})
	}
	if len(p.Starts) == 0 {
		for i, start := range keyspace.EqualHashStarts(len(s.Shards)) {
			add(s.Shards[i].Name, start)
		}
	}
	for shard, texts := range p.Starts {
		values := make([]keyspace.Value, len(texts))
		for i, text := range texts {
			values[i] = keyspace.TextValue(text)
		}
		start, err := key.Bound(values)
		if err != nil {
			return nil, s.refuse(p, fmt.Sprintf("the start of %s is not a key: %v", shard, err), "correct it under starts")
		}
		add(shard, start)
	}
	slices.SortFunc(ranges, func(a, b Range) int { return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.Shard, b.Shard)) })
	for i := range ranges {
		if ranges[i].ID = int64(i + 1); i == 0 {
			continue
		}
		if ranges[i-1].End = ranges[i].Start; ranges[i-1].Start == ranges[i].Start {
			cause := fmt.Sprintf("%s and %s both start at %s", ranges[i-1].Shard, ranges[i].Shard, key.Format(ranges[i].Start))
			return nil, s.refuse(p, cause, "give each shard a start of its own")
		}
	}
	return ranges, nil
}

// keyColumn is what decides whether a column can be part of a key.
type keyColumn struct {
	Name          string
	BaseType      uint32 // under any domains
	TypeName      string
	Generated     bool
	Deterministic bool
	Partition     bool
	Encoding      string
}

const keyColumnsSQL = `
SELECT a.attname,
  (WITH RECURSIVE chain(oid, base) AS (
     SELECT oid, typbasetype FROM pg_type WHERE oid = a.atttypid
     UNION ALL SELECT t.oid, t.typbasetype FROM chain JOIN pg_type t ON t.oid = chain.base)
   SELECT oid FROM chain WHERE base = 0),
  format_type(a.atttypid, a.atttypmod), a.attgenerated <> '', coalesce(l.collisdeterministic, true),
  c.relispartition, current_setting('server_encoding')
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
LEFT JOIN pg_collation l ON l.oid = a.attcollation
WHERE n.nspname = $1 AND c.relname = $2 AND c.relkind IN ('r', 'p')`

// typedKey finds the key's types, on which all of the placement's tables must agree.
func (s Site) typedKey(ctx context.Context, p Placement, q pg.Querier) (keyspace.Key, error) {
	key, found := p.key(), false
	for _, table := range p.Tables {
		rows, _ := q.Query(ctx, keyColumnsSQL, table.Schema, table.Name) // CollectRows reports the error
		columns, err := pgx.CollectRows(rows, pgx.RowToStructByPos[keyColumn])
		if err != nil {
			return key, fmt.Errorf("read the columns of %s: %w", table, err)
		}
		if len(columns) == 0 {
			continue // it may be created later
		}
		found = true
		for i := range key.Parts {
			part := key.Parts[i]
			if own := p.Keys[table]; own != nil {
				part.Column = own[i]
			}
			if cause, next := typePart(&part, table, columns); cause != "" {
				return key, s.refuse(p, cause, next)
			}
			key.Parts[i].Type = part.Type
		}
	}
	if !found {
		refusal := s.refuse(p, "", "create the table, or correct its name")
		refusal.Err = &pg.NoTableError{Table: p.Tables[0]}
		return key, refusal
	}
	return key, nil
}

func typePart(part *keyspace.Part, table pg.Name, columns []keyColumn) (cause, next string) {
	at := slices.IndexFunc(columns, func(c keyColumn) bool { return c.Name == part.Column })
	if at < 0 {
		return fmt.Sprintf("table %s has no column %s", table, part.Column), "choose columns that every table of the placement has, or name the table's own under keys"
	}
	column := columns[at]
	subject := fmt.Sprintf("column %s of %s", part.Column, table)
	t, allowed := keyspace.TypeOf(column.BaseType)
	switch {
	case column.Partition:
		return fmt.Sprintf("table %s is a partition", table), "list the table at the top of its tree"
	case !allowed:
		return subject + " has type " + column.TypeName, "choose columns of the types " + keyspace.AllowedTypes
	case column.Generated:
		return subject + " is generated, so changes do not carry it", "choose the columns that it is computed from"
	case !column.Deterministic:
		return subject + " has a nondeterministic collation, so equal keys could land on different shards", "choose another column or collation"
	case (t == keyspace.String || t == keyspace.Padded) && column.Encoding != "UTF8" && column.Encoding != "SQL_ASCII":
		return subject + " is text in encoding " + column.Encoding, "use UTF8 databases, or a key that is not text"
	case part.Type != "" && part.Type != t:
		return fmt.Sprintf("%s has type %s, unlike %s in the placement's other tables", subject, column.TypeName, part.Type), "put the table in a placement of its own"
	}
	part.Type = t
	return "", ""
}
