package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"waybill/internal/config"
	"waybill/internal/link"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/site"
	"waybill/internal/timers"
)

// linkFlags names the links that a command works on: one by its two URLs, or
// those of a file. A flag that is set overrides the file.
type linkFlags struct {
	app *app
	cmd *cobra.Command

	checkNames    func([]string) error // nil if the command may act on all links unasked
	linksOptional bool                 // the command has other work in a file

	from, to      string
	dataDir, node string

	tables, excludeTables []string
	ignore                []string

	maxRetainedWAL, queueLimit, maxRowsPerSecond int64
	verifyEvery, history                         time.Duration
	autoRepair, create, adopt                    bool
}

// linkCommand completes cmd as a command on links, and returns its flags for more to be added.
func (a *app) linkCommand(cmd *cobra.Command, run func(*cobra.Command, []link.Spec) error) *linkFlags {
	f := &linkFlags{app: a, cmd: cmd}
	cmd.Use += " [--from URL --to URL | -c FILE [LINK]]"
	cmd.GroupID = groupLink
	cmd.Args = func(_ *cobra.Command, arguments []string) error {
		if len(arguments) > 1 {
			return fmt.Errorf("%s takes at most one link's name; give URLs with --from and --to, and put quotes around patterns", cmd.Name())
		}
		return nil
	}
	cmd.RunE = func(cmd *cobra.Command, arguments []string) error {
		specs, err := f.specs(arguments)
		if err != nil {
			return err
		}
		return run(cmd, specs)
	}
	cmd.Flags().SortFlags = false
	cmd.Flags().StringVar(&f.from, "from", "", "the source database's `URL`, or anything else that libpq accepts")
	cmd.Flags().StringVar(&f.to, "to", "", "the target database's `URL`")
	cmd.Flags().StringVar(&f.dataDir, "data-dir", "", "keep the spool and saved rows in `DIR` (default ./"+config.DefaultDataDir+")")
	return f
}

func (f *linkFlags) withTables() *linkFlags {
	flags := f.cmd.Flags()
	flags.StringArrayVar(&f.tables, "table", nil, "only the tables that match `PATTERN`, such as 'public.order*'; can be repeated")
	flags.StringArrayVar(&f.excludeTables, "exclude-table", nil, "leave out the tables that match `PATTERN`; can be repeated")
	flags.StringArrayVar(&f.ignore, "ignore", nil, "neither carry nor compare `KIND:PATTERN`, such as 'index:public.*'; can be repeated")
	return f
}

func (f *linkFlags) oneUnlessAll() *linkFlags {
	f.checkNames = needsNameOrAll(f.cmd, "link")
	return f
}

func (f *linkFlags) withLimits() *linkFlags {
	flags := f.cmd.Flags()
	flags.BoolVar(&f.create, "create", false, "create the target's database, and keep the roles that it needs in step")
	flags.BoolVar(&f.adopt, "adopt", false, "start on a target that holds rows: write only what differs, and save what that overwrites")
	flags.Var(parsedFlag(&f.maxRetainedWAL, config.ParseWALLimit), "max-retained-wal",
		"give up the source's WAL past this `SIZE`, and recover from its tables (default 8GiB)")
	flags.Var(parsedFlag(&f.queueLimit, config.ParseSize), "queue-limit", "hold at most this `SIZE` of changes for each lane (default 64MiB)")
	flags.Var(parsedFlag(&f.maxRowsPerSecond, config.ParseCount), "max-rows-per-second", "write at most `N` rows a second (default 0: unlimited)")
	flags.Var(parsedFlag(&f.verifyEvery, config.ParseDuration), "verify-every", "verify in the background after each `DURATION` (default 1h)")
	flags.Var(parsedFlag(&f.history, config.ParseHistory), "history", "keep old rows on the target for this `DURATION`, for undo; off ends that")
	flags.BoolVar(&f.autoRepair, "auto-repair", false, "repair what a background verification finds")
	flags.StringVar(&f.node, "node", "", "this process's `NAME` in status (default host:pid)")
	return f
}

func (f *linkFlags) specs(arguments []string) ([]link.Spec, error) {
	specs, err := f.named(arguments)
	if err != nil {
		return nil, err
	}
	if len(specs) > 1 && len(f.tables)+len(f.excludeTables) > 0 {
		return nil, errors.New("--table and --exclude-table apply to one link; name it after the file")
	}
	var names []string
	for i := range specs {
		if err := f.override(&specs[i]); err != nil {
			return nil, err
		}
		names = append(names, specs[i].Name)
	}
	if f.checkNames != nil {
		if err := f.checkNames(names); err != nil {
			return nil, err
		}
	}
	return upstreamFirst(specs), nil
}

