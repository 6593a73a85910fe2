// Package reshard changes a site's shard map: it splits and merges ranges, and
// moves them between shards while applications write and links run.
//
// Invariant: a range's old owner is fenced before its new owner is opened, and
// every write that the old owner acknowledged reaches the new one in between. A
// move's phase is in the map, so it can be killed at any instant and run again.
package reshard

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/sequence"
	"waybill/internal/site"
)

// Key names a key of a placement, as a user writes it.
type Key struct {
	Placement string
	At        string // a JSON array, or a bound as List shows it
}

// locate finds the key's placement in m, and its position.
func (k Key) locate(m *site.Map) (*site.Placed, keyspace.Position, error) {
	var names []string
	for _, p := range m.Placements() {
		if names = append(names, p.Name); p.Name != k.Placement {
			continue
		}
		position, err := p.Key.Parse(k.At)
		if err != nil {
			example := strings.Join(p.Columns(), ", ")
			return nil, "", &pg.UserError{What: "that is not a key of placement " + p.Name, Next: "write it as a JSON array, --at '[" + example + "]'", Err: err}
		}
		return p, position, nil
	}
	return nil, "", &pg.UserError{What: "the site has no placement " + pg.Literal(k.Placement), Next: "use one of: " + strings.Join(names, ", ")}
}

// Prepare returns the site's map, and stores the first one if there is none,
// unless rows lie where it does not put them. The keys' types come from
// tables, which is the site's home or, before a link has filled the site, its source's.
func Prepare(ctx context.Context, s site.Site, tables pg.Endpoint) (m *site.Map, err error) {
	if len(s.Placements) == 0 {
		return nil, errNoPlacements(s)
	}
	if m, err = s.Load(ctx); !errors.Is(err, site.ErrNoMap) {
		return m, err
	}
	err = tables.With(ctx, func(conn *pgx.Conn) error {
		if m, err = s.Plan(ctx, conn); err != nil {
			return err
		}
		misplaced, err := s.Misplaced(ctx, m)
		if err != nil {
			return err
		}
		if len(misplaced) > 0 {
			return &pg.UserError{What: "cannot store the first map of site " + s.Name, Cause: misplaced[0].What, Next: misplaced[0].Fix}
		}
		slog.Info("storing the first shard map", "site", s.Name)
		m, err = s.Install(ctx, conn)
		return err
	})
	return m, err
}

// currentOrFirstMap stores nothing.
func currentOrFirstMap(ctx context.Context, s site.Site) (m *site.Map, err error) {
	if len(s.Placements) == 0 {
		return nil, errNoPlacements(s)
	}
	if m, err = s.Load(ctx); !errors.Is(err, site.ErrNoMap) {
		return m, err
	}
	err = s.Home().With(ctx, func(home *pgx.Conn) (err error) {
		m, err = s.Plan(ctx, home)
		return err
	})
	return m, err
}

func errNoPlacements(s site.Site) error {
	return &pg.UserError{
		What: "site " + s.Name + " has no placements, so all of its tables are on every shard", Next: "add one under placements in the file",
	}
}

// Fence makes every shard of a prepared site reject the writes that belong elsewhere, and give out ids of its own.
func Fence(ctx context.Context, s site.Site) error {
	if err := edit(ctx, s, func(e *site.Editor, _ *site.Map) error { return e.Fence(ctx) }); err != nil {
		return err
	}
	if fed, err := isFed(ctx, s); err != nil || fed {
		return err
	}
	if err := sequence.RequireChoice(ctx, s); err != nil {
		slog.Warn("no range can move yet", "reason", err.Error())
	}
	return sequence.Interleave(ctx, s)
}

// edit runs change with the sole right to change the map, and the newest map.
func edit(ctx context.Context, s site.Site, change func(*site.Editor, *site.Map) error, enlist ...site.Enlist) error {
	e, err := s.Edit(ctx, enlist...)
	if err != nil {
		return err
	}
	defer e.Close()
	m, err := e.Map()
	if err != nil {
		return err
	}
	return change(e, m)
}

// Split starts a new range at a key. No row moves.
func Split(ctx context.Context, s site.Site, key Key) error {
	return redraw(ctx, s, key, "split", (*site.Placed).Split)
}

// Merge joins the range that starts at a key to the one before it, which the same shard must own.
func Merge(ctx context.Context, s site.Site, key Key) error {
	return redraw(ctx, s, key, "merge", (*site.Placed).Merge)
}

// ListCommand is the command that shows a site's ranges and moves.
func ListCommand(s site.Site) string { return s.Command("range", "list", s.Name) }

// remedy says how to get past a refusal to split or merge at a position.
func remedy(s site.Site, p *site.Placed, at keyspace.Position, refusal error) string {
	i := p.Find(at)
	switch {
	case errors.Is(refusal, site.ErrIsBound):
		return "choose a key inside a range"
	case errors.Is(refusal, site.ErrTwoOwners):
		return "first bring them together with " +
			s.Command("range", "move", s.Name, p.Name, "--at", p.Key.Format(at), "--to", p.Ranges[i-1].Shard)
	case errors.Is(refusal, site.ErrRangeMoving):
		return "first finish or abort the move that you see with " + ListCommand(s)
	}
	return "give the start of the later range, as you see it with " + ListCommand(s)
}

func redraw(ctx context.Context, s site.Site, key Key, verb string, change func(*site.Placed, keyspace.Position) (*site.Placed, error)) error {
	return edit(ctx, s, func(e *site.Editor, m *site.Map) error {
		p, at, err := key.locate(m)
		if err != nil {
			return err
		}
		next, err := change(p, at)
		if err != nil {
			// A run that was killed may have told only some of the shards.
			refusal := &pg.UserError{What: fmt.Sprintf("cannot %s %s at %s", verb, p.Name, p.Key.Format(at)), Next: remedy(s, p, at, err), Err: err}
			return errors.Join(refusal, e.Publish(ctx))
		}
		if err := e.Commit(ctx, s.Home().Name, m.With(next), nil); err != nil {
			return err
		}
		return e.Publish(ctx)
	})
}
