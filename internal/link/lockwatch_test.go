package link

import "testing"

// What the watch does for a frozen process is tested in package pg.
func TestALaneIsWatchedWhileItLocksTheTargetsReadersOut(t *testing.T) {
	const watchers = "SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
	for _, sql := range []string{"TRUNCATE t", "ALTER TABLE t ADD note text"} {
		t.Run(sql, func(t *testing.T) {
			p := newPair(t, "CREATE TABLE t (id int PRIMARY KEY)")
			p.once()
			startNode(t, p.spec)
			p.wait()
			p.target.Await(watchers, "f")
			reader := p.target.Session()
			reader.Exec("BEGIN; TABLE t")
			p.source.Exec(sql)
			p.target.Await("SELECT count(*) > 0 "+waitingForATable, "t")
			p.target.Await(watchers, "t")
			reader.Exec("ROLLBACK")
			p.wait()
		})
	}
}
