package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"waybill/internal/config"
	"waybill/internal/site"
	"waybill/internal/timers"
)

func init() { register((*app).topicCommand) }

func (a *app) topicCommand() *cobra.Command {
	topic := &cobra.Command{
		Use:   "topic",
		Short: "Set up and look after messages that are delivered later",
		Long: `An application calls waybill.send() in its own transaction, and a node
(waybill run) delivers the message when it is due. These commands work whether
or not a node is running.`,
	}
	topic.AddCommand(a.topicSetupCommand(), a.topicStatusCommand(), a.topicListCommand(),
		a.topicClearCommand(), a.topicRetryCommand(), a.topicDropCommand())
	return topic
}

func (a *app) topics(arguments []string) ([]timers.Spec, error) {
	f, err := a.load()
	if err != nil {
		return nil, err
	}
	return config.Select(f, "topic", f.Topics, func(spec timers.Spec) string { return spec.Name }, arguments)
}

// strayTopics lists the topics on a file's sites that it does not name, and that no node runs.
func strayTopics(ctx context.Context, f *config.File) ([]timers.Spec, error) {
	var sites []site.Site
	for _, name := range f.SiteNames() {
		sites = append(sites, f.Sites[name])
	}
	return timers.Strays(ctx, sites, f.Topics)
}

// topicsOrStray is topics, but a name may be that of a topic which has left the file.
func (a *app) topicsOrStray(ctx context.Context, arguments []string) ([]timers.Spec, error) {
	specs, unknown := a.topics(arguments)
	if unknown == nil || len(arguments) == 0 {
		return specs, unknown
	}
	f, err := a.load()
	if err != nil {
		return nil, err
	}
	strays, err := strayTopics(ctx, f)
	if at := slices.IndexFunc(strays, func(s timers.Spec) bool { return s.Name == arguments[0] }); at >= 0 {
		return strays[at : at+1], nil
	}
	return nil, errors.Join(unknown, err)
}

// withStrays adds to a file's topics those that have left it.
func withStrays(ctx context.Context, f *config.File) []timers.Spec {
	strays, err := strayTopics(ctx, f)
	if err != nil { // whether that is unhealthy is for the jobs on that site to say
		slog.Warn("could not look for topics that have left the file", "cause", err)
	}
	return slices.Concat(f.Topics, strays)
}

// topicResult is what a command did to one topic.
type topicResult struct {
	Name     string `json:"name"`
	Messages *int64 `json:"messages,omitempty"`
	text     string
}

// anyTopics is the check of a command that destroys nothing.
func anyTopics([]string) error { return nil }

type topicAction func(context.Context, timers.Spec) (topicResult, error)

// eachTopic makes a command's RunE. check sees the topics' names first.
func (a *app) eachTopic(check func(names []string) error, do topicAction) func(*cobra.Command, []string) error {
	return a.eachOf(func(_ context.Context, arguments []string) ([]timers.Spec, error) { return a.topics(arguments) }, check, do)
}

func (a *app) eachOf(pick func(context.Context, []string) ([]timers.Spec, error), check func(names []string) error,
	do topicAction) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, arguments []string) error {
		specs, err := pick(cmd.Context(), arguments)
		if err != nil {
			return err
		}
		var names []string
		for _, spec := range specs {
			names = append(names, spec.Name)
		}
		if err := check(names); err != nil {
			return err
		}
		var results []topicResult
		for _, spec := range specs {
			result, failure := do(cmd.Context(), spec)
			if err = errors.Join(err, failure); failure == nil {
				result.Name = spec.Name
				results = append(results, result)
			}
		}
		if len(results) == 0 {
			return err
		}
		return errors.Join(err, a.print(map[string][]topicResult{"topics": results}, func(w io.Writer) {
			for _, result := range results {
				fmt.Fprintf(w, "%s: %s\n", result.Name, result.text)
			}
		}))
	}
}

func (a *app) topicSetupCommand() *cobra.Command {
	var moved bool
	cmd := &cobra.Command{
		Use:   "setup [TOPIC]",
		Short: "Install the outbox, so that waybill.send() works",
		Long: `Installs waybill.send(), waybill.cancel(), an outbox and a replication slot on
every shard of each topic's site. Run it again after changing senders, max_payload or store.`,
		Args: cobra.MaximumNArgs(1),
		RunE: a.eachTopic(anyTopics, func(ctx context.Context, spec timers.Spec) (topicResult, error) {
			spec = spec.AtWriter(ctx)
			text := fmt.Sprintf("ready on %s; try SELECT waybill.send('%s', '{}', now() + interval '10 seconds')", spec.Site.Name, spec.Name)
			if err := timers.Setup(ctx, spec); err != nil || !moved {
				return topicResult{text: text}, err
			}
			return topicResult{text: text}, timers.AcceptHome(ctx, spec)
		}),
	}
	cmd.Flags().BoolVar(&moved, "moved", false, "confirm that a sharded site's home was promoted, restored or moved, and is not a copy")
	return cmd
}

