package share

import (
	"context"
	_ "embed" // the catalog query
	"fmt"
	"maps"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// A filter's text can come to mean other rows: a column takes another's name, or a function is replaced.
// That counts as a change of the rule.

//go:embed meaning.sql
var meaningSQL string

// readMeanings gives each filtered table, and each of its parts, a mark that changes with its filter's meaning.
func (l Layout) readMeanings(ctx context.Context, q pg.Querier) (map[change.OID]string, error) {
	meanings := map[change.OID]string{}
	for i := range l.rules {
		r := &l.rules[i]
		if r.Where == "" {
			continue
		}
		var tables []change.OID
		for oid, rule := range l.ruled {
			if rule == r {
				tables = append(tables, oid)
			}
		}
		var operands []string
		for _, operand := range r.Reads {
			operands = append(operands, operand.Name)
		}
		var table change.OID
		var meaning string
		found, _ := q.Query(ctx, meaningSQL, pg.Once, tables, string(r.Condition), operands) // ForEachRow reports the error
		_, err := pgx.ForEachRow(found, []any{&table, &meaning}, func() error {
			meanings[table] = " as " + meaning
			return nil
		})
		if err != nil {
			return nil, fmt.Errorf("read what the filter of %s depends on: %w", tableOf(r), err)
		}
	}
	return meanings, nil
}

// WithMeanings follows LocateParts, and notes what the filters mean now.
func (l Layout) WithMeanings(ctx context.Context, q pg.Querier) (_ Layout, err error) {
	l.meanings, err = l.readMeanings(ctx, q)
	return l, err
}

// MeansSame reports that the filters still mean that, as q sees the source.
func (l Layout) MeansSame(ctx context.Context, q pg.Querier) (bool, error) {
	now, err := l.readMeanings(ctx, q)
	return maps.Equal(now, l.meanings), err
}
