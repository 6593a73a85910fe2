package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/link"
	"waybill/internal/link/state"
	"waybill/internal/reconcile"
)

func init() { register((*app).resyncCommand) }

func (a *app) resyncCommand() *cobra.Command {
	var options state.ResyncOptions
	cmd := a.linkCommand(&cobra.Command{
		Use:     "resync",
		Short:   "Reconcile the target with the source",
		Long:    "Reconcile the target with the source: all of it, some tables, or what changed since a time.",
		Example: "  waybill resync -c waybill.yaml dr --table public.orders --since 2h",
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		if options.AcceptSource && len(specs) > 1 {
			return fmt.Errorf("--accept-source needs the name of one link, as in: %s", specs[0].Command("resync", "--accept-source"))
		}
		return eachLink(cmd.Context(), a, specs, func(ctx context.Context, spec link.Spec) (reconcile.Outcome, error) {
			return link.Resync(ctx, spec, options)
		}, func(w io.Writer, o reconcile.Outcome) {
			fmt.Fprintf(w, "Reconciled. Rows inserted: %d, updated: %d, deleted: %d, saved first: %d.\n", o.Inserted, o.Updated, o.Deleted, o.Saved)
		})
	}).cmd
	cmd.Flags().StringArrayVar(&options.Tables, "table", nil, "only the tables that match `PATTERN`; can be repeated")
	cmd.Flags().Var(parsedFlag(&options.Since, func(text string) (time.Time, error) { return parseSince(text, time.Now()) }),
		"since", "only what changed since `TIME`: 2026-06-01T12:00:00Z, or a duration ago such as 2h")
	cmd.Flags().BoolVar(&options.AcceptSource, "accept-source", false,
		"go on with a recovery that is held because it would destroy much of the target")
	cmd.MarkFlagsMutuallyExclusive("accept-source", "table")
	cmd.MarkFlagsMutuallyExclusive("accept-source", "since")
	return cmd
}

// parseSince is parseTime for the start of a span.
func parseSince(text string, now time.Time) (time.Time, error) {
	since, err := parseTime(text, now)
	if since.After(now.Add(time.Minute)) {
		return time.Time{}, errors.New("that is in the future; check its time zone")
	}
	return since, err
}

// parseTime takes RFC 3339 and what psql prints. A time without a zone is local.
func parseTime(text string, now time.Time) (time.Time, error) {
	text = strings.TrimSpace(text)
	if ago, err := config.ParseDuration(strings.TrimSuffix(text, " ago")); err == nil {
		return now.Add(-ago), nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z07", "2006-01-02T15:04:05Z0700",
		"2006-01-02T15:04:05", "2006-01-02T15:04Z07:00", "2006-01-02T15:04", time.DateOnly} {
		if at, err := time.ParseInLocation(layout, strings.Replace(text, " ", "T", 1), now.Location()); err == nil {
			return at, nil
		}
	}
	return time.Time{}, errors.New("write a time such as 2026-06-01T12:00:00Z, or a duration ago such as 2h")
}
