package reader

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/cluster"
	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/state"
	"waybill/internal/schema"
)

// followRoles keeps the targets' roles in step, for a link that creates them. No stream carries roles.
func (u *upkeep) followRoles(ctx context.Context, thorough bool) error {
	if !u.source.Link.Creates || u.source.Index != 0 {
		return nil
	}
	var retry bool
	for _, h := range u.feed.lanes() {
		awaited, err := u.mendRoles(ctx, h, thorough)
		if err != nil && thorough || state.Lasting(err) != nil {
			return fmt.Errorf("keep the roles of %s in step: %w", h.Target.Name, err)
		}
		retry = retry || awaited
	}
	if !retry {
		return nil
	}
	// A grant can arrive before its role. In doubt, the lanes compare the catalogs again.
	return u.source.Endpoint.With(ctx, func(conn *pgx.Conn) error {
		return u.feed.points.at(ctx, conn, false, func(point *syncPoint) error {
			return point.each(func(l *lane.Lane) error {
				l.Note(cursor.Altered{Doubt: true})
				return l.Store(ctx)
			})
		})
	})
}

// mendRoles reports whether the target has new roles, and schema changes that may have been waiting for them.
func (u *upkeep) mendRoles(ctx context.Context, h *lane.Handle, thorough bool) (awaited bool, err error) {
	link := u.source.Link
	var kept []string
	var roles *cluster.Roles
	err = h.Lease.Read(ctx, func(target *pgx.Conn) (err error) {
		if kept, err = link.KeptRoles(ctx, target); err != nil {
			return err
		}
		roles, err = cluster.CompareRoles(ctx, u.conn, target, link.RoleScope(kept))
		return err
	})
	if err != nil {
		return false, err
	}
	// What the target has refused once is tried again only for a command, or it would fill the server's log.
	found, known := roles.Findings(h.Target.Name), u.refusedRoles[h.Index]
	if (len(found) == 0 || !thorough && slices.Equal(found, known)) && slices.Equal(kept, roles.Kept()) {
		u.refusedRoles[h.Index] = found
		return false, nil
	}
	err = h.Lease.Write(ctx, func(tx pgx.Tx) error {
		if err := roles.Mend(ctx, tx); err != nil {
			return err
		}
		return link.SetKeptRoles(ctx, tx, roles.Kept())
	})
	if err != nil {
		return false, err
	}
	u.refusedRoles[h.Index] = roles.Findings(h.Target.Name)
	for _, f := range u.refusedRoles[h.Index] {
		if !slices.Contains(known, f) {
			u.source.Log.Warn("cannot keep a role in step: " + f.String())
		}
	}
	err = h.Lease.Read(ctx, func(target *pgx.Conn) error {
		waiting, err := schema.NotFollowed(ctx, target, link.ID, link.Ignored)
		awaited = len(waiting.Lines) > 0
		return err
	})
	return awaited, err
}
