package undo

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"waybill/internal/change"
	"waybill/internal/history"
	"waybill/internal/link/state"
	"waybill/internal/pg"
)

// Query chooses from the history. Its zero value chooses everything.
type Query struct {
	Table        pg.Name
	Key          history.Key
	Since, Until time.Time
	OnlyLarge    bool
	Limit        int // so many of the newest, and as many of the large ones
}

// Listing is the answer to a Query, newest first.
type Listing struct {
	Transactions []Transaction `json:"transactions"`
	Versions     []Version     `json:"versions,omitzero"` // if the query has a key
	More         bool          `json:"more"`              // the limit has left older ones out
	Gaps         []history.Gap `json:"gaps"`
	Warnings     []string      `json:"warnings,omitempty"`
}

// Transaction is what one source transaction did.
type Transaction struct {
	ID      string    `json:"id"`
	Time    time.Time `json:"time"`
	Large   bool      `json:"large"`   // it deleted or updated many rows, or destroyed a table's values
	Partial bool      `json:"partial"` // history lacks the rows of some of its changes
	Tables  []Effect  `json:"tables"`
}

// Effect is what a transaction did to one table. Partitions count as their parent, unless DDL destroyed their values.
type Effect struct {
	Table     pg.Name `json:"table"`
	Inserted  int64   `json:"inserted"`
	Updated   int64   `json:"updated"`
	Deleted   int64   `json:"deleted"` // with the rows that were truncated or dropped
	Truncated bool    `json:"truncated"`
	Kept      *string `json:"kept"` // the table with the rows of one that was dropped

	Missed    int64  `json:"missed,omitempty"`     // changes whose rows history lacks
	OldValues string `json:"old_values,omitempty"` // the table with the values of a column that was dropped or rewritten
	Column    string `json:"column,omitempty"`     // that column, unless it has them all
	Shard     string `json:"shard,omitempty"`      // that has Kept or OldValues
}

// Version is one change to a row. Values are text. An insert has no Before, and a delete no After.
type Version struct {
	ID     string             `json:"id"`
	Time   time.Time          `json:"time"`
	Table  pg.Name            `json:"table"`
	Before map[string]*string `json:"before"`
	After  map[string]*string `json:"after"`

	Columns []string `json:"-"` // in the table's order
}

// Large lists a link's large transactions since an instant, newest first. A link that keeps no history has none.
func Large(ctx context.Context, spec state.Spec, since time.Time, limit int) ([]Transaction, error) {
	listing, err := List(ctx, spec, Query{Since: since, OnlyLarge: true, Limit: limit})
	if errors.Is(err, ErrNotKept) {
		return nil, nil
	}
	return listing.Transactions, err
}

// List answers a query. It changes nothing, and does not need the source unless the link has been reversed.
func List(ctx context.Context, spec state.Spec, q Query) (Listing, error) {
	listing := Listing{Transactions: []Transaction{}, Gaps: []history.Gap{}}
	a, err := openArchive(ctx, spec)
	if err != nil {
		return listing, err
	}
	defer a.close()
	listing.Warnings = a.absences()
	if q.Table != (pg.Name{}) && !slices.ContainsFunc(a.present(), func(s *shelf) bool { return s.Has(q.Table) }) {
		listing.Warnings = append(listing.Warnings, "the history mentions no table "+q.Table.String())
	}
	filter := history.Filter{Table: q.Table, Since: q.Since, Until: q.Until, Large: q.OnlyLarge}
	if q.Limit > 0 {
		filter.Limit = q.Limit + 1 // to tell whether there are more
	}
	var found []*transaction
	if q.Key != nil {
		found, err = listing.findVersions(ctx, a, filter, q)
	} else {
		found, err = listing.findTransactions(ctx, a, filter, q.Limit)
	}
	for _, t := range found {
		listing.Transactions = append(listing.Transactions, a.describe(t))
	}
	for _, gap := range a.gaps {
		if !gap.Until.Before(q.Since) && (q.Until.IsZero() || gap.Since == nil || !gap.Since.After(q.Until)) {
			listing.Gaps = append(listing.Gaps, gap)
		}
	}
	return listing, err
}

