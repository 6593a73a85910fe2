package apply

import (
	"encoding/binary"
	"math/rand/v2"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

// work returns a counter of the writer's open transaction on one table, such as n_tup_upd.
func (g *target) work(table, counter string) (n int) {
	g.t.Helper()
	pgtest.Must(g.t, g.conn.QueryRow(g.t.Context(), "SELECT "+counter+" FROM pg_stat_xact_user_tables WHERE relname = $1", table).Scan(&n))
	return n
}

func (g *target) write(changes []change.Change) {
	g.t.Helper()
	drift, err := g.Write(g.t.Context(), nil, g.fill(NewBatch(), changes))
	if err != nil || drift != nil {
		g.t.Fatalf("drift %v, error %v", drift, err)
	}
}

func (g *target) commit() { pgtest.Must(g.t, g.Finish(g.t.Context(), nil, "COMMIT")) }

func TestEachRowIsWrittenOnce(t *testing.T) {
	for _, extra := range []string{"", "CREATE UNIQUE INDEX ON account ((id + 1))", "ALTER TABLE account REPLICA IDENTITY FULL"} {
		src, dst := pair(t, accounts+extra)
		dst.write(src.changes(`INSERT INTO account SELECT i, 0 FROM generate_series(101, 200) i;
			UPDATE account SET balance = 1; UPDATE account SET balance = 2;
			UPDATE account SET id = id + 1000 WHERE id > 100; UPDATE account SET id = id + 1000 WHERE id > 100;
			DELETE FROM account WHERE id % 10 = 0`))
		for counter, want := range map[string]int{"n_tup_ins": 90, "n_tup_upd": 45, "n_tup_del": 5, "seq_scan": 0} {
			if got := dst.work("account", counter); got != want {
				t.Errorf("%s: %s is %d, want %d", extra, counter, got, want)
			}
		}
		dst.commit()
		pgtest.Equal(t, src.DB, dst.DB)
	}
}

func TestSwappedUniqueValuesGoInOrder(t *testing.T) {
	src, dst := pair(t, accounts+`CREATE TABLE crew (id int PRIMARY KEY, badge int UNIQUE);
		INSERT INTO crew SELECT i, i FROM generate_series(1, 20) i; CREATE TABLE later (LIKE crew INCLUDING ALL); INSERT INTO later TABLE crew`)
	const swap = `INSERT INTO account SELECT max(id) + 1 FROM account;
		UPDATE crew SET badge = -badge; UPDATE crew SET badge = 21 + badge;
		UPDATE later SET badge = -badge; UPDATE later SET badge = 21 + badge`
	dst.apply(src.changes(swap))
	pgtest.Equal(t, src.DB, dst.DB)

	// Drift met by the failed attempt is not counted twice, and that of other tables is kept.
	dst = connectTarget(t, dst.DB, "SET session_replication_role = replica")
	dst.Exec("DELETE FROM crew WHERE id = 1; DELETE FROM account WHERE id = 1")
	drift, err := dst.Write(t.Context(), nil, dst.fill(NewBatch(), src.changes("DELETE FROM account WHERE id = 1; DELETE FROM crew WHERE id = 1;"+swap)))
	if err != nil || len(drift) != 2 || drift[0].Rows != 1 || drift[1].Rows != 1 {
		t.Fatalf("drift %v, error %v", drift, err)
	}
	dst.commit()
	pgtest.Equal(t, src.DB, dst.DB)

	// A real conflict is still one after the second try.
	dst = connectTarget(t, dst.DB, "SET session_replication_role = replica")
	dst.Exec("INSERT INTO crew VALUES (0, 105)")
	if key := rejection(t, dst.try(src.changes("UPDATE crew SET badge = id + 100"))).Key; key != "(id)=(5)" {
		t.Fatalf("got key %s", key)
	}
}

func TestTargetsOwnColumnsSurvive(t *testing.T) {
	src, dst := pair(t, accounts+`CREATE TABLE keyless (id int); ALTER TABLE keyless REPLICA IDENTITY FULL; INSERT INTO keyless SELECT id FROM account;
		CREATE TABLE always (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY); INSERT INTO always SELECT FROM account`)
	tables := []string{"account", "keyless", "always"}
	for _, table := range tables {
		dst.Exec("ALTER TABLE " + table + " ADD own text DEFAULT 'default'; UPDATE " + table + " SET own = 'kept'")
	}
	dst.apply(src.changes(`UPDATE account SET balance = 1; UPDATE account SET id = -id; DELETE FROM account WHERE id = -1; INSERT INTO account VALUES (-1);
		UPDATE keyless SET id = -id; DELETE FROM keyless WHERE id = -1; INSERT INTO keyless VALUES (-1);
		UPDATE always SET id = DEFAULT; DELETE FROM always WHERE id = 60; INSERT INTO always DEFAULT VALUES`))
	for _, table := range tables {
		dst.Expect("SELECT own, count(*) FROM "+table+" GROUP BY 1 ORDER BY 1", "default|1\nkept|49")
		dst.Exec("ALTER TABLE " + table + " DROP own")
	}
	pgtest.Equal(t, src.DB, dst.DB)
}

func TestDeferrableKeyOutsideReplicaMode(t *testing.T) {
	src, dst := pair(t, `CREATE TABLE queue (place int PRIMARY KEY DEFERRABLE); ALTER TABLE queue REPLICA IDENTITY FULL; INSERT INTO queue VALUES (1), (2), (3)`)
	connectTarget(t, dst.DB, "SELECT").apply(src.changes("UPDATE queue SET place = place + 1"))
	pgtest.Equal(t, src.DB, dst.DB)
}

func TestTruncate(t *testing.T) {
	src, dst := pair(t, accounts+`CREATE TABLE entry (id int PRIMARY KEY, found int REFERENCES account); INSERT INTO entry SELECT id, id FROM account;
		CREATE TABLE heir () INHERITS (entry); INSERT INTO heir VALUES (1, 1)`)
	const churn = `INSERT INTO account VALUES (99); TRUNCATE ONLY account, ONLY entry; INSERT INTO account VALUES (1), (2); INSERT INTO entry VALUES (1, 1), (2, 2)`
	for _, batch := range []*Batch{NewBatch(), NewOrderedBatch()} {
		file := dst.Value("SELECT pg_relation_filenode('account')")
		pgtest.Must(t, dst.Apply(t.Context(), nil, dst.fill(batch, src.changes(churn+";"+churn)), nil))
		pgtest.Equal(t, src.DB, dst.DB)
		dst.Expect("SELECT pg_relation_filenode('account') <> "+file, "t")
	}

	dst.Exec("CREATE TABLE local (account int REFERENCES account ON DELETE CASCADE); INSERT INTO local VALUES (2)")
	dst.apply(src.changes(churn))
	dst.Expect("SELECT * FROM local", "2")
	dst.Exec("DROP TABLE local")
	pgtest.Equal(t, src.DB, dst.DB)

	dst.where = "found = 1 OR found IS NULL"
	dst.apply(src.changes("TRUNCATE ONLY entry"))
	dst.Expect("SELECT tableoid::regclass, id FROM entry", "entry|2\nheir|1")
}

// The statistics say that the table holds no rows, however many pages it gets.
func TestPlansDoNotTrustStatistics(t *testing.T) {
	src, dst := pair(t, accounts+`CREATE TABLE keyless (n int, doc json, list int[]); ALTER TABLE keyless REPLICA IDENTITY FULL;
		CREATE TABLE indexed (n int UNIQUE); ALTER TABLE indexed REPLICA IDENTITY FULL`)
	const rows = 3000
	const edits = `UPDATE account SET balance = 1 WHERE id = 1; UPDATE keyless SET doc = '1'; UPDATE indexed SET n = -n WHERE n < 10;`
	dst.apply(src.changes("INSERT INTO keyless VALUES (0); INSERT INTO indexed VALUES (0);" + edits + "DELETE FROM account; DELETE FROM keyless; DELETE FROM indexed"))
	dst.Exec("VACUUM (ANALYZE, TRUNCATE false) account, keyless, indexed")
	dst.apply(src.changes(`INSERT INTO account SELECT generate_series(1, 3000);
		INSERT INTO keyless SELECT id % 2 FROM account; INSERT INTO indexed SELECT id FROM account`))

	dst = connectTarget(t, dst.DB, "SET session_replication_role = replica")
	dst.write(src.changes(edits))
	const read = "seq_tup_read + coalesce(idx_tup_fetch, 0)"
	for table, most := range map[string]int{"account": 2, "keyless": 2 * rows, "indexed": 20} {
		if n := dst.work(table, read); n > most {
			t.Errorf("read %d rows of %s, want at most %d", n, table, most)
		}
	}
	dst.write(src.changes("UPDATE account SET balance = 2 WHERE id <= 20"))
	if n := dst.work("account", read); n > 50 {
		t.Errorf("read %d rows to update 21", n)
	}
	dst.commit()
	pgtest.Equal(t, src.DB, dst.DB)
}

func TestWideTable(t *testing.T) {
	src, dst := pair(t, `DO $$ BEGIN EXECUTE (SELECT format('CREATE TABLE wide (id int PRIMARY KEY, list int[], %s)',
		string_agg('c' || i || ' bool', ', ')) FROM generate_series(1, 1100) i); END $$`)
	dst.apply(src.changes("INSERT INTO wide SELECT generate_series(1, 70)"))
	dst.apply(src.changes("UPDATE wide SET c1100 = true, list = ARRAY[id]"))
	pgtest.Equal(t, src.DB, dst.DB)
}

// BenchmarkFold folds and sorts batches shaped like pgbench's: many keys, a few
// hot keys, and a history without a key.
func BenchmarkFold(b *testing.B) {
	bind := func(oid change.OID, key []pg.KeyPart) *Table {
		relation := &change.Relation{FullIdentity: key == nil}
		target := &pg.Table{OID: oid, Key: key}
		for _, name := range []string{"id", "branch", "balance", "filler"} {
			relation.Columns = append(relation.Columns, change.Column{Name: name, Type: pgtype.ByteaOID, Key: name == "id"})
			target.Columns = append(target.Columns, pg.Column{Name: name, BaseOID: pgtype.ByteaOID})
		}
		table, err := Bind(relation, target, "")
		pgtest.Must(b, err)
		return table
	}
	key := []pg.KeyPart{{Column: "id"}}
	tables := []*Table{bind(1, key), bind(2, key), bind(3, key), bind(4, nil)}
	random := rand.New(rand.NewPCG(1, 1))
	changes := make([]change.Change, 100_000)
	for i := range changes {
		id := change.Value{Kind: change.Binary, Data: binary.BigEndian.AppendUint32(nil, random.Uint32N([]uint32{2e6, 200, 20, 2e6}[i%4]))}
		changes[i] = change.Change{Op: change.Update, New: change.NewTuple(id, id, id, change.Value{Kind: change.Binary, Data: make([]byte, 84)})}
		if i%4 == 3 {
			changes[i].Op = change.Insert
		}
	}
	b.ReportAllocs()
	for b.Loop() {
		batch := NewBatch()
		for i, c := range changes {
			batch.Add(tables[i%4], c)
		}
		for _, r := range batch.runs {
			r.segments[0].rows(change.Update)
			r.segments[0].rows(change.Insert)
		}
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*len(changes)), "ns/change")
}