func (f *linkFlags) named(arguments []string) ([]link.Spec, error) {
	if f.cmd.Flags().Changed("from") || f.cmd.Flags().Changed("to") {
		if f.app.configPath != "" || len(arguments) > 0 {
			return nil, errors.New("name a link either by --from and --to, or by -c FILE [LINK], not both")
		}
		spec, err := specOfURLs(f.from, f.to)
		return []link.Spec{spec}, err
	}
	file, err := f.app.load()
	if f.app.configPath == "" && errors.Is(err, fs.ErrNotExist) {
		return nil, errors.New("no link is named; give --from URL --to URL, or -c FILE (waybill init writes one)")
	}
	if err != nil {
		return nil, err
	}
	if f.linksOptional && len(file.Links)+len(arguments) == 0 {
		return nil, nil
	}
	return config.Select(file, "link", file.Links, func(spec link.Spec) string { return spec.Name }, arguments)
}

func specOfURLs(from, to string) (link.Spec, error) {
	// To libpq an empty URL is the local default database, which an unset variable must not select.
	if from == "" || to == "" {
		return link.Spec{}, errors.New("a link needs both --from URL and --to URL, and neither may be empty")
	}
	source, err := pg.ParseEndpoint("source", from)
	if err != nil {
		return link.Spec{}, err
	}
	target, err := pg.ParseEndpoint("target", to)
	if err != nil {
		return link.Spec{}, err
	}
	return link.Spec{From: site.Plain(source), To: site.Plain(target), Topics: timers.Carrier{}, DataDir: config.DefaultDataDir}, nil
}

func (f *linkFlags) override(spec *link.Spec) (err error) {
	if len(f.tables) > 0 {
		spec.Tables = f.tables
	}
	spec.ExcludeTables = slices.Concat(spec.ExcludeTables, f.excludeTables)
	for _, text := range f.ignore {
		entry, err := pg.ParseIgnore(text)
		if err != nil {
			return err
		}
		spec.Ignore = append(spec.Ignore, entry)
	}
	spec.MaxRetainedWAL = cmp.Or(f.maxRetainedWAL, spec.MaxRetainedWAL)
	spec.QueueLimit = cmp.Or(f.queueLimit, spec.QueueLimit)
	spec.History = cmp.Or(f.history, spec.History)
	spec.VerifyEvery = cmp.Or(f.verifyEvery, spec.VerifyEvery)
	if f.cmd.Flags().Changed("max-rows-per-second") {
		spec.MaxRowsPerSecond = f.maxRowsPerSecond
	}
	if f.cmd.Flags().Changed("auto-repair") {
		spec.AutoRepair = f.autoRepair
	}
	if f.cmd.Flags().Changed("create") {
		spec.Create = f.create
	}
	spec.Adopt = f.adopt
	spec.Node = cmp.Or(f.node, spec.Node, processName())
	if err := config.CheckPath(f.dataDir); err != nil {
		return fmt.Errorf("--data-dir: %w", err)
	}
	if spec.DataDir, err = filepath.Abs(cmp.Or(f.dataDir, spec.DataDir)); err != nil {
		return fmt.Errorf("find the data folder: %w", err)
	}
	return schema.Selection{Tables: spec.Tables, Exclude: spec.ExcludeTables}.Validate()
}

func processName() string {
	host, err := os.Hostname()
	if err != nil {
		host = "localhost"
	}
	return fmt.Sprintf("%s:%d", host, os.Getpid())
}

// upstreamFirst orders a chain from its start, so that one pass carries a row to its end.
func upstreamFirst(specs []link.Spec) []link.Spec {
	var ordered []link.Spec
	for rest := slices.Clone(specs); len(rest) > 0; {
		next := max(0, slices.IndexFunc(rest, func(spec link.Spec) bool {
			return !slices.ContainsFunc(rest, func(other link.Spec) bool { return other.To.Name == spec.From.Name })
		}))
		ordered = append(ordered, rest[next])
		rest = slices.Delete(rest, next, next+1)
	}
	return ordered
}

type flagValue[T any] struct {
	into  *T
	parse func(string) (T, error)
}

// parsedFlag reads a flag's value as the file's is read.
func parsedFlag[T any](into *T, parse func(string) (T, error)) pflag.Value {
	return flagValue[T]{into, parse}
}

func (flagValue[T]) String() string { return "" }
func (flagValue[T]) Type() string   { return "value" }

func (v flagValue[T]) Set(text string) (err error) {
	*v.into, err = v.parse(text)
	return err
}
