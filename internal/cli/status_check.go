package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"waybill/internal/console"
	"waybill/internal/lifecycle"
	"waybill/internal/link"
	"waybill/internal/link/health"
	"waybill/internal/task"
	"waybill/internal/timers"
)

// checkResult is the output of status --check.
type checkResult struct {
	Healthy  bool               `json:"healthy"`
	Concerns []console.Concern  `json:"concerns"`
	Links    []health.Status    `json:"links"`
	Groups   []lifecycle.Status `json:"groups"`
	Topics   []timers.Status    `json:"topics"`
}

// checkStatus covers a file's groups and topics too, unless a link is named.
func (a *app) checkStatus(cmd *cobra.Command, links []link.Spec, maxLag time.Duration) error {
	ctx := cmd.Context()
	var groups []lifecycle.Spec
	var topics []timers.Spec
	if cmd.Flags().NArg() == 0 && !cmd.Flags().Changed("from") {
		file, err := a.load()
		if err != nil {
			return err
		}
		if groups, topics = file.Groups, withStrays(ctx, file); len(links)+len(groups)+len(topics) == 0 {
			return fmt.Errorf("%s has no links, groups or topics to check", file.Path)
		}
	}
	r := checkResult{Groups: make([]lifecycle.Status, len(groups)), Topics: make([]timers.Status, len(topics))}
	var asking task.WaitGroup
	for i, spec := range groups {
		asking.Go(func() { r.Groups[i], _ = lifecycle.GetStatus(ctx, spec) }) // the status carries the error
	}
	for i, spec := range topics {
		asking.Go(func() { r.Topics[i], _ = timers.GetStatus(ctx, spec) }) // so does this one
	}
	r.Links = linkStatuses(ctx, links, maxLag)
	asking.Wait()
	if err := ctx.Err(); err != nil {
		return err
	}
	r.Concerns = console.Concerns(console.Status{Links: r.Links, Groups: r.Groups, Topics: r.Topics})
	r.Healthy = len(r.unhealthy()) == 0
	return verdict(a.print(r, r.writeText), !r.Healthy)
}

func (r checkResult) unhealthy() (names []string) {
	for _, l := range r.Links {
		if l.Health != health.Healthy {
			names = append(names, "link "+l.Name)
		}
	}
	for _, g := range r.Groups {
		if !g.Healthy {
			names = append(names, "group "+g.Name)
		}
	}
	for _, t := range r.Topics {
		if !t.Healthy {
			names = append(names, "topic "+t.Name)
		}
	}
	return names
}

// writeText puts the verdict on the first line, which is all that Nagios shows.
func (r checkResult) writeText(w io.Writer) {
	if r.Healthy {
		counts := []string{
			english.Plural(len(r.Links), "link", ""), english.Plural(len(r.Groups), "group", ""), english.Plural(len(r.Topics), "topic", ""),
		}
		counts = slices.DeleteFunc(counts, func(count string) bool { return strings.HasPrefix(count, "0 ") })
		fmt.Fprintln(w, "Healthy:", strings.Join(counts, ", "))
	} else {
		fmt.Fprintln(w, "Not healthy:", oneLine(strings.Join(r.unhealthy(), ", ")))
	}
	for _, c := range r.Concerns {
		fmt.Fprintln(w, oneLine(c.Kind+" "+c.Name+" "+c.What))
	}
}
