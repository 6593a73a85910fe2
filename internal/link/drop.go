package link

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/history"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// Dropped is the result of a Drop.
type Dropped struct {
	// Left says what remains on shards that could not be reached.
	Left []string `json:"left"`

	// Writer names the link's To if that has the writes, as after a switchover.
	Writer string `json:"writer,omitempty"`
}

// Drop removes a link's slots and objects from both sides, or from the one that can be reached. Users' rows stay.
func Drop(ctx context.Context, spec Spec) (Dropped, error) {
	d := &Dropped{Left: []string{}}
	way := state.Orient(ctx, spec)
	if way.Last != nil {
		copied, found, err := way.CopiedSide(ctx)
		if err != nil {
			return *d, err
		}
		if found {
			d.Left = append(d.Left, fmt.Sprintf("%s is only a copy of the database that the link knows, so all of the link on the other side stays; "+
				"if the original is gone, run drop with the original's address", copied.Home()))
			return *d, cleanCopy(ctx, way, copied)
		}
	}
	if way.Turned {
		d.Writer, _ = way.Titles()
	}
	err := d.drop(ctx, way)
	if err == nil && way.Last != nil {
		err = d.dropHistory(ctx, way)
	}
	return *d, err
}

// cleanCopy removes a reversed link and its fence from a copy of one side, and leaves the originals alone.
func cleanCopy(ctx context.Context, way state.Direction, copied site.Site) error {
	return state.OnEach(ctx, copied, "drop the link", func(conn *pgx.Conn) error {
		if err := history.Remove(ctx, conn, way.Lineage()); err != nil {
			return err
		}
		return state.ForgetHandovers(ctx, conn, way.Last.Family, way.Spec, way.Lineage())
	})
}

// dropHistory removes what the link kept on either side before it was last reversed.
func (d *Dropped) dropHistory(ctx context.Context, way state.Direction) error {
	if way.Last.Retired.HistoryMS == 0 {
		return nil
	}
	for _, shard := range slices.Concat(way.To.Shards, way.From.Shards) {
		if err := d.visit(ctx, shard, "", func(conn *pgx.Conn) error { return history.Remove(ctx, conn, way.Lineage()) }); err != nil {
			return err
		}
	}
	return nil
}

// drop removes last whatever an interrupted drop would need to find the rest: the handover, or else the link.
func (d *Dropped) drop(ctx context.Context, way state.Direction) error {
	l, err := state.Find(ctx, way.Spec)
	if err == nil {
		isCopy, err := l.TargetIsCopy(ctx, way)
		if err != nil {
			return err
		}
		if isCopy {
			return state.OnEach(ctx, l.To, "drop the link", func(conn *pgx.Conn) error { return forget(ctx, l, conn) })
		}
	}
	if way.Last != nil {
		if err == nil {
			if err := d.dropLink(ctx, l); err != nil {
				return err
			}
		}
		next := state.SuccessorID(way.Last.Retired.ID)
		for _, shard := range way.To.Shards { // a one-way switchover leaves standbys, and no link
			if err := d.visit(ctx, shard, "", func(conn *pgx.Conn) error { return dropStandbys(ctx, way.Spec, next, conn) }); err != nil {
				return err
			}
		}
		return d.dropHandovers(ctx, way, way.Last.Family, way.Last.Retired.ID, next, state.SuccessorID(next))
	}
	if err != nil {
		return d.withoutTarget(ctx, way.Spec, err)
	}
	if err := d.dropHandovers(ctx, way, l.ID, state.SuccessorID(l.ID)); err != nil {
		return err
	}
	return d.dropLink(ctx, l)
}

func (d *Dropped) dropLink(ctx context.Context, l *state.Link) error {
	spec := l.Spec
	again := dropAgain(spec)
	steps := []struct {
		shards []pg.Endpoint
		left   string
		step   func(*pgx.Conn) error
	}{
		{spec.To.Shards, "", func(conn *pgx.Conn) error { return l.StopForGood(ctx, conn) }},
		{spec.From.Shards, fmt.Sprintf("its slot still retains WAL; %s, or there: SELECT pg_drop_replication_slot(slot_name) "+
			"FROM pg_replication_slots WHERE starts_with(slot_name, '%s') AND database = current_database()", again, l.Publication()),
			func(conn *pgx.Conn) error { return state.Unregister(ctx, conn, l.ID) }},
		{spec.To.Shards, "its waybill schema remains; " + again, func(conn *pgx.Conn) error {
			if err := dropStandbys(ctx, spec, l.ID, conn); err != nil {
				return err
			}
			return forget(ctx, l, conn)
		}},
	}
	for _, s := range steps {
		for _, shard := range s.shards {
			if err := d.visit(ctx, shard, s.left, s.step); err != nil {
				return err
			}
		}
	}
	return nil
}

