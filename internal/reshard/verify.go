package reshard

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/sequence"
	"waybill/internal/site"
)

// referencePatience is how long a row may be on the home before a node has copied it.
const referencePatience = 6 * time.Second

// Verify compares a prepared site's shards with one another. An error means that there is no verdict.
func Verify(ctx context.Context, s site.Site) (*reconcile.Report, error) {
	v := &verification{site: s}
	var err error
	if v.fed, err = isFed(ctx, s); err != nil {
		return nil, err
	}
	if v.ranges, err = s.Load(ctx); err != nil {
		return nil, err
	}
	for _, step := range []func(context.Context) error{v.owners, v.shards, v.misplaced, v.sequences} {
		if err := step(ctx); err != nil {
			return nil, err
		}
	}
	v.Objects, v.Remarks = pg.SortFindings(s.Ignore.Without(v.Objects)), pg.SortFindings(s.Ignore.Without(v.Remarks))
	return &v.Report, nil
}

type verification struct {
	reconcile.Report
	site   site.Site
	ranges *site.Map
	fed    bool // a link writes it, so it needs no fences and gives out no ids
}

func (v *verification) add(kind pg.Kind, name, shard, detail, fix string) {
	v.Objects = append(v.Objects, pg.Finding{Kind: kind, Name: name, Shard: shard, Detail: detail, Fix: fix})
}

func (v *verification) setup(flags ...string) string {
	return v.site.Command(append([]string{"range", "setup", v.site.Name}, flags...)...)
}

func (v *verification) owners(ctx context.Context) error {
	found, err := v.site.Stale(ctx)
	for _, stale := range found {
		v.add(pg.KindMap, v.site.Name, stale.Shard, stale.String(), v.setup("--moved"))
	}
	return err
}

func (v *verification) shards(ctx context.Context) error {
	return v.site.Home().With(ctx, func(home *pgx.Conn) error {
		for _, shard := range v.site.Shards {
			if err := shard.With(ctx, func(conn *pgx.Conn) error { return v.shard(ctx, shard, conn, home) }); err != nil {
				return fmt.Errorf("verify shard %s: %w", shard.Name, err)
			}
		}
		return nil
	})
}

func (v *verification) shard(ctx context.Context, shard pg.Endpoint, conn, home *pgx.Conn) error {
	tables, err := pg.UserTables(ctx, conn)
	if err != nil || len(tables) == 0 && !ownsRange(v.ranges, shard.Name) {
		return err // the first move to it sets it up
	}
	if err := v.copyOfMap(ctx, shard, conn); err != nil {
		return err
	}
	if shard.Name == v.site.Home().Name {
		for _, name := range v.site.Reference {
			if !slices.ContainsFunc(tables, func(t *pg.Table) bool { return t.Name == name }) {
				v.add(pg.KindTable, name.String(), shard.Name, "is missing, and the file lists it under reference", "")
			}
		}
		return nil
	}
	if err := v.definitions(ctx, shard, conn, home); err != nil {
		return err
	}
	return v.everyShardRows(ctx, shard, home)
}

// copyOfMap also looks at what depends on it: the shard's fences, and its foreign keys.
func (v *verification) copyOfMap(ctx context.Context, shard pg.Endpoint, conn *pgx.Conn) error {
	own, err := site.ReadMap(ctx, conn, v.site)
	if errors.Is(err, site.ErrNoMap) {
		if ownsRange(v.ranges, shard.Name) {
			v.add(pg.KindMap, v.site.Name, shard.Name, "is missing", v.setup())
		}
		return nil
	}
	if err != nil {
		return err
	}
	moving := len(describe(v.site, v.ranges).Moves()) > 0
	if own.Version() < v.ranges.Version() && !moving || own.Contradicts(v.ranges) {
		detail := fmt.Sprintf("its version %d is not the site's version %d", own.Version(), v.ranges.Version())
		v.add(pg.KindMap, v.site.Name, shard.Name, detail, v.setup())
	}
	open, err := v.site.Unfenced(ctx, conn, shard.Name)
	if err != nil {
		return err
	}
	for _, table := range open {
		if !v.fed && !moving {
			v.add(pg.KindTable, table.String(), shard.Name, "is not fenced as the map says", v.setup())
		}
	}
	return v.foreignKeys(ctx, shard, conn, own)
}

