package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
)

// needsNameOrAll gives --all to a command that cannot be taken back. It returns a
// check of the names that the command is about to act on. kind is "link" or "topic".
func needsNameOrAll(cmd *cobra.Command, kind string) func(names []string) error {
	all := cmd.Flags().Bool("all", false, "act on every "+kind+" of the file")
	return func(names []string) error {
		switch {
		case *all && cmd.Flags().NArg() > 0:
			return fmt.Errorf("give either a %s's name or --all, not both", kind)
		case !*all && len(names) > 1:
			return fmt.Errorf("the file has several %ss, and %s cannot be taken back; add one of the names %s, or --all",
				kind, cmd.Name(), strings.Join(names, ", "))
		}
		return nil
	}
}
