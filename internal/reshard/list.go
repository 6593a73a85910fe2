package reshard

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/site"
)

// Listing is a site's map as range list prints it.
type Listing struct {
	Site       string            `json:"site"`
	Version    int64             `json:"version"`
	Placements []PlacementStatus `json:"placements"`
}

// PlacementStatus is one placement of a Listing.
type PlacementStatus struct {
	Name   string        `json:"name"`
	Key    string        `json:"key"` // such as range (k1 asc, k2 desc)
	Tables []pg.Name     `json:"tables"`
	Ranges []RangeStatus `json:"ranges"`
}

// RangeStatus is one range of a Listing. Its bounds are min, max, a JSON array or a hash.
type RangeStatus struct {
	ID      int64      `json:"id"`
	Start   string     `json:"start"`
	End     string     `json:"end"`
	Shard   string     `json:"shard"`
	Epoch   int64      `json:"epoch"`
	Parents []int64    `json:"parents,omitempty"`
	Move    *site.Move `json:"move,omitempty"`

	// These are estimates, and nil unless the range was measured. Bytes leaves out indexes and dead rows.
	Rows  *int64 `json:"rows"`
	Bytes *int64 `json:"bytes"`
}

// MoveStatus is a move that has begun and not ended, whether or not a process is running it.
type MoveStatus struct {
	Site      string `json:"site"`
	Placement string `json:"placement"`
	Start     string `json:"start"`
	End       string `json:"end"`
	site.Move
}

// List reads a site's map. It writes nothing, and has no placements if no map is stored yet.
func List(ctx context.Context, s site.Site) (Listing, error) {
	m, err := s.Load(ctx)
	if err == nil {
		return describe(s, m), nil
	}
	if errors.Is(err, site.ErrNoMap) {
		err = nil
	}
	return describe(s, &site.Map{}), err
}

func describe(s site.Site, m *site.Map) Listing {
	listing := Listing{Site: s.Name, Version: m.Version(), Placements: []PlacementStatus{}}
	for _, p := range m.Placements() {
		status := PlacementStatus{Name: p.Name, Key: p.Key.String(), Tables: p.Tables}
		for _, r := range p.Ranges {
			status.Ranges = append(status.Ranges, RangeStatus{
				ID: r.ID, Start: p.Key.Format(r.Start), End: p.Key.FormatEnd(r.End),
				Shard: r.Shard, Epoch: r.Epoch, Parents: r.Parents, Move: r.Move,
			})
		}
		listing.Placements = append(listing.Placements, status)
	}
	return listing
}

// Moves lists the site's unfinished moves.
func Moves(ctx context.Context, s site.Site) ([]MoveStatus, error) {
	listing, err := List(ctx, s)
	return listing.Moves(), err
}

// Moves lists the unfinished moves.
func (l Listing) Moves() []MoveStatus {
	var moves []MoveStatus
	for _, p := range l.Placements {
		for _, r := range p.Ranges {
			if r.Move != nil {
				moves = append(moves, MoveStatus{Site: l.Site, Placement: p.Name, Start: r.Start, End: r.End, Move: *r.Move})
			}
		}
	}
	return moves
}

// MoveProgress is how far a moving range's copy has come. It is nil unless some process is running the move.
func MoveProgress(ctx context.Context, s site.Site, p *site.Placed, r site.Range) (figures *progress.Figures, err error) {
	m, err := newMover(s, p, r, r.Move.From, r.Move.To)
	if err != nil {
		return nil, err
	}
	err = m.to.Briefly(ctx, func(conn *pgx.Conn) error {
		report, err := m.owner.job.Status(ctx, conn)
		if report.Alive() {
			figures = report.Progress
		}
		return err
	})
	return figures, err
}
