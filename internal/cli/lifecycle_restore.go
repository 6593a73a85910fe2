package cli

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"waybill/internal/lifecycle"
	"waybill/internal/pg"
)

// oneGroup is groups for a command that works on exactly one.
func (a *app) oneGroup(cmd *cobra.Command, args []string) (lifecycle.Spec, error) {
	groups, err := a.groups(cmd, args)
	if err != nil {
		return lifecycle.Spec{}, err
	}
	if len(groups) > 1 {
		return lifecycle.Spec{}, &pg.UserError{What: "the file has several groups", Next: "name one, as in " + cmd.CommandPath() + " " + groups[0].Name}
	}
	return groups[0], nil
}

func (a *app) lifecycleRestoreCommand() *cobra.Command {
	var subject, since, until, where string
	cmd := &cobra.Command{
		Use:   "restore [GROUP]",
		Short: "Bring back a time range from cold, or a subject from the archive",
		Long: "Copy rows back into the group's last PostgreSQL stage, and hold them there until waybill lifecycle release.\n" +
			"The files stay as they are. Repeating a restore doubles nothing.",
		Example: "  waybill lifecycle restore metrics --since 2026-06-01 --until 2026-06-08\n  waybill lifecycle restore metrics --subject disk_used",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			spec, err := a.oneGroup(cmd, args)
			if err != nil {
				return err
			}
			wanted := lifecycle.Wanted{Where: strings.TrimSpace(where)}
			if cmd.Flags().Changed("where") && wanted.Where == "" {
				return &pg.UserError{What: "--where is empty", Next: "give a condition, or leave it out"}
			}
			if cmd.Flags().Changed("subject") {
				wanted.Subject = &subject
			}
			if wanted.Since, err = parseGroupTime("--since", since, spec); err != nil {
				return err
			}
			if wanted.Until, err = parseGroupTime("--until", until, spec); err != nil {
				return err
			}
			restored, err := lifecycle.Restore(cmd.Context(), spec, wanted)
			if err != nil {
				return err
			}
			return a.print(restored, func(w io.Writer) {
				fmt.Fprintf(w, "Restored %d rows into stage %s.\n", restored.Rows, restored.Stage)
				if restored.Parentless > 0 {
					fmt.Fprintf(w, "Skipped %d rows whose parent was deleted. They stay in their files.\n", restored.Parentless)
				}
				for _, hold := range restored.Holds {
					fmt.Fprintf(w, "%s End it with: %s\n", describeHold(hold), spec.Command("release", "--hold", fmt.Sprint(hold.ID)))
				}
			})
		},
	}
	cmd.Flags().StringVar(&subject, "subject", "", "restore the rows with this `name` from the archive")
	cmd.Flags().StringVar(&since, "since", "", "the first `time` to restore")
	cmd.Flags().StringVar(&until, "until", "", "the first `time` not to restore")
	cmd.Flags().StringVar(&where, "where", "", "restore only the rows that match this SQL `condition`")
	cmd.MarkFlagsOneRequired("subject", "since", "until", "where")
	bindArchiveFlags(cmd.Flags(), shownDefaults())
	return cmd
}

// parseGroupTime reads a time that is in the group's zone unless it names its own.
func parseGroupTime(flag, text string, spec lifecycle.Spec) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02 15:04:05Z07:00", "2006-01-02 15:04:05Z07", "2006-01-02T15:04:05", time.DateTime, "2006-01-02 15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, text, cmp.Or(spec.Zone, time.UTC)); err == nil {
			return t, nil
		}
	}
	return time.Time{}, &pg.UserError{What: fmt.Sprintf("%s %q is not a time", flag, text), Next: "write it as 2026-06-01 or 2026-06-01T12:00:00Z"}
}

func (a *app) lifecycleReleaseCommand() *cobra.Command {
	var id int64
	var keep bool
	cmd := &cobra.Command{
		Use:   "release [GROUP] --hold ID",
		Short: "End a restore's hold, and remove its copy of the rows",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			spec, err := a.oneGroup(cmd, args)
			if err != nil {
				return err
			}
			if !cmd.Flags().Changed("hold") {
				return &pg.UserError{What: "no hold was named", Next: "give its number to --hold; to list them, run " + spec.Command("status")}
			}
			released, err := lifecycle.Release(cmd.Context(), spec, id, keep)
			if err != nil {
				return err
			}
			return a.print(released, func(w io.Writer) {
				fmt.Fprintf(w, "Released hold %d, and removed %d restored rows from stage %s.\n", id, released.RowsRemoved, released.Hold.Stage)
			})
		},
	}
	cmd.Flags().Int64Var(&id, "hold", 0, "the hold's `number`")
	cmd.Flags().BoolVar(&keep, "keep", false, "leave the rows to age like any others, and take them out of the cold files")
	return cmd
}
