package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/history"
	"waybill/internal/link"
	"waybill/internal/link/undo"
	"waybill/internal/pg"
)

// How many transactions are listed unless --limit says otherwise.
const (
	historyLines     = 40
	historyJSONLines = 10_000
)

func init() { register((*app).historyCommand) }

func (a *app) historyCommand() *cobra.Command {
	var q undo.Query
	var limit int64
	cmd := a.linkCommand(&cobra.Command{
		Use:   "history",
		Short: "List the source's transactions that the target keeps, for undo",
		Long: "List the source's transactions that the target keeps, newest first. Those that destroyed much are\n" +
			"marked with !, and are listed even past the limit. With --key, list one row's versions.",
		Example: `  waybill history --table public.payment --since 2h
  waybill history --table public.payment --key '{"id": 7}'`,
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		switch q.Limit = int(limit); {
		case cmd.Flags().Changed("limit"):
		case a.json:
			q.Limit = historyJSONLines
		default:
			q.Limit = historyLines
		}
		return eachLink(cmd.Context(), a, specs, func(ctx context.Context, spec link.Spec) (undo.Listing, error) {
			listing, err := undo.List(ctx, spec, q)
			if len(specs) > 1 && errors.Is(err, undo.ErrNotKept) {
				listing.Warnings, err = []string{"this link keeps no history"}, nil
			}
			return listing, err
		}, writeHistory)
	}).cmd
	flags := cmd.Flags()
	flags.Var(parsedFlag(&q.Table, pg.ParseName), "table", "only the transactions that changed `TABLE`")
	flags.Var(parsedFlag(&q.Key, parseKey), "key", "list the versions of the row whose key is `JSON`, such as '{\"id\": 7}'")
	flags.Var(parsedFlag(&q.Since, func(text string) (time.Time, error) { return parseSince(text, time.Now()) }),
		"since", "only from `TIME`, such as 2026-06-01T14:00:00Z, or 2h for two hours ago")
	flags.Var(parsedFlag(&q.Until, func(text string) (time.Time, error) { return parseTime(text, time.Now()) }),
		"until", "only up to `TIME`")
	flags.BoolVar(&q.OnlyLarge, "large", false, "only the transactions that destroyed much")
	flags.Var(parsedFlag(&limit, config.ParseCount), "limit",
		fmt.Sprintf("list the newest `N`, or all for 0 (default %d, or %d with --json)", historyLines, historyJSONLines))
	return cmd
}

// parseKey reads an object of columns and values, or the value of a key's only column.
func parseKey(text string) (history.Key, error) {
	fields := map[string]json.RawMessage{}
	if !strings.HasPrefix(strings.TrimSpace(text), "{") && json.Valid([]byte(text)) {
		fields[""] = json.RawMessage(text)
	} else if err := json.Unmarshal([]byte(text), &fields); err != nil || len(fields) == 0 {
		return nil, errors.New(`write the key as JSON, such as '{"id": 7}'`)
	}
	key := history.Key{}
	for column, value := range fields {
		plain := string(value)
		_ = json.Unmarshal(value, &plain) // any other value than a string stays as it is written
		key[column] = plain
	}
	return key, nil
}

func clockTime(t time.Time) string { return t.UTC().Format(time.DateTime) }

func writeHistory(w io.Writer, l undo.Listing) {
	switch {
	case len(l.Transactions) == 0:
		fmt.Fprintln(w, "The history has no such transactions.")
	case l.Versions != nil:
		writeVersions(w, l.Versions)
	default:
		writeTransactions(w, l.Transactions)
	}
	if l.More {
		fmt.Fprintln(w, "Older ones are left out. Narrow the search with --table or --until, or raise --limit.")
	}
	writeGaps(w, l.Gaps)
	for _, warning := range l.Warnings {
		fmt.Fprintln(w, "Warning:", oneLine(warning))
	}
}

func writeTransactions(w io.Writer, transactions []undo.Transaction) {
	rows := [][]string{{"", "ID", "TIME (UTC)", "TABLE", "CHANGES"}}
	for _, t := range transactions {
		head := []string{"", t.ID, clockTime(t.Time)}
		if t.Large {
			head[0] = "!"
		}
		for _, effect := range t.Tables {
			rows = append(rows, append(head, effect.Table.String(), describeEffect(effect)))
			head = []string{"", "", ""}
		}
	}
	writeTable(w, rows)
}

func describeEffect(e undo.Effect) string {
	var parts []string
	count := func(n int64, what string) {
		if n > 0 {
			parts = append(parts, humanize.Comma(n)+" "+what)
		}
	}
	if e.Truncated {
		parts = append(parts, "truncated")
	}
	count(e.Deleted, "deleted")
	count(e.Updated, "updated")
	count(e.Inserted, "inserted")
	count(e.Missed, "not in the history")
	switch {
	case e.Kept != nil:
		parts = append(parts, fmt.Sprintf("dropped; its rows are in %s on %s", *e.Kept, e.Shard))
	case e.Column != "":
		parts = append(parts, fmt.Sprintf("column %s dropped or converted; its values are in %s on %s", e.Column, e.OldValues, e.Shard))
	case e.OldValues != "":
		parts = append(parts, fmt.Sprintf("rewritten; its old rows are in %s on %s", e.OldValues, e.Shard))
	}
	return strings.Join(parts, ", ")
}

func writeVersions(w io.Writer, versions []undo.Version) {
	show := func(value *string) string {
		if value == nil {
			return "NULL"
		}
		return fmt.Sprintf("%.80s", *value)
	}
	rows := [][]string{{"ID", "TIME (UTC)", "TABLE", "CHANGE", "VALUES"}}
	for _, v := range versions {
		action, row := "updated", v.After
		if v.Before == nil {
			action = "inserted"
		} else if v.After == nil {
			action, row = "deleted", v.Before
		}
		var values []string
		for _, column := range v.Columns {
			before := v.Before[column]
			if action != "updated" {
				values = append(values, column+": "+show(row[column]))
			} else if !reflect.DeepEqual(before, row[column]) {
				values = append(values, column+": "+show(before)+" -> "+show(row[column]))
			}
		}
		rows = append(rows, []string{v.ID, clockTime(v.Time), v.Table.String(), action, strings.Join(values, ", ")})
	}
	writeTable(w, rows)
}

func writeGaps(w io.Writer, gaps []history.Gap) {
	const shown = 10
	for _, g := range gaps[:min(len(gaps), shown)] {
		text := "up to " + clockTime(g.Until)
		if g.Since != nil {
			text = "from " + clockTime(*g.Since) + " to " + clockTime(g.Until)
		}
		if g.Tables != nil {
			text += ", in " + strings.Join(g.Tables, ", ")
		}
		text += " (" + g.Reason + "). What changed then is known only as a whole, and cannot be undone."
		if place := cmp.Or(g.Kept, g.File); place != "" {
			text += " Rows were saved in " + place
		}
		fmt.Fprintln(w, "The history has a gap", oneLine(text))
	}
	if len(gaps) > shown {
		fmt.Fprintf(w, "It has %d earlier gaps, which --json lists.\n", len(gaps)-shown)
	}
}
