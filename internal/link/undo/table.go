package undo

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"

	"waybill/internal/change"
	"waybill/internal/history"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// table is one of the source's tables as it is now. Its rows have a value for each of
// columns, which is Unchanged if the column has been added since the row was recorded.
type table struct {
	*pg.Table
	columns []*pg.Column // all but the generated ones
	key     []int        // positions in columns; all of them if the table is keyless
	keyless bool
	layouts [][]bool     // the sets of columns that its rows have values for
	router  *site.Router // nil if the home shard has the table
	emptied bool         // by TRUNCATE or DROP, either of which can restart its sequences
	unfit   string       // what the source said of an old value that it could not read
}

// mapping turns the rows of one shape into those of its table.
type mapping struct {
	*table
	from []int // each column's position in the shape, or -1
}

func (m *mapping) row(buffer, recorded []change.Value) []change.Value {
	if recorded == nil {
		return nil
	}
	row := buffer[:0]
	for _, at := range m.from {
		if at < 0 {
			row = append(row, change.Value{Kind: change.Unchanged})
		} else {
			row = append(row, recorded[at])
		}
	}
	return row
}

// mapTables finds the source's table for each one that the transactions changed.
func (u *undoing) mapTables(ctx context.Context) error {
	var names []pg.Name
	for piece, tally := range tallies(u.txns) {
		names = append(names, piece.Shelf.Shape(tally).Name)
	}
	present, err := pg.LoadTables(ctx, u.shards[0].tx, names...)
	if err != nil {
		return err
	}
	for _, s := range u.shards {
		if err := pg.Prime(ctx, s.tx, names...); err != nil {
			return err
		}
	}
	for piece, tally := range tallies(u.txns) {
		shape := piece.Shelf.Shape(tally)
		if reason := obstacle(tally, shape, present[shape.Name]); reason != "" {
			u.result.conflict(Conflict{Table: shape.Name, Reason: reason})
		}
		if !hasRows(tally) || present[shape.Name] == nil || present[shape.Name].Partitioned {
			continue
		}
		if _, mapped := u.mappings[shape]; !mapped {
			if u.mappings[shape], err = u.mapShape(shape, present[shape.Name]); err != nil {
				return err
			}
		}
		if m := u.mappings[shape]; m != nil {
			m.emptied = m.emptied || tally.Truncated || tally.Dropped
			u.admitRule(m, tally)
		}
	}
	return nil
}

// admitRule reports the columns that a rule kept from the target. Unlike one that was added since, such a column had values.
func (u *undoing) admitRule(m *mapping, tally history.Tally) {
	rules := u.archive.row.Ruled
	rule := cmp.Or(rules.Covering(m.Root.Schema, m.Root.Name), rules.Remembered(m.Root.Schema, m.Root.Name))
	for i, column := range m.columns {
		if rule == nil || m.from[i] >= 0 || rule.Carries(column.Name) && !slices.Contains(rule.Known, column.Name) {
			continue
		}
		if tally.Deleted > 0 {
			u.doubt(m.table, "a rule omits column "+pg.Ident(column.Name)+", so the rows would come back with its default")
		}
		if m.keyless && tally.Inserted+tally.Updated > 0 {
			u.doubt(m.table, "it has no key, and a rule omits column "+pg.Ident(column.Name)+", so other rows could pass for these")
		}
		if tally.Updated > 0 {
			u.result.warn("a rule omits column %s, so any changes to it stay", pg.Qualified(m.Root.String(), column.Name))
		}
	}
}

func tallies(txns []*transaction) iter.Seq2[history.Transaction, history.Tally] {
	return func(yield func(history.Transaction, history.Tally) bool) {
		for _, t := range txns {
			for _, piece := range t.pieces {
				for _, tally := range piece.Tallies {
					if !yield(piece, tally) {
						return
					}
				}
			}
		}
	}
}

func hasRows(t history.Tally) bool { return t.Inserted+t.Updated+t.Deleted > 0 }

// obstacle is why some of what a transaction did to a table cannot be taken back, or "".
func obstacle(tally history.Tally, shape *history.Shape, now *pg.Table) string {
	gone := now == nil || now.Partitioned
	switch {
	case tally.Dropped && gone:
		return "the table was dropped, and its rows are kept in " + tally.KeptIn() + "; create it again, and undo puts them back"
	case tally.Kept != "" && !tally.Dropped:
		return tally.Loss(shape.Name) + ", and undo takes back no change of schema; the old values are kept in " + tally.KeptIn()
	case tally.Missed > 0:
		return "history lacks some of these rows: the target's table was not in step at the time, or they crossed a rule's filter"
	case gone && hasRows(tally):
		return "the source has no such table now; if it was renamed, let the link catch up"
	}
	return ""
}

