package reshard

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/sequence"
)

const (
	// furnishing names the mirror that gives a new shard its schema.
	furnishing = "range move"

	firstCopyPatience = time.Minute
)

func (m *mover) inbound(shard pg.Endpoint) state.Inbound {
	return state.Inbound{Site: m.site, Shard: shard}
}

// furnish gives a new, empty shard the home's schema and its every-shard tables,
// and makes it a target of the links into the old owner. Any other shard it leaves as it is.
func (m *mover) furnish(ctx context.Context) error {
	if _, err := m.awaitFirstCopy(ctx, m.from); err != nil {
		return err
	}
	return m.to.With(ctx, func(conn *pgx.Conn) error {
		if err := m.owner.enlist(ctx, m.to.Name, conn); err != nil {
			return err
		}
		// Two moves to one new shard take turns.
		if _, err := conn.Exec(ctx, "SELECT pg_advisory_lock($1, 2)", pg.LockShardMap); err != nil {
			return err
		}
		wanted, err := m.needsFurnishing(ctx, conn)
		if err != nil || !wanted {
			return err
		}
		slog.Info("copying the schema and the every-shard tables to a new shard", "from", m.site.Home().Name, "to", m.to.Name)
		if _, err := conn.Exec(ctx, "SET session_replication_role = replica; INSERT INTO waybill.new_shard DEFAULT VALUES ON CONFLICT DO NOTHING"); err != nil {
			return err
		}
		if err := m.copyHome(ctx, conn); err != nil {
			return fmt.Errorf("set up shard %s: %w", m.to.Name, err)
		}
		if err := m.inbound(m.to.Endpoint).Enrol(ctx, conn, m.from.conn); err != nil {
			return err
		}
		if _, err := conn.Exec(ctx, "DELETE FROM waybill.new_shard"); err != nil {
			return err
		}
		return schema.Forget(ctx, conn, furnishing)
	})
}

func (m *mover) awaitFirstCopy(ctx context.Context, e end) (linked bool, err error) {
	for attempt, began := 0, time.Now(); ; attempt++ {
		if linked, err = m.inbound(e.Endpoint).Ready(ctx, e.conn); !errors.Is(err, state.ErrFirstCopy) {
			return linked, err
		}
		if time.Since(began) > firstCopyPatience {
			return linked, &pg.UserError{What: "cannot move " + m.String() + " yet", Next: "run this again once it has, which " + m.site.Command("sync", "--once") + " sees to", Err: err}
		}
		if attempt == 0 {
			slog.Info("waiting", "reason", err)
		}
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 20*time.Millisecond, time.Second)); err != nil {
			return linked, err
		}
	}
}

// needsFurnishing is true for a shard that owns no range and holds no row, or that an earlier run began on.
func (m *mover) needsFurnishing(ctx context.Context, conn *pgx.Conn) (bool, error) {
	var begun, owns bool
	err := conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM waybill.new_shard), EXISTS (SELECT FROM waybill.ranges WHERE shard = $1)", m.to.Name).Scan(&begun, &owns)
	if err != nil || begun {
		return begun, err
	}
	if linked, err := m.awaitFirstCopy(ctx, m.to); err != nil || linked || owns || m.to.Name == m.site.Home().Name {
		return false, err
	}
	tables, err := pg.UserTables(ctx, conn)
	for _, t := range tables {
		if tag, err := conn.Exec(ctx, "SELECT FROM ONLY "+t.Name.SQL()+" LIMIT 1"); err != nil || tag.RowsAffected() > 0 {
			return false, err
		}
	}
	return err == nil, err
}

func (m *mover) copyHome(ctx context.Context, conn *pgx.Conn) error {
	ranges, err := m.site.Load(ctx)
	if err != nil {
		return err
	}
	if err := pg.Migrate(ctx, conn, schema.MirrorComponent); err != nil {
		return err
	}
	mirror, err := schema.OpenMirror(ctx, conn, schema.MirrorOptions{Link: furnishing, Source: "home", Sources: []string{"home"}, Head: pg.OriginMove.MarkSQL()})
	if err != nil {
		return err
	}
	return m.site.Home().With(ctx, func(home *pgx.Conn) error {
		snapshot, err := pg.ExportSnapshot(ctx, home)
		if err != nil {
			return err
		}
		if mirror.Phase() == schema.Empty {
			if err := m.createSchema(ctx, mirror, home, snapshot); err != nil {
				return err
			}
		}
		if err := ranges.Enrol(ctx, conn); err != nil {
			return err
		}
		var everywhere []reconcile.Scope
		for _, leaf := range mirror.Leaves() {
			if ranges.Placed(leaf.Root) == nil {
				everywhere = append(everywhere, reconcile.Scope{Table: leaf.Name})
			}
		}
		job := m.job(snapshot)
		job.Source.Endpoint = m.site.Home()
		if _, err := job.Equalize(ctx, everywhere); err != nil {
			return err
		}
		sequences, err := sequence.Read(ctx, home, schema.Selection{})
		if err != nil {
			return err
		}
		if err := sequence.Set(ctx, conn, sequences, false); err != nil {
			return err
		}
		return mirror.Finish(ctx, m.to.Endpoint)
	})
}

func (m *mover) createSchema(ctx context.Context, mirror *schema.Mirror, home *pgx.Conn, snapshot pg.Export) error {
	catalog, err := schema.Describe(ctx, home, schema.Selection{})
	if err != nil {
		return err
	}
	return mirror.Create(ctx, catalog, func() (*schema.Script, error) {
		return schema.Dump(ctx, m.site.Home(), snapshot.ID, schema.Selection{})
	})
}
