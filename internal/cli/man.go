package cli

import (
	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
)

func init() { register((*app).manCommand) }

func (a *app) manCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "man DIR",
		Short:  "Write the manual pages, for a package",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, arguments []string) error {
			cmd.Root().DisableAutoGenTag = true
			return doc.GenManTree(cmd.Root(), &doc.GenManHeader{Source: "Waybill " + buildVersion(), Manual: "Waybill Manual"}, arguments[0])
		},
	}
}
