package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"waybill/internal/lifecycle"
	"waybill/internal/link"
	"waybill/internal/preflight"
	"waybill/internal/timers"
)

func init() { register((*app).checkCommand) }

func (a *app) checkCommand() *cobra.Command {
	flags := a.linkCommand(&cobra.Command{
		Use:   "check",
		Short: "List what sync would do, and every obstacle with its fix",
		Long: `List what sync would do, and every obstacle with the SQL or setting that removes it.
Unless a link is named, a file's groups and topics are checked too.
Nothing is changed. The exit status is 1 if there is an obstacle.`,
	}, a.check).withTables().withLimits()
	flags.linksOptional = true
	return flags.cmd
}

// checked is the outcome for one link, group or topic.
type checked struct {
	Name  string `json:"name,omitempty"`
	Ready bool   `json:"ready"`
	*preflight.Report

	title string
}

func (a *app) check(cmd *cobra.Command, specs []link.Spec) error {
	ctx, byKind := cmd.Context(), map[string][]checked{"links": {}}
	var all []checked
	var blocked bool
	add := func(kind, name string, report *preflight.Report) {
		c := checked{name, !report.Blocked(), report, strings.ToUpper(kind[:1]) + kind[1:] + " " + name}
		all, byKind[kind+"s"], blocked = append(all, c), append(byKind[kind+"s"], c), blocked || !c.Ready
	}
	for _, spec := range specs {
		add("link", spec.Name, link.Check(ctx, spec))
	}
	if cmd.Flags().NArg() == 0 && !cmd.Flags().Changed("from") {
		file, err := a.load()
		if err != nil {
			return err
		}
		for _, group := range file.Groups {
			add("group", group.Name, preflight.Refusals(lifecycle.Check(ctx, group)))
		}
		for _, topic := range file.Topics {
			add("topic", topic.Name, preflight.Refusals(timers.Check(ctx, topic)))
		}
		if len(all) == 0 {
			return fmt.Errorf("%s has no links, groups or topics to check", file.Path)
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return verdict(a.print(byKind, func(w io.Writer) {
		for _, c := range all {
			if len(all) > 1 {
				fmt.Fprintf(w, "%s: ", c.title)
			}
			_ = c.WriteText(w) // w is a buffer
		}
	}), blocked)
}
