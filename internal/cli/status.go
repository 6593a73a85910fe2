package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/link"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/task"
)

const (
	watchInterval = time.Second
	clearScreen   = "\x1b[H\x1b[2J"
)

func init() { register((*app).statusCommand) }

func (a *app) statusCommand() *cobra.Command {
	var watch, check bool
	maxLag := health.MaxHealthyLag
	flags := a.linkCommand(&cobra.Command{
		Use:   "status",
		Short: "Show state, health, lag and counters",
		Long: `Show each link's state, health, lag and counters, and which node owns each lane.
The exit status is 0 whatever the health, even with a database unreachable.

With --check it is 1 unless all is healthy: the link that is named, or else
every link, group and topic of the file.`,
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		switch {
		case watch && check:
			return errors.New("--check answers once, so it cannot go with --watch")
		case watch:
			return a.watchStatus(cmd.Context(), specs, maxLag)
		case check:
			return a.checkStatus(cmd, specs, maxLag)
		}
		statuses := linkStatuses(cmd.Context(), specs, maxLag)
		if err := cmd.Context().Err(); err != nil {
			return err
		}
		return a.printStatus(statuses)
	}).withTables()
	cmd := flags.cmd
	cmd.PreRun = func(*cobra.Command, []string) { flags.linksOptional = check }
	cmd.Flags().BoolVar(&watch, "watch", false, "show it again every second; with --json, one object a line")
	cmd.Flags().BoolVar(&check, "check", false, "print only what is amiss, and exit 1 unless all is healthy")
	cmd.Flags().Var(parsedFlag(&maxLag, config.ParseDuration), "max-lag", "count a link as lagging once it is `DURATION` behind (default 10s)")
	return cmd
}

func (a *app) watchStatus(ctx context.Context, specs []link.Spec, maxLag time.Duration) error {
	for {
		statuses := linkStatuses(ctx, specs, maxLag)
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
func linkStatuses(ctx context.Context, specs []link.Spec, maxLag time.Duration) []health.Status {
	statuses := make([]health.Status, len(specs))
	var asking task.WaitGroup
	for i, spec := range specs {
		asking.Go(func() { statuses[i] = health.Within(ctx, spec, maxLag) })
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
	if s.KnownAt != nil {
		add("as of", moment(s.KnownAt, "")+", for what a target that is away has stored")
	}
	if s.Progress != nil {
		add(string(s.Progress.Activity), describeProgress(s.Progress))
	}
	lag := "unknown"
	if s.LagSeconds != nil {
		lag = time.Duration(*s.LagSeconds * float64(time.Second)).Round(time.Millisecond).String()
	}
	add("lag", lag)
	never := "never"
	if s.TargetUnread {
		never = "unknown"
	}
	add("safe time", moment(s.SafeTime, "unknown"))
	add("verified", moment(s.VerifiedAt, never))
	add("retained WAL", describeWAL(s))
	if s.HistoryUnread && s.HistorySeconds > 0 {
		add("history", "unknown")
	} else if s.HistorySeconds > 0 || s.HistoryBytes > 0 {
		add("history", byteSize(s.HistoryBytes))
	}
	if s.TargetUnread {
		add("recoveries", "unknown")
		add("rows", "unknown")
	} else {
		add("recoveries", fmt.Sprintf("%d done, %d pending", s.Recoveries, s.RecoveriesPending))
		add("rows", fmt.Sprintf("%s applied, %s recovered, %s drifted, %s saved, %s discarded", humanize.Comma(s.RowsApplied),
			humanize.Comma(s.RowsRecovered), humanize.Comma(s.RowsDrifted), humanize.Comma(s.RowsSaved), humanize.Comma(s.RowsDiscarded)))
	}
	for _, object := range s.NotFollowed {
		if s.Health == health.Healthy {
			add("remark", object)
		} else {
			add("not followed", object)
		}
	}
	for _, table := range s.NotStreamed {
		add("note", table)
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

func describeProgress(p *progress.Figures) string {
	text := fmt.Sprintf("%d of %d tables, %s of about %s rows", p.TablesDone, p.TablesTotal, humanize.Comma(p.RowsDone), humanize.Comma(p.RowsTotal))
	if p.SecondsLeft != nil {
		text += fmt.Sprintf(", about %s left", time.Duration(min(*p.SecondsLeft, 1e9))*time.Second)
	}
	return text
}

func describeWAL(s health.Status) string {
	text := byteSize(s.RetainedWALBytes)
	if s.SourceUnread {
		text = "unknown"
	}
	if s.RetainedWALLimit != nil {
		text += " (limit " + byteSize(*s.RetainedWALLimit) + ")"
	}
	return text
}

func describeDifference(d state.Difference) string {
	if d.Detail != "" {
		return d.Detail
	}
	text := fmt.Sprintf("%d missing, %d extra, %d changed", d.Missing, d.Extra, d.Changed)
	keys := d.Keys[:min(len(d.Keys), 3)]
	if len(keys) == 0 {
		return text
	}
	text += ": " + strings.Join(keys, ", ")
	if more := d.Missing + d.Extra + d.Changed - int64(len(keys)); more > 0 {
		text += " and " + humanize.Comma(more) + " more"
	}
	return text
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
		if !strings.Contains(s.Reason, strings.TrimPrefix(lane.Reason, "reconnecting: ")) {
			state += ": " + lane.Reason
		}
		if owner == "" {
			owner = "-"
		}
		cursor, queued := lane.Cursor.String(), humanize.Comma(lane.InQueue)
		if lane.TargetUnread {
			owner, cursor = "unknown", "unknown"
		}
		if !lane.Available {
			queued = "unknown"
		}
		rows = append(rows, []string{"", lane.From + " -> " + lane.To, owner, cursor, queued, state})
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
