package cli

import (
	"context"
	"io"

	"github.com/spf13/cobra"

	"waybill/internal/link"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/reconcile"
)

func init() { register((*app).verifyCommand) }

func (a *app) verifyCommand() *cobra.Command {
	var options state.VerifyOptions
	cmd := a.linkCommand(&cobra.Command{
		Use:   "verify",
		Short: "Compare source and target, and name what differs",
		Long: `Compare source and target, and name the rows and the definitions that differ.
It also works on two databases that no link joins.

Exit status: 0 equal; 1 they differ; 2 no verdict could be reached.`,
	}, func(cmd *cobra.Command, specs []link.Spec) error { return a.verify(cmd.Context(), specs, options) }).withTables().cmd
	cmd.Flags().BoolVar(&options.Repair, "repair", false, "make the target equal, first saving the rows that this overwrites")
	cmd.Flags().BoolVar(&options.RowsOnly, "rows-only", false, "leave out definitions, and the checks of indexes")
	return cmd
}

func (a *app) verify(ctx context.Context, specs []link.Spec, options state.VerifyOptions) error {
	type result struct {
		IsEqual bool `json:"equal"`
		*reconcile.Report
	}
	differs := false
	err := eachLink(ctx, a, specs, func(ctx context.Context, spec link.Spec) (result, error) {
		report, err := verify.Run(ctx, spec, options)
		if err != nil {
			return result{}, err
		}
		differs = differs || !report.Equal()
		return result{report.Equal(), report}, nil
	}, func(w io.Writer, r result) { _ = r.WriteText(w) }) // w is a buffer
	return verdict(err, differs)
}
