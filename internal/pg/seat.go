package pg

import (
	"context"
	"fmt"

	"waybill/internal/trust"
)

// FindSeat reads where the database at an endpoint is now. q is connected to it.
func FindSeat(ctx context.Context, q Querier, at Endpoint) (trust.Seat, error) {
	now := trust.Seat{Addresses: []string{at.Address()}}
	err := Together(ctx, q, Into(ctx, &now.Identity, Identity), func(q Querier) error {
		return q.QueryRow(ctx, `SELECT concat_ws('/', extract(epoch FROM pg_postmaster_start_time()), oid)
			FROM pg_database WHERE datname = current_database()`).Scan(&now.Server)
	})
	if err != nil {
		return trust.Seat{}, fmt.Errorf("identify %s: %w", at, err)
	}
	return now, nil
}
