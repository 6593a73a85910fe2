package partition

import (
	"cmp"
	"context"
	_ "embed" // the catalog query
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// History is what rows that have left a table need to know of its columns, to show what they would have shown in it.
type History struct {
	Version   int             `json:"version"`
	Lineage   string          `json:"lineage"` // the database and table within which columns keep their numbers
	Columns   []TrackedColumn `json:"columns"`
	Heaps     []int64         `json:"heaps"`   // the partitions' files
	Dropped   []string        `json:"dropped"` // older rows keep their values under these names
	Renamings []Renaming      `json:"renamings"`

	Enums map[string][]Label `json:"enums,omitempty"` // by type
}

const historyVersion = 1

// TrackedColumn is a present column, and what it is in rows from before it was added.
type TrackedColumn struct {
	Name       string  `json:"name"`
	Number     int     `json:"number"`
	Type       string  `json:"type"`
	Older      *string `json:"older"`                // as text
	Expression string  `json:"expression,omitempty"` // of a generated column that calls only built-in functions
	Unknown    bool    `json:"unknown,omitempty"`    // each row got a value of its own, which cannot be made up

	OlderType string   `json:"older_type,omitempty"` // the type of Older, if the column has had another since
	Guessed   bool     `json:"guessed,omitempty"`    // Older is only what its default was when it was first seen
	Added     bool     `json:"added,omitempty"`      // since the history began, so it is no older column under a new name
	Accepted  int64    `json:"accepted,omitempty"`   // the user says that a cast converts it in the files with lower ids
	Enums     []string `json:"enums,omitempty"`      // that its type is built from
}

// Renaming is the columns and enum labels that took new names between two looks at the table. They did so all at once.
type Renaming struct {
	ID    int64             `json:"id"` // files with lower ids have the old names
	Names map[string]string `json:"names"`

	Labels map[string]Relabeling `json:"labels,omitempty"` // by type
}

// Column returns the named column, or the zero one.
func (h History) Column(name string) TrackedColumn {
	if at := slices.IndexFunc(h.Columns, func(c TrackedColumn) bool { return c.Name == name }); at >= 0 {
		return h.Columns[at]
	}
	return TrackedColumn{}
}

// RenamingsAfter lists, oldest first, those that came after an id.
func (h History) RenamingsAfter(id int64) []Renaming {
	return slices.DeleteFunc(slices.Clone(h.Renamings), func(r Renaming) bool { return r.ID <= id })
}

// LastRenaming is the id of the newest one, or 0.
func (h History) LastRenaming() int64 {
	if len(h.Renamings) == 0 {
		return 0
	}
	return h.Renamings[len(h.Renamings)-1].ID
}

// Present is the present name of a column of the file with an id.
func (h History) Present(name string, id int64) string {
	for _, r := range h.RenamingsAfter(id) {
		name = cmp.Or(r.Names[name], name)
	}
	return name
}

//go:embed history.sql
var historySQL string

// sighting is a column as the catalog has it now.
type sighting struct {
	TrackedColumn
	Default   string `json:"default"`
	Generated bool   `json:"generated"`
	Identity  bool   `json:"identity"`
}

// Track returns the history as of now. If columns were renamed, the renaming gets id.
func (t *Table) Track(ctx context.Context, q pg.Querier, before History, database string, id int64) (History, error) {
	if before.Version > historyVersion {
		return before, fmt.Errorf("a later Waybill wrote the history of the columns of %s; upgrade Waybill", t.Name)
	}
	now := History{Version: historyVersion, Lineage: fmt.Sprint(database, "/", t.OID), Renamings: before.Renamings}
	var seen []sighting
	if err := q.QueryRow(ctx, historySQL, t.OID).Scan(&seen, &now.Heaps, &now.Enums); err != nil {
		return before, fmt.Errorf("read the columns of %s: %w", t.Name, err)
	}
	sameTable := before.Lineage == now.Lineage
	// A partition that was there before a column, and was not rewritten, knows the column's first default.
	witnessed := sameTable && slices.ContainsFunc(now.Heaps, func(heap int64) bool { return slices.Contains(before.Heaps, heap) })
	names, gone := map[string]string{}, slices.Clone(before.Columns)
	labels := relabelings(before.Enums, now.Enums, sameTable)
	for _, c := range seen {
		at := slices.IndexFunc(gone, func(old TrackedColumn) bool { return c.is(old, sameTable, before, seen) })
		if at < 0 {
			c.Added = sameTable
			now.Columns = append(now.Columns, c.added(witnessed))
			continue
		}
		if gone[at].Name != c.Name {
			names[gone[at].Name] = c.Name
		}
		c.succeed(gone[at], t.Column(c.Name), labels)
		now.Columns, gone = append(now.Columns, c.TrackedColumn), slices.Delete(gone, at, at+1)
	}
	now.Dropped = slices.Clone(before.Dropped)
	for _, c := range gone {
		now.Dropped = append(now.Dropped, c.Name)
	}
	for i, name := range now.Dropped {
		if now.Column(name).Name != "" { // another column has its name now
			names[name] = now.retired(name)
			now.Dropped[i] = names[name]
		}
	}
	if len(names)+len(labels) > 0 {
		now.Renamings = append(slices.Clone(now.Renamings), Renaming{ID: id, Names: names, Labels: labels})
	}
	return now, nil
}

// is goes by number within one table. In a copy of it, as after a switchover, numbers count only where names fail.
func (c sighting) is(old TrackedColumn, sameTable bool, before History, seen []sighting) bool {
	if sameTable {
		return c.Number == old.Number
	}
	stays := slices.ContainsFunc(seen, func(other sighting) bool { return other.Name == old.Name })
	return c.Name == old.Name || !stays && before.Column(c.Name).Name == "" && c.Number == old.Number && c.Type == old.Type
}

// succeed keeps what was known of a column.
func (c *TrackedColumn) succeed(old TrackedColumn, column *pg.Column, labels map[string]Relabeling) {
	c.Older, c.Unknown, c.Guessed, c.Added = old.Older, old.Unknown, old.Guessed, old.Added
	if c.OlderType = old.OlderType; c.OlderType == "" && c.Older != nil && old.Type != c.Type {
		c.OlderType = old.Type
	}
	if Widens(old.Type, c.Type) {
		c.Accepted = old.Accepted
	}
	if c.Older != nil && column != nil {
		c.Older = new(labels[column.BaseType].apply(*c.Older))
	}
}

var (
	widening = [][]string{{"smallint", "integer", "bigint"}, {"character varying", "text"}, {"numeric"}, {"real", "double precision"}}
	modified = regexp.MustCompile(`^([^(]*)(?:\((\d+)(?:,(\d+))?\))?$`)
)

// Widens reports that a type is the same as another, or of its kind with room for all of its values.
func Widens(from, to string) bool {
	a, b := modified.FindStringSubmatch(from), modified.FindStringSubmatch(to)
	if from == to || a == nil || b == nil {
		return from == to
	}
	number := func(text string) int {
		n, _ := strconv.Atoi(text) // an absent one is 0
		return n
	}
	roomy := b[2] == "" || a[2] != "" && number(b[3]) >= number(a[3]) && number(b[2])-number(b[3]) >= number(a[2])-number(a[3])
	return roomy && slices.ContainsFunc(widening, func(kind []string) bool {
		return slices.Contains(kind, a[1]) && slices.Index(kind, b[1]) >= slices.Index(kind, a[1])
	})
}

func (c sighting) added(witnessed bool) TrackedColumn {
	switch {
	case c.Older != nil || c.Expression != "" || witnessed && !c.Generated:
	case !c.Generated && constant.MatchString(c.Default):
		value := c.Default
		if end := strings.LastIndex(value, "'"); end > 0 {
			value = strings.ReplaceAll(value[1:end], "''", "'")
		}
		c.Older, c.Guessed = &value, true
	default:
		c.Unknown = c.Default != "" || c.Identity
		c.Guessed = !c.Unknown
	}
	return c.TrackedColumn
}

// retired is a free name for a dropped column.
func (h History) retired(name string) string {
	for n := 1; ; n++ {
		free := withSuffix(name, fmt.Sprint("_dropped_", n))
		if h.Column(free).Name == "" && !slices.Contains(h.Dropped, free) {
			return free
		}
	}
}

// Rename makes a renaming in a later stage's table. It passes over a column that the table lacks.
func (r Renaming) Rename(ctx context.Context, tx pgx.Tx, name pg.Name) error {
	for enum, labels := range r.Labels {
		if err := labels.rename(ctx, tx, enum); err != nil {
			return err
		}
	}
	table, err := pg.LoadTable(ctx, tx, name)
	if err != nil {
		return err
	}
	names := maps.Clone(r.Names)
	maps.DeleteFunc(names, func(from, _ string) bool { return table.Column(from) == nil })
	for from, to := range names {
		if table.Column(to) != nil && names[to] == "" {
			return &pg.UserError{
				What: fmt.Sprintf("column %s of %s was renamed to %s, and this stage has both", pg.Ident(from), name, pg.Ident(to)),
				Next: "drop or rename " + pg.Ident(to) + " there, and run again",
			}
		}
	}
	_, err = tx.Exec(ctx, RenameColumnsSQL(name, names))
	return err
}

// RenameColumnsSQL goes by way of other names, since two columns may have swapped theirs.
func RenameColumnsSQL(relation pg.Name, names map[string]string) string {
	var aside, back strings.Builder
	for i, from := range slices.Sorted(maps.Keys(names)) {
		fmt.Fprintf(&aside, "ALTER TABLE %s RENAME %s TO waybill_renamed_%d;", relation.SQL(), pg.Ident(from), i)
		fmt.Fprintf(&back, "ALTER TABLE %s RENAME waybill_renamed_%d TO %s;", relation.SQL(), i, pg.Ident(names[from]))
	}
	return aside.String() + back.String()
}
