package link

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// A table in no placement is read from the home shard alone. That loses nothing only while the home has all of its
// rows, so each other shard's reader compares its copy with the home's.

// unplacedPatience is how long a row may be on another shard before it is on the home.
const unplacedPatience = time.Second

// unsupplied keeps the tables that this shard holds and the home supplies.
func (p placing) unsupplied(leaves []schema.Leaf) []schema.Leaf {
	return slices.DeleteFunc(slices.Clone(leaves), func(leaf schema.Leaf) bool {
		_, supplied := p.supplied(leaf)
		return supplied
	})
}

// homeLacks names the tables in which a shard has rows that its site's home lacks.
func homeLacks(ctx context.Context, shard, home pg.Endpoint, leaves []schema.Leaf) ([]reconcile.ObjectDifference, error) {
	scopes, err := withRows(ctx, shard, leaves)
	if err != nil || len(scopes) == 0 {
		return nil, err
	}
	options := reconcile.CompareOptions{RowsOnly: true, MaxKeys: 1, Patience: unplacedPatience}
	report, err := reconcile.CompareUnlinked(ctx, shard, home, scopes, options)
	if err != nil {
		return nil, fmt.Errorf("compare the every-shard tables of %s with those of %s: %w", shard.Name, home.Name, err)
	}
	var found []reconcile.ObjectDifference
	add := func(table pg.Name, rows string) {
		found = append(found, reconcile.ObjectDifference{
			Kind: reconcile.KindTable, Name: table, Shard: shard.Name,
			Detail: fmt.Sprintf("it is in no placement, so it is read from %s alone, which lacks %s; list it under a placement "+
				"of the source, make it equal on every shard, or leave it out with exclude_tables", home.Name, rows),
		})
	}
	for _, t := range report.Tables {
		if rows := t.Missing + t.Changed; rows > 0 {
			add(t.Table, fmt.Sprintf("%d of its rows", rows))
		}
	}
	for _, o := range report.Objects {
		if o.Kind == reconcile.KindTable {
			add(o.Name, "the table")
		}
	}
	return found, nil
}

func withRows(ctx context.Context, shard pg.Endpoint, leaves []schema.Leaf) (scopes []reconcile.Scope, err error) {
	if len(leaves) == 0 {
		return nil, nil
	}
	err = shard.Briefly(ctx, func(conn *pgx.Conn) error {
		for _, leaf := range leaves {
			tag, err := conn.Exec(ctx, "SELECT FROM ONLY "+leaf.Name.SQL()+" LIMIT 1")
			if err != nil && !pg.Missing(err) {
				return fmt.Errorf("read %s on %s: %w", leaf.Name, shard.Name, err)
			}
			if tag.RowsAffected() > 0 {
				scopes = append(scopes, reconcile.Scope{Table: leaf.Name})
			}
		}
		return nil
	})
	return scopes, err
}

// cleared is the unsupplied tables in which a feed has found nothing left behind, and has seen no change since.
type cleared struct{ sync.Map }

func (c *cleared) doubt(table change.OID) { c.Delete(table) }

// claim marks a table before it is compared, so that a change during the comparison counts. It reports one in doubt.
func (c *cleared) claim(table change.OID) bool {
	_, was := c.LoadOrStore(table, true)
	return !was
}

// checkUnsupplied compares the unsupplied tables that are in doubt, and puts what it finds in the lanes' verdicts.
// It returns the first finding, or "".
func (u *upkeep) checkUnsupplied(ctx context.Context, lanes []*lane, thorough bool) (problem string, err error) {
	if u.home || len(lanes) == 0 || !thorough && time.Now().Before(u.nextUnsupplied) {
		return "", nil
	}
	began := time.Now()
	leaves := slices.DeleteFunc(u.unsupplied(lanes[0].mirror.Leaves()), func(leaf schema.Leaf) bool { return !u.router.cleared.claim(leaf.OID) })
	if len(leaves) == 0 {
		return "", nil
	}
	found, failure := homeLacks(ctx, u.source, u.link.From.Home(), leaves)
	u.nextUnsupplied = time.Now().Add(upkeepShare * time.Since(began))
	var compared schema.Selection
	for _, leaf := range leaves {
		compared.Tables = append(compared.Tables, leaf.Name.SQL())
		if failure != nil || slices.ContainsFunc(found, func(o reconcile.ObjectDifference) bool { return o.Name == leaf.Name }) {
			u.router.cleared.doubt(leaf.OID)
		}
	}
	if failure != nil { // the home may be down, which must not stop this shard's rows
		return failure.Error(), context.Cause(ctx)
	}
	for _, l := range lanes {
		f := &finding{leaves: leaves, takenAt: began, standing: *l.shared.Load()}
		err := l.storeVerdict(ctx, f, &reconcile.Report{Objects: found}, VerifyOptions{Only: compared})
		if err != nil && !pg.Unavailable(err) && !passing(err) {
			return "", err
		}
	}
	if len(found) > 0 {
		return found[0].String(), nil
	}
	return "", nil
}
