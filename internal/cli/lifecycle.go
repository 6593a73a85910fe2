package cli

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"waybill/internal/config"
	"waybill/internal/lifecycle"
)

func init() { register((*app).lifecycleCommand) }

func (a *app) lifecycleCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "lifecycle", Short: "Move old data from hot to warm to cold"}
	cmd.AddCommand(a.lifecycleAdoptCommand(), a.lifecycleRunCommand(), a.lifecycleStatusCommand(), a.lifecycleVerifyCommand(),
		a.lifecycleSQLCommand(), a.lifecycleRestoreCommand(), a.lifecycleReleaseCommand(), a.lifecycleEraseCommand())
	return cmd
}

// bindArchiveFlags adds the flags that say where the archive is.
func bindArchiveFlags(flags *pflag.FlagSet, o *lifecycle.Options) {
	flags.StringVar(&o.ArchiveSubdir, "migration-orphan-archive-subdir", o.ArchiveSubdir, "the archive's `folder`, relative to each root path")
	flags.StringVar(&o.MeasureRoot, "measure-root-path", o.MeasureRoot, "the root `path` of measure groups (default measure under data_dir)")
	flags.StringVar(&o.StreamRoot, "stream-root-path", o.StreamRoot, "the root `path` of stream groups (default stream under data_dir)")
}

func bindRunFlags(flags *pflag.FlagSet, o *lifecycle.Options) {
	bindArchiveFlags(flags, o)
	flags.StringVar((*string)(&o.Policy), "migration-orphan-policy", string(o.Policy), "what becomes of rows whose subject is gone: `archive|discard`")
	flags.StringVar(&o.ReportDir, "report-dir", o.ReportDir, "the `folder` for reports (default reports under data_dir)")
	flags.BoolVar(&o.DryRun, "dry-run", o.DryRun, "report what is due, and change nothing")
	flags.BoolVar(&o.AcceptOrphans, "accept-orphans", o.AcceptOrphans, "go on although most subjects are missing from the registry")
	flags.StringVar(&o.AcceptCast, "accept-cast", o.AcceptCast, "a plain cast converts this `column` in the files from before its type changed")
	flags.BoolVar(&o.AcceptSource, "accept-source", o.AcceptSource, "go on although a stage is at a new address, or was restored")
}

// shownDefaults are for --help. The file's settings apply unless a flag is given.
func shownDefaults() *lifecycle.Options {
	defaults := lifecycle.DefaultOptions("")
	return &lifecycle.Options{Policy: defaults.Policy, ArchiveSubdir: defaults.ArchiveSubdir}
}

// groups returns the group that the arguments name, or all, with the command's flags laid over the file's settings.
func (a *app) groups(cmd *cobra.Command, args []string) ([]lifecycle.Spec, error) {
	f, err := a.load()
	if err != nil {
		return nil, err
	}
	groups, err := config.Select(f, "group", f.Groups, func(s lifecycle.Spec) string { return s.Name }, args)
	for i := 0; i < len(groups) && err == nil; i++ {
		settings := pflag.NewFlagSet("", pflag.ContinueOnError)
		bindRunFlags(settings, &groups[i].Options)
		cmd.Flags().Visit(func(given *pflag.Flag) {
			if settings.Lookup(given.Name) != nil {
				err = errors.Join(err, checkPlaceFlag(given), settings.Set(given.Name, given.Value.String()))
			}
		})
		err = errors.Join(err, groups[i].Options.Validate())
	}
	return groups, err
}

func checkPlaceFlag(flag *pflag.Flag) error {
	if err := config.CheckLocation(flag.Value.String()); err != nil {
		return fmt.Errorf("--%s: %w", flag.Name, err)
	}
	return nil
}

func (a *app) lifecycleRunCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [GROUP]",
		Short: "Make one migration pass, and print its report",
		Long: "Move each expired segment to its next stage, read the copy back, and only then drop it.\n" +
			"After any failure, run it again: nothing is lost or doubled.",
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			groups, err := a.groups(cmd, args)
			if err != nil {
				return err
			}
			if err := refuseBlanketConsent(groups); err != nil {
				return err
			}
			report := lifecycle.Run(cmd.Context(), groups...)
			if err := a.print(report, func(w io.Writer) { writeLifecycleReport(w, report) }); err != nil || len(report.Errors) == 0 {
				return err
			}
			return errors.New(strings.Join(report.Errors, "\n"))
		},
	}
	bindRunFlags(cmd.Flags(), shownDefaults())
	return cmd
}

// refuseBlanketConsent keeps a consent that was meant for one group from lifting the holds of the others.
func refuseBlanketConsent(groups []lifecycle.Spec) error {
	if len(groups) <= 1 || groups[0].Options.DryRun {
		return nil
	}
	var flag string
	switch options := groups[0].Options; {
	case options.AcceptOrphans:
		flag = "--accept-orphans"
	case options.AcceptSource:
		flag = "--accept-source"
	case options.AcceptCast != "":
		flag = "--accept-cast=" + options.AcceptCast
	default:
		return nil
	}
	return fmt.Errorf("%s needs the name of one group, as in: %s", flag, groups[0].Command("run", flag))
}

func writeLifecycleReport(w io.Writer, report *lifecycle.Report) {
	if report.DryRun {
		fmt.Fprintln(w, "Dry run: nothing was changed. A run would do this.")
	}
	rows := [][]string{{"GROUP", "STAGE", "SEGMENT", "OUTCOME", "MOVED", "ORPHANS", "GAPS", ""}}
	for _, s := range report.Segments {
		rows = append(rows, []string{s.Group, s.Stage, s.Segment, string(s.Outcome), decimal(s.RowsMoved), decimal(s.OrphanRows), decimal(s.SeriesGapRows), s.Reason})
	}
	if len(rows) > 1 {
		writeTable(w, rows)
	}
	sum := report.Summary
	fmt.Fprintf(w, "Rows moved: %d. Segments deleted: %d, retained: %d. Series gap rows: %d.\n",
		sum.RowsMoved, sum.SegmentsDeleted, sum.SegmentsRetained, sum.SeriesGapRows)
	if sum.RowsExpired > 0 {
		fmt.Fprintf(w, "Rows deleted by the last stage's ttl: %d.\n", sum.RowsExpired)
	}
	if sum.FilesJoined > 0 {
		fmt.Fprintf(w, "Small cold files joined into larger ones: %d.\n", sum.FilesJoined)
	}
	for _, catalog := range []lifecycle.Catalog{lifecycle.Measure, lifecycle.Stream} {
		groups := report.Orphans.Of(catalog)
		for _, group := range slices.Sorted(maps.Keys(groups)) {
			fmt.Fprintf(w, "Orphans of %s group %s (%s): %s\n", catalog, group, report.Orphans.Policy, bySubject(groups[group]))
		}
	}
	for _, warning := range report.Warnings {
		fmt.Fprintln(w, "Warning:", oneLine(warning))
	}
}

func decimal(n int64) string { return strconv.FormatInt(n, 10) }

func bySubject(counts map[string]int64) string {
	var parts []string
	for _, subject := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, oneLine(subject)+" "+decimal(counts[subject]))
	}
	return strings.Join(parts, ", ")
}