// forget removes the link from a target shard along with its history, which a handover leaves.
func forget(ctx context.Context, l *state.Link, conn *pgx.Conn) error {
	if err := history.Remove(ctx, conn, []string{l.ID}); err != nil {
		return err
	}
	return l.Forget(ctx, conn)
}

// dropStandbys removes the standbys of the source's topics from a shard of the target.
// If the source is away they may be the only copy of its messages, so they become topics of their own.
func dropStandbys(ctx context.Context, spec Spec, link string, target *pgx.Conn) error {
	if spec.Topics == nil {
		return nil
	}
	if found, err := pg.HasTopics(ctx, target); err != nil || !found {
		return err
	}
	if spec.From.Home().With(ctx, func(*pgx.Conn) error { return nil }) == nil {
		return spec.Topics.Forget(ctx, link, target)
	}
	slog.Warn("the source cannot be reached, so the target keeps its topics, and a node whose file puts them there delivers them")
	return spec.Topics.Keep(ctx, link, spec.To)
}

// visit notes a shard that cannot be reached, and goes on.
func (d *Dropped) visit(ctx context.Context, shard pg.Endpoint, left string, step func(*pgx.Conn) error) error {
	conn, err := shard.Connect(ctx)
	if err != nil {
		if left != "" {
			d.Left = append(d.Left, fmt.Sprintf("%s cannot be reached, so %s (%v)", shard, left, err))
		}
		return context.Cause(ctx)
	}
	defer pg.Close(conn)
	if err := step(conn); err != nil {
		return fmt.Errorf("drop the link on %s: %w", shard, err)
	}
	return nil
}

// withoutTarget goes by what the sources remember, when the target is away or has forgotten the link.
func (d *Dropped) withoutTarget(ctx context.Context, spec Spec, lookErr error) error {
	found := false
	for _, shard := range spec.From.Shards {
		err := d.visit(ctx, shard, "any slot there still retains WAL; "+dropAgain(spec), func(conn *pgx.Conn) error {
			readers, err := state.RegisteredFor(ctx, conn, spec)
			if len(readers) > 1 && !errors.Is(lookErr, state.ErrNoLink) {
				return &pg.UserError{What: "several links go to that target", Next: "name the one to drop with -c FILE LINK"}
			}
			for _, r := range readers {
				found = true
				err = errors.Join(err, state.ForgetHandovers(ctx, conn, r.Link, spec, []string{state.SuccessorID(r.Link)}))
				err = errors.Join(err, state.Unregister(ctx, conn, r.Link))
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	switch {
	case errors.Is(lookErr, state.ErrNoLink) && found:
		return nil
	case errors.Is(lookErr, state.ErrNoLink) && len(d.Left) == 0:
		return refuseSwapped(ctx, spec)
	case !found:
		return lookErr
	}
	d.Left = append(d.Left, fmt.Sprintf("site %s cannot be reached, so its waybill schema remains; %s", spec.To.Name, dropAgain(spec)))
	return nil
}

// refuseSwapped is for a drop that has found nothing, which would leave its user thinking that the slot is gone.
func refuseSwapped(ctx context.Context, spec Spec) error {
	l, err := state.Find(ctx, spec.Reversed())
	switch {
	case errors.Is(err, state.ErrNoLink):
		return nil
	case err == nil && (spec.Name == "" || l.StoredName() == spec.Name):
		return &pg.UserError{What: "nothing was dropped", Cause: "the link between these two runs the other way", Next: "swap the two sides"}
	}
	return err
}

// dropHandovers removes a family's fences and records, and those of its links that are not in use.
func (d *Dropped) dropHandovers(ctx context.Context, way state.Direction, family string, others ...string) error {
	left := ""
	if way.Last != nil {
		left = "its fence or the old link's slot may remain; " + dropAgain(way.Spec)
	}
	// The leader goes last: its row is how the next drop finds the rest.
	for _, shard := range slices.Concat(way.To.Shards, way.From.Shards) {
		err := d.visit(ctx, shard, left, func(conn *pgx.Conn) error { return state.ForgetHandovers(ctx, conn, family, way.Spec, others) })
		if err != nil {
			return err
		}
	}
	return nil
}

func dropAgain(spec Spec) string { return "when it is back, run " + spec.Command("drop") }
