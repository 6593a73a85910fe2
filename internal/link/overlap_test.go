package link

import (
	"strings"
	"testing"

	"waybill/internal/pgtest"
)

func TestLargeTransactionsInABacklog(t *testing.T) {
	p := newPair(t, `CREATE TABLE t (id int PRIMARY KEY, n int, u int UNIQUE); INSERT INTO t SELECT i, 0, i FROM generate_series(1, 4000) i`)
	p.source.Exec("ALTER DATABASE " + p.source.Name + " SET logical_decoding_work_mem = '64kB'")
	p.once()
	large := p.source.Session()
	const lower, upper = "UPDATE t SET n = n + 1 WHERE id <= 2000;", "UPDATE t SET n = n * 3 WHERE id > 2000;"
	interleave := func(end string) {
		large.Exec("BEGIN;" + lower)
		p.source.Exec("UPDATE t SET n = n + 7, u = -u WHERE id = 4000")
		large.Exec(upper + end)
	}

	interleave("COMMIT")
	p.once()
	// One target transaction shows that the small one joined the large one's batch.
	p.target.Expect("SELECT count(DISTINCT xmin::text) FROM t", "1")

	interleave("ROLLBACK")
	interleave("SAVEPOINT s;" + lower + "ROLLBACK TO s; COMMIT")
	interleave("ALTER TABLE t ADD extra int; UPDATE t SET extra = 1 WHERE id = 1; COMMIT")
	p.once()

	p.target.Exec("ALTER TABLE t ADD CONSTRAINT modest CHECK (n < 100000)")
	before := p.target.Value("SELECT sum(n) + 7 FROM t")
	interleave("UPDATE t SET n = 100000 WHERE id = 3; COMMIT")
	if err := Once(patient(t), p.spec); err == nil || !strings.Contains(err.Error(), "modest") {
		t.Fatal(err)
	}
	p.target.Expect("SELECT sum(n) FROM t", before)
	p.target.Exec("ALTER TABLE t DROP CONSTRAINT modest")
	pgtest.Must(t, Once(patient(t), p.spec))
	pgtest.Equal(t, p.source, p.target)
}

func TestLargeTransactionsCannotTakeTurnsAtEndingAnOverlap(t *testing.T) {
	p := newPair(t, `CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT i, 0 FROM generate_series(1, 4000) i`)
	p.source.Exec("ALTER DATABASE " + p.source.Name + " SET logical_decoding_work_mem = '64kB'")
	p.once()
	sessions := map[string]*pgtest.DB{"id <= 2000": p.source.Session(), "id > 2000": p.source.Session()}
	for half, s := range sessions {
		update := "UPDATE t SET n = n + 1 WHERE " + half + ";"
		s.Exec("BEGIN;" + update + "SAVEPOINT s;" + update + "ROLLBACK TO s")
	}
	for half, s := range sessions {
		s.Exec("SAVEPOINT s; UPDATE t SET n = 0 WHERE " + half + "; ROLLBACK TO s")
	}
	for _, s := range sessions {
		s.Exec("COMMIT")
	}
	p.once()
}
