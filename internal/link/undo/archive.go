// Package undo reads the history that a link's target keeps, and takes transactions back on its source.
//
// Invariant: a row is written only if it is still as those transactions left it. Whatever
// is left out is named as a conflict or a warning, so a partial undo never passes for a whole one.
package undo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"waybill/internal/change"
	"waybill/internal/history"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/task"
)

// archive is all of a link's history: on its target, and on its source too once it has been reversed.
type archive struct {
	way     state.Direction
	row     state.Row
	read    []state.Peer // the databases that the link has read; nil if a handover has yet to make the link
	shelves []*shelf
	gaps    []history.Gap // of all shelves, newest first
	undone  []undone      // by the target, while it was the writer
}

// shelf is one shard's history.
type shelf struct {
	*history.Shelf // nil if the shard is away
	shard          pg.Endpoint
	site           site.Site
	gaps           []history.Gap
	undone         []undone
	away           error
}

func openArchive(ctx context.Context, spec state.Spec) (*archive, error) {
	a := &archive{way: state.Orient(ctx, spec)}
	links, sites := a.way.Lineage(), []site.Site{a.way.To, a.way.From}
	l, err := state.Find(ctx, a.way.Spec)
	switch {
	case err == nil:
		l.KeepSelection()
		a.row, a.read = l.Row, l.StoredSources()
	case a.way.Last == nil:
		return nil, err
	default:
		a.row = a.way.Last.Retired
	}
	if a.way.Last == nil {
		links, sites = []string{a.row.ID}, sites[:1]
	}
	if a.row.HistoryMS == 0 {
		return nil, &pg.UserError{
			What: "this link keeps no history", Err: ErrNotKept, Cause: "it was never turned on",
			Next: `to keep it from now on, add "history: 7d" to the link in its file, or give sync --history 7d`,
		}
	}
	for _, side := range sites {
		for _, shard := range side.Shards {
			a.shelves = append(a.shelves, &shelf{shard: shard, site: side})
		}
	}
	failures := task.Each(a.shelves, func(_ int, s *shelf) error { return s.open(ctx, links) })
	for i, s := range a.shelves {
		// After a failover the old source may be gone for good, and the history that matters is on the other side.
		if s.away = failures[i]; s.away != nil && (a.way.Last == nil || !pg.Unavailable(s.away)) {
			a.close()
			return nil, fmt.Errorf("%s: %w", s.shard, s.away)
		}
		a.gaps = append(a.gaps, s.gaps...)
		if a.way.Last != nil && i < len(a.way.To.Shards) {
			a.undone = append(a.undone, s.undone...)
		}
	}
	slices.SortStableFunc(a.gaps, func(a, b history.Gap) int { return b.Until.Compare(a.Until) })
	return a, nil
}

// ErrNotKept reports a link that has never kept history, or a transaction that its history lacks.
var ErrNotKept = errors.New("not in the history")

func (s *shelf) open(ctx context.Context, links []string) error {
	conn, err := s.shard.Connect(ctx)
	if err != nil {
		return err
	}
	var opened *history.Shelf
	if s.undone, err = readUndone(ctx, conn); err == nil {
		opened, err = history.OpenShelf(ctx, conn, links)
	}
	if err == nil {
		s.gaps, err = opened.Gaps(ctx)
	}
	if err != nil {
		pg.Close(conn)
		return err
	}
	s.Shelf = opened
	return nil
}

func (a *archive) close() {
	for _, s := range a.present() {
		pg.Close(s.Conn())
	}
}

func (a *archive) present() []*shelf {
	return slices.DeleteFunc(slices.Clone(a.shelves), func(s *shelf) bool { return s.Shelf == nil })
}

func (a *archive) absences() (warnings []string) {
	for _, s := range a.shelves {
		if s.away != nil {
			warnings = append(warnings, fmt.Sprintf("%s cannot be reached, so any history there is left out", s.shard))
		}
	}
	return warnings
}

// transaction is a source transaction, with its piece from each shard that has one.
type transaction struct {
	change.Txn
	*history.Part
	pieces []history.Transaction
}

func idOf(part *history.Part, txn change.Txn) string {
	return part.Source + "/" + strconv.FormatUint(uint64(txn.XID), 10)
}

func (t *transaction) id() string { return idOf(t.Part, t.Txn) }

// longID tells it from another that has its number, as after a restore of the source.
func (t *transaction) longID() string { return fmt.Sprintf("%s@%X", t.id(), uint64(t.LSN)) }

