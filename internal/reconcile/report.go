package reconcile

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"waybill/internal/pg"
)

// The kinds of a RowDifference.
const (
	Missing   = "missing"   // only the source has the row
	Extra     = "extra"     // only the target has it
	Changed   = "changed"   // both have its key, with other values
	Misplaced = "misplaced" // it is on a shard that does not own it
)

// Report is the result of a comparison.
type Report struct {
	Tables         []TableReport `json:"tables"` // only those that differ
	Objects        []pg.Finding  `json:"objects"`
	Unchecked      []pg.Finding  `json:"unchecked"` // indexes that no method could check, and materialized views
	Remarks        []pg.Finding  `json:"remarks"`   // differences that are often meant
	Mended         []pg.Finding  `json:"mended"`    // the objects that a repair made equal
	TablesCompared int64         `json:"tables_compared"`
	RowsCompared   int64         `json:"rows_compared"` // on the source
	Repaired       Outcome       `json:"repaired"`
}

const reportVersion = 1

// MarshalJSON adds the format's version and the verdict, and writes no list as null.
func (r Report) MarshalJSON() ([]byte, error) {
	type fields Report
	r.Tables, r.Objects, r.Unchecked = orEmpty(r.Tables), orEmpty(r.Objects), orEmpty(r.Unchecked)
	r.Remarks, r.Mended = orEmpty(r.Remarks), orEmpty(r.Mended)
	return json.Marshal(struct {
		Version int  `json:"report_version"`
		Equal   bool `json:"equal"`
		fields
	}{reportVersion, r.Equal(), fields(r)})
}

func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}

// TableReport has true totals for one table, and lists some of the rows.
type TableReport struct {
	Table      pg.Name         `json:"table"`
	From       string          `json:"from"`
	To         string          `json:"to"`
	Missing    int64           `json:"missing"`
	Extra      int64           `json:"extra"`
	Changed    int64           `json:"changed"`
	KeyColumns []string        `json:"key_columns"` // none for a keyless table
	Rows       []RowDifference `json:"rows"`
}

// RowDifference is one row that differs.
type RowDifference struct {
	Kind    string   `json:"kind"`
	Key     []string `json:"key,omitempty"`     // as text
	Row     string   `json:"row,omitempty"`     // the start of a keyless row, as text
	Columns []string `json:"columns,omitempty"` // those that changed
}

// Differences is the number of rows that differ, listed or not.
func (t TableReport) Differences() int64 { return t.Missing + t.Extra + t.Changed }

// Complete reports whether Rows has the exact key of every row that differs.
func (t TableReport) Complete() bool {
	// JSON spoils bytes that are not UTF-8, and a null has no text.
	inexact := func(text string) bool { return text == nullText || strings.ContainsRune(text, utf8.RuneError) }
	return len(t.KeyColumns) > 0 && int64(len(t.Rows)) == t.Differences() &&
		!slices.ContainsFunc(t.Rows, func(row RowDifference) bool { return slices.ContainsFunc(row.Key, inexact) })
}

// Equal reports whether nothing differs.
func (r *Report) Equal() bool { return len(r.Tables) == 0 && len(r.Objects) == 0 }

// Merge adds other's findings. An object that several lanes report is kept once.
func (r *Report) Merge(other *Report) {
	if other != nil {
		r.add(other)
		r.sort()
	}
}

func (r *Report) add(other *Report) {
	r.Tables = append(r.Tables, other.Tables...)
	r.Objects = append(r.Objects, other.Objects...)
	r.Unchecked = append(r.Unchecked, other.Unchecked...)
	r.Remarks = append(r.Remarks, other.Remarks...)
	r.Mended = append(r.Mended, other.Mended...)
	r.TablesCompared += other.TablesCompared
	r.RowsCompared += other.RowsCompared
	r.Repaired.Add(other.Repaired)
}

func (r *Report) sort() {
	slices.SortStableFunc(r.Tables, func(a, b TableReport) int {
		return cmp.Or(compareNames(a.Table, b.Table), cmp.Compare(a.From, b.From), cmp.Compare(a.To, b.To))
	})
	r.Objects, r.Unchecked = pg.SortFindings(r.Objects), pg.SortFindings(r.Unchecked)
	r.Remarks, r.Mended = pg.SortFindings(r.Remarks), pg.SortFindings(r.Mended)
}

func compareNames(a, b pg.Name) int {
	return cmp.Or(cmp.Compare(a.Schema, b.Schema), cmp.Compare(a.Name, b.Name))
}

// WriteText writes the report for people.
func (r *Report) WriteText(w io.Writer) error {
	var lines []string
	differences := int64(len(r.Objects))
	for _, t := range r.Tables {
		lines = append(lines, t.lines()...)
		differences += t.Differences()
	}
	for _, o := range r.Objects {
		lines = append(lines, o.String())
	}
	for _, o := range r.Unchecked {
		lines = append(lines, "not checked: "+o.String())
	}
	for _, o := range r.Remarks {
		lines = append(lines, "stops a switchover: "+o.String())
	}
	for _, o := range r.Mended {
		lines = append(lines, "repaired: "+o.What())
	}
	if o := r.Repaired; o.Rows() > 0 {
		lines = append(lines, fmt.Sprintf("Repaired %s: %d inserted, %d updated, %d deleted; %d saved first.",
			counted(o.Rows(), "row"), o.Inserted, o.Updated, o.Deleted, o.Saved))
	}
	verdict := "equal"
	if !r.Equal() {
		verdict = counted(differences, "difference")
	}
	lines = append(lines, fmt.Sprintf("Compared %s in %s: %s.", counted(r.RowsCompared, "row"), counted(r.TablesCompared, "table"), verdict))
	for i, line := range lines {
		lines[i] = printable(line) + "\n"
	}
	_, err := io.WriteString(w, strings.Join(lines, ""))
	return err
}

// Which names one of the table's rows, as in (id)=(7).
func (t TableReport) Which(row RowDifference) string {
	if len(t.KeyColumns) == 0 {
		return row.Row
	}
	return "(" + strings.Join(t.KeyColumns, ", ") + ")=(" + strings.Join(row.Key, ", ") + ")"
}

func (t TableReport) lines() []string {
	where := t.From + " -> " + t.To
	if t.From == "" {
		where = "on " + t.To
	}
	lines := []string{fmt.Sprintf("table %s (%s): %d missing, %d extra, %d changed", t.Table, where, t.Missing, t.Extra, t.Changed)}
	for _, row := range t.Rows {
		which := t.Which(row)
		if len(row.Columns) > 0 {
			which += " in " + strings.Join(row.Columns, ", ")
		}
		lines = append(lines, fmt.Sprintf("  %-7s %s", row.Kind, which))
	}
	if unlisted := t.Differences() - int64(len(t.Rows)); unlisted > 0 {
		lines = append(lines, fmt.Sprintf("  and %d more", unlisted))
	}
	return lines
}

func counted(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.FormatInt(n, 10) + " " + noun
}

// printable keeps users' text from breaking a line or steering a terminal.
func printable(line string) string {
	var out strings.Builder
	for len(line) > 0 {
		r, size := utf8.DecodeRuneInString(line)
		if piece := line[:size]; unicode.IsControl(r) || r == utf8.RuneError && size == 1 {
			out.WriteString(strings.Trim(strconv.Quote(piece), `"`))
		} else {
			out.WriteString(piece)
		}
		line = line[size:]
	}
	return out.String()
}
