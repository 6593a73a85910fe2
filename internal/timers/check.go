package timers

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// Check lists what would stop the set-up of a topic. It changes nothing.
func Check(ctx context.Context, spec Spec) []error {
	if err := spec.Validate(); err != nil {
		return []error{err}
	}
	return spec.withDefaults().AtWriter(ctx).obstacles(ctx)
}

func (s Spec) obstacles(ctx context.Context) (found []error) {
	for _, shard := range s.Site.Shards {
		var results []error
		unreached := shard.Briefly(ctx, func(conn *pgx.Conn) error {
			results = append(results, spareSubscribers(ctx, conn, s), checkServer(ctx, conn, shard), checkSenders(ctx, conn, s.Senders))
			if _, err := findOutbox(ctx, conn, s.Name); errors.Is(err, ErrNotSetUp) {
				results = append(results, pg.RequireCreate(ctx, conn), checkSlotRights(ctx, conn))
			}
			return nil
		})
		for _, err := range append(results, unreached) {
			if err != nil {
				found = append(found, fmt.Errorf("set up topic %s on %s: %w", s.Name, shard.Name, err))
			}
		}
	}
	return found
}

func checkSenders(ctx context.Context, conn *pgx.Conn, senders []string) error {
	_, unknown, err := findSenders(ctx, conn, senders)
	if err != nil || len(unknown) == 0 {
		return err
	}
	return &pg.UserError{What: "there is no role " + pg.Ident(unknown[0]), Next: "create it, or take it out of the topic's senders"}
}

// checkSlotRights asks the server, since managed services grant the right in ways of their own.
func checkSlotRights(ctx context.Context, conn *pgx.Conn) error {
	_, err := conn.Exec(ctx, `SELECT pg_replication_slot_advance('waybill_no_such_slot', '0/0')
		FROM pg_roles WHERE rolname = current_user AND NOT (rolsuper OR rolreplication)`)
	if pg.Code(err) != pg.InsufficientPrivilege {
		return nil // it has no such slot
	}
	role := pg.Ident(conn.Config().User)
	return &pg.UserError{What: "role " + role + " lacks the REPLICATION privilege", Next: "run ALTER ROLE " + role + " REPLICATION"}
}