func (u *undoing) mapShape(shape *history.Shape, now *pg.Table) (*mapping, error) {
	for _, name := range shape.Now {
		switch {
		case name == "" || now.Column(name) != nil:
		case shape.Present == nil:
			u.result.warn("%s was made anew without column %s, so its values stay lost", now.Name, pg.Ident(name))
		default:
			u.result.conflict(Conflict{Table: now.Name, Reason: "the source has no column " + pg.Ident(name) + " now; let the link catch up"})
			return nil, nil
		}
	}
	t, err := u.tableFor(now)
	if err != nil {
		return nil, err
	}
	m := &mapping{table: t}
	for _, column := range t.columns {
		m.from = append(m.from, slices.Index(shape.Now, column.Name))
		carried := u.archive.row.Ruled.Covering(now.Root.Schema, now.Root.Name).Carries(column.Name)
		if carried && shape.Present != nil && !slices.Contains(shape.Present, column.Name) {
			u.result.warn("the target has no column %s, so history has none of its values", pg.Qualified(now.Name.String(), column.Name))
		}
	}
	if slices.ContainsFunc(t.key, func(at int) bool { return m.from[at] < 0 }) {
		t.forgetKey()
	}
	return m, nil
}

func (u *undoing) tableFor(now *pg.Table) (t *table, err error) {
	if t = u.tables[now.Name]; t != nil {
		return t, nil
	}
	t = &table{Table: now}
	u.tables[now.Name] = t
	rel := &change.Relation{Schema: now.Name.Schema, Name: now.Name.Name}
	for _, name := range now.Stored() {
		t.columns = append(t.columns, now.Column(name))
		rel.Columns = append(rel.Columns, change.Column{Name: name, Type: now.Column(name).TypeOID})
	}
	for _, part := range now.Key {
		t.key = append(t.key, t.comparable(part.Column))
	}
	if t.key == nil || slices.Contains(t.key, -1) {
		t.forgetKey()
	}
	if u.ranges != nil && u.ranges.Placed(now.Root) != nil {
		t.router, err = u.ranges.Placed(now.Root).Router(rel)
	} else if len(u.shards) > 1 && !slices.Contains(u.archive.way.From.Reference, now.Root) {
		u.result.warn("%s is on every shard, and is taken back only on %s", now.Root, u.shards[0].Name)
	}
	return t, err
}

// comparable is the position of a column whose staged values an operator can take, or -1.
func (t *table) comparable(name string) int {
	return slices.IndexFunc(t.columns, func(c *pg.Column) bool { return c.Name == name && !c.CheckedInput })
}

// forgetKey makes the whole row its own key.
func (t *table) forgetKey() {
	t.keyless, t.key = true, make([]int, len(t.columns))
	for i := range t.key {
		t.key[i] = i
	}
}

// layout numbers the set of columns that are known in both rows, either of which may be nil.
func (t *table) layout(before, after []change.Value) int {
	known := func(i int) bool {
		return (before == nil || before[i].Kind != change.Unchanged) && (after == nil || after[i].Kind != change.Unchanged)
	}
	fits := func(layout []bool) bool {
		for i, has := range layout {
			if has != known(i) {
				return false
			}
		}
		return true
	}
	if at := slices.IndexFunc(t.layouts, fits); at >= 0 {
		return at
	}
	layout := make([]bool, len(t.columns))
	for i := range layout {
		layout[i] = known(i)
	}
	t.layouts = append(t.layouts, layout)
	return len(t.layouts) - 1
}

// alwaysKnown reports that every row has a value for a column.
func (t *table) alwaysKnown(at int) bool {
	return at >= 0 && !slices.ContainsFunc(t.layouts, func(layout []bool) bool { return !layout[at] })
}

// keyHeading starts a key as PostgreSQL writes one: (a, b)=(1, 2).
func (t *table) keyHeading() string {
	names := make([]string, len(t.key))
	for i, at := range t.key {
		names[i] = t.columns[at].Name
	}
	return fmt.Sprintf("(%s)=", strings.Join(names, ", "))
}

// keyValueLength cuts the values of a keyless row short.
const keyValueLength = 200

func (t *table) describeKey(row []change.Value) string {
	values := make([]string, len(t.key))
	for i, at := range t.key {
		if values[i] = "null"; row[at].Kind == change.Text {
			values[i] = fmt.Sprintf("%.*s", keyValueLength, row[at].Data)
		}
	}
	return t.keyHeading() + "(" + strings.Join(values, ", ") + ")"
}
