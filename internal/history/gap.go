package history

import (
	"context"
	"encoding/json"
	"fmt"
	"time"
)

// Gap is a span of one source shard's life whose changes history does not have one by one.
type Gap struct {
	Source string     `json:"source"`
	Since  *time.Time `json:"since"` // nil if it is not known
	Until  time.Time  `json:"until"`
	Reason string     `json:"reason"`
	Tables []string   `json:"tables"`         // nil for all
	File   string     `json:"file,omitempty"` // of saved rows
	Kept   string     `json:"kept,omitempty"` // the table with the values that DDL destroyed

	// Converted is a table whose values DDL gave another meaning, by its present name.
	Converted string `json:"converted,omitempty"`
}

// Covers reports whether some of what a source shard committed at an instant may lie in the gap.
func (g Gap) Covers(source string, at time.Time) bool {
	return g.Source == source && (at.Equal(g.Until) || at.Before(g.Until) && (g.Since == nil || at.After(*g.Since)))
}

func (r *Recorder) gapStatement(g Gap) Statement {
	g.Source = r.lane.Source
	text, _ := json.Marshal(g) // it has only text, and times that a server gave
	return Statement{`INSERT INTO waybill.history_gap SELECT $1, source, since, until, reason, tables, file, kept, now() + $2::interval,
			to_regclass($3::json ->> 'converted')
		FROM json_populate_record(NULL::waybill.history_gap, $3)`, []string{r.lane.Link, r.lane.keepText(), string(text)}}
}

// AddGap records a gap with the present batch.
func (r *Recorder) AddGap(g Gap) { r.ready = append(r.ready, r.gapStatement(g)) }

// StoreGap records one at once. That must come before the commit of the cursor that passes it.
func (r *Recorder) StoreGap(ctx context.Context, g Gap) error {
	return r.execute(ctx, r.gapStatement(g))
}

// Gaps lists the gaps, newest first.
func (s *Shelf) Gaps(ctx context.Context) ([]Gap, error) {
	if !s.installed {
		return nil, nil
	}
	var gaps []Gap
	err := s.conn.QueryRow(ctx, `SELECT coalesce(json_agg(g ORDER BY until DESC), '[]') FROM (
		SELECT *, (SELECT rel::text FROM pg_class WHERE oid = rel) AS converted FROM waybill.history_gap WHERE link = ANY ($1)) g`, s.links).Scan(&gaps)
	if err != nil {
		return nil, fmt.Errorf("read the history's gaps: %w", err)
	}
	return gaps, nil
}
