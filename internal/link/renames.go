package link

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/schema"
)

// followRenamed keeps tables in the link whose new names match none of its patterns. The next session selects them.
func (s *session) followRenamed(ctx context.Context, renamed *schema.RenamedError) error {
	s.log.Info("following tables to their new names", "tables", renamed.Patterns)
	next := &link{stored: s.link.stored}
	next.Followed = renamed.Patterns // which store adds to those that it has
	failures := glance(ctx, s.link.To.Shards, func(ctx context.Context, _ int, conn *pgx.Conn) error { return next.store(ctx, conn) })
	if !slices.Contains(failures, nil) { // one shard is enough, since each lane stores the link again
		return errors.Join(failures...)
	}
	s.restart(errRestart)
	return errRestart
}

// includeRenamed does the same for a command that applies nothing, and so stores nothing.
func (l *link) includeRenamed(ctx context.Context, source *pgx.Conn) error {
	err := schema.RequireNames(ctx, source, l.publication(), l.selection())
	if renamed, ok := errors.AsType[*schema.RenamedError](err); ok {
		l.Followed = slices.Concat(l.Followed, renamed.Patterns)
		return nil
	}
	return err
}
