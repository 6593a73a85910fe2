package test

import (
	"flag"
	"testing"

	"waybill/internal/pgtest"
	"waybill/internal/schema/schematest"
	"waybill/test/harness"
)

var ddlSeed = flag.Uint64("ddl-seed", 1, "the seed of the random schema changes")

// migrateAtRandom mixes DDL and DML, first as a backlog for sync --once and then under a running sync.
func migrateAtRandom(t *testing.T, w *harness.Waybill, source, target *pgtest.DB) {
	random := schematest.NewRandom(t, source, *ddlSeed)
	round := func() {
		for range 20 {
			random.DDL()
			random.DML()
			random.DML()
		}
	}
	w.Must("sync", "--once")
	round()
	w.Must("sync", "--once")
	pgtest.Equal(t, source, target)

	running := w.Start("sync")
	round()
	w.Must("wait", "--timeout", pgtest.Patience.String())
	pgtest.Equal(t, source, target)
	round()
	running.Kill()
	w.Must("sync", "--once")
	pgtest.Equal(t, source, target)
	w.Must("verify")
}

func TestRandomDDL(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(schematest.Start)
	migrateAtRandom(t, harness.Link(t, source.URL(), target.URL()), source, target)
	schematest.Equal(t, source, target)
}

func TestRandomDDLWithoutASuperuser(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	for _, db := range []*pgtest.DB{source, target} {
		db.Exec("CREATE ROLE migrator LOGIN REPLICATION; ALTER DATABASE " + db.Name + " OWNER TO migrator; ALTER SCHEMA public OWNER TO migrator")
	}
	application := source.Session()
	application.Exec("SET ROLE migrator;" + schematest.Start)
	w := harness.Link(t, source.URLAs("migrator"), target.URLAs("migrator"))
	migrateAtRandom(t, w, application, target)
	w.Must("drop") // which restores the triggers and foreign keys
	schematest.Alike(t, source, target)
}
