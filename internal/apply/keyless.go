package apply

import (
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/change"
)

// A row without a key is found by its image: the text of all its values. Every
// type has one, it tells NULL from empty, and unlike equality it tells 1.0 from
// 1.00 and one box from another of the same area. Images are slow to make and no
// index holds them, so filters, plain equalities on simple columns, come first.

const (
	maxFilters = 12
	// filterValues bounds the filters of a set, since the planner weighs each value.
	filterValues = 8192
)

// filterable lists types whose = is in pg_catalog, can be hashed, and holds for equal images.
func filterable(oid change.OID) bool {
	switch oid {
	case pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID, pgtype.NumericOID, pgtype.UUIDOID, pgtype.ByteaOID,
		pgtype.TextOID, pgtype.VarcharOID, pgtype.BPCharOID, pgtype.DateOID, pgtype.TimestampOID, pgtype.TimestamptzOID:
		return true
	}
	return false
}

// chooseFilters picks up to limit columns that are not NULL in the rows sought.
func (t *Table) chooseFilters(limit int, null func(at int) bool) columnSet {
	return selectColumns(t.match, func(at int) bool {
		if limit == 0 || null(at) || !filterable(t.columns[at].BaseOID) {
			return false
		}
		limit--
		return true
	})
}

// findEqualRow selects the ctid of one row that equals the parameters.
func (b builder) findEqualRow() string {
	var filters strings.Builder
	for i, at := range b.table.match {
		if b.filters.has(at) {
			fmt.Fprintf(&filters, "%s = %s AND ", b.stored(i), b.value(i))
		}
	}
	return fmt.Sprintf("SELECT t.ctid FROM %s t WHERE %s%s = (SELECT %s) LIMIT 1", b.only(), &filters, b.image(b.stored), b.image(b.value))
}

// deleteEqualRows deletes as many copies of each row as were given, in one pass
// over the table. An array for each filter follows the rows' parameters.
func (b builder) deleteEqualRows() string {
	var filters strings.Builder
	next := max(1, b.rows) * len(b.parameters)
	for i, at := range b.table.match {
		if b.filters.has(at) {
			next++
			fmt.Fprintf(&filters, " AND %s = ANY (%s)", b.stored(i), b.parameter(next, b.table.columns[at], "[]"))
		}
	}
	return fmt.Sprintf(`wanted AS (SELECT %[2]s AS image, min(n) AS n, count(*) AS copies FROM %[3]s GROUP BY 1),
found AS (SELECT t.ctid AS place, w.copies, row_number() OVER (PARTITION BY w.n) AS nth FROM %[1]s t JOIN wanted w ON %[4]s = w.image%[5]s),
hit AS (DELETE FROM %[1]s t WHERE t.ctid = ANY (ARRAY(SELECT place FROM found WHERE nth <= copies)) RETURNING 0 AS n)`,
		b.only(), b.image(b.value), b.given(), b.image(b.stored), &filters)
}

func (b builder) image(field func(i int) string) string {
	fields := make([]string, len(b.table.match))
	for i := range fields {
		fields[i] = field(i)
	}
	return "ROW(" + strings.Join(fields, ", ") + `)::text COLLATE "C"`
}
