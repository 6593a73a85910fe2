package site

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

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
	lineage, err := e.site.lineageOf(seatings)
	if err != nil {
		return err
	}
	return e.storeSeats(ctx, seatings, lineage)
}

// RequireTogether is that refusal for work between some shards that have a map. It writes nothing.
func (s Site) RequireTogether(ctx context.Context, shards ...pg.Endpoint) error {
	seatings := make([]seating, len(shards))
	for i, shard := range shards {
		err := shard.Briefly(ctx, func(conn *pgx.Conn) (err error) {
			seatings[i], err = readSeat(ctx, conn, shard)
			return err
		})
		if err != nil {
			return err
		}
	}
	_, err := s.lineageOf(seatings)
	return err
}

// lineageOf is a new one if no shard is where it was.
func (s Site) lineageOf(seatings []seating) (lineage string, err error) {
	var stayed, strangers []string
	for _, seat := range seatings {
		switch {
		case seat.stored == nil:
		case seat.stored.Keeps(seat.now) && (len(stayed) == 0 || seat.stored.Lineage == lineage):
			stayed, lineage = append(stayed, seat.shard), seat.stored.Lineage
		default:
			strangers = append(strangers, seat.shard)
		}
	}
	if len(stayed) == 0 {
		return rand.Text(), nil
	}
	if len(strangers) > 0 {
		return "", &pg.UserError{
			What: "site " + s.Name + " may mix originals with copies",
			Cause: fmt.Sprintf("the database of %s is not the one that was last seen with %s",
				strings.Join(strangers, ", "), strings.Join(stayed, ", ")),
			Next: "correct the file; or, if it has replaced that one for good, run " + s.Command("range", "setup", s.Name, "--moved"),
		}
	}
	return lineage, nil
}

// readSeats leaves out the shards that have no map yet.
func (e *Editor) readSeats(ctx context.Context) (seatings []seating, err error) {
	for _, shard := range e.site.Shards {
		if e.copies[shard.Name].version == 0 {
			continue
		}
		if err := pg.Migrate(ctx, e.conns[shard.Name], Component); err != nil {
			return nil, err
		}
		s, err := readSeat(ctx, e.conns[shard.Name], shard)
		if err != nil {
			return nil, err
		}
		seatings = append(seatings, s)
	}
	return seatings, nil
}

func readSeat(ctx context.Context, conn *pgx.Conn, shard pg.Endpoint) (s seating, err error) {
	s.shard = shard.Name
	// to_jsonb also reads a map from before there was such a column.
	if err := conn.QueryRow(ctx, "SELECT nullif(to_jsonb(m) -> 'seat', 'null') FROM waybill.shard_map m").Scan(&s.stored); err != nil {
		return s, fmt.Errorf("read where %s was: %w", shard.Name, err)
	}
	s.now, err = pg.FindSeat(ctx, conn, shard)
	return s, err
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