func (l *Listing) findTransactions(ctx context.Context, a *archive, filter history.Filter, limit int) ([]*transaction, error) {
	found, err := a.search(ctx, filter)
	if l.More = limit > 0 && len(found) > limit; l.More {
		found = found[:limit]
	}
	if err == nil && l.More && !filter.Large { // or a busy hour would hide the deletion before it
		filter.Large, filter.Until = true, found[limit-1].Time.Add(-time.Microsecond)
		var large []*transaction
		large, err = a.search(ctx, filter)
		found = append(found, large[:min(limit, len(large))]...)
	}
	if err != nil || len(a.way.To.Shards)+len(a.way.From.Shards) == 2 {
		return found, err
	}
	// Other shards may have pieces that the filter did not choose.
	wanted := map[uint32][]string{}
	for _, t := range found {
		wanted[t.XID] = append(wanted[t.XID], t.id())
	}
	return a.whole(ctx, wanted)
}

// whole finds all pieces of some transactions, given as the ids that have each number.
func (a *archive) whole(ctx context.Context, wanted map[uint32][]string) ([]*transaction, error) {
	if len(wanted) == 0 {
		return nil, nil
	}
	found, err := a.search(ctx, history.Filter{XIDs: slices.Collect(maps.Keys(wanted))})
	return slices.DeleteFunc(found, func(t *transaction) bool { return !slices.Contains(wanted[t.XID], t.id()) }), err
}

func (l *Listing) findVersions(ctx context.Context, a *archive, filter history.Filter, q Query) ([]*transaction, error) {
	var versions []history.Version
	var known, fits bool
	for _, s := range a.present() {
		more, hasKey, err := s.Versions(ctx, filter, q.Key)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", s.shard, err)
		}
		versions, known, fits = append(versions, more...), known || s.Has(q.Table), fits || hasKey
	}
	if known && !fits {
		return nil, &pg.UserError{
			What: "no table that was asked for has a key of just the columns in --key",
			Next: `give each column of the primary key, as in --key '{"id": 7}'; a keyless table can be searched only by --table and time`,
		}
	}
	slices.SortStableFunc(versions, func(a, b history.Version) int { return history.NewestFirst(a.Txn, b.Txn) })
	if l.More = q.Limit > 0 && len(versions) > q.Limit; l.More {
		versions = versions[:q.Limit]
	}
	l.Versions = []Version{}
	wanted := map[uint32][]string{}
	for _, v := range versions {
		id, columns := idOf(v.Part, v.Txn), v.Shape.Columns
		wanted[v.Txn.XID] = append(wanted[v.Txn.XID], id)
		l.Versions = append(l.Versions, Version{id, v.Txn.Time, v.Shape.Root, byName(columns, v.Before), byName(columns, v.After), columns})
	}
	return a.whole(ctx, wanted)
}

func byName(columns []string, row []change.Value) map[string]*string {
	if row == nil {
		return nil
	}
	values := map[string]*string{}
	for i, v := range row {
		if values[columns[i]] = nil; v.Kind == change.Text {
			values[columns[i]] = new(string(v.Data))
		}
	}
	return values
}

func (a *archive) describe(t *transaction) Transaction {
	out := Transaction{ID: t.id(), Time: t.Time}
	var all []history.Tally
	places := map[pg.Name]int{}
	for _, piece := range t.pieces {
		all = append(all, piece.Tallies...)
		for _, tally := range piece.Tallies {
			shape := piece.Shelf.Shape(tally)
			out.Partial = out.Partial || tally.Missed > 0
			if tally.Kept != "" {
				out.Tables = append(out.Tables, a.loss(piece, tally))
				continue
			}
			if _, listed := places[shape.Root]; !listed {
				places[shape.Root] = len(out.Tables)
				out.Tables = append(out.Tables, Effect{Table: shape.Root})
			}
			out.Tables[places[shape.Root]].add(tally)
		}
	}
	out.Large = history.Large(all)
	return out
}

func (e *Effect) add(t history.Tally) {
	e.Inserted += t.Inserted
	e.Updated += t.Updated
	e.Deleted += t.Deleted
	e.Missed += t.Missed
	e.Truncated = e.Truncated || t.Truncated
}

func (a *archive) loss(piece history.Transaction, tally history.Tally) Effect {
	holder := a.shelves[slices.IndexFunc(a.shelves, func(s *shelf) bool { return s.Shelf == piece.Shelf })]
	e := Effect{Table: piece.Shelf.Shape(tally).Name, Column: tally.Column, Shard: holder.shard.Name}
	e.add(tally)
	if tally.Dropped {
		e.Kept = new(tally.KeptIn())
	} else {
		e.OldValues = tally.KeptIn()
	}
	return e
}
