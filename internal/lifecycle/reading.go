package lifecycle

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
)

// reading is how a file answers for the columns that its table has today. Its keys are their present names.
type reading struct {
	stored  map[string]string // the name in the file
	labels  map[string]partition.Relabeling
	doubts  map[string]error // why the file cannot tell the column's values
	strays  []string         // the file's columns that the table lacks, though it never dropped them
	guessed []partition.TrackedColumn
}

// read takes the types of a file's columns, by their names in it.
func (s *session) read(table *partition.Table, types map[string]string, origin int64) reading {
	history := s.histories[table.Name]
	r := reading{stored: map[string]string{}, labels: map[string]partition.Relabeling{}, doubts: map[string]error{}}
	for _, name := range slices.Sorted(maps.Keys(types)) {
		present := history.Present(name, origin)
		if r.stored[present] = name; table.Column(present) == nil && !slices.Contains(history.Dropped, present) {
			r.strays = append(r.strays, present)
		}
	}
	for _, c := range table.Columns {
		tracked := history.Column(c.Name)
		name, found := r.stored[c.Name]
		was := cmp.Or(tracked.OlderType, c.Type)
		if found {
			was, r.labels[c.Name] = types[name], history.Relabeled(c.BaseType, origin)
		}
		nested := func(enum string) bool {
			return enum != c.BaseType && len(history.Relabeled(enum, max(origin, tracked.Accepted)).From) > 0
		}
		switch {
		case tracked.Name == "": // the first stage has dropped it
		case !found && len(r.strays) > 0 && !tracked.Added:
			r.doubts[c.Name] = strayError(table.Name, r.strays[0])
		case origin > tracked.Accepted && !partition.Widens(was, c.Type):
			r.doubts[c.Name] = s.retypedError(table.Name, c.Name, was, c.Type)
		case !found && tracked.Guessed:
			r.guessed = append(r.guessed, tracked)
		case found && slices.ContainsFunc(tracked.Enums, nested):
			r.doubts[c.Name] = &pg.UserError{
				What: fmt.Sprintf("an enum's label was renamed, and older files may have the old one inside the values of column %s of %s", pg.Ident(c.Name), table.Name),
				Next: "rename it back; or, if none of those values has it, run " + s.Command("run", "--accept-cast", c.Name),
			}
		}
	}
	return r
}

func strayError(table pg.Name, column string) error {
	return &pg.UserError{
		What: fmt.Sprintf("older files have a column %s, and Waybill did not see what became of it in %s", pg.Ident(column), table),
		Next: "give the first stage's table that column again, by renaming it back or by adding it; run the group once, and repeat the change",
	}
}

// retypedError exists because no catalog records the USING clause of a change of type.
func (s *session) retypedError(table pg.Name, column, from, to string) error {
	return &pg.UserError{
		What: fmt.Sprintf("column %s of %s is %s, and older files have it as %s", pg.Ident(column), table, to, from),
		Next: "if a plain cast converts those values, run " + s.Command("run", "--accept-cast", column) +
			"; otherwise change the type back, and keep the converted values in a new column",
	}
}

func guess(table pg.Name, c partition.TrackedColumn) string {
	value := "NULL"
	if c.Older != nil {
		value = pg.Literal(*c.Older)
	}
	return fmt.Sprintf("no partition shows the default that column %s of %s was added with; rows that had left get a guess: %s",
		pg.Ident(c.Name), table, value)
}