func (a *app) topicClearCommand() *cobra.Command {
	var sel timers.Selection
	cmd := &cobra.Command{
		Use:   "clear [TOPIC [SUBSCRIPTION]]",
		Short: "Discard pending messages and dead letters",
		Long: `Discards every message that was committed before the command began and is not
yet delivered, or just those that the flags pick. Messages sent while it runs may go too.`,
	}
	addMessageFlags(cmd, &sel)
	cmd.Flags().BoolVar(&sel.Dead, "dead", false, "only dead letters")
	cmd.Flags().BoolVar(&sel.Lost, "lost", false, "only the messages of ledgers that are damaged or missing")
	cmd.MarkFlagsMutuallyExclusive("lost", "id")
	cmd.MarkFlagsMutuallyExclusive("lost", "key")
	run := a.eachTopic(needsNameOrAll(cmd, "topic"), func(ctx context.Context, spec timers.Spec) (topicResult, error) {
		n, err := timers.Clear(ctx, spec, sel)
		return topicResult{Messages: &n, text: fmt.Sprintf("discarded %d messages", n)}, err
	})
	return takesSubscription(cmd, &sel, run)
}

func (a *app) topicRetryCommand() *cobra.Command {
	var sel timers.Selection
	cmd := &cobra.Command{
		Use:   "retry [TOPIC [SUBSCRIPTION]]",
		Short: "Send dead letters again",
		Long:  "Makes dead letters pending again, each with a fresh count of attempts. A node delivers them.",
	}
	addMessageFlags(cmd, &sel)
	run := a.eachTopic(anyTopics, func(ctx context.Context, spec timers.Spec) (topicResult, error) {
		n, err := timers.Retry(ctx, spec, sel)
		return topicResult{Messages: &n, text: fmt.Sprintf("%d dead letters are pending again", n)}, err
	})
	return takesSubscription(cmd, &sel, run)
}

// addMessageFlags adds --id and --key. An empty value, as from an unset variable, never means all messages.
func addMessageFlags(cmd *cobra.Command, sel *timers.Selection) {
	cmd.Flags().Func("id", "only the message with this `ID`", func(text string) error {
		id, err := strconv.ParseInt(text, 10, 64)
		if err != nil || sel.ID != nil {
			return errors.New("give one id, as topic list shows it")
		}
		sel.ID = &id
		return nil
	})
	cmd.Flags().Func("key", "only the messages with this `KEY`", func(key string) error {
		if sel.Key != nil {
			return errors.New("give one key")
		}
		sel.Key = &key
		return nil
	})
}

// takesSubscription completes a command whose second argument narrows its selection.
func takesSubscription(cmd *cobra.Command, sel *timers.Selection, run func(*cobra.Command, []string) error) *cobra.Command {
	cmd.Args = cobra.MaximumNArgs(2)
	cmd.RunE = func(cmd *cobra.Command, arguments []string) error {
		if len(arguments) == 2 {
			if sel.Subscription = arguments[1]; sel.Subscription == "" {
				return errors.New("the subscription's name is empty; leave it out to mean all of them")
			}
		}
		return run(cmd, arguments)
	}
	return cmd
}

func (a *app) topicDropCommand() *cobra.Command {
	var shard string
	var lost bool
	cmd := &cobra.Command{
		Use:   "drop [TOPIC]",
		Short: "Remove an empty topic's outbox, slot and files",
		Long: `Removes a topic from its site and its store, even one that has left the file. It refuses
while a node runs the topic, any message is pending, or one of its shards has left the file.`,
		Args: cobra.MaximumNArgs(1),
	}
	cmd.Flags().StringVar(&shard, "shard", "", "only from the shard with this `NAME`, whose messages move to the home")
	cmd.Flags().BoolVar(&lost, "lost", false, "with --shard: give up its messages, if it has left the file or has another home")
	drop := func(ctx context.Context, spec timers.Spec) (topicResult, error) {
		switch {
		case cmd.Flags().Changed("shard"):
			text := "dropped from " + shard + "; keep that shard out of the file, or a node will set it up again"
			return topicResult{text: text}, timers.DropShard(ctx, spec, shard, lost)
		case lost:
			return topicResult{}, errors.New("--lost needs --shard")
		}
		return topicResult{text: "dropped; keep it out of the file, or a node will set it up again"}, timers.Drop(ctx, spec)
	}
	cmd.RunE = a.eachOf(a.topicsOrStray, needsNameOrAll(cmd, "topic"), drop)
	return cmd
}
