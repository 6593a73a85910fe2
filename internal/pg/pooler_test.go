package pg_test

import (
	"errors"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestSharedSessionIsRefusedAndLeftAsItWas(t *testing.T) {
	url := pgtest.PgBouncer(t, pgtest.Source(t), "transaction")
	endpoint, err := pg.ParseEndpoint("source", url)
	pgtest.Must(t, err)
	if _, err := endpoint.Connect(t.Context()); !errors.Is(err, pg.ErrSharedSession) || pg.Unavailable(err) {
		t.Errorf("got %v, want a refusal that is not retried", err)
	}

	application, err := pgx.Connect(t.Context(), url+"&default_query_exec_mode=simple_protocol")
	pgtest.Must(t, err)
	defer pg.Close(application)
	var path string
	pgtest.Must(t, application.QueryRow(t.Context(), "SHOW search_path").Scan(&path))
	if path != `"$user", public` {
		t.Errorf("the application's search_path became %s", path)
	}
}

func TestProxiedSessionOfOnesOwnIsPinned(t *testing.T) {
	endpoint, err := pg.ParseEndpoint("source", pgtest.PgBouncer(t, pgtest.Source(t), "session"))
	pgtest.Must(t, err)
	var path string
	pgtest.Must(t, endpoint.With(t.Context(), func(conn *pgx.Conn) error {
		return conn.QueryRow(t.Context(), "SHOW search_path").Scan(&path)
	}))
	if path != "pg_catalog, pg_temp" {
		t.Errorf("search_path is %s", path)
	}
}
