package harness

import (
	"os/exec"
	"strconv"
	"testing"

	"waybill/internal/pgtest"
)

// Balanced yields t in every state that pgbench's transactions commit, and in no state between.
const Balanced = `SELECT a = t AND t = b AND b = h FROM
	(SELECT sum(abalance) a FROM pgbench_accounts) a, (SELECT sum(tbalance) t FROM pgbench_tellers) t,
	(SELECT sum(bbalance) b FROM pgbench_branches) b, (SELECT coalesce(sum(delta), 0) h FROM pgbench_history) h`

// InitPgbench fills db with pgbench's tables: 100,000 accounts, and a keyless history.
func InitPgbench(t testing.TB, db *pgtest.DB) {
	t.Helper()
	if result := pgbench(t, db, "--initialize", "--init-steps=dtGp", "--quiet").Wait(); result.Status != 0 {
		t.Fatal(result.Output())
	}
}

// StartPgbench writes to db at about rate transactions a second, until it is
// killed or the server goes away. It returns once the first has committed.
func StartPgbench(t testing.TB, db *pgtest.DB, rate int) *Process {
	t.Helper()
	before := db.Value("SELECT count(*) FROM pgbench_history")
	load := pgbench(t, db, "--no-vacuum", "--client=2", "--time=3600", "--rate="+strconv.Itoa(rate), "--random-seed=rand")
	db.Await("SELECT count(*) > "+before+" FROM pgbench_history", "t")
	return load
}

// StopPgbench ends the load, and returns once none of its transactions can still commit.
func StopPgbench(db *pgtest.DB, load *Process) {
	load.Kill()
	db.Await("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgbench'", "0")
}

func pgbench(t testing.TB, db *pgtest.DB, args ...string) *Process {
	t.Helper()
	return Start(t, exec.Command(db.Server.Install.Path("pgbench"), append(args, db.URL())...))
}
