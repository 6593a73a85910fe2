package cli

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/link"
	"waybill/internal/link/handover"
)

func init() { register((*app).switchoverCommand) }

func (a *app) switchoverCommand() *cobra.Command {
	var options handover.Options
	cmd := a.linkCommand(&cobra.Command{
		Use:   "switchover",
		Short: "Give the writes to the target, in one short pause and with no loss",
		Long: `Fence the source against writes, drain the link, open the target and start the
reverse link. All links of a file switch in one pause, or none does. A link whose
target has the writes already is left alone, so it is safe to run this again.`,
		Example: `  waybill switchover --dry-run
  waybill switchover --timeout 5s --before-fence ./pause-pooler --after-open ./move-pooler --on-abort ./resume-pooler
  waybill switchover --back`,
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		result, err := handover.Switchover(cmd.Context(), options, specs...)
		refused := errors.Is(err, handover.ErrFindings)
		if err != nil && !refused {
			return err
		}
		printErr := a.print(result, func(w io.Writer) {
			if options.DryRun || refused {
				describeFindings(w, result, refused)
			} else {
				describeSwitched(w, result.Links)
			}
		})
		return verdict(printErr, refused)
	}).withTables().cmd
	flags := cmd.Flags()
	flags.BoolVar(&options.Back, "back", false, "give the writes back to the link's from")
	flags.BoolVar(&options.DryRun, "dry-run", false, "change nothing; list what differs or would stay behind, and exit 1 if anything does")
	flags.BoolVar(&options.OneWay, "one-way", false, "start no reverse link, which leaves no way back")
	flags.Var(parsedFlag(&options.Timeout, config.ParseDuration), "timeout",
		"open the source again after a pause of `DURATION` (default 1m, and 5s for an open transaction)")
	flags.Var(hookFlag(&options.BeforeFence, "before-fence"), "before-fence", "run the shell command `CMD` as the pause begins")
	flags.Var(hookFlag(&options.AfterOpen, "after-open"), "after-open", "run `CMD` once the target takes writes")
	flags.Var(hookFlag(&options.OnAbort, "on-abort"), "on-abort", "run `CMD` if the pause ends with the writes where they were")
	return cmd
}

// heading names a link where there are several.
func heading(links []handover.Switched, l handover.Switched) string {
	if len(links) == 1 {
		return ""
	}
	return "Link " + l.Name + ": "
}

func describeSwitched(w io.Writer, links []handover.Switched) {
	var pause float64
	for _, l := range links {
		fmt.Fprint(w, heading(links, l))
		switch {
		case l.Already:
			fmt.Fprintf(w, "%s takes the writes already.\n", l.To)
		case l.OneWay:
			fmt.Fprintf(w, "%s takes the writes now, and %s is fenced. There is no way back.\n", l.To, l.From)
		default:
			fmt.Fprintf(w, "%s takes the writes now, and %s is fenced and follows it.\n", l.To, l.From)
		}
		describeList(w, l.Warnings)
		pause = max(pause, l.PauseSeconds)
	}
	if pause > 0 {
		fmt.Fprintf(w, "Writes paused for %.2f s.\n", pause)
	}
}

func describeFindings(w io.Writer, result handover.Result, refused bool) {
	for _, l := range result.Links {
		fmt.Fprint(w, heading(result.Links, l))
		switch {
		case len(l.Findings) > 0 || l.Obstacle != "":
			fmt.Fprintf(w, "%s is not ready to take the writes:\n", l.To)
		case l.Already:
			fmt.Fprintf(w, "%s takes the writes already.\n", l.To)
		default:
			fmt.Fprintf(w, "%s is ready to take the writes from %s.\n", l.To, l.From)
		}
		if l.Obstacle != "" {
			describeList(w, []string{l.Obstacle})
		}
		describeList(w, l.Findings)
		describeList(w, l.Warnings)
	}
	for _, database := range result.Unlinked {
		fmt.Fprintln(w, "Note:", database)
	}
	if refused {
		fmt.Fprintln(w, "Nothing was switched. Mend each of these, or overlook it with --ignore or the link's ignore list.")
	}
}

func describeList[T any](w io.Writer, items []T) {
	for _, item := range items {
		fmt.Fprintln(w, " ", item)
	}
}
