package site

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"waybill/internal/pg"
	"waybill/internal/trust"
)

// A copy of a shard has its original's name and map. In a file with the other originals, a move would take rows from
// those and give them to the copy. So the map is changed only if all shards are where they were, or if none is.

const seatStep = "ALTER TABLE waybill.shard_map ADD seat jsonb -- a trust.Seat"

// seating is what one shard has stored about its seat, and where it is now.
type seating struct {
	shard  string
	stored *trust.Seat // nil if it has stored none
	now    trust.Seat
}

// AcceptShards records that the shards in the file are the site, whichever of them have moved.
func (s Site) AcceptShards(ctx context.Context) error {
	e, err := s.edit(ctx)
	if err != nil {
		return err
	}
	defer e.Close()
	seatings, err := e.readSeats(ctx)
	if err != nil {
		return err
	}
	if err := e.storeSeats(ctx, seatings, rand.Text()); err != nil {
		return err
	}
	for _, shard := range s.ShardNames() {
		if err := e.regain(ctx, shard); err != nil {
			return err
		}
	}
	return e.Publish(ctx)
}

// requireOneSite refuses shards of which only some may be copies, and records where they all are.
func (e *Editor) requireOneSite(ctx context.Context) error {
	seatings, err := e.readSeats(ctx)
	if err != nil {
		return err
	}
	var lineage string
	var stayed, strangers []string
	for _, s := range seatings {
		switch {
		case s.stored == nil:
		case s.stored.Keeps(s.now) && (len(stayed) == 0 || s.stored.Lineage == lineage):
			stayed, lineage = append(stayed, s.shard), s.stored.Lineage
		default:
			strangers = append(strangers, s.shard)
		}
	}
	if len(stayed) == 0 {
		return e.storeSeats(ctx, seatings, rand.Text())
	}
	if len(strangers) > 0 {
		return &pg.UserError{
			What: "site " + e.site.Name + " may mix originals with copies",
			Cause: fmt.Sprintf("the database of %s is not the one that was last seen with %s",
				strings.Join(strangers, ", "), strings.Join(stayed, ", ")),
			Next: "correct the file; or, if it has replaced that one for good, run " + e.site.Command("range", "setup", e.site.Name, "--moved"),
		}
	}
	return e.storeSeats(ctx, seatings, lineage)
}

// readSeats leaves out the shards that have no map yet.
func (e *Editor) readSeats(ctx context.Context) (seatings []seating, err error) {
	for _, shard := range e.site.Shards {
		if e.copies[shard.Name].version == 0 {
			continue
		}
		conn, s := e.conns[shard.Name], seating{shard: shard.Name}
		if err := pg.Migrate(ctx, conn, Component); err != nil {
			return nil, err
		}
		if err := conn.QueryRow(ctx, "SELECT seat FROM waybill.shard_map").Scan(&s.stored); err != nil {
			return nil, fmt.Errorf("read where %s was: %w", shard.Name, err)
		}
		if s.now, err = pg.FindSeat(ctx, conn, shard); err != nil {
			return nil, err
		}
		seatings = append(seatings, s)
	}
	return seatings, nil
}

func (e *Editor) storeSeats(ctx context.Context, seatings []seating, lineage string) error {
	for _, s := range seatings {
		if s.stored == nil {
			s.stored = &trust.Seat{}
		}
		const sql = "UPDATE waybill.shard_map SET seat = $1 WHERE seat IS DISTINCT FROM $1"
		if _, err := e.conns[s.shard].Exec(ctx, sql, s.stored.Updated(s.now, lineage)); err != nil {
			return fmt.Errorf("record where %s is: %w", s.shard, err)
		}
	}
	return nil
}
