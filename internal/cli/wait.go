package cli

import (
	"context"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/link"
	"waybill/internal/link/health"
	"waybill/internal/pg"
)

func init() { register((*app).waitCommand) }

func (a *app) waitCommand() *cobra.Command {
	var timeout time.Duration
	cmd := a.linkCommand(&cobra.Command{
		Use:   "wait",
		Short: "Wait until everything committed so far is applied",
		Long:  "Wait until everything committed before now is applied.\nThe applying is left to a node, which need not have started yet.",
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		if timeout == 0 {
			return eachLinkDone(cmd.Context(), a, specs, link.Wait, caughtUp)
		}
		deadline := time.Now().Add(timeout)
		return eachLinkDone(cmd.Context(), a, specs, func(ctx context.Context, spec link.Spec) error {
			return waitUntil(ctx, spec, deadline, timeout)
		}, caughtUp)
	}).withTables().cmd
	cmd.Flags().Var(parsedFlag(&timeout, parseTimeout), "timeout", "give up after `DURATION`, with exit status 2 (default: never)")
	return cmd
}

// parseTimeout also takes a bare number as seconds, and 0 for none.
func parseTimeout(text string) (time.Duration, error) {
	if text == "0" || text == "0s" {
		return 0, nil
	}
	if strings.Trim(text, "0123456789.") == "" {
		text += "s"
	}
	return config.ParseDuration(text)
}

func waitUntil(ctx context.Context, spec link.Spec, deadline time.Time, timeout time.Duration) error {
	limited, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	err := link.Wait(limited, spec)
	if err == nil || limited.Err() == nil || ctx.Err() != nil {
		return err
	}
	asking, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	status := health.Of(asking, spec)
	cause := "the link is " + string(status.State)
	if status.Reason != "" {
		cause += " (" + status.Reason + ")"
	}
	return &pg.UserError{What: "the target did not catch up within " + timeout.String(), Cause: cause, Next: "see " + spec.Command("status"), Err: err}
}
