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

	"waybill/internal/pg"
	"waybill/internal/reshard"
	"waybill/internal/site"
)

func init() { register((*app).rangeCommand) }

func (a *app) rangeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "range",
		Short: "Plan, list, move, rebalance and verify the ranges of a site",
		Long: `A range is an interval of keys, or of their hashes, that one shard owns. The first
of these commands to run stores the site's first map, from the file.

KEY is a JSON array with one value for each column of the placement, or a start
as "range list" shows it. For a hash placement the array is hashed.`,
		Example: `  waybill range list east
  waybill range split east readings --at '[200, 0]'
  waybill range move east readings --at '[200, 0]' --to e3`,
	}
	cmd.AddCommand(
		a.rangePlanCommand(), a.rangeListCommand(),
		a.rangeSetupCommand(),
		a.rangeKeyCommand("split", "Start a new range at KEY", reshard.Split),
		a.rangeKeyCommand("merge", "Join the range that starts at KEY to the one before it", reshard.Merge),
		a.rangeMoveCommand(), a.rangeAbortCommand(), a.rangeRebalanceCommand(), a.rangeVerifyCommand())
	return cmd
}

func (a *app) site(name string) (site.Site, error) {
	f, err := a.load()
	if err != nil {
		return site.Site{}, err
	}
	return f.Site(name)
}

// preparedSite finds a site in the file, stores its first map if it has none, and fences a second owner.
func (a *app) preparedSite(ctx context.Context, name string) (site.Site, error) {
	f, err := a.load()
	if err != nil {
		return site.Site{}, err
	}
	s, err := f.Site(name)
	if err != nil {
		return s, err
	}
	if err := s.Depose(ctx); err != nil {
		slog.Warn(err.Error()) // range setup --moved must get further
	}
	_, err = reshard.Prepare(ctx, s, s.Home())
	for _, l := range f.Links {
		if _, empty := errors.AsType[*pg.NoTableError](err); empty && l.To.Name == s.Name {
			_, err = reshard.Prepare(ctx, s, l.From.Home())
		}
	}
	return s, err
}

// changeMap runs change on a site, and prints the map that results.
func (a *app) changeMap(ctx context.Context, name string, change func(context.Context, site.Site) error) error {
	s, err := a.preparedSite(ctx, name)
	if err != nil {
		return err
	}
	if err := change(ctx, s); err != nil {
		return err
	}
	listing, err := reshard.List(ctx, s)
	if err != nil {
		return err
	}
	return a.print(listing, func(w io.Writer) { writeListing(w, listing) })
}

func rangeArguments(fewest, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, arguments []string) error {
		if len(arguments) < fewest || len(arguments) > most {
			return fmt.Errorf("usage: %s %s", cmd.Parent().CommandPath(), cmd.Use)
		}
		return nil
	}
}

func (a *app) rangeListCommand() *cobra.Command {
	return &cobra.Command{
		Use: "list SITE", Short: "Print a site's shard map, with the size of each range", Args: rangeArguments(1, 1),
		RunE: func(cmd *cobra.Command, arguments []string) error {
			s, err := a.preparedSite(cmd.Context(), arguments[0])
			if err != nil {
				return err
			}
			listing, err := reshard.Measure(cmd.Context(), s)
			if err != nil {
				return err
			}
			return a.print(listing, func(w io.Writer) { writeListing(w, listing) })
		},
	}
}

func (a *app) rangeSetupCommand() *cobra.Command {
	var moved bool
	cmd := &cobra.Command{
		Use: "setup SITE", Short: "Store the map, fence the shards, and interleave their ids", Args: rangeArguments(1, 1),
		RunE: func(cmd *cobra.Command, arguments []string) error {
			return a.changeMap(cmd.Context(), arguments[0], func(ctx context.Context, s site.Site) error {
				if moved {
					if err := s.AcceptShards(ctx); err != nil {
						return err
					}
				}
				return reshard.Fence(ctx, s)
			})
		},
	}
	cmd.Flags().BoolVar(&moved, "moved", false, "confirm that a shard was promoted, restored or moved, and is not a copy")
	return cmd
}

