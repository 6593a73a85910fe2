package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"waybill/internal/link"
	"waybill/internal/link/undo"
	"waybill/internal/pg"
)

func init() { register((*app).undoCommand) }

func (a *app) undoCommand() *cobra.Command {
	var options undo.Options
	f := a.linkCommand(&cobra.Command{
		Use:   "undo ID...",
		Short: "Take transactions back on the source, from the target's history",
		Long: "Show what taking these transactions back would do. With --apply, do it on the source, in one transaction.\n" +
			"A row that has changed since is a conflict. On a conflict the exit status is 1 and nothing changes, unless --skip-conflicts.",
		Example: "  waybill undo east/7731\n  waybill undo east/7731 --apply",
	}, nil).withTables()
	cmd := f.cmd
	cmd.Args = cobra.ArbitraryArgs
	cmd.RunE = func(cmd *cobra.Command, arguments []string) error {
		isID := func(argument string) bool { return strings.Contains(argument, "/") }
		names := slices.DeleteFunc(slices.Clone(arguments), isID)
		ids := slices.DeleteFunc(arguments, func(argument string) bool { return !isID(argument) })
		if len(ids) == 0 || len(names) > 1 {
			return errors.New("undo takes transactions' ids, such as east/7731, and at most one link's name; waybill history lists the ids")
		}
		specs, err := f.specs(names)
		if err != nil {
			return err
		}
		return a.undo(cmd.Context(), specs, ids, options)
	}
	cmd.Flags().BoolVar(&options.Apply, "apply", false, "write to the source")
	cmd.Flags().BoolVar(&options.SkipConflicts, "skip-conflicts", false, "leave out what conflicts, and take back the rest")
	return cmd
}

func (a *app) undo(ctx context.Context, specs []link.Spec, ids []string, options undo.Options) error {
	spec, err := linkWith(ctx, specs, ids)
	if err != nil {
		return err
	}
	r, err := undo.Run(ctx, spec, ids, options)
	if err != nil {
		return err
	}
	result := struct {
		*undo.Result
		Links []linkResult[*undo.Result] `json:"links"` // as every other command on links has it
	}{r, []linkResult[*undo.Result]{{name: spec.Name, result: r}}}
	stopped := r.ConflictCount > 0 && !r.Applied && (options.Apply || !options.SkipConflicts)
	return verdict(a.print(result, func(w io.Writer) { writeUndo(w, r, options) }), stopped)
}

// linkWith picks the one link whose history has the transactions. Two may each have a part of them.
func linkWith(ctx context.Context, specs []link.Spec, ids []string) (link.Spec, error) {
	if len(specs) == 1 {
		return specs[0], nil
	}
	var found []link.Spec
	var names []string
	for _, spec := range specs {
		has, err := undo.Has(ctx, spec, ids)
		if err != nil {
			return spec, fmt.Errorf("link %s: %w; if that is not the link, name it after the ids", spec.Name, err)
		}
		if has {
			found, names = append(found, spec), append(names, spec.Name)
		}
	}
	switch len(found) {
	case 0:
		return link.Spec{}, &pg.UserError{What: "no link's history has " + strings.Join(ids, ", "), Next: "see waybill history"}
	case 1:
		return found[0], nil
	}
	return link.Spec{}, &pg.UserError{What: "several links have that history", Next: "name one of " + strings.Join(names, ", ") + " after the ids"}
}

func writeUndo(w io.Writer, r *undo.Result, options undo.Options) {
	if len(r.Tables) > 0 {
		rows := [][]string{{"TABLE", "INSERT", "UPDATE", "DELETE"}}
		for _, t := range r.Tables {
			rows = append(rows, []string{t.Table.String(), humanize.Comma(t.Insert), humanize.Comma(t.Update), humanize.Comma(t.Delete)})
		}
		writeTable(w, rows)
	}
	for _, c := range r.Conflicts {
		var place string
		if c.Table != (pg.Name{}) {
			place = strings.TrimRight(" in "+c.Table.String()+" "+c.Key, " ")
		}
		fmt.Fprintln(w, oneLine("Conflict"+place+": "+c.Reason))
	}
	if more := r.ConflictCount - int64(len(r.Conflicts)); more > 0 {
		fmt.Fprintf(w, "There are %s more conflicts.\n", humanize.Comma(more))
	}
	for _, warning := range r.Warnings {
		fmt.Fprintln(w, "Warning:", oneLine(warning))
	}
	writeGaps(w, r.Gaps)
	what, rows := oneLine(strings.Join(r.Transactions, ", ")), english.Plural(int(r.Rows), "row", "")
	switch {
	case r.Applied && r.ConflictCount > 0:
		fmt.Fprintf(w, "Took back only part of %s, because of those conflicts: %s written.\n", what, rows)
	case r.Applied && !r.Complete:
		fmt.Fprintf(w, "Took back what the history knows of %s: %s written.\n", what, rows)
	case r.Applied:
		fmt.Fprintf(w, "Took back %s: %s written.\n", what, rows)
	case r.ConflictCount > 0 && !options.SkipConflicts:
		fmt.Fprintln(w, "Nothing was changed. Undo the later transactions too, or leave the conflicts out with --skip-conflicts.")
	case options.Apply:
		fmt.Fprintln(w, "Nothing was changed.")
	default:
		fmt.Fprintf(w, "Nothing was changed. With --apply, taking back %s writes %s on the source.\n", what, rows)
	}
}
