package site

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/serial"
	"waybill/internal/task"
)

// A change of owner reaches the shards that it concerns first. So a shard whose own copy of the map says something
// else about it than a newer copy does has gone back in time: it is a promoted standby, or was restored.

// Stale is a shard that has missed a move.
type Stale struct {
	Shard  string
	Claims string // a range whose writes it takes, though it is another's
	Lacks  string // a range that was moved to it, of which it may not have the rows

	own, newer *Map
	regains    []serial.Barrier // one for each range that it lacks
	related    bool             // newer is not that of a staging copy of the site, which has gone its own way
}

func (s Stale) String() string {
	if s.Claims != "" {
		return fmt.Sprintf("shard %s has missed a move, and is a second owner of %s", s.Shard, s.Claims)
	}
	return fmt.Sprintf("shard %s has missed the move that gave it %s, and may lack its rows", s.Shard, s.Lacks)
}

// witness is one shard's copy of the map, which is empty if it has none.
type witness struct {
	*Map
	lineage string
}

func readWitness(ctx context.Context, shard pg.Endpoint) (w witness, err error) {
	err = shard.Briefly(ctx, func(conn *pgx.Conn) (err error) {
		if w.Map, err = readCopy(ctx, conn, shard.Name); err != nil || w.version == 0 {
			return err
		}
		const sql = "SELECT coalesce(to_jsonb(m) #>> '{seat,lineage}', '') FROM waybill.shard_map m"
		return conn.QueryRow(ctx, sql, pg.Once).Scan(&w.lineage)
	})
	return w, err
}

// Stale lists the shards that have missed a move, as far as those that answer can tell. It changes nothing.
func (s Site) Stale(ctx context.Context) ([]Stale, error) {
	if len(s.Placements) == 0 || len(s.Shards) == 1 {
		return nil, nil
	}
	witnesses := make([]witness, len(s.Shards))
	failures := task.Each(s.Shards, func(i int, shard pg.Endpoint) (err error) {
		witnesses[i], err = readWitness(ctx, shard)
		return err
	})
	latest := witness{Map: &Map{}}
	for i, w := range witnesses {
		if failures[i] == nil && w.version > latest.version {
			latest = w
		}
	}
	var found []Stale
	for i, shard := range s.Shards {
		if failures[i] != nil || witnesses[i].missed(latest.Map, shard.Name) == nil {
			continue
		}
		own, err := readWitness(ctx, shard) // again, since a move may have run between the two reads
		if err != nil {
			return found, err
		}
		if stale := own.missed(latest.Map, shard.Name); stale != nil {
			stale.related = own.lineage == latest.lineage || own.lineage == ""
			found = append(found, *stale)
		}
	}
	return found, nil
}

// missed compares a shard's own copy with another. It is nil if they agree on what the shard owns, or m is no older.
func (m *Map) missed(newer *Map, shard string) *Stale {
	if m.version >= newer.version {
		return nil
	}
	stale := &Stale{Shard: shard, own: m, newer: newer}
	for _, then := range m.placements {
		now := newer.Named(then.Name)
		if now == nil {
			continue
		}
		held := then.Owned(shard)
		for _, r := range now.Ranges {
			name := func() string { return fmt.Sprintf("range %s of %s", now.Key.FormatInterval(r.Interval), now.Name) }
			switch had := keyspace.Intersect(held, r.Set()); {
			case !r.OwnedBy(shard) && len(had) > 0:
				stale.Claims = name()
			case r.OwnedBy(shard) && !slices.Equal(had, r.Set()):
				stale.Lacks = name()
				stale.regains = append(stale.regains, serial.Barrier{Kind: serial.Regain, Placement: now.Name, Interval: r.Interval, Epoch: r.Epoch})
			}
		}
	}
	if stale.Claims == "" && stale.Lacks == "" {
		return nil
	}
	return stale
}

// deposing is the map that takes from a shard what it claims, and gives it nothing that it lacks.
// If it lacks a range, the map stays older than the newest, so that the shard still shows as stale.
func (s Stale) deposing() *Map {
	if s.Lacks == "" {
		return s.newer
	}
	m := &Map{version: s.own.version + 1} // the claim and the lack each took a version
	for _, now := range s.newer.placements {
		placed := &Placed{Name: now.Name, Key: now.storedKey()}
		for _, r := range now.Ranges {
			if then := s.own.Named(now.Name); then != nil && r.OwnedBy(s.Shard) {
				placed.Ranges = append(placed.Ranges, then.within(r.Interval)...)
			} else {
				placed.Ranges = append(placed.Ranges, r)
			}
		}
		m.placements = append(m.placements, placed)
	}
	return m
}

