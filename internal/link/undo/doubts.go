package undo

import (
	"context"
	"slices"

	"waybill/internal/history"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// A doubt is a conflict of a whole table, which no row shows. It is the user's to judge, so --skip-conflicts writes the rows after all.
func (u *undoing) doubt(t *table, reason string) {
	u.result.conflict(Conflict{Table: t.Root, Reason: reason + "; --skip-conflicts writes them anyway"})
}

// admitDoubts reports what has happened since the transactions, and may have made their old rows wrong.
func (u *undoing) admitDoubts(ctx context.Context) error {
	unseen := len(u.archive.absences()) > 0 || slices.ContainsFunc(u.result.Gaps, func(g history.Gap) bool { return g.Tables == nil })
	for _, t := range u.tables {
		if t.keyless && unseen {
			u.doubt(t, "it has no key, and history has missed a span since, in which its rows may have come back")
		}
	}
	if err := u.admitConversions(ctx); err != nil {
		return err
	}
	if err := u.admitUnshippedConversions(ctx); err != nil {
		return err
	}
	var unstreamed bool
	err := u.shards[0].tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_largeobject_metadata)
		OR EXISTS (SELECT FROM pg_class WHERE (relkind, relpersistence) = ('r', 'u') AND relnamespace IS DISTINCT FROM to_regnamespace('waybill'))`).Scan(&unstreamed)
	if unstreamed {
		u.result.warn("unlogged tables and large objects have no history, so any changes there stay")
	}
	return err
}

// admitConversions finds later DDL that gave a table's rows new values, as USING does.
func (u *undoing) admitConversions(ctx context.Context) error {
	for _, gap := range u.result.Gaps {
		if name, err := pg.ParseName(gap.Converted); err == nil && u.tables[name] != nil {
			u.doubtConverted(u.tables[name])
		}
	}
	later, err := u.archive.search(ctx, history.Filter{Since: u.txns[0].Time, Large: true})
	for piece, tally := range tallies(later) {
		t := u.tables[piece.Shelf.Shape(tally).Name]
		if t != nil && tally.Kept != "" && !tally.Dropped && (tally.Column == "" || t.Column(tally.Column) != nil) {
			u.doubt(t, tally.Loss(t.Name)+" since, and its old rows would not be converted")
		}
	}
	return err
}

// admitUnshippedConversions finds those that the link has yet to follow. A migration runs on every shard, so the homes tell.
func (u *undoing) admitUnshippedConversions(ctx context.Context) error {
	source, target, link := u.shards[0], u.archive.shelves[0], u.archive.row
	if target.Shelf == nil || u.archive.read == nil {
		return nil
	}
	lane, err := state.LaneKey{Link: link.ID, Source: source.lane}.Read(ctx, target.Conn())
	if err != nil {
		return err
	}
	if now, err := schema.Fingerprint(ctx, source.tx); err != nil || now == lane.Fingerprint {
		return err
	}
	catalog, err := schema.Describe(ctx, source.conn, link.Selection())
	if err != nil {
		return err
	}
	converted, err := schema.WouldConvert(ctx, target.Conn(), link.ID, source.lane, catalog)
	for _, t := range u.tables {
		if slices.Contains(converted, t.OID) {
			u.doubtConverted(t)
		}
	}
	return err
}

func (u *undoing) doubtConverted(t *table) {
	u.doubt(t, "table "+t.Name.String()+" was rewritten or converted since, and its old rows would not be converted")
}
