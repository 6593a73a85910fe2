package cli

import (
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/progress"
)

// version is set by the linker in a release.
var version string

// The groups under which help lists commands.
const (
	groupStart = "start"
	groupLink  = "link"
	groupOther = "other"
)

func (a *app) rootCommand() *cobra.Command {
	var showVersion bool
	root := &cobra.Command{
		Use:   "waybill",
		Short: "Replicate, tier and delay PostgreSQL data, and prove that it arrived",
		Long: `Waybill moves PostgreSQL data to another site, a cheaper tier or a later time,
and proves that every row arrived.

Exit status: 0 done or equal; 1 a difference or an obstacle was found; 2 could not do it.`,
		Example: `  waybill demo
  waybill sync --from postgres://app@east/shop --to postgres://app@west/shop
  waybill run -c waybill.yaml`,
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error { return a.setUpLogs(cmd) },
		RunE: func(cmd *cobra.Command, _ []string) error {
			if showVersion {
				return a.printVersion()
			}
			return cmd.Help()
		},
	}
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	root.Flags().BoolVar(&showVersion, "version", false, "print the version")
	flags := root.PersistentFlags()
	flags.StringVarP(&a.configPath, "config", "c", "", "read `FILE` (default "+config.DefaultPath+")")
	flags.BoolVar(&a.json, "json", false, "print the result as JSON")
	flags.StringVar(&a.logFormat, "log-format", "text", "write logs as `text` or json")
	flags.BoolVarP(&a.verbose, "verbose", "v", false, "log details too")

	root.AddGroup(&cobra.Group{ID: groupStart, Title: "Getting started:"},
		&cobra.Group{ID: groupLink, Title: "Links:"},
		&cobra.Group{ID: groupOther, Title: "Nodes, shards, groups and topics:"})
	for _, build := range commands {
		command := build(a)
		if command.GroupID == "" {
			command.GroupID = groupOther
		}
		if !command.Runnable() {
			command.RunE = needsSubcommand
		}
		root.AddCommand(command)
	}
	return root
}

// needsSubcommand fails where cobra would print help and report success.
func needsSubcommand(cmd *cobra.Command, arguments []string) error {
	var names []string
	for _, sub := range cmd.Commands() {
		names = append(names, sub.Name())
	}
	if len(arguments) == 0 {
		return fmt.Errorf("%s needs one of %s", cmd.Name(), strings.Join(names, ", "))
	}
	return fmt.Errorf("%s has no command %q; %s", cmd.Name(), arguments[0], config.Suggest(arguments[0], names, "it has"))
}

func (a *app) setUpLogs(cmd *cobra.Command) error {
	level := slog.LevelInfo
	if a.verbose {
		level = slog.LevelDebug
	}
	var reporter progress.Reporter = progressLog{}
	switch a.logFormat {
	case "json":
		slog.SetDefault(slog.New(slog.NewJSONHandler(a.stderr, &slog.HandlerOptions{Level: level})))
	case "text":
		log.SetOutput(a.stderr)
		slog.SetLogLoggerLevel(level)
		if isTerminal(a.stderr.out) {
			reporter = a.stderr
		}
	default:
		return errors.New("--log-format must be text or json")
	}
	cmd.SetContext(progress.With(cmd.Context(), reporter))
	return nil
}

func (a *app) printVersion() error {
	result := struct {
		Version  string `json:"version"`
		Go       string `json:"go"`
		Platform string `json:"platform"`
	}{buildVersion(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
	return a.print(result, func(w io.Writer) {
		fmt.Fprintf(w, "waybill %s (%s, %s)\n", result.Version, result.Go, result.Platform)
	})
}

func buildVersion() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && strings.HasPrefix(info.Main.Version, "v") {
		return strings.TrimPrefix(info.Main.Version, "v")
	}
	return "0.0.0-dev"
}
