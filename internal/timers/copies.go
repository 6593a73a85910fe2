package timers

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/trust"
)

// A copy of the home database lists its original's ledgers, and may well be given the same store. Nothing tells it
// from a promoted standby, so both are treated alike: a home that finds itself in another seat copies the topic's
// files to a prefix of its own, and never writes under the old one. It also starts a new lineage.

const seatStep = "ALTER TABLE waybill.topic ADD seat jsonb -- a trust.Seat"

// locate returns where a shard is now, and whether that is not where it stored the topic.
func (o outbox) locate(ctx context.Context, q pg.Querier, shard pg.Endpoint) (now trust.Seat, displaced bool, err error) {
	if now, err = pg.FindSeat(ctx, q, shard); err != nil {
		return now, false, err
	}
	if o.seat != nil {
		return now, !o.seat.Keeps(now), nil
	}
	// With no seat on record, go by the slot, which no dump, template or base backup has.
	err = q.QueryRow(ctx, "SELECT NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1)", o.slot()).Scan(&displaced)
	return now, displaced, err
}

func (o outbox) lineage() string {
	if o.seat == nil {
		return ""
	}
	return o.seat.Lineage
}

// sit stores where a shard is, and whose lineage it has.
func (o *outbox) sit(ctx context.Context, q pg.Querier, now trust.Seat, lineage string) error {
	if o.seat == nil {
		o.seat = &trust.Seat{}
	}
	o.seat = new(o.seat.Updated(now, lineage))
	_, err := q.Exec(ctx, "UPDATE waybill.topic SET seat = $2 WHERE number = $1 AND seat IS DISTINCT FROM $2", o.number, o.seat)
	return err
}

// requireLineage refuses a shard that has stayed where it was while its home has not. That home may be a
// staging copy, which must not empty the outbox of a shard in production.
func (o outbox) requireLineage(ctx context.Context, q pg.Querier, spec Spec, shard pg.Endpoint, lineage string) (trust.Seat, error) {
	now, displaced, err := o.locate(ctx, q, shard)
	if err != nil || displaced || o.shard == 0 || o.lineage() == lineage {
		return now, err
	}
	return now, &pg.UserError{
		What: fmt.Sprintf("%s may be a copy of the home that %s belongs to", spec.Site.Home(), shard),
		Next: "correct the file; or, if it has replaced that home for good, run " + spec.command("setup", "--moved"),
	}
}

// join makes a shard feed the home's lineage, if it may.
func (o outbox) join(ctx context.Context, q pg.Querier, spec Spec, shard pg.Endpoint, lineage string) error {
	if o.shard == 0 {
		return nil // only the lease's holder may seat the home
	}
	now, err := o.requireLineage(ctx, q, spec, shard, lineage)
	if err != nil {
		return err
	}
	return o.sit(ctx, q, now, lineage)
}

// AcceptHome lets the other shards feed a home that has replaced the one that they knew.
func AcceptHome(ctx context.Context, spec Spec) error {
	for _, shard := range spec.AtWriter(ctx).Site.Shards[1:] {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, "UPDATE waybill.topic SET seat = '{}' WHERE name = $1 AND shard <> 0", spec.Name)
			return err
		})
		if err != nil {
			return fmt.Errorf("give topic %s on %s its new home: %w", spec.Name, shard.Name, err)
		}
	}
	return nil
}

// requireLineage is the outbox's, for a session that has claimed its place.
func (s *session) requireLineage(ctx context.Context, q pg.Querier, shard pg.Endpoint, o outbox) error {
	_, err := o.requireLineage(ctx, q, s.spec, shard, s.home.lineage())
	return err
}
