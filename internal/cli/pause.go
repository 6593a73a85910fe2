package cli

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"waybill/internal/link"
)

func init() {
	register((*app).pauseCommand)
	register((*app).resumeCommand)
}

func (a *app) pauseCommand() *cobra.Command {
	return a.linkCommand(&cobra.Command{
		Use:   "pause",
		Short: "Stop applying a link's changes",
		Long:  "Stop applying a link's changes, on every node, until waybill resume.",
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		type paused struct {
			Done   bool `json:"done"`
			resume string
		}
		return eachLink(cmd.Context(), a, specs, func(ctx context.Context, spec link.Spec) (paused, error) {
			return paused{true, spec.Command("resume")}, link.Pause(ctx, spec)
		}, func(w io.Writer, p paused) { fmt.Fprintln(w, "Paused. Nothing is applied until you run", p.resume) })
	}).withTables().cmd
}

func (a *app) resumeCommand() *cobra.Command {
	return a.linkCommand(&cobra.Command{
		Use:   "resume",
		Short: "Go on applying a paused link's changes",
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		return eachLinkDone(cmd.Context(), a, specs, link.Resume, "Resumed.")
	}).withTables().cmd
}
