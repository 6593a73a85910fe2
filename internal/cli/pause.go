package cli

import (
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
		return eachLinkDone(cmd.Context(), a, specs, link.Pause, "Paused. Nothing is applied until waybill resume.")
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
