package cli

import (
	"cmp"
	_ "embed" // the commented file
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/pg"
)

//go:embed waybill.yaml
var sampleConfig []byte

func init() { register((*app).initCommand) }

func (a *app) initCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "init",
		Short:   "Write a commented waybill.yaml",
		Long:    "Write a commented waybill.yaml, or the file that -c names. An existing file is never overwritten.",
		GroupID: groupStart,
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			path := cmp.Or(a.configPath, config.DefaultPath)
			if err := writeNew(path, sampleConfig); err != nil {
				return err
			}
			return a.print(map[string]string{"file": path}, func(w io.Writer) {
				fmt.Fprintf(w, "Wrote %s. Put your databases' addresses in it, then run: %s\n", path, pg.Command("check", "-c", path))
			})
		},
	}
}

func writeNew(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600) // it may come to hold passwords
	if errors.Is(err, fs.ErrExist) {
		return &pg.UserError{What: path + " exists already", Next: "edit it, or name another file with -c"}
	}
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Close())
}
