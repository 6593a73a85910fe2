package state

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/serial"
)

// ReadEpochs says how far a link's lanes into one shard have come through the moves of a source placement.
func ReadEpochs(ctx context.Context, q pg.Querier, link, placement string) (serial.Reached, error) {
	return readEpochs(ctx, q, "SELECT epochs FROM waybill.reached WHERE link = $1 AND placement = $2", link, placement)
}

// LockEpochs is ReadEpochs that keeps other lanes from changing them until the open transaction ends.
func LockEpochs(ctx context.Context, conn *pgx.Conn, link, placement string) (serial.Reached, error) {
	empty, err := serial.Reached{}.Encode()
	if err != nil {
		return serial.Reached{}, err
	}
	return readEpochs(ctx, conn, `INSERT INTO waybill.reached AS r VALUES ($1, $2, `+pg.Literal(string(empty))+`)
		ON CONFLICT (link, placement) DO UPDATE SET epochs = r.epochs RETURNING epochs`, link, placement)
}

func readEpochs(ctx context.Context, q pg.Querier, sql, link, placement string) (serial.Reached, error) {
	var stored []byte
	err := q.QueryRow(ctx, sql, link, placement).Scan(&stored)
	if errors.Is(err, pgx.ErrNoRows) {
		return serial.Reached{}, nil // which admits nothing
	}
	if err != nil {
		return serial.Reached{}, fmt.Errorf("read the epochs of placement %s: %w", placement, err)
	}
	return serial.ParseReached(stored)
}

// StoreEpochs follows LockEpochs.
func StoreEpochs(ctx context.Context, conn *pgx.Conn, link, placement string, r serial.Reached) error {
	encoded, err := r.Encode()
	if err != nil {
		return err
	}
	_, err = conn.Exec(ctx, "UPDATE waybill.reached SET epochs = $3, abandoned = $4 WHERE link = $1 AND placement = $2",
		link, placement, string(encoded), len(r.Abandoned()) > 0)
	return err
}

// ForgetEpochs is for a link whose source has no placement. A range that was abandoned would hold its safe time for ever.
func ForgetEpochs(ctx context.Context, conn *pgx.Conn, link string) error {
	_, err := conn.Exec(ctx, "DELETE FROM waybill.reached WHERE link = $1", pg.Once, link)
	return err
}
