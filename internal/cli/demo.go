package cli

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"waybill/internal/demo"
)

func init() { register((*app).demoCommand) }

func (a *app) demoCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "See Waybill at work on throwaway servers",
		Long: `Start two throwaway PostgreSQL servers in a temporary folder, and show Waybill at work on them.
The demo needs PostgreSQL's server programs and no input, touches no other database, and cleans up.
It exits 0 when all of its checks hold.`,
		GroupID: groupStart,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			program, err := os.Executable()
			if err != nil {
				return fmt.Errorf("find this program's own file: %w", err)
			}
			narration := a.stdout
			if a.json {
				narration = a.stderr
			}
			result, err := demo.Run(cmd.Context(), program, narration)
			if err != nil {
				return err
			}
			return a.print(result, func(w io.Writer) {
				fmt.Fprintf(w, "\nEvery check held, in %.0f s, and the servers are gone. On databases of your own, start with:\n", result.Seconds)
				fmt.Fprintln(w, "  waybill init --from URL --to URL --all-databases")
			})
		},
	}
}
