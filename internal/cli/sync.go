package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"

	"waybill/internal/link"
	"waybill/internal/task"
)

func init() { register((*app).syncCommand) }

func (a *app) syncCommand() *cobra.Command {
	var once bool
	cmd := a.linkCommand(&cobra.Command{
		Use:   "sync",
		Short: "Copy a database, then follow its changes",
		Long: `Create what the target lacks, copy the rows, then follow changes until stopped.
It can be stopped or killed at any time, and goes on from there when run again.`,
		Example: `  waybill sync --from postgres://app@east/shop --to postgres://app@west/shop
  waybill sync --once -c waybill.yaml dr`,
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		if once {
			return eachLinkDone(cmd.Context(), a, specs, link.Once, caughtUp)
		}
		return a.untilStopped(cmd.Context(), follow(cmd.Context(), specs))
	}).withTables().withLimits().cmd
	cmd.Flags().BoolVar(&once, "once", false, "exit once everything committed before now is applied")
	return cmd
}

const caughtUp = "The target has everything that was committed before this command began."

// follow runs links side by side, until the last one ends.
func follow(ctx context.Context, specs []link.Spec) error {
	if len(specs) == 1 {
		return link.Run(ctx, specs[0])
	}
	failures := task.Each(specs, func(_ int, spec link.Spec) error {
		err := link.Run(ctx, spec)
		if ctx.Err() != nil || err == nil {
			return nil
		}
		slog.Error("link stopped", "link", spec.Name, "error", err)
		return fmt.Errorf("link %s: %w", spec.Name, err)
	})
	return errors.Join(failures...)
}
