package cli

import (
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"waybill/internal/lifecycle"
)

func (a *app) lifecycleAdoptCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "adopt GROUP",
		Short: "Turn a group's plain tables into partitioned ones, online",
		Long: "Partition each plain table by the column that the group names as its time, while the application writes.\n" +
			"No row is copied. If something must change first, it lists that, changes nothing, and exits 1.",
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			spec, err := a.oneGroup(cmd, args)
			if err != nil {
				return err
			}
			adopted, err := lifecycle.Adopt(cmd.Context(), spec)
			if err != nil {
				return err
			}
			if err := a.print(adopted, func(w io.Writer) { writeAdopted(w, adopted) }); err != nil || len(adopted.Obstacles) == 0 {
				return err
			}
			return errFound
		},
	}
	cmd.Flags().Bool("dry-run", false, "only say what must change first")
	return cmd
}

func writeAdopted(w io.Writer, adopted lifecycle.Adopted) {
	if len(adopted.Obstacles) > 0 {
		fmt.Fprintln(w, "Nothing was adopted. This must change first:")
	}
	for _, obstacle := range adopted.Obstacles {
		fmt.Fprintln(w, "-", oneLine(obstacle))
	}
	for _, t := range adopted.Tables {
		fmt.Fprintf(w, "%s on %s ", oneLine(t.Table), t.Shard)
		switch {
		case t.Already:
			fmt.Fprintln(w, "is partitioned already.")
		case adopted.DryRun:
			fmt.Fprintln(w, "can be adopted as it is.")
		case t.Until == nil:
			fmt.Fprintf(w, "is now partitioned. Its rows are in %s.\n", oneLine(t.Partition))
		default:
			fmt.Fprintf(w, "is now partitioned. Rows from before %s are in %s, and leave it as they come due.\n",
				t.Until.Format(time.RFC3339), oneLine(t.Partition))
		}
	}
	for _, warning := range adopted.Warnings {
		fmt.Fprintln(w, "Warning:", oneLine(warning))
	}
}
