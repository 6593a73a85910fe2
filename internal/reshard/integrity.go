package reshard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/reference"
	"waybill/internal/rows"
	"waybill/internal/schema"
	"waybill/internal/sequence"
	"waybill/internal/site"
)

// A move writes in replica mode, where no foreign key is checked. A key within the placement holds all the
// same if it includes the placement's columns, since the copy equals a snapshot. Any other is checked here.

// errOrphan means that the new shard lacks a row of an every-shard table. It may be on its way.
var errOrphan = errors.New("a row would lose the row that it refers to")

// parentTries is how often a move looks for such a row.
const parentTries = 6

// outwardKeys lists a shard's foreign keys from the placement to every-shard tables, and refuses any that a move would tear.
func (m *mover) outwardKeys(ctx context.Context, e end) (outward []site.ForeignKey, err error) {
	own, err := site.ReadMap(ctx, e.conn, m.site)
	if err != nil {
		return nil, err
	}
	keys, err := site.ReadForeignKeys(ctx, e.conn)
	if err != nil {
		return nil, err
	}
	moves := func(table pg.Name) bool { return slices.Contains(own.Named(m.placed.Name).Tables, table) }
	heirs, err := own.Named(m.placed.Name).StrandedHeirs(ctx, e.conn)
	if err != nil {
		return nil, err
	}
	if len(heirs) > 0 {
		return nil, &pg.UserError{What: "cannot move " + m.String(), Cause: heirs[0].What, Next: heirs[0].Fix}
	}
	for _, key := range keys {
		switch obstacle, torn := own.Tears(key); {
		case torn && (moves(key.Table) || moves(key.Parent)):
			return nil, &pg.UserError{What: "cannot move " + m.String(), Cause: obstacle.What, Next: obstacle.Fix}
		case moves(key.Table) && !moves(key.Parent) && key.Valid:
			outward = append(outward, key)
		}
	}
	return outward, nil
}

// requireParents fails if one of a table's rows on the new shard refers to a row that is not there.
func (f *follower) requireParents(ctx context.Context, t *pg.Table, view rows.View) error {
	for _, key := range f.tables.outward {
		if key.On != t.Name && key.On != t.Root {
			continue
		}
		orphans := reconcile.Scope{Table: t.Name, View: view}.Rows().And(rows.Condition(key.Orphaned()))
		var values string
		err := f.to.conn.QueryRow(ctx, "SELECT ROW("+pg.Idents(key.Columns)+")::text FROM "+orphans.SQL()+" LIMIT 1", pg.Once).Scan(&values)
		switch {
		case err == nil:
			return &pg.UserError{
				What:  fmt.Sprintf("cannot move %s to %s", f, f.to.Name),
				Cause: fmt.Sprintf("%s needs row %s of %s there", key, values, key.Parent), Err: errOrphan,
				Next: "add the row, or list the table under reference",
			}
		case !errors.Is(err, pgx.ErrNoRows):
			return fmt.Errorf("check %s on %s: %w", key, f.to.Name, err)
		}
	}
	return nil
}

// requireAllParents is requireParents for the whole copy.
func (f *follower) requireAllParents(ctx context.Context) error {
	return f.withParents(ctx, func() error {
		for _, t := range f.tables.leaves {
			if err := f.requireParents(ctx, t, f.rowsOf(t.Root)); err != nil {
				return err
			}
		}
		return nil
	})
}

// withParents runs work again while it lacks a row that the reference tables, or a link, may yet bring.
func (f *follower) withParents(ctx context.Context, work func() error) error {
	for try := 1; ; try++ {
		err := work()
		if !errors.Is(err, errOrphan) || try == parentTries {
			return err
		}
		if err := f.refreshReference(ctx); err != nil {
			return err
		}
		if err := pg.Sleep(ctx, pg.Backoff(try, 5*time.Millisecond, pg.LockTimeout)); err != nil {
			return err
		}
	}
}

func (f *follower) refreshReference(ctx context.Context) error {
	tables, lacking, err := referenceTables(ctx, f.site, f.to.Endpoint)
	if err := cmp.Or(err, lacking); err != nil {
		return err
	}
	return tables.Refresh(ctx, f.to.Endpoint, f.site.DataDir)
}

// separateIDs comes before a shard first gets rows to add to.
func (m *mover) separateIDs(ctx context.Context) error {
	if fed, err := isFed(ctx, m.site); err != nil || fed {
		return err // the handover that gives the site its writes sees to this
	}
	if err := sequence.RequireChoice(ctx, m.site); err != nil && m.r.Move == nil {
		return fmt.Errorf("cannot move %s: %w", m, err)
	}
	return sequence.Interleave(ctx, m.site)
}

// written tells the tables that a link writes to a site, and not an application.
func written(ctx context.Context, s site.Site) (test func(pg.Name) bool, err error) {
	var copying []state.Row // which may yet bring any table that their patterns cover
	var carried []pg.Name
	err = s.Home().Briefly(ctx, func(conn *pgx.Conn) error {
		links, err := state.ReadRows(ctx, conn)
		for i := 0; i < len(links) && err == nil; i++ {
			var roots []pg.Name
			roots, err = schema.MirroredRoots(ctx, conn, links[i].ID)
			if carried = append(carried, roots...); roots == nil {
				copying = append(copying, links[i])
			}
		}
		return err
	})
	return func(table pg.Name) bool {
		return slices.Contains(carried, table) ||
			slices.ContainsFunc(copying, func(l state.Row) bool { return l.Covers(schema.Leaf{Name: table, Root: table}) })
	}, err
}

// isFed reports that links write all of a site's placed tables.
func isFed(ctx context.Context, s site.Site) (bool, error) {
	byLink, err := written(ctx, s)
	own := func(p site.Placement) bool {
		return slices.ContainsFunc(p.Tables, func(table pg.Name) bool { return !byLink(table) })
	}
	return !slices.ContainsFunc(s.Placements, own), err
}

// referenceTables is those to copy to a shard. It leaves out those that a link writes, which it does on every shard.
// lacking reports that some table is not there, which is no reason to hold up the others.
func referenceTables(ctx context.Context, s site.Site, shard pg.Endpoint) (tables reference.Tables, lacking, err error) {
	if len(s.Reference) == 0 || shard.Name == s.Home().Name {
		return tables, nil, nil
	}
	byLink, err := written(ctx, s)
	if err != nil {
		return tables, nil, err
	}
	var copies []pg.Name
	err = shard.Briefly(ctx, func(conn *pgx.Conn) (err error) {
		copies, err = s.CopiesOn(ctx, conn)
		return err
	})
	absent := slices.DeleteFunc(slices.Clone(s.Reference), func(table pg.Name) bool { return slices.Contains(copies, table) || byLink(table) })
	if len(copies) < len(s.Reference) && len(absent) > 0 {
		lacking = &pg.UserError{
			What: fmt.Sprintf("%s has no reference table %s", shard.Name, absent[0]), Next: "create it there, or correct the site's reference",
		}
	}
	return reference.Tables{Home: s.Home(), Roots: slices.DeleteFunc(copies, byLink)}, lacking, err
}
