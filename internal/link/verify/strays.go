package verify

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/link/lane"
	"waybill/internal/link/share"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// These look for rows that are in no lane's share, and so in no other comparison.

// addStrays reports the rows on a target shard that belong on another.
func addStrays(ctx context.Context, layout share.Layout, target reconcile.Side, leaves []schema.Leaf, report *reconcile.Report) error {
	for _, scope := range layout.Strays(leaves, target.Endpoint.Name) {
		if slices.ContainsFunc(report.Objects, func(o pg.Finding) bool { return o.Name == scope.Table.String() }) {
			continue // already reported, and it may lack its key's columns
		}
		strays, err := reconcile.Strays(ctx, target, scope, listedKeys)
		if err != nil {
			return err
		}
		if strays.Differences() > 0 {
			report.Tables = append(report.Tables, strays)
		}
	}
	return nil
}

// addUnshipped reports rows that the source shard holds and does not supply. Only the
// user can say which copy of such a row is right, so they are not among the rows that a repair mends.
func addUnshipped(ctx context.Context, s *source.Shard, side reconcile.Side, ranges *site.Map, leaves []schema.Leaf, report *reconcile.Report) error {
	for _, leaf := range leaves {
		placed := ranges.Placed(leaf.Root)
		if placed == nil {
			continue
		}
		scope := reconcile.Scope{Table: leaf.Name, View: placed.Misplaced(s.Endpoint.Name)}
		strays, err := reconcile.Strays(ctx, side, scope, 1)
		if err != nil && !errors.Is(err, reconcile.ErrRewritten) {
			return err
		}
		if err == nil && strays.Differences() > 0 {
			report.Objects = append(report.Objects, pg.Finding{
				Kind: pg.KindTable, Name: leaf.Name.String(), Shard: s.Endpoint.Name,
				Detail: fmt.Sprintf("%d rows are on the wrong shard of the source; move or delete the rows WHERE %s", strays.Differences(), scope.View.Where()),
			})
		}
	}
	unequal, err := compareWithHome(ctx, s.Endpoint, s.Link.From.Home(), s.Layout.Unsupplied(leaves), s.Link.Reverses)
	report.Objects = append(report.Objects, unequal.findings...)
	return err
}

// A table in no placement is read from the home shard alone. That loses nothing only while the home has all of its
// rows, so each other shard's reader compares its copy with the home's.

// unplacedPatience is how long a row may be on another shard before it is on the home.
const unplacedPatience = time.Second

// unequal is the tables in which a shard differs from its site's home.
type unequal struct {
	findings []pg.Finding
	behind   map[string]bool // those in which a write on the home would explain it
}

// compareWithHome names the tables in which a shard has rows that the home lacks. wereAlike says that a
// link once filled both. Then the shard's copy is in use, and a row that only the home has is a difference too.
func compareWithHome(ctx context.Context, shard, home pg.Endpoint, leaves []schema.Leaf, wereAlike bool) (unequal, error) {
	found := unequal{behind: map[string]bool{}}
	scopes, err := withRows(ctx, shard, leaves)
	if err != nil || len(scopes) == 0 {
		return found, err
	}
	options := reconcile.CompareOptions{RowsOnly: true, MaxKeys: 1, Patience: unplacedPatience}
	report, err := reconcile.CompareUnlinked(ctx, shard, home, scopes, options)
	if err != nil {
		return found, fmt.Errorf("compare the every-shard tables of %s with those of %s: %w", shard.Name, home.Name, err)
	}
	add := func(table, how string) {
		found.findings = append(found.findings, pg.Finding{
			Kind: pg.KindTable, Name: table, Shard: shard.Name,
			Detail: fmt.Sprintf("it is in no placement, so it is read from %s alone, which %s; list it under a placement or reference "+
				"of the source, make it equal on every shard, or leave it out with exclude_tables", home.Name, how),
		})
	}
	for _, t := range report.Tables {
		switch rows := t.Missing + t.Changed; {
		case wereAlike && t.Missing == 0:
			found.behind[t.Table.String()] = true
			add(t.Table.String(), fmt.Sprintf("differs in %d rows", t.Differences()))
		case rows > 0:
			add(t.Table.String(), fmt.Sprintf("lacks %d of its rows", rows))
		}
	}
	for _, o := range report.Objects {
		if o.Kind == pg.KindTable {
			add(o.Name, "lacks the table")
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

// Unsupplied watches a shard's tables that the home supplies. It is safe for concurrent use.
type Unsupplied struct {
	cleared sync.Map // the tables that had nothing left behind, and have not changed since
	written sync.Map // those that the stream has had a change to
}

// Changed says that the stream has a change to one of them.
func (u *Unsupplied) Changed(table change.OID) {
	u.written.Store(table, true)
	u.cleared.Delete(table)
}

// Check compares those that have changed, and puts what it finds in the lanes'
// verdicts. problem is the first finding that is no mere lag behind the home, or the reason that there is none.
func (u *Unsupplied) Check(ctx context.Context, lanes []*lane.Handle) (problem, err error) {
	s, began := lanes[0].Source, time.Now()
	// A table is marked before it is compared, so that a change during the comparison counts.
	leaves := slices.DeleteFunc(s.Layout.Unsupplied(lanes[0].Leaves()), func(leaf schema.Leaf) bool {
		_, cleared := u.cleared.LoadOrStore(leaf.OID, true)
		return cleared
	})
	if len(leaves) == 0 {
		return nil, nil
	}
	found, failure := compareWithHome(ctx, s.Endpoint, s.Link.From.Home(), leaves, s.Link.Reverses)
	var compared schema.Selection
	for _, leaf := range leaves {
		compared.Tables = append(compared.Tables, leaf.Name.SQL())
		at := slices.IndexFunc(found.findings, func(o pg.Finding) bool { return o.Name == leaf.Name.String() })
		if failure != nil || at >= 0 {
			u.cleared.Delete(leaf.OID)
		}
		if _, written := u.written.Load(leaf.OID); problem == nil && at >= 0 && (written || !found.behind[leaf.Name.String()]) {
			problem = errors.New(found.findings[at].String())
		}
	}
	if failure != nil { // the home may be down, which must not stop this shard's rows
		return failure, context.Cause(ctx)
	}
	for _, h := range lanes {
		f := &finding{report: &reconcile.Report{Objects: found.findings}, leaves: leaves, takenAt: began, standing: h.Standing()}
		if err := state.Lasting(f.store(ctx, h, state.VerifyOptions{Only: compared})); err != nil {
			return nil, err
		}
	}
	return problem, nil
}
