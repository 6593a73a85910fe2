package cli

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"waybill/internal/lifecycle"
)

func (a *app) lifecycleEraseCommand() *cobra.Command {
	var where string
	var apply bool
	cmd := &cobra.Command{
		Use:   "erase GROUP --where SQL",
		Short: "Count, or delete, the matching rows in every stage and in the archive",
		Long: "Count the rows that match in every stage and in the archive. With --apply, delete them for good.\n" +
			"After any failure, run it again.",
		Example: `  waybill lifecycle erase events --where "customer_id = 7" --apply`,
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			spec, err := a.oneGroup(cmd, args)
			if err != nil {
				return err
			}
			erased, err := lifecycle.Erase(cmd.Context(), spec, where, apply)
			if err != nil && len(erased.Places) == 0 {
				return err
			}
			return errors.Join(err, a.print(erased, func(w io.Writer) { writeErased(w, erased) }))
		},
	}
	cmd.Flags().StringVar(&where, "where", "", "a `condition` in PostgreSQL's SQL, on the tables' own columns")
	cmd.Flags().BoolVar(&apply, "apply", false, "delete the rows")
	bindArchiveFlags(cmd.Flags(), shownDefaults())
	return cmd
}

func writeErased(w io.Writer, erased lifecycle.Erased) {
	rows := [][]string{{"STAGE", "TABLE", "MATCHING", "OTHERS", "IN FILES"}}
	for _, p := range erased.Places {
		rows = append(rows, []string{p.Stage, p.Table, decimal(p.Rows), decimal(p.Others), decimal(int64(p.Files))})
	}
	writeTable(w, rows)
	for _, table := range erased.Skipped {
		fmt.Fprintf(w, "Skipped %s, which lacks a column of the condition.\n", oneLine(table))
	}
	switch {
	case !erased.Applied:
		fmt.Fprintf(w, "%d rows match. Nothing was deleted; to delete them, add --apply.\n", erased.Rows)
	case !erased.Complete:
		fmt.Fprintf(w, "Erased %d rows, but others may match.\n", erased.Rows)
	default:
		fmt.Fprintf(w, "Erased %d rows. A second look found none that match, and all of the others.\n", erased.Rows)
	}
	fmt.Fprintln(w, "Copies may remain in:")
	for _, place := range erased.Copies {
		fmt.Fprintln(w, "-", oneLine(place))
	}
}
