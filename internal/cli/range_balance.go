package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/reshard"
)

// These commands look at a whole site.

func (a *app) rangePlanCommand() *cobra.Command {
	var root string
	cmd := &cobra.Command{
		Use:   "plan SITE --root SCHEMA.TABLE.COLUMN",
		Short: "Follow foreign keys from a column, and print a placement",
		Long: `Prints the placement and the reference tables for the file, and the SQL for all that
must change first. It reads the site's home, or the source of a link that has yet
to fill the site, and changes nothing.`,
		Args: rangeArguments(1, 1),
		RunE: func(cmd *cobra.Command, arguments []string) error {
			if root == "" {
				return errors.New("range plan needs --root, such as --root public.tenants.id")
			}
			design, err := a.design(cmd.Context(), arguments[0], root)
			if err != nil {
				return err
			}
			return a.print(design, func(w io.Writer) { writeDesign(w, design) })
		},
	}
	cmd.Flags().StringVar(&root, "root", "", "the `COLUMN` that says whose a row is")
	return cmd
}

func (a *app) design(ctx context.Context, name, root string) (reshard.Design, error) {
	f, err := a.load()
	if err != nil {
		return reshard.Design{}, err
	}
	s, err := f.Site(name)
	if err != nil {
		return reshard.Design{}, err
	}
	design, err := reshard.Plan(ctx, s.Home(), root)
	for _, l := range f.Links {
		if _, empty := errors.AsType[*pg.NoTableError](err); empty && l.To.Name == s.Name {
			design, err = reshard.Plan(ctx, l.From.Home(), root)
		}
	}
	return design, err
}

var plainScalar = regexp.MustCompile(`^[A-Za-z_][\w.]*$`)

func yamlScalar(text string) string {
	if plainScalar.MatchString(text) {
		return text
	}
	quoted, _ := json.Marshal(text) // a string cannot fail
	return string(quoted)
}

func yamlList[T string | pg.Name](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = yamlScalar(fmt.Sprint(item))
	}
	return "[" + strings.Join(texts, ", ") + "]"
}

func writeDesign(w io.Writer, d reshard.Design) {
	fmt.Fprintln(w, "# For the sharded site, in the file:\nids: interleave")
	if len(d.Reference) > 0 {
		fmt.Fprintln(w, "reference:", yamlList(d.Reference))
	}
	fmt.Fprintf(w, "placements:\n  %s:\n    tables: %s\n    hash: %s\n", yamlScalar(d.Placement), yamlList(d.Tables), yamlList(d.Hash))
	var keys []string
	for _, table := range slices.Sorted(maps.Keys(d.Keys)) {
		keys = append(keys, yamlScalar(table)+": "+yamlList(d.Keys[table]))
	}
	if len(keys) > 0 {
		fmt.Fprintf(w, "    keys: {%s}\n", strings.Join(keys, ", "))
	}
	if len(d.Changes) == 0 {
		fmt.Fprintln(w, "\n# Nothing must change first.")
		return
	}
	fmt.Fprintln(w, "\n-- First run this, as one migration. It locks each table while it rebuilds its keys.")
	for _, c := range d.Changes {
		fmt.Fprintf(w, "-- %s\n%s\n", oneLine(c.Why), c.SQL)
	}
}

func (a *app) rangeVerifyCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "verify SITE",
		Short: "Compare a site's shards with one another",
		Long: `Compares the shards' definitions, maps and every-shard tables, and looks for rows on
the wrong shard, rows without their parent, and sequences that overlap.

Exit status: 0 alike; 1 something differs; 2 no verdict could be reached.`,
		Args: rangeArguments(1, 1),
		RunE: func(cmd *cobra.Command, arguments []string) error {
			s, err := a.preparedSite(cmd.Context(), arguments[0])
			if err != nil {
				return err
			}
			report, err := reshard.Verify(cmd.Context(), s)
			if err != nil {
				return err
			}
			result := struct {
				IsEqual bool `json:"equal"`
				*reconcile.Report
			}{report.Equal(), report}
			return verdict(a.print(result, func(w io.Writer) { writeComparison(w, *report) }), !report.Equal())
		},
	}
}

func writeComparison(w io.Writer, report reconcile.Report) {
	for _, remark := range report.Remarks {
		fmt.Fprintln(w, "note:", oneLine(remark.String()))
	}
	report.Remarks = nil    // which a link's report words in its own way
	_ = report.WriteText(w) // w is a buffer
}

func (a *app) rangeRebalanceCommand() *cobra.Command {
	var dryRun bool
	cmd := &cobra.Command{
		Use:   "rebalance SITE [--dry-run]",
		Short: "Split and move ranges until the shards are about equal in size",
		Long: `Evens out each placement, until its largest and its smallest shard are within 10% of
their mean apart. Ranges move one at a time, online. Run it again to resume.`,
		Args: rangeArguments(1, 1),
		RunE: func(cmd *cobra.Command, arguments []string) error {
			s, err := a.site(arguments[0])
			if err == nil && !dryRun {
				s, err = a.preparedSite(cmd.Context(), arguments[0])
			}
			if err != nil {
				return err
			}
			result, err := reshard.Rebalance(cmd.Context(), s, dryRun)
			if err != nil {
				return err
			}
			return a.print(result, func(w io.Writer) { writeRebalanced(w, result) })
		},
	}
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "print the moves, and change nothing")
	return cmd
}

func writeRebalanced(w io.Writer, r reshard.Rebalanced) {
	switch {
	case len(r.Moves) == 0:
		fmt.Fprintln(w, "There is nothing to move.")
	case r.DryRun:
		fmt.Fprintln(w, "It would move:")
	default:
		fmt.Fprintln(w, "Moved:")
	}
	moves := [][]string{{"PLACEMENT", "START", "END", "FROM", "TO", "ROWS", "SIZE"}}
	for _, t := range r.Moves {
		moves = append(moves, []string{t.Placement, t.Start, t.End, t.From, t.To, strconv.FormatInt(t.Rows, 10), byteSize(t.Bytes)})
	}
	if len(r.Moves) > 0 {
		writeTable(w, moves)
	}
	sizes := [][]string{{"SHARD", "SIZE AFTER"}}
	for _, shard := range slices.Sorted(maps.Keys(r.Bytes)) {
		sizes = append(sizes, []string{shard, byteSize(r.Bytes[shard])})
	}
	fmt.Fprintln(w)
	writeTable(w, sizes)
	for _, placement := range r.Uneven {
		fmt.Fprintf(w, "Placement %s stays uneven, since the rows of one key cannot be divided.\n", oneLine(placement))
	}
}
