package cli

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"waybill/internal/lifecycle"
	"waybill/internal/pg"
)

func (a *app) lifecycleVerifyCommand() *cobra.Command {
	var how lifecycle.Verifying
	cmd := &cobra.Command{
		Use:   "verify [GROUP]",
		Short: "Check that each cold and archive file exists, and is intact",
		Long:  "Compare the cold stage and the archive with the catalog, and add the files that it lacks.\nThe exit status is 1 if a file is missing or damaged.",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			groups, err := a.groups(cmd, args)
			if err != nil {
				return err
			}
			if how.AcceptLoss && len(groups) > 1 {
				return fmt.Errorf("--accept-loss needs the name of one group, as in: %s", groups[0].Command("verify", "--accept-loss"))
			}
			results := []lifecycle.Verified{}
			var failures error
			for _, spec := range groups {
				if verified, err := lifecycle.Verify(cmd.Context(), spec, how); err != nil {
					failures = errors.Join(failures, fmt.Errorf("group %s: %w", spec.Name, err))
				} else {
					results = append(results, verified)
				}
			}
			failures = errors.Join(failures, a.print(map[string][]lifecycle.Verified{"groups": results}, func(w io.Writer) {
				for _, verified := range results {
					writeVerified(w, verified)
				}
			}))
			unproven := func(v lifecycle.Verified) bool { return len(v.Faults)+len(v.Unread) > 0 }
			if failures == nil && slices.ContainsFunc(results, unproven) {
				return errFound
			}
			return failures
		},
	}
	cmd.Flags().BoolVar(&how.Deep, "deep", false, "read each file, and compare its checksum")
	cmd.Flags().BoolVar(&how.AcceptLoss, "accept-loss", false, "take the missing files out of the catalog")
	bindArchiveFlags(cmd.Flags(), shownDefaults())
	return cmd
}

func writeVerified(w io.Writer, v lifecycle.Verified) {
	for _, lost := range v.Forgotten {
		fmt.Fprintln(w, "Given up:", oneLine(lost))
	}
	for _, fault := range v.Faults {
		fmt.Fprintln(w, oneLine(fault))
	}
	for _, name := range v.Unread {
		fmt.Fprintln(w, oneLine(name), "was not read: it is in an archive class such as Glacier")
	}
	verdict := "all exist"
	if len(v.Faults)+len(v.Unread) > 0 {
		verdict = fmt.Sprintf("%d missing or damaged, %d not read", len(v.Faults), len(v.Unread))
	} else if v.Deep {
		verdict = "all intact"
	}
	fmt.Fprintf(w, "Group %s has %s, with %d rows in %s: %s.\n", v.Group, english.Plural(v.Files, "file", ""), v.Rows, byteSize(v.Bytes), verdict)
}

func (a *app) lifecycleSQLCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "sql [GROUP]",
		Short:   "Print a DuckDB view over the cold stage for each table",
		Example: "  waybill lifecycle sql > cold.sql && duckdb -init cold.sql",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			groups, err := a.groups(cmd, args)
			if err != nil {
				return err
			}
			if len(groups) > 1 {
				groups = slices.DeleteFunc(groups, func(g lifecycle.Spec) bool { return !g.Stages[len(g.Stages)-1].Cold() })
			}
			if len(groups) == 0 {
				return &pg.UserError{What: "no group has a cold stage", Next: "give one a last stage with a store"}
			}
			var script string
			for _, spec := range groups {
				views, err := lifecycle.DuckDB(cmd.Context(), spec, groups)
				if err != nil {
					return fmt.Errorf("group %s: %w", spec.Name, err)
				}
				script += views
			}
			return a.print(map[string]string{"sql": script}, func(w io.Writer) { fmt.Fprint(w, script) })
		},
	}
}
