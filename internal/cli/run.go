package cli

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"syscall"

	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/console"
	"waybill/internal/node"
	"waybill/internal/progress"
	"waybill/internal/task"
)

func init() { register((*app).runCommand) }

func (a *app) runCommand() *cobra.Command {
	var name, listen string
	cmd := &cobra.Command{
		Use:   "run -c FILE",
		Short: "Run a node: all links, groups and topics, the console and metrics",
		Long: `Run every link, group and topic of a file until stopped, and serve the console and
metrics. A second node stands by; with etcd, nodes share out the work.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			file, err := a.load()
			if err != nil {
				return err
			}
			file.Console.Listen = cmp.Or(listen, file.Console.Listen)
			ctx := progress.With(cmd.Context(), progressLog{}) // a service's output is a log
			return a.untilStopped(ctx, runNode(ctx, file, cmp.Or(name, file.Node, processName())))
		},
	}
	cmd.Flags().StringVar(&name, "node", "", "this node's `NAME` in status (default host:pid)")
	cmd.Flags().Var(parsedFlag(&listen, config.ParseListen), "listen", "serve the console on `ADDRESS`, or off (default "+config.DefaultListen+")")
	return cmd
}

func runNode(ctx context.Context, file *config.File, name string) error {
	n, err := node.New(file, name)
	if err != nil {
		return err
	}
	group, ctx := task.WithContext(ctx)
	if file.Console.Listen != config.ListenOff {
		switch c, err := console.Listen(file, n); {
		case err == nil:
			slog.Info("serving the console", "url", c.URL())
			group.Go(func() error { return c.Run(ctx) })
		case file.Console.Listen == "" && errors.Is(err, syscall.EADDRINUSE):
			// Nobody asked for this address, so losing it is no reason to ship nothing.
			slog.Warn("running without a console", "error", err)
		default:
			return err
		}
	}
	group.Go(func() error { return n.Run(ctx) })
	return group.Wait()
}
