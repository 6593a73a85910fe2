package cli

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"waybill/internal/timers"
)

const (
	defaultListLimit = 100
	maxListLimit     = 1_000_000

	shownPayloadRunes = 60
)

func (a *app) topicListCommand() *cobra.Command {
	var sel timers.Selection
	var limit int
	cmd := &cobra.Command{
		Use:   "list [TOPIC [SUBSCRIPTION]]",
		Short: "Show pending messages and dead letters",
		Long:  "Lists the messages that are due first, once for each subscription that has them. --json has the whole payloads.",
	}
	addMessageFlags(cmd, &sel)
	cmd.Flags().BoolVar(&sel.Dead, "dead", false, "only dead letters")
	cmd.Flags().IntVar(&limit, "limit", defaultListLimit, "show at most `N` messages")
	return takesSubscription(cmd, &sel, func(cmd *cobra.Command, arguments []string) error {
		if limit < 1 || limit > maxListLimit {
			return fmt.Errorf("--limit must be between 1 and %d", maxListLimit)
		}
		specs, err := a.topics(arguments)
		if err != nil {
			return err
		}
		all := timers.Listing{Messages: []timers.Message{}}
		for _, spec := range specs {
			listing, failure := timers.List(cmd.Context(), spec, sel, limit)
			err = errors.Join(err, failure)
			all.Messages = append(all.Messages, listing.Messages...)
			all.Unread = append(all.Unread, listing.Unread...)
			all.More = all.More || listing.More
		}
		if err != nil {
			return err
		}
		slices.SortStableFunc(all.Messages, func(a, b timers.Message) int { return a.Due.Compare(b.Due) })
		if len(all.Messages) > limit {
			all.Messages, all.More = all.Messages[:limit], true
		}
		return a.print(all, func(w io.Writer) { writeMessages(w, all) })
	})
}

func writeMessages(w io.Writer, l timers.Listing) {
	orDash := func(text *string) string {
		if text == nil {
			return "-"
		}
		return oneLine(*text)
	}
	rows := [][]string{{"TOPIC", "SUBSCRIPTION", "ID", "KEY", "DUE", "STATE", "ATTEMPTS", "PAYLOAD", "ERROR"}}
	for _, m := range l.Messages {
		payload := string(m.Payload)
		if runes := []rune(payload); len(runes) > shownPayloadRunes {
			payload = string(runes[:shownPayloadRunes]) + "..."
		}
		rows = append(rows, []string{
			m.Topic, m.Subscription, strconv.FormatInt(m.ID, 10), orDash(m.Key), m.Due.Format(time.RFC3339),
			string(m.State), strconv.Itoa(m.Attempts), oneLine(payload), orDash(m.Error),
		})
	}
	if len(l.Messages) == 0 {
		fmt.Fprintln(w, "No messages.")
	} else {
		writeTable(w, rows)
	}
	if l.More {
		fmt.Fprintln(w, "There are more; raise --limit, or narrow the list with --key or --dead.")
	}
	for _, cause := range l.Unread {
		fmt.Fprintln(w, "Left out:", oneLine(cause))
	}
}
