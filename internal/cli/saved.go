package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/history"
)

func init() { register((*app).savedCommand) }

func (a *app) savedCommand() *cobra.Command {
	var chosen string
	saved := &cobra.Command{Use: "saved", Short: "List the rows that were saved before being overwritten, and put them back", GroupID: groupLink}
	saved.PersistentFlags().StringVar(&chosen, "data-dir", "", "look in `DIR` (default: the file's data_dir, or ./"+config.DefaultDataDir+")")
	for _, name := range []string{"from", "to"} { // so that a script can give every command on a link the same flags
		saved.PersistentFlags().String(name, "", "")
		saved.PersistentFlags().Lookup(name).Hidden = true
	}
	inDataDir := func(run func(dataDir string, arguments []string) error) func(*cobra.Command, []string) error {
		return func(cmd *cobra.Command, arguments []string) error {
			if chosen != "" || cmd.Flags().Changed("from") {
				return run(cmp.Or(chosen, config.DefaultDataDir), arguments)
			}
			file, err := a.load()
			if a.configPath == "" && errors.Is(err, fs.ErrNotExist) {
				return run(config.DefaultDataDir, arguments)
			}
			if err != nil {
				return err
			}
			return run(file.DataDir, arguments)
		}
	}
	saved.AddCommand(&cobra.Command{
		Use: "list", Short: "List the files of saved rows", Args: cobra.NoArgs, RunE: inDataDir(a.listSaved),
	}, &cobra.Command{
		Use: "sql FILE", Short: "Print the SQL that puts one file's rows back", Args: cobra.ExactArgs(1),
		Example: `  waybill saved sql waybill-data/saved/repair-20260601T120000Z-81723.jsonl.gz | psql "$SOURCE"`,
		RunE: inDataDir(func(dataDir string, arguments []string) error {
			return history.WriteSQL(a.stdout, history.Locate(dataDir, arguments[0]))
		}),
	})
	return saved
}

func (a *app) listSaved(dataDir string, _ []string) error {
	files, err := history.List(dataDir)
	if err != nil {
		return err
	}
	result := struct {
		Saved []history.File `json:"saved"`
	}{files}
	return a.print(result, func(w io.Writer) {
		if len(files) == 0 {
			fmt.Fprintf(w, "No rows are saved under %s.\n", dataDir)
		}
		for _, f := range files {
			fmt.Fprintln(w, f.Path)
			if f.Rows > 0 {
				fmt.Fprintf(w, "  saved %s: %s\n  in %s\n", f.SavedAt.Format(time.RFC3339), tally(f.Reasons, "%[2]d %[1]s"), tally(f.Tables, "%s (%d)"))
			}
			if f.Error != "" {
				fmt.Fprintf(w, "  %s\n", f.Error)
			}
		}
	})
}

func tally(counts map[string]int64, format string) string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf(format, name, counts[name]))
	}
	return strings.Join(parts, ", ")
}
