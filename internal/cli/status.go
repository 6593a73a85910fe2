package cli

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"waybill/internal/link"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/task"
)

const (
	watchInterval = time.Second
	clearScreen   = "\x1b[H\x1b[2J"
)

func init() { register((*app).statusCommand) }

func (a *app) statusCommand() *cobra.Command {
	var watch bool
	cmd := a.linkCommand(&cobra.Command{
		Use:   "status",
		Short: "Show state, health, lag and counters",
		Long:  "Show each link's state, health, lag and counters, and which node owns each lane.\nThe exit status is 0 whatever the health, even with a database unreachable.",
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		if watch {
			return a.watchStatus(cmd.Context(), specs)
		}
		statuses := linkStatuses(cmd.Context(), specs)
		if err := cmd.Context().Err(); err != nil {
			return err
		}
		return a.printStatus(statuses)
	}).withTables().cmd
	cmd.Flags().BoolVar(&watch, "watch", false, "show it again every second; with --json, one object a line")
	return cmd
}

func (a *app) watchStatus(ctx context.Context, specs []link.Spec) error {
	for {
		statuses := linkStatuses(ctx, specs)
		if ctx.Err() != nil {
			return nil
		}
		if isTerminal(a.stdout) && !a.json {
			fmt.Fprint(a.stdout, clearScreen)
		}
		if err := a.printStatus(statuses); err != nil {
			return err
		}
		if pg.Sleep(ctx, watchInterval) != nil {
			return nil
		}
	}
}

// linkStatuses asks side by side, so that unreachable links share one timeout.
func linkStatuses(ctx context.Context, specs []link.Spec) []health.Status {
	statuses := make([]health.Status, len(specs))
	var asking task.WaitGroup
	for i, spec := range specs {
		asking.Go(func() { statuses[i] = health.Of(ctx, spec) })
	}
	asking.Wait()
	return statuses
}

func (a *app) printStatus(statuses []health.Status) error {
	return a.print(map[string][]health.Status{"links": statuses}, func(w io.Writer) {
		for i, status := range statuses {
			if i > 0 {
				fmt.Fprintln(w)
			}
			writeLinkStatus(w, status)
		}
	})
}

func writeLinkStatus(w io.Writer, s health.Status) {
	fmt.Fprintf(w, "Link %s (%s -> %s): %s, %s\n", s.Name, oneLine(s.From), oneLine(s.To), s.State, s.Health)
	var rows [][]string
	add := func(label, text string) { rows = append(rows, []string{"", label, text}) }
	if s.Reason != "" {
		add("reason", s.Reason)
	}
	lag := "unknown"
	if s.LagSeconds != nil {
		lag = time.Duration(*s.LagSeconds * float64(time.Second)).Round(time.Millisecond).String()
	}
	add("lag", lag)
	never := "never"
	if s.Health == health.Unavailable {
		never = "unknown"
	}
	add("safe time", moment(s.SafeTime, "unknown"))
	add("verified", moment(s.VerifiedAt, never))
	add("retained WAL", byteSize(s.RetainedWALBytes))
	if s.HistorySeconds > 0 || s.HistoryBytes > 0 {
		add("history", byteSize(s.HistoryBytes))
	}
	add("recoveries", fmt.Sprintf("%d done, %d pending", s.Recoveries, s.RecoveriesPending))
	add("rows", fmt.Sprintf("%s applied, %s recovered, %s drifted, %s saved, %s discarded", humanize.Comma(s.RowsApplied),
		humanize.Comma(s.RowsRecovered), humanize.Comma(s.RowsDrifted), humanize.Comma(s.RowsSaved), humanize.Comma(s.RowsDiscarded)))
	for _, object := range s.NotFollowed {
		add("not followed", object)
	}
	for _, remark := range s.Remarks {
		add("stops a switchover", remark.String())
	}
	for _, entry := range s.Ignored {
		add("ignored", entry.String())
	}
	for _, lane := range s.Lanes {
		for _, d := range lane.Differences {
			add("differs", fmt.Sprintf("%s on %s: %s", d.Table, lane.To, describeDifference(d)))
		}
	}
	writeTable(w, rows)
	writeLanes(w, s)
}

func describeDifference(d state.Difference) string {
	if d.Detail != "" {
		return d.Detail
	}
	return fmt.Sprintf("%d missing, %d extra, %d changed", d.Missing, d.Extra, d.Changed)
}

func writeLanes(w io.Writer, s health.Status) {
	if len(s.Lanes) == 0 {
		return
	}
	rows := [][]string{{"", "LANE", "OWNER", "CURSOR", "IN QUEUE", "STATE"}}
	for _, lane := range s.Lanes {
		state, owner := string(lane.State), lane.Owner
		if !lane.Available {
			state += ", unavailable"
		}
		if !strings.Contains(s.Reason, lane.Reason) {
			state += ": " + lane.Reason
		}
		if owner == "" {
			owner = "-"
		}
		rows = append(rows, []string{"", lane.From + " -> " + lane.To, owner, lane.Cursor.String(), humanize.Comma(lane.InQueue), state})
	}
	fmt.Fprintln(w)
	writeTable(w, rows)
}

func moment(t *time.Time, unknown string) string {
	if t == nil {
		return unknown
	}
	return t.UTC().Format("2006-01-02 15:04:05 UTC") + " (" + humanize.Time(*t) + ")"
}
