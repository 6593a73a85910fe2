package cli

import (
	"context"
	"io"

	"github.com/spf13/cobra"

	"waybill/internal/link"
	"waybill/internal/preflight"
)

func init() { register((*app).checkCommand) }

func (a *app) checkCommand() *cobra.Command {
	return a.linkCommand(&cobra.Command{
		Use:   "check",
		Short: "List what sync would do, and every obstacle with its fix",
		Long:  "List what sync would do, and every obstacle with the SQL or setting that removes it.\nNothing is changed. The exit status is 1 if there is an obstacle.",
	}, a.check).withTables().withLimits().cmd
}

func (a *app) check(cmd *cobra.Command, specs []link.Spec) error {
	type result struct {
		Ready bool `json:"ready"`
		*preflight.Report
	}
	blocked := false
	err := eachLink(cmd.Context(), a, specs, func(ctx context.Context, spec link.Spec) (result, error) {
		report := link.Check(ctx, spec)
		blocked = blocked || report.Blocked()
		return result{!report.Blocked(), report}, ctx.Err()
	}, func(w io.Writer, r result) { _ = r.WriteText(w) }) // w is a buffer
	return verdict(err, blocked)
}
