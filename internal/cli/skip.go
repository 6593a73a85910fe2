package cli

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"waybill/internal/link"
	"waybill/internal/link/state"
)

func init() { register((*app).skipCommand) }

func (a *app) skipCommand() *cobra.Command {
	type result struct {
		Skipped []state.Skipped `json:"skipped"`
	}
	return a.linkCommand(&cobra.Command{
		Use:   "skip",
		Short: "Save the transaction that blocks a lane, and go on without it",
		Long:  "Save the transaction that blocks a lane under the data folder, and go on without it.\nThe target then lacks those changes, which verify reports.",
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		return eachLink(cmd.Context(), a, specs, func(ctx context.Context, spec link.Spec) (result, error) {
			skipped, err := link.Skip(ctx, spec)
			return result{skipped}, err
		}, func(w io.Writer, r result) {
			for _, s := range r.Skipped {
				fmt.Fprintf(w, "Skipped a transaction on lane %s -> %s. Its changes (%d) are saved in %s\n", s.From, s.To, s.Changes, oneLine(s.File))
			}
		})
	}).withTables().oneUnlessAll().cmd
}