func (a *app) rangeKeyCommand(verb, short string, change func(context.Context, site.Site, reshard.Key) error) *cobra.Command {
	var at string
	cmd := &cobra.Command{
		Use: verb + " SITE PLACEMENT --at KEY", Short: short, Args: rangeArguments(2, 2),
		RunE: func(cmd *cobra.Command, arguments []string) error {
			if at == "" {
				return fmt.Errorf("range %s needs --at KEY, such as --at '[100, 50]'", verb)
			}
			return a.changeMap(cmd.Context(), arguments[0], func(ctx context.Context, s site.Site) error {
				return change(ctx, s, reshard.Key{Placement: arguments[1], At: at})
			})
		},
	}
	cmd.Flags().StringVar(&at, "at", "", "the `KEY` that starts the later range")
	return cmd
}

func (a *app) rangeMoveCommand() *cobra.Command {
	var at, to string
	cmd := &cobra.Command{
		Use:   "move SITE PLACEMENT --at KEY --to SHARD",
		Short: "Move the range that holds KEY to another shard, online",
		Long: `Copies the range, follows its changes and verifies the copy. Then it fences the
old shard, opens the new one and deletes the leftovers. Writes to the range fail
with SQLSTATE WB001 for a moment in between. Run it again to resume.`,
		Args: rangeArguments(2, 2),
		RunE: func(cmd *cobra.Command, arguments []string) error {
			if at == "" || to == "" {
				return errors.New("range move needs --at KEY and --to SHARD, such as --at '[100, 50]' --to e2")
			}
			s, err := a.preparedSite(cmd.Context(), arguments[0])
			if err != nil {
				return err
			}
			moved, err := reshard.Move(cmd.Context(), s, reshard.Key{Placement: arguments[1], At: at}, to)
			if err != nil {
				return err
			}
			return a.print(moved, func(w io.Writer) { fmt.Fprintln(w, oneLine(moved.String())) })
		},
	}
	cmd.Flags().StringVar(&at, "at", "", "any `KEY` in the range")
	cmd.Flags().StringVar(&to, "to", "", "the `SHARD` that is to own it")
	return cmd
}

func (a *app) rangeAbortCommand() *cobra.Command {
	var at, to string
	cmd := &cobra.Command{
		Use: "abort SITE [PLACEMENT] [--at KEY]", Short: "Undo a move that has not yet opened its new shard", Args: rangeArguments(1, 2),
		RunE: func(cmd *cobra.Command, arguments []string) error {
			return a.changeMap(cmd.Context(), arguments[0], func(ctx context.Context, s site.Site) error {
				if at != "" && len(arguments) == 2 {
					return reshard.Abort(ctx, s, reshard.Key{Placement: arguments[1], At: at})
				}
				moves, err := reshard.Moves(ctx, s)
				if err != nil {
					return err
				}
				moves = slices.DeleteFunc(moves, func(m reshard.MoveStatus) bool {
					return len(arguments) == 2 && m.Placement != arguments[1] || to != "" && m.To != to
				})
				if len(moves) != 1 || at != "" {
					return fmt.Errorf("%d such moves are under way; name one by PLACEMENT and --at KEY, as you see it with %s", len(moves), reshard.ListCommand(s))
				}
				return reshard.Abort(ctx, s, reshard.Key{Placement: moves[0].Placement, At: moves[0].Start})
			})
		},
	}
	cmd.Flags().StringVar(&at, "at", "", "any `KEY` in the range, if several are moving")
	cmd.Flags().StringVar(&to, "to", "", "without --at, the move to this `SHARD`")
	return cmd
}

func writeListing(w io.Writer, listing reshard.Listing) {
	fmt.Fprintf(w, "Site %s, map version %d\n", oneLine(listing.Site), listing.Version)
	for _, p := range listing.Placements {
		fmt.Fprintf(w, "\n%s\n", oneLine(fmt.Sprintf("%s: %s of %v", p.Name, p.Key, p.Tables)))
		rows := [][]string{{"START", "END", "SHARD", "EPOCH", "MOVE", "ROWS", "SIZE"}}
		for _, r := range p.Ranges {
			move := "-"
			if r.Move != nil {
				move = fmt.Sprintf("%s -> %s, %s", r.Move.From, r.Move.To, r.Move.Phase)
			}
			count, size := "-", "-"
			if r.Rows != nil {
				count, size = strconv.FormatInt(*r.Rows, 10), byteSize(*r.Bytes)
			}
			rows = append(rows, []string{r.Start, r.End, r.Shard, strconv.FormatInt(r.Epoch, 10), move, count, size})
		}
		writeTable(w, rows)
	}
}
