package undo

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// spareReferenceRows keeps the rows of reference tables that other shards refer to. The undo
// writes them only on the home, whose foreign keys know nothing of the copies.
func (u *undoing) spareReferenceRows(ctx context.Context) error {
	home, reference := u.shards[0], u.archive.way.From.Reference
	for before := int64(-1); before != u.result.ConflictCount; {
		before = u.result.ConflictCount
		for _, st := range home.ordered {
			if !st.takes() || !slices.Contains(reference, st.Root) {
				continue
			}
			for _, s := range u.shards[1:] {
				if err := s.spareReferred(ctx, u.result, st, reference); err != nil {
					return fmt.Errorf("look on %s for rows that refer to %s: %w", s.Endpoint, st.Root, err)
				}
			}
		}
		if before != u.result.ConflictCount {
			if err := home.enforce(ctx, u.result); err != nil {
				return err
			}
		}
	}
	return nil
}

// spareReferred rejects the lines of one of the home's stages that take a key away from the shard's rows.
func (s *shard) spareReferred(ctx context.Context, r *Result, st *stage, reference []pg.Name) error {
	here, err := pg.LoadTables(ctx, s.tx, append(slices.Clone(reference), st.Name)...)
	if err != nil || here[st.Name] == nil {
		return err
	}
	parent := here[st.Name].OID
	keys, err := about[foreignKey](ctx, s, foreignSQL, []change.OID{parent})
	if err != nil {
		return err
	}
	for _, k := range keys {
		copied := func(name pg.Name) bool { return here[name] != nil && slices.Contains(k.Child.Leaves, here[name].OID) }
		if !slices.Contains(k.Parent.Leaves, parent) || slices.ContainsFunc(reference, copied) { // the home has checked those
			continue
		}
		lost, err := st.lostKeys(ctx, k.Parent)
		if err != nil {
			return err
		}
		lines, err := s.referred(ctx, k, lost)
		if err != nil {
			return err
		}
		reason := fmt.Sprintf("a row of %s on shard %s refers to it now, by %s", k.Child.Name, s.Name, k.Name)
		if _, err := st.reject(ctx, r, "n = ANY ("+pg.Literal(lines)+")", reason); err != nil {
			return err
		}
	}
	return nil
}

// lostKeys is a JSON object with the text of each key that the stage takes and does not put back, by line.
func (st *stage) lostKeys(ctx context.Context, end keyEnd) (lost string, err error) {
	var texts []string
	for _, c := range end.Columns {
		texts = append(texts, asText("t."+pg.Ident(c.Name)))
	}
	var replaced []string
	if own := []*stage{st}; end.foreseeable(own) {
		_, replaced = end.afterwards(own, sameText(end.staged(st, "s.a")))
	}
	err = st.shard.tx.QueryRow(ctx, fmt.Sprintf("SELECT coalesce(json_object_agg(s.n, ARRAY[%s]), '{}')::text FROM %s s JOIN ONLY %s t ON t.ctid = s.place WHERE %s",
		strings.Join(texts, ", "), st.name, st.Name.SQL(), none(replaced)), pg.Once).Scan(&lost)
	return lost, err
}

// referred is an array of the lines whose lost keys the shard's rows would still refer to.
func (s *shard) referred(ctx context.Context, k foreignKey, lost string) (lines string, err error) {
	var key []string
	for i, c := range k.Parent.Columns {
		key = append(key, fmt.Sprintf("(lost.value ->> %d)::%s", i, c.Base))
	}
	children := s.stagesOf(k.Child.Leaves...)
	if !k.Child.foreseeable(children) {
		children = nil
	}
	actual, staged := k.Child.afterwards(children, func(child []string) string { return k.matches(key, child) })
	var selects []string
	for _, test := range append(staged, actual) {
		selects = append(selects, "SELECT lost.key FROM lost WHERE "+test)
	}
	err = s.tx.QueryRow(ctx, "WITH lost AS (SELECT * FROM json_each($1::text::json)) SELECT ARRAY("+strings.Join(selects, " UNION ")+")::text",
		pg.Once, lost).Scan(&lines)
	return lines, err
}
