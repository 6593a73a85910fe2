package state

import (
	"crypto/rand"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestHeartbeatsTellAQuietSourceFromOneThatCommits(t *testing.T) {
	db := pgtest.NewDB(t, pgtest.NewServer(t, pgtest.SourceInstall(t), "autovacuum=off"))
	db.Exec("CREATE TABLE t (n int)")
	pgtest.Must(t, pg.Migrate(t.Context(), db.Connect(), SourceTables))
	beats, err := OpenHeartbeats(t.Context(), db.Endpoint("source"), "link")
	pgtest.Must(t, err)
	defer beats.Close()
	beat := func() {
		_, err := beats.Write(t.Context(), rand.Text())
		pgtest.Must(t, err)
	}
	beat()
	for _, step := range []struct {
		sql   string
		stirs bool
	}{
		{"SELECT count(*) FROM t", false},
		{"INSERT INTO t VALUES (1)", true},
		{"BEGIN; INSERT INTO t VALUES (2)", true},
		{"SELECT 'it stays open'", false},
		{"COMMIT", true},
	} {
		before := beats.LastStirred()
		db.Exec(step.sql)
		beat()
		beat()
		if stirred := beats.LastStirred() != before; stirred != step.stirs {
			t.Errorf("%s: stirred is %t", step.sql, stirred)
		}
	}
}
