package publish

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

// A publication's comment lists the patterns that chose its tables. While a selection still has all of those,
// a published table that matches none of its patterns must have been renamed.

// RenamedError reports published tables that a rename has taken out of a selection's patterns.
type RenamedError struct {
	Patterns []string // that select them again
}

func (e *RenamedError) Error() string {
	return fmt.Sprintf("some of the link's tables are now called %v", e.Patterns)
}

// RequireNames returns a *RenamedError if Tables would. It changes nothing.
func RequireNames(ctx context.Context, q pg.Querier, publication string, sel schema.Selection) error {
	chosenBy, err := readPatterns(ctx, q, publication)
	if err != nil || len(chosenBy) == 0 {
		return err
	}
	tables, err := collectCandidates(q.Query(ctx, allCandidatesSQL, pg.Once, publication))
	if err != nil {
		return err
	}
	return requireNames(sel, tables, chosenBy)
}

func requireNames(s schema.Selection, tables []candidate, chosenBy []string) error {
	if len(chosenBy) == 0 || !s.HasPatterns(chosenBy) {
		return nil
	}
	var patterns []string
	for _, c := range tables {
		if c.own || c.membership == 0 || s.Includes(c.name, c.root) || s.Excludes(c.name, c.root) {
			continue
		}
		name := c.root // which also selects partitions to come
		if slices.ContainsFunc(tables, func(other candidate) bool { return other.root == c.root && other.membership == 0 }) {
			name = c.name
		}
		if !slices.Contains(patterns, name.SQL()) {
			patterns = append(patterns, name.SQL())
		}
	}
	if len(patterns) > 0 {
		return &RenamedError{patterns}
	}
	return nil
}

func readPatterns(ctx context.Context, q pg.Querier, publication string) (patterns []string, err error) {
	var comment string
	err = q.QueryRow(ctx, "SELECT coalesce((SELECT obj_description(oid, 'pg_publication') FROM pg_publication WHERE pubname = $1), '')", pg.Once,
		publication).Scan(&comment)
	_ = json.Unmarshal([]byte(comment), &patterns) // anybody else's comment lists none
	return patterns, err
}

func (p publisher) writePatterns(ctx context.Context, patterns []string) error {
	comment, err := json.Marshal(patterns)
	if err == nil {
		_, err = p.conn.Exec(ctx, "COMMENT ON PUBLICATION "+pg.Ident(p.name)+" IS "+pg.Literal(string(comment)))
	}
	return err
}
