package cli

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"waybill/internal/lifecycle"
)

func (a *app) lifecycleStatusCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "status [GROUP]",
		Short: "Show each stage's segments, the orphans and the last run",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			groups, err := a.groups(cmd, args)
			if err != nil {
				return err
			}
			statuses := []lifecycle.Status{}
			var failures error
			for _, spec := range groups {
				if status, err := lifecycle.GetStatus(cmd.Context(), spec); err != nil {
					failures = errors.Join(failures, fmt.Errorf("group %s: %w", spec.Name, err))
				} else {
					statuses = append(statuses, status)
				}
			}
			return errors.Join(failures, a.print(map[string][]lifecycle.Status{"groups": statuses}, func(w io.Writer) {
				for _, status := range statuses {
					writeGroupStatus(w, status)
				}
			}))
		},
	}
}

func writeGroupStatus(w io.Writer, status lifecycle.Status) {
	fmt.Fprintf(w, "Group %s (%s): %s\n", status.Name, status.Catalog, describeRuns(status))
	rows := [][]string{{"STAGE", "SEGMENT", "STATE", "PARTS", "ROWS", "SIZE", "ORPHANS", ""}}
	for _, stage := range status.Stages {
		for _, s := range stage.Segments {
			rows = append(rows, []string{stage.Name, s.Name, string(s.State), decimal(int64(s.Parts)), decimal(s.Rows), byteSize(s.Bytes), decimal(s.Orphans), s.Reason})
		}
		if stage.Error != "" {
			rows = append(rows, []string{stage.Name, "", "unavailable", "", "", "", "", stage.Error})
		} else if status.Hidden {
			rows = append(rows, []string{stage.Name, "", "hidden from this role", "", "", "", "", ""})
		} else if len(stage.Segments) == 0 {
			rows = append(rows, []string{stage.Name, "", "empty", "", "", "", "", ""})
		}
	}
	writeTable(w, rows)
	if status.TotalsKnown() {
		fmt.Fprintf(w, "In all, rows moved: %d. Segments deleted: %d. ", status.RowsMoved, status.SegmentsDeleted)
	}
	fmt.Fprintf(w, "Series gap rows now: %d.\n", status.SeriesGapRows)
	if status.OrphanRows > 0 {
		fmt.Fprintln(w, "Orphans:", bySubject(status.Orphans))
	}
	for _, hold := range status.Holds {
		fmt.Fprintln(w, describeHold(hold))
	}
	for _, fault := range status.Faults {
		fmt.Fprintln(w, "Unhealthy:", oneLine(fault))
	}
	for _, failure := range status.Errors {
		fmt.Fprintln(w, "The last run failed:", oneLine(failure))
	}
}

func describeRuns(status lifecycle.Status) string {
	text := "never run"
	if status.Running {
		text = "running now"
	} else if status.LastRun != nil {
		text = "last run " + status.LastRun.Format(time.RFC3339)
	}
	if status.Overdue {
		return text + "; it has missed a scheduled run, so start a node"
	}
	if status.NextRun != nil {
		text += ", next due " + status.NextRun.Format(time.RFC3339)
	}
	return text
}

func describeHold(hold lifecycle.Hold) string {
	origin := "from the cold stage"
	if hold.Subject != "" {
		origin = "of " + oneLine(hold.Subject)
	}
	if hold.Where != "" {
		origin += " where " + oneLine(hold.Where)
	}
	return fmt.Sprintf("Hold %d keeps rows %s in stage %s, from %s to %s.", hold.ID, origin, hold.Stage, hold.From.Format(time.RFC3339), hold.To.Format(time.RFC3339))
}
