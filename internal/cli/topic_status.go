package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"waybill/internal/timers"
)

func (a *app) topicStatusCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "status [TOPIC]",
		Short: "Show ledgers, buckets and what became of the messages",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, arguments []string) error {
			specs, err := a.shownTopics(cmd.Context(), arguments)
			if err != nil {
				return err
			}
			statuses := make([]timers.Status, len(specs))
			for i, spec := range specs {
				status, failure := timers.GetStatus(cmd.Context(), spec)
				statuses[i], err = status, errors.Join(err, failure)
			}
			return errors.Join(err, a.print(map[string][]timers.Status{"topics": statuses}, func(w io.Writer) {
				for i, status := range statuses {
					if i > 0 {
						fmt.Fprintln(w)
					}
					writeTopicStatus(w, status)
				}
			}))
		},
	}
}

// shownTopics includes those that have left the file.
func (a *app) shownTopics(ctx context.Context, arguments []string) ([]timers.Spec, error) {
	f, err := a.load()
	if err != nil {
		return nil, err
	}
	if len(arguments) == 0 {
		if specs := withStrays(ctx, f); len(specs) > 0 {
			return specs, nil
		}
	}
	return a.topicsOrStray(ctx, arguments)
}

func writeTopicStatus(w io.Writer, s timers.Status) {
	fmt.Fprintf(w, "%s on %s: %s", s.Name, s.Site, s.State)
	if s.Owner != "" {
		fmt.Fprintf(w, " (node %s)", oneLine(s.Owner))
	}
	fmt.Fprintln(w)
	problems := s.Problems
	if len(problems) == 0 && s.Reason != "" {
		problems = []string{s.Reason}
	}
	for _, problem := range problems {
		fmt.Fprintln(w, " ", oneLine(problem))
	}
	if s.State == timers.NotSetUp || s.State == timers.Unavailable {
		return
	}
	fmt.Fprintf(w, "  store: %s; ledgers: %d from number %d, %s; outbox rows: %d; retained WAL: %s\n",
		oneLine(s.Store), s.Ledgers, s.FirstLedger, byteSize(s.LedgerBytes), s.OutboxRows, byteSize(s.RetainedWALBytes))
	rows := [][]string{{"  SUBSCRIPTION", "DELAYED", "RETRYING", "DEAD", "DELIVERED", "CANCELLED", "EXPIRED", "LOADED", "BUCKETS", "TRIMMED", "MERGED"}}
	for _, sub := range s.Subscriptions {
		row := []string{"  " + sub.Name}
		for _, n := range []int64{sub.DelayedMessages, sub.Retrying, sub.DeadLetters, sub.Delivered, sub.Cancelled, sub.Expired,
			sub.LoadedMessages, int64(sub.Buckets), sub.BucketsTrimmed, sub.BucketsMerged} {
			row = append(row, strconv.FormatInt(n, 10))
		}
		if sub.Hidden {
			row[2] = "unknown"
		}
		rows = append(rows, row)
	}
	writeTable(w, rows)
	for _, sub := range s.Subscriptions {
		if sub.Failing || sub.Retrying+sub.DeadLetters > 0 {
			fmt.Fprintf(w, "  %s last failed with: %s\n", sub.Name, oneLine(sub.LastError))
		}
	}
}