// foreignKeys checks those that no one shard can uphold.
func (v *verification) foreignKeys(ctx context.Context, shard pg.Endpoint, conn *pgx.Conn, own *site.Map) error {
	keys, err := site.ReadForeignKeys(ctx, conn)
	if err != nil {
		return err
	}
	for _, key := range keys {
		child, owned := own.Placed(key.Table), "true"
		if child != nil {
			owned = child.Predicate(shard.Name)
		}
		_, torn := own.Tears(key)
		if outward := child != nil && own.Placed(key.Parent) == nil; !key.Valid || !torn && !outward {
			continue
		}
		var orphans int64
		sql := fmt.Sprintf("SELECT count(*) FROM %s t WHERE %s AND %s", key.On.SQL(), owned, key.Orphaned())
		err := pg.WithShortLocks(ctx, conn, "check "+key.String(), func(tx pgx.Tx) error {
			if err := pg.Prime(ctx, tx, key.On, key.References); err != nil {
				return err
			}
			return tx.QueryRow(ctx, sql, pg.Once).Scan(&orphans)
		})
		if err != nil {
			return fmt.Errorf("check %s: %w", key, err)
		}
		if orphans > 0 {
			detail := fmt.Sprintf("%d rows refer to rows of %s that are not on this shard", orphans, key.References)
			v.add(pg.KindConstraint, pg.Qualified(key.On.String(), key.Name), shard.Name, detail, "")
		}
	}
	return nil
}

// ownToEach is what a shard may well have for itself. Anything else that only one has is a migration that the others missed.
var ownToEach = []pg.Kind{pg.KindPublication, pg.KindSubscription, pg.KindSlot, pg.KindSetting, pg.KindDatabase, pg.KindTablespace}

func (v *verification) definitions(ctx context.Context, shard pg.Endpoint, conn, home *pgx.Conn) error {
	c := schema.Comparison{Source: v.site.Home(), Target: shard, Selection: schema.Selection{Ignore: v.site.Ignore}, Sharded: true}
	found, err := c.CompareNow(ctx, home, conn)
	v.Objects = append(v.Objects, found.Differences...)
	for _, f := range found.Remarks {
		if slices.Contains(ownToEach, f.Kind) {
			v.Remarks = append(v.Remarks, f)
		} else {
			v.Objects = append(v.Objects, f)
		}
	}
	return err
}

func (v *verification) everyShardRows(ctx context.Context, shard pg.Endpoint, home *pgx.Conn) error {
	catalog, err := schema.Describe(ctx, home, schema.Selection{Ignore: v.site.Ignore})
	if err != nil {
		return err
	}
	var scopes []reconcile.Scope
	for _, leaf := range catalog.Leaves() {
		// A node does not copy to a shard that owns nothing.
		if v.ranges.Placed(leaf.Root) == nil && ownsRange(v.ranges, shard.Name) {
			scopes = append(scopes, reconcile.Scope{Table: leaf.Name})
		}
	}
	if len(scopes) == 0 {
		return nil
	}
	options := reconcile.CompareOptions{RowsOnly: true, Patience: referencePatience}
	report, err := reconcile.CompareUnlinked(ctx, v.site.Home(), shard, scopes, options)
	if err != nil {
		return err
	}
	report.Objects = nil // which the definitions have
	tables := max(v.TablesCompared, report.TablesCompared)
	v.Merge(report)
	v.TablesCompared = tables
	return nil
}

func (v *verification) misplaced(ctx context.Context) error {
	found, err := v.site.Misplaced(ctx, v.ranges)
	for _, o := range found {
		v.add(pg.KindTable, o.Table.String(), o.Shard, o.What+"; "+o.Fix, "")
	}
	return err
}

func (v *verification) sequences(ctx context.Context) error {
	if v.fed {
		return nil
	}
	found, err := sequence.Overlaps(ctx, v.site)
	v.Objects = append(v.Objects, found...)
	return err
}
