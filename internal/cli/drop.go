package cli

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"waybill/internal/link"
)

func init() { register((*app).dropCommand) }

func (a *app) dropCommand() *cobra.Command {
	return a.linkCommand(&cobra.Command{
		Use:   "drop",
		Short: "Remove a link's slots and objects; your rows stay",
		Long:  "Remove a link's slots and objects from both sides. Your rows stay.\nWith one side gone, it cleans the other and prints what is left.",
	}, func(cmd *cobra.Command, specs []link.Spec) error {
		done := "Dropped. Your rows stay."
		if specs[0].File != "" {
			done += " Take the link out of the file, or the next node to start will create it anew."
		}
		return eachLink(cmd.Context(), a, specs, link.Drop, func(w io.Writer, dropped link.Dropped) {
			if len(dropped.Left) == 0 {
				fmt.Fprintln(w, done)
			} else {
				fmt.Fprintln(w, "Dropped, except for:")
			}
			for _, left := range dropped.Left {
				fmt.Fprintln(w, " ", left)
			}
			if dropped.Writer != "" && specs[0].File != "" {
				fmt.Fprintf(w, "%s has the writes, so any topic or group that has followed them must now name that site.\n", dropped.Writer)
			}
		})
	}).withTables().oneUnlessAll().cmd
}
