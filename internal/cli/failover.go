package cli

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/link"
	"waybill/internal/link/handover"
)

// defaultSequenceMargin covers values that the source handed out and never shipped.
const defaultSequenceMargin = 1_000_000

func init() { register((*app).failoverCommand) }

func (a *app) failoverCommand() *cobra.Command {
	options := handover.FailoverOptions{SequenceMargin: defaultSequenceMargin}
	cmd := a.linkCommand(&cobra.Command{
		Use:   "failover",
		Short: "Open the target for writes when the source is gone",
		Long: `Open the target for writes without the source. What the source had not shipped is
missing there. When it returns it is fenced, those rows are saved, and it follows.`,
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		return eachLink(cmd.Context(), a, specs, func(ctx context.Context, spec link.Spec) (handover.FailedOver, error) {
			return handover.Failover(ctx, spec, options)
		}, func(w io.Writer, failedOver handover.FailedOver) { fmt.Fprintln(w, failedOver) })
	}).withTables().oneUnlessAll().cmd
	cmd.Flags().BoolVar(&options.Back, "back", false, "open the link's from side, even if the side that has the writes still answers")
	cmd.Flags().Var(parsedFlag(&options.SequenceMargin, config.ParseCount), "sequence-margin",
		fmt.Sprintf("advance each sequence `N` past the highest value seen (default %d)", defaultSequenceMargin))
	return cmd
}
