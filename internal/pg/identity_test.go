package pg_test

import (
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func identityOf(t *testing.T, db *pgtest.DB, migrate bool) (id string) {
	t.Helper()
	pgtest.Must(t, db.Endpoint("db").With(t.Context(), func(conn *pgx.Conn) (err error) {
		if migrate {
			pgtest.Must(t, pg.Migrate(t.Context(), conn))
		}
		id, err = pg.Identity(t.Context(), conn)
		return err
	}))
	return id
}

func TestACopyHasAnIdentityOfItsOwn(t *testing.T) {
	server, elsewhere := pgtest.NewServer(t, pgtest.SourceInstall(t)), pgtest.NewServer(t, pgtest.SourceInstall(t))
	original := pgtest.Open(t, server, "postgres")
	id := identityOf(t, original, true)

	pg.CloseSpares() // a template may have no sessions
	pgtest.Must(t, pgtest.Open(t, server, "template1").Try("CREATE DATABASE staging TEMPLATE postgres"))
	dump := filepath.Join(server.Dir, "dump")
	pgtest.Must(t, server.Run(t.Context(), "pg_dump", "-Fc", "-f", dump, original.URL()))
	pgtest.Must(t, server.Run(t.Context(), "pg_restore", "-d", elsewhere.URL("postgres"), dump))

	for name, db := range map[string]*pgtest.DB{
		"template": pgtest.Open(t, server, "staging"), "dump": pgtest.Open(t, elsewhere, "postgres"),
	} {
		before, after := identityOf(t, db, false), identityOf(t, db, true)
		if before == id || after == id || after != identityOf(t, db, true) {
			t.Errorf("a copy by %s of %s has identity %s, and then %s", name, id, before, after)
		}
	}
	original.Exec("VACUUM FULL")
	original.Exec("REINDEX SCHEMA CONCURRENTLY waybill")
	if now := identityOf(t, original, true); now != id {
		t.Errorf("the original's identity changed from %s to %s", id, now)
	}
}
