package preflight

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pg"
)

// rights are probed by trying, because managed services grant them in ways that the catalogs hide.
type rights struct {
	create, eventTriggers, replicaMode bool
}

func (s *shard) probeRights(ctx context.Context) (err error) {
	s.rights = rights{create: true, eventTriggers: true, replicaMode: true}
	if s.server.Superuser || s.server.Standby { // nothing to find out, or no way to
		return nil
	}
	name := fmt.Sprintf("waybill_probe_%d", s.server.PID)
	createSchema := "CREATE SCHEMA " + name
	if s.rights.create, err = s.may(ctx, createSchema); err != nil {
		return err
	}
	if s.rights.replicaMode, err = s.may(ctx, "SET LOCAL session_replication_role = replica"); err != nil {
		return err
	}
	if !s.isSource {
		return nil
	}
	if !s.rights.create { // with nowhere to put a function, go by the rule that only superusers may
		s.rights.eventTriggers = false
		return nil
	}
	s.rights.eventTriggers, err = s.may(ctx, fmt.Sprintf(`%s;
		CREATE FUNCTION %[2]s.f() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END';
		CREATE EVENT TRIGGER %[2]s ON ddl_command_end EXECUTE FUNCTION %[2]s.f()`, createSchema, name))
	return err
}

// may reports whether the role has the right to run sql. Any other failure is an error.
func (s *shard) may(ctx context.Context, sql string) (bool, error) {
	refusal, err := s.try(ctx, sql)
	if refusal != nil && refusal.Code != pg.InsufficientPrivilege {
		return false, fmt.Errorf("probe the rights of role %s: %w", s.role(), refusal)
	}
	return refusal == nil, err
}

// try runs sql in a transaction that it rolls back, and returns the server's refusal, if any.
func (s *shard) try(ctx context.Context, sql string) (*pgconn.PgError, error) {
	_, err := s.conn.Exec(ctx, "BEGIN; SET LOCAL lock_timeout = '2s'; "+sql+"; ROLLBACK")
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	if refused {
		_, err = s.conn.Exec(ctx, "ROLLBACK")
	}
	return refusal, err
}

// tryReplication tests the right, a free sender and the route, all at once.
func (s *shard) tryReplication(ctx context.Context) error {
	conn, err := s.ConnectWith(ctx, func(d pg.Driver) { d.RuntimeParams["replication"] = "database" })
	if err != nil {
		return err
	}
	defer pg.Close(conn)
	// A pooler that drops the parameter lets the connection succeed, but not this command.
	return conn.PgConn().Exec(ctx, "IDENTIFY_SYSTEM").Close()
}
