package reshard

import (
	"strings"
	"testing"

	"waybill/internal/link"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func (s *shop) migrate(sql string) {
	for _, db := range s.dbs {
		db.Exec(sql)
	}
}

// requireRows compares a query over all shards of both sites.
func (l *linked) requireRows(sql string) {
	l.t.Helper()
	var want, got []string
	for _, db := range l.dbs {
		want = append(want, db.Query(sql)...)
	}
	for _, db := range l.west {
		got = append(got, db.Query(sql)...)
	}
	pgtest.SameLines(l.t, want, got)
}

func (l *linked) requireLeftBehind(table string) {
	l.t.Helper()
	requireError(l.t, link.Once(l.patient(), l.spec), table)
	if status := health.Of(l.t.Context(), l.spec); status.Health != health.Diverged || !strings.Contains(status.Reason, table) {
		l.t.Fatalf("%+v", status)
	}
}

func TestAPlacedTableIsFollowedThroughRenames(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1", "w2")
	l.purchase(5, 6, 7, 105, 106, 107)
	rename := func(ddl, table string) {
		l.migrate(ddl)
		l.dbs["e2"].Exec("INSERT INTO " + table + " VALUES (150, 'after')")
		l.once()
		l.requireRows("TABLE " + table)
	}
	stop := l.read("e1", "e2")
	l.once()
	rename(`ALTER TABLE visits RENAME TO calls; ALTER TABLE accounts RENAME customer TO client;
		ALTER TABLE orders RENAME customer TO client; ALTER TABLE calls RENAME customer TO client`, "calls")
	stop()
	// It changes schema, and a table in no placement takes the name that the file lists.
	rename(`CREATE SCHEMA web; ALTER TABLE calls SET SCHEMA web; ALTER SCHEMA web RENAME TO site;
		ALTER TABLE countries RENAME TO visits`, "site.calls")

	l.move(5, "e2")
	l.dbs["e1"].Expect("SELECT count(*) FROM site.calls", "0")
	l.dbs["e2"].Expect("SELECT count(*) FROM site.calls", "8")
	requireError(t, l.dbs["e1"].Try("INSERT INTO site.calls VALUES (5)"), "does not own")
	l.read("e1", "e2")
	l.once()
	elsewhere := l.west["w1"].Value("SELECT CASE waybill.shard_for('customers', '[5]') WHEN 'w1' THEN 'w2' ELSE 'w1' END")
	_, err := Move(l.patient(), l.spec.To, at(5), elsewhere)
	pgtest.Must(t, err)
	l.once()
	l.requireRows("TABLE site.calls")
	l.verify()
}

func TestATableThatIsRenamedDuringAMoveMovesToo(t *testing.T) {
	t.Parallel()
	s := newShop(t, false)
	s.dbs["e1"].Exec("INSERT INTO visits VALUES (5)")
	_, err := move(t.Context(), s.site, at(5), "e2", func(reached string) error {
		if reached == begun {
			s.migrate("ALTER TABLE visits RENAME TO calls")
		}
		return nil
	})
	pgtest.Must(t, err)
	s.dbs["e1"].Expect("SELECT count(*) FROM calls", "0")
	s.dbs["e2"].Expect("SELECT count(*) FROM calls", "1")

	t.Log("one that was renamed before any record is known by its fence")
	s.migrate("DROP TABLE waybill.members; DELETE FROM waybill.format WHERE component = 'members'")
	s.move(5, "e1")
	s.dbs["e1"].Expect("SELECT count(*) FROM calls", "1")
}

func TestARecoveryWaitsForAHalfDoneMigration(t *testing.T) {
	t.Parallel()
	s := newShop(t, false)
	s.migrate("ALTER TABLE accounts ADD memo text DEFAULT 'memo'; UPDATE accounts SET note = 'note'")
	l := s.link("w1")
	l.once()
	const swap = `ALTER TABLE accounts RENAME note TO spare; ALTER TABLE accounts RENAME memo TO note; ALTER TABLE accounts RENAME spare TO memo`
	l.dbs["e1"].Exec(swap + "; UPDATE accounts SET balance = 1")
	l.loseSlot("e1")
	l.read("e1", "e2")
	requireWords(t, l.awaitBarrier("e1", "shard e1").Reason, "shard e2")
	l.west["w1"].Expect("SELECT DISTINCT note, memo FROM accounts", "note|memo")
	l.dbs["e2"].Exec(swap)
	l.once()
	l.requireRows("SELECT customer, balance, note, memo FROM accounts")
}

func TestAForkedShardsRowsAreSavedBeforeAnotherShardConvertsThem(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	found, err := state.Find(t.Context(), l.spec)
	pgtest.Must(t, err)
	l.west["w1"].Exec(`UPDATE accounts SET note = 'the only note' WHERE customer = 5; INSERT INTO visits VALUES (5, 'the only visit');
		UPDATE waybill.lane SET forked = true, recovery = 'a fork' WHERE source = ` + pg.Literal(found.Keys[0]))
	const shorten = "ALTER TABLE accounts ALTER note TYPE varchar(3) USING left(note, 3)"
	l.dbs["e1"].Exec(shorten)
	l.read("e1", "e2")
	l.awaitBarrier("e1", "shard e1")
	l.migrate("ALTER TABLE visits ALTER page TYPE varchar(3) USING left(page, 3)")
	l.dbs["e2"].Exec(shorten)
	l.once()
	l.requireRows("TABLE accounts")
	l.requireRows("TABLE visits")
	requireWords(t, pgtest.SavedRows(t, l.spec.DataDir), "the only note", "the only visit")
}
