package source

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/publish"
	"waybill/internal/rows"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// publication is the outcome of publishing, which holds for as long as the catalogs are as they were before it.
type publication struct {
	publish.Result
	before catalogs
}

// catalogs tells one state of a source's catalogs from another.
type catalogs struct {
	fingerprint string
	hasOutbox   bool // the fingerprint leaves out Waybill's own tables
}

func readCatalogs(ctx context.Context, q pg.Querier) (c catalogs, err error) {
	sql := "SELECT (" + schema.FingerprintSQL + "), to_regclass(" + pg.Literal(pg.OutboxTable.SQL()) + ") IS NOT NULL"
	if err := q.QueryRow(ctx, sql, pg.Once).Scan(&c.fingerprint, &c.hasOutbox); err != nil {
		return c, fmt.Errorf("fingerprint the schema: %w", err)
	}
	return c, nil
}

// Publish adds new tables to the publication, and describes it.
func (s *Shard) Publish(ctx context.Context, conn *pgx.Conn) (publish.Result, error) {
	published, _, err := s.publishIfChanged(ctx, conn)
	return published.Result, err
}

// Look is Publish that also returns the fingerprint of the schema afterwards.
func (s *Shard) Look(ctx context.Context, conn *pgx.Conn) (_ publish.Result, fingerprint string, err error) {
	published, anew, err := s.publishIfChanged(ctx, conn)
	if err != nil || !anew {
		return published.Result, published.before.fingerprint, err
	}
	fingerprint, err = schema.Fingerprint(ctx, conn)
	return published.Result, fingerprint, err
}

func (s *Shard) publishIfChanged(ctx context.Context, conn *pgx.Conn) (_ publication, anew bool, err error) {
	s.publishing.Lock()
	defer s.publishing.Unlock()
	now, err := readCatalogs(ctx, conn)
	// A role's new membership can make a polled table publishable, and is in no fingerprint.
	if err != nil || now == s.published.before && len(s.published.Polled) == 0 {
		return s.published, false, err
	}
	published, err := s.publish(ctx, conn)
	if err == nil {
		s.published = publication{published, now}
	}
	return s.published, true, err
}

func (s *Shard) publish(ctx context.Context, conn *pgx.Conn) (publish.Result, error) {
	if err := s.followParts(ctx, conn); err != nil {
		return publish.Result{}, err
	}
	own := []pg.Name{state.HeartbeatTable, pg.MarkerTable}
	if len(s.Link.From.Placements) > 0 {
		own = append(own, site.BarrierTable)
	}
	if s.Link.CarriesTopics(s.Link.Row) {
		own = append(own, pg.OutboxTable)
	}
	published, err := publish.Tables(ctx, conn, s.Link.Publication(), s.Link.Selection(), own)
	if renamed, ok := errors.AsType[*publish.RenamedError](err); ok {
		return published, s.followRenamed(ctx, renamed)
	}
	switch {
	case err != nil:
		return published, err
	case published.Created && s.Beats != nil:
		return published, capture.ErrPublicationGone
	case !published.Binary:
		s.Memory.TextOnly.Store(true)
	}
	return published, nil
}

// followRenamed keeps tables in the link whose new names match none of its patterns. The next session selects them.
func (s *Shard) followRenamed(ctx context.Context, renamed *publish.RenamedError) error {
	s.Log.Info("following tables to their new names", "tables", renamed.Patterns)
	next := s.Link.Row
	next.Followed = renamed.Patterns
	failures := state.Glance(ctx, s.Link.To.Shards, func(ctx context.Context, _ int, conn *pgx.Conn) error { return next.Store(ctx, conn) })
	if !slices.Contains(failures, nil) { // one shard is enough, since each lane stores the link again
		return errors.Join(failures...)
	}
	return s.StartOver()
}

// followParts has the rules remember a new partition before any of its rows are carried. The next session recalls it.
func (s *Shard) followParts(ctx context.Context, conn *pgx.Conn) error {
	rules, err := s.Layout.CurrentRules(ctx, conn)
	if err != nil {
		return err
	}
	differs := func(r rows.Rule) bool { return !slices.Equal(r.Parts, s.Link.Ruled.For(r.Schema, r.Table).Parts) }
	if !slices.ContainsFunc(rules, differs) {
		return nil
	}
	if err := state.StoreParts(ctx, conn, s.Link.ID, rules); err != nil {
		return err
	}
	return s.StartOver()
}
