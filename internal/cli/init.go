package cli

import (
	"cmp"
	"context"
	_ "embed" // the commented file
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"waybill/internal/cluster"
	"waybill/internal/config"
	"waybill/internal/pg"
)

//go:embed waybill.yaml
var sampleConfig []byte

func init() { register((*app).initCommand) }

func (a *app) initCommand() *cobra.Command {
	var from, to string
	var allDatabases bool
	cmd := &cobra.Command{
		Use:   "init [--from URL --to URL [--all-databases]]",
		Short: "Write a waybill.yaml: for one link, for a whole server, or a commented one",
		Long: `Write waybill.yaml, or the file that -c names. An existing file is never overwritten.
With no addresses it is a commented example.`,
		Example: "  waybill init --from postgres://admin@old --to postgres://admin@new --all-databases",
		GroupID: groupStart,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			path := cmp.Or(a.configPath, config.DefaultPath)
			text := sampleConfig
			next := "Put your databases' addresses in it, then run: " + pg.Command("check", "-c", path)
			if allDatabases || cmd.Flags().Changed("from") || cmd.Flags().Changed("to") {
				if text, err = linksFile(cmd.Context(), from, to, allDatabases); err != nil {
					return err
				}
				next = "To start copying, run: " + pg.Command("run", "-c", path)
			}
			if err := writeNew(path, text); err != nil {
				return err
			}
			return a.print(map[string]string{"file": path}, func(w io.Writer) { fmt.Fprintf(w, "Wrote %s. %s\n", path, next) })
		},
	}
	cmd.Flags().SortFlags = false
	cmd.Flags().StringVar(&from, "from", "", "the source's `URL`")
	cmd.Flags().StringVar(&to, "to", "", "the target's `URL`")
	cmd.Flags().BoolVar(&allDatabases, "all-databases", false, "write a link for each database of the source's server")
	return cmd
}

func linksFile(ctx context.Context, from, to string, allDatabases bool) ([]byte, error) {
	spec, err := specOfURLs(from, to)
	if err != nil {
		return nil, err
	}
	source, target := spec.From.Home(), spec.To.Home()
	server := func(e pg.Endpoint) string { return strings.TrimSuffix(e.Address(), "/"+e.Database()) }
	if source.Address() == target.Address() || allDatabases && server(source) == server(target) {
		return nil, errors.New("--from and --to lead to the same place; correct one of them")
	}
	if !allDatabases {
		return config.Draft([]config.DraftLink{{Name: source.Database(), From: from, To: to}}), nil
	}
	databases, closed, err := cluster.Databases(ctx, source)
	if err != nil {
		return nil, err
	}
	for _, name := range closed {
		slog.Warn("a database gets no link, since it is a template, allows no connections, or the role lacks the rights there",
			"database", name, "role", source.User())
	}
	if len(databases) == 0 {
		return nil, &pg.UserError{What: "found no database to link on " + server(source), Next: "connect as a role that owns them"}
	}
	var links []config.DraftLink
	for _, name := range databases {
		links = append(links, config.DraftLink{Name: name, From: config.InDatabase(from, name), To: config.InDatabase(to, name)})
	}
	return config.Draft(links), nil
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