// within is the ranges that meet an interval, cut to fit it.
func (p *Placed) within(bounds keyspace.Interval) []Range {
	ranges := slices.Clone(p.Ranges[p.Find(bounds.Start):])
	ranges = slices.DeleteFunc(ranges, func(r Range) bool { return bounds.End != "" && r.Start >= bounds.End })
	ranges[0].Start, ranges[len(ranges)-1].End = bounds.Start, bounds.End
	return ranges
}

// requireRows keeps an editor from handing a range to a shard that has missed its rows.
func (e *Editor) requireRows() error {
	for _, shard := range e.site.ShardNames() {
		if stale := e.copies[shard].missed(e.latest, shard); stale != nil && stale.Lacks != "" {
			return &pg.UserError{
				What: Stale{Shard: shard, Lacks: stale.Lacks}.String(),
				Next: "restore them, or accept their loss, and then run " + e.site.Command("range", "setup", e.site.Name, "--moved"),
			}
		}
	}
	return nil
}

// regain hands a shard the ranges that it lacks. Without the barriers, its lanes would discard their changes as another shard's.
func (e *Editor) regain(ctx context.Context, shard string) error {
	stale := e.copies[shard].missed(e.latest, shard)
	if stale == nil {
		return nil
	}
	return e.store(ctx, shard, e.latest, func(tx pgx.Tx) error {
		for _, b := range stale.regains {
			if err := WriteBarrier(ctx, tx, b); err != nil {
				return err
			}
		}
		return nil
	})
}

// Depose takes the range from each second owner, and fences it. Its rows of the range stay, since it may have taken writes.
func (s Site) Depose(ctx context.Context) error {
	found, err := s.Stale(ctx)
	for _, stale := range found {
		switch {
		case stale.Claims == "":
		case stale.related:
			slog.Warn(stale.String()+"; fencing it", "next", s.Command("range", "verify", s.Name))
			err = errors.Join(err, s.depose(ctx, stale))
		default:
			err = errors.Join(err, &pg.UserError{
				What: stale.String(), Cause: "or else the file mixes originals with copies",
				Next: "correct the file; or, if these shards are the site, run " + s.Command("range", "setup", s.Name, "--moved"),
			})
		}
	}
	return err
}

func (s Site) depose(ctx context.Context, stale Stale) error {
	return s.Shards[s.Index(stale.Shard)].With(ctx, func(conn *pgx.Conn) error {
		if _, err := conn.Exec(ctx, lockMapSQL); err != nil {
			return fmt.Errorf("lock the shard map on %s: %w", stale.Shard, err)
		}
		// One transaction: a shard with the new map and the old fence would not look stale.
		return pg.WithShortLocks(ctx, conn, "fence "+stale.Shard, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, durableSQL); err != nil {
				return err
			}
			if err := Store(ctx, tx, stale.Shard, stale.deposing()); err != nil {
				return err
			}
			m, err := ReadMap(ctx, tx, s)
			if err != nil {
				return err
			}
			tables, err := m.missingFences(ctx, tx, stale.Shard)
			for _, table := range tables {
				if err := OutlastVacuum(ctx, tx, table); err != nil {
					return err
				}
				if err := m.FenceTables(ctx, tx, m.Placed(table), stale.Shard, table); err != nil {
					return err
				}
			}
			return err
		})
	})
}

// RequireOwner fails unless a rival shard answers, and has no map that takes keys from this one.
func (s Site) RequireOwner(ctx context.Context, shard string, own *Map, rival string) error {
	at := s.Index(rival)
	if at < 0 {
		return nil // the file says that it is gone
	}
	theirs, err := readWitness(ctx, s.Shards[at])
	if err != nil {
		return fmt.Errorf("shard %s claims keys that were moved to %s, which must say who owns them: %w", shard, rival, err)
	}
	if stale := own.missed(theirs.Map, shard); stale != nil && stale.Claims != "" {
		return errors.New(stale.String())
	}
	return nil
}
