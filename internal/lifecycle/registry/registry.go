// Package registry asks which subjects and series exist.
//
// Invariant: a name is reported missing only if every shard that could list it
// answered, and none did. Any failure is an error, and never a "not found".
package registry

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"waybill/internal/pg"
)

// List is a column whose values are the names that exist.
type List struct {
	Table pg.Name
	Key   string

	// Shards are the site's, home first. Each must be outside any transaction,
	// so that an answer is newer than every row read before the question.
	Shards []pg.Querier

	// Placed is set if the table is spread over the shards, so that all must
	// have it. Otherwise only the home must, and any other copy counts too.
	Placed bool

	holders []holder
}

// holder is a shard that has the table.
type holder struct {
	pg.Querier
	keyType string
	equals  string // the key's own operator, and its collation
}

// The type's own equality decides, so a registry of citext or numeric keys is read as its owner reads it.
const keySQL = `
WITH RECURSIVE key(type, collation_id, depth) AS (
  SELECT atttypid, attcollation, 0 FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = $2 AND NOT attisdropped
  UNION ALL
  SELECT t.typbasetype, collation_id, depth + 1 FROM key JOIN pg_type t ON t.oid = key.type WHERE t.typbasetype <> 0
), base AS (SELECT * FROM key ORDER BY depth DESC LIMIT 1)
SELECT to_regclass($1) IS NOT NULL, (SELECT format_type(type, -1) FROM base),
  coalesce((SELECT ' COLLATE ' || collation_id::regcollation FROM base WHERE collation_id <> 0), '') ||
  coalesce((SELECT format(' OPERATOR(%s.=) ', o.oprnamespace::regnamespace) FROM base JOIN pg_type t ON t.oid = type
    JOIN pg_operator o ON (o.oprname, o.oprleft, o.oprright, o.oprnamespace) = ('=', type, type, t.typnamespace)), ' = ')`

// Open finds the table and its key.
func (l *List) Open(ctx context.Context) error {
	l.holders = nil
	for i, shard := range l.Shards {
		var exists bool
		var keyType *string
		var equals string
		err := shard.QueryRow(ctx, keySQL, l.Table.SQL(), l.Key).Scan(&exists, &keyType, &equals)
		switch {
		case err != nil:
			return l.failure(err)
		case !exists && (i == 0 || l.Placed):
			return l.failure(errors.New("the table does not exist"))
		case exists && keyType == nil:
			return l.failure(fmt.Errorf("it has no column %s", pg.Ident(l.Key)))
		case exists:
			l.holders = append(l.holders, holder{shard, *keyType, equals})
		}
	}
	return nil
}

func (l *List) failure(err error) error {
	return &pg.UserError{What: "cannot read " + l.Table.String(), Next: "no row is judged without it, so mend that and run again", Err: err}
}

// Missing looks names up, and returns those that are not there.
func (l *List) Missing(ctx context.Context, names []string) ([]string, error) {
	for _, h := range l.holders {
		var err error
		if names, err = h.missing(ctx, "SELECT "+pg.Ident(l.Key)+" FROM "+l.Table.SQL(), names); err != nil {
			return nil, l.failure(err)
		}
	}
	return names, nil
}

// Count is the number of names.
func (l *List) Count(ctx context.Context) (total int, err error) {
	for _, h := range l.holders {
		var names int
		if err := h.QueryRow(ctx, "SELECT count("+pg.Ident(l.Key)+") FROM "+l.Table.SQL()).Scan(&names); err != nil {
			return 0, l.failure(err)
		}
		if l.Placed {
			total += names
		} else {
			total = max(total, names)
		}
	}
	return total, nil
}

func (h holder) missing(ctx context.Context, keys string, lists ...[]string) ([]string, error) {
	if len(lists[0]) == 0 {
		return nil, nil
	}
	arguments := []any{lists[0], lists[len(lists)-1]}[:len(lists)]
	var missing []string
	err := h.QueryRow(ctx, fmt.Sprintf(`SELECT ARRAY(SELECT name FROM unnest($1::text[]) wanted(name)
		WHERE NOT EXISTS (SELECT FROM (%s) known(key) WHERE known.key%swanted.name::%s))`, keys, h.equals, h.keyType), arguments...).Scan(&missing)
	return missing, err
}

// Snapshot is the whole of a List, as one statement saw it on each shard.
type Snapshot struct {
	list *List
	keys []string // sorted
}

// Snapshot reads every name.
func (l *List) Snapshot(ctx context.Context) (*Snapshot, error) {
	s := &Snapshot{list: l}
	for _, h := range l.holders {
		var keys []string
		err := h.QueryRow(ctx, fmt.Sprintf("SELECT ARRAY(SELECT %s::text FROM %s WHERE %[1]s IS NOT NULL)", pg.Ident(l.Key), l.Table.SQL())).Scan(&keys)
		if err != nil {
			return nil, l.failure(err)
		}
		s.keys = append(s.keys, keys...)
	}
	slices.Sort(s.keys)
	s.keys = slices.Compact(s.keys)
	return s, nil
}

// Len is the number of names.
func (s *Snapshot) Len() int { return len(s.keys) }

// Missing returns the names that the snapshot does not have. It does not read the table again.
func (s *Snapshot) Missing(ctx context.Context, names []string) ([]string, error) {
	doubtful := slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		_, found := slices.BinarySearch(s.keys, name)
		return found
	})
	home := s.list.holders[0]
	missing, err := home.missing(ctx, "SELECT unnest($2::text[])::"+home.keyType, doubtful, s.keys)
	if err != nil {
		return nil, s.list.failure(err)
	}
	return missing, nil
}
