package apply

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// MaxDriftKeys is the most keys that a Drift lists.
const MaxDriftKeys = 1000

// Drift counts the updates and deletes of one table that found no row.
type Drift struct {
	Table  pg.Name
	Source change.OID
	Rows   int64

	// Keys are text, in the order of the target's key. An update that changed its
	// key lists both. It is nil if rows are not found by the target's key, and
	// may be incomplete once it has MaxDriftKeys.
	Keys [][]string
}

// miss is the drift that one statement met.
type miss struct {
	run   int
	table *Table
	count int
	rows  []change.Tuple // that hold the keys
}

func appendMisses(missed []miss, steps []step, replies []reply) ([]miss, error) {
	for _, reply := range replies {
		s := steps[reply.statement]
		if s.table == nil || s.edit.op == change.Insert {
			continue // the caller's own statement, or a confined one's count of rows
		}
		found := strings.FieldsFunc(reply.value, func(c rune) bool { return c == '{' || c == ',' || c == '}' })
		m := miss{run: s.run, table: s.table, count: max(1, len(s.rows)) - len(found)}
		if s.table.identity == byKey {
			var err error
			if m.rows, err = s.notAmong(found); err != nil {
				return nil, err
			}
		}
		missed = append(missed, m)
	}
	return missed, nil
}

// notAmong returns the step's rows whose numbers are not listed.
func (s step) notAmong(numbers []string) ([]change.Tuple, error) {
	if s.rows == nil && s.edit.moved {
		old, moved := s.edit.old.Values(nil), s.edit.new.Values(nil)
		for at := range moved {
			if moved[at].Kind == change.Unchanged {
				moved[at] = old[at]
			}
		}
		return []change.Tuple{s.edit.old, change.NewTuple(moved...)}, nil
	}
	if s.rows == nil {
		return []change.Tuple{s.edit.old}, nil
	}
	found := make([]bool, len(s.rows))
	for _, number := range numbers {
		n, err := strconv.Atoi(number)
		if err != nil || n < 0 || n >= len(found) {
			return nil, fmt.Errorf("write to %s: the target answered with %q, which is not one of %d rows", s.table.Name(), number, len(found))
		}
		found[n] = true
	}
	var rows []change.Tuple
	for n, row := range s.rows {
		if !found[n] {
			rows = append(rows, row)
		}
	}
	return rows, nil
}

func describeDrift(ctx context.Context, conn *pgconn.PgConn, missed []miss) ([]Drift, error) {
	var drifts []Drift
	var keys []fields
	var owners []int // for each of keys, its place in drifts
	places, listed := map[pg.Name]int{}, map[pg.Name]int{}
	for _, m := range missed {
		name := m.table.Name()
		if _, known := places[name]; !known {
			places[name] = len(drifts)
			drifts = append(drifts, Drift{Table: name, Source: m.table.relation.OID})
		}
		drifts[places[name]].Rows += int64(m.count)
		for _, row := range m.rows[:min(len(m.rows), MaxDriftKeys-listed[name])] {
			keys, owners = append(keys, m.table.fields(row, m.table.match)), append(owners, places[name])
			listed[name]++
		}
	}
	if err := toText(ctx, conn, keys...); err != nil {
		return nil, fmt.Errorf("name the rows that the target lacks: %w", err)
	}
	for i, key := range keys {
		drifts[owners[i]].Keys = append(drifts[owners[i]].Keys, key.strings())
	}
	return drifts, nil
}