// search lists the transactions that any filter chooses, newest first.
func (a *archive) search(ctx context.Context, filters ...history.Filter) ([]*transaction, error) {
	type identity struct {
		lane string
		lsn  change.LSN
		time int64
	}
	var found []*transaction
	known := map[identity]*transaction{}
	for _, s := range a.present() {
		for _, f := range filters {
			pieces, err := s.Transactions(ctx, f)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", s.shard, err)
			}
			for _, piece := range pieces {
				key := identity{piece.Part.Lane, piece.LSN, piece.Time.UnixMicro()}
				if known[key] == nil {
					known[key] = &transaction{Txn: piece.Txn, Part: piece.Part}
					found = append(found, known[key])
				}
				if t := known[key]; !t.isOn(s) {
					t.pieces = append(t.pieces, piece)
				}
			}
		}
	}
	slices.SortStableFunc(found, func(a, b *transaction) int { return history.NewestFirst(a.Txn, b.Txn) })
	return found, nil
}

func (t *transaction) isOn(s *shelf) bool {
	return slices.ContainsFunc(t.pieces, func(piece history.Transaction) bool { return piece.Shelf == s.Shelf })
}

// named finds transactions by their ids, oldest first.
func (a *archive) named(ctx context.Context, ids []string) ([]*transaction, error) {
	var xids []uint32
	for _, id := range ids {
		number, _, _ := strings.Cut(id[strings.LastIndex(id, "/")+1:], "@")
		xid, err := strconv.ParseUint(number, 10, 32)
		if err != nil {
			return nil, &pg.UserError{What: pg.Literal(id) + " is not a transaction's id", Next: a.way.Command("history") + " lists them"}
		}
		xids = append(xids, uint32(xid))
	}
	found, err := a.search(ctx, history.Filter{XIDs: xids})
	if err != nil {
		return nil, err
	}
	byID, chosen := map[string][]*transaction{}, map[*transaction]bool{}
	for _, t := range found {
		byID[t.id()], byID[t.longID()] = append(byID[t.id()], t), append(byID[t.longID()], t)
	}
	for _, id := range ids {
		switch matches := byID[id]; len(matches) {
		case 0:
			return nil, &pg.UserError{
				What: "the history has no transaction " + pg.Literal(id), Err: ErrNotKept,
				Cause: "it has expired, lies in a gap, or has yet to reach the target", Next: "see " + a.way.Command("history"),
			}
		case 1:
			chosen[matches[0]] = true
		default:
			var options []string
			for _, t := range matches {
				options = append(options, t.longID()+" ("+moment(t.Time)+")")
			}
			return nil, &pg.UserError{What: "the source has given " + id + " to several transactions", Next: "name one of " + strings.Join(options, ", ")}
		}
	}
	found = slices.DeleteFunc(found, func(t *transaction) bool { return !chosen[t] })
	slices.Reverse(found)
	// Within one lane the log's order is exact, even if the source's clock has stepped.
	if !slices.ContainsFunc(found, func(t *transaction) bool { return t.Lane != found[0].Lane }) {
		slices.SortStableFunc(found, func(a, b *transaction) int { return cmp.Compare(a.LSN, b.LSN) })
	}
	return found, nil
}

func moment(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") }

// holes says why the shards that have no piece of a transaction may lack one that they should have.
func (a *archive) holes(ctx context.Context, t *transaction) (reasons []string, err error) {
	holder := a.shelves[slices.IndexFunc(a.shelves, t.isOn)]
	for _, s := range a.shelves {
		if s.site.Name != holder.site.Name || s.Shelf != nil && t.isOn(s) {
			continue
		}
		reason, err := s.mayLack(ctx, t)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", s.shard, err)
		}
		if reason != "" {
			reasons = append(reasons, fmt.Sprintf("any part of %s that belongs on shard %s is not known: %s", t.id(), s.shard.Name, reason))
		}
	}
	return reasons, nil
}

func (s *shelf) mayLack(ctx context.Context, t *transaction) (string, error) {
	if s.away != nil {
		return "the shard cannot be reached", nil
	}
	if time.Since(t.Time) > t.Keep {
		return "it may have expired", nil
	}
	for _, gap := range s.gaps {
		if gap.Tables == nil && gap.Covers(t.Source, t.Time) {
			return "it lies in a gap, from " + gap.Reason, nil
		}
	}
	behind, err := pg.Stored[bool](ctx, s.Conn(), state.TargetTables, fmt.Sprintf(
		"SELECT lsn < '%s' AND (commit_time >= '%s') IS NOT true FROM waybill.cursor WHERE link = %s AND source = %s",
		t.LSN, t.Time.Format(time.RFC3339Nano), pg.Literal(t.Link), pg.Literal(t.Lane)))
	if slices.Contains(behind, true) {
		return "its lane has yet to get that far", nil
	}
	return "", err
}
