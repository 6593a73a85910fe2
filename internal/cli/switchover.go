package cli

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"waybill/internal/link"
	"waybill/internal/link/handover"
)

func init() { register((*app).switchoverCommand) }

func (a *app) switchoverCommand() *cobra.Command {
	return a.linkCommand(&cobra.Command{
		Use:   "switchover",
		Short: "Reverse a link, planned and with no loss",
		Long:  "Fence the source against writes, drain the link, set the sequences, start the\nreverse link and open the target.",
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		return eachLink(cmd.Context(), a, specs, handover.Switchover, func(w io.Writer, switched handover.Switched) {
			fmt.Fprintln(w, switched)
		})
	}).withTables().cmd
}
