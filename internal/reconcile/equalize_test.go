package reconcile

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"waybill/internal/history"
	"waybill/internal/history/historytest"
	"waybill/internal/pgtest"
	"waybill/internal/rows"
)

func TestDamageIsCountedAndRepaired(t *testing.T) {
	t.Parallel()
	r := newRig(t, "CREATE EXTENSION citext")
	for _, c := range []struct {
		name, setup, damage string
		want                Outcome
	}{
		{"large table", accounts, `UPDATE account SET balance = -1 WHERE id % 1000 = 1; DELETE FROM account WHERE id IN (2, 6000);
			INSERT INTO account VALUES (-1), (999999), (7777)`, Outcome{Inserted: 2, Updated: 6, Deleted: 3}},
		{"every row", accounts, "UPDATE account SET note = NULL", Outcome{Updated: 6000}},
		{"empty target", accounts, "TRUNCATE account", Outcome{Inserted: 6000}},
		{"empty source", "CREATE TABLE a (id int PRIMARY KEY)", "INSERT INTO a VALUES (1)", Outcome{Deleted: 1}},
		{"duplicates that cancel under xor", "CREATE TABLE a (v text); INSERT INTO a VALUES ('a'), ('a'), ('b'), ('c'), ('c'), ('c')",
			"INSERT INTO a VALUES ('b'), ('b'); UPDATE a SET v = 'z' WHERE v = 'a'; DELETE FROM a WHERE ctid = '(0,4)'", Outcome{Inserted: 3, Deleted: 4}},
		{"keyless with no equality", `CREATE TABLE a (j json, p point, b box);
			INSERT INTO a SELECT '{}', point(i % 7, 0), NULL FROM generate_series(1, 9000) i; INSERT INTO a SELECT FROM generate_series(1, 3)`,
			"DELETE FROM a WHERE ctid = '(0,1)'; INSERT INTO a DEFAULT VALUES", Outcome{Inserted: 1, Deleted: 1}},
		{"keys spelled another way", "CREATE TABLE a (n numeric, c citext, PRIMARY KEY (n, c)); INSERT INTO a VALUES (1.0, 'a'), (2, 'b')",
			"UPDATE a SET n = 1.00 WHERE n = 1; UPDATE a SET c = 'B' WHERE n = 2", Outcome{Inserted: 2, Deleted: 2}},
		{"bigint keys that fold alike", "CREATE TABLE a (id int8 PRIMARY KEY); INSERT INTO a VALUES (1)",
			"UPDATE a SET id = 4294967296", Outcome{Inserted: 1, Deleted: 1}},
		{"unique values rotated across statements", "CREATE TABLE a (id int PRIMARY KEY, u int UNIQUE); INSERT INTO a SELECT i, i FROM generate_series(1, 6000) i",
			"UPDATE a SET u = -u; UPDATE a SET u = id % 6000 + 1", Outcome{Updated: 6000}},
		{"unique value held by an extra row", "CREATE TABLE a (id int PRIMARY KEY, u int UNIQUE); INSERT INTO a VALUES (1, 1), (2, 2)",
			"UPDATE a SET u = 9 WHERE id = 1; INSERT INTO a VALUES (3, 1)", Outcome{Updated: 1, Deleted: 1}},
		{"excluded ranges swapped", "CREATE TABLE a (id int PRIMARY KEY, r int4range, EXCLUDE USING gist (r WITH &&)); INSERT INTO a VALUES (1, '[1,2)'), (2, '[2,3)')",
			"TRUNCATE a; INSERT INTO a VALUES (2, '[1,2)'), (1, '[2,3)')", Outcome{Updated: 2}},
		{"identity key and generated column", `CREATE TABLE a (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v int, g int GENERATED ALWAYS AS (v * 2) STORED);
			INSERT INTO a (v) VALUES (1), (2)`, "UPDATE a SET v = 5 WHERE id = 1; DELETE FROM a WHERE id = 2", Outcome{Inserted: 1, Updated: 1}},
		{"identity outside the key", "CREATE TABLE a (k text PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY); INSERT INTO a VALUES ('a'), ('b')",
			"UPDATE a SET n = DEFAULT WHERE k = 'a'", Outcome{Updated: 1}},
		{"generated key", "CREATE TABLE a (v int, w int, k int GENERATED ALWAYS AS (v + 1) STORED PRIMARY KEY); INSERT INTO a VALUES (1, 1), (2, 2)",
			"UPDATE a SET w = 0 WHERE v = 1; DELETE FROM a WHERE v = 2", Outcome{Inserted: 1, Updated: 1}},
		{"no columns", "CREATE TABLE a (); CREATE TABLE b (); INSERT INTO a SELECT FROM generate_series(1, 3); INSERT INTO b SELECT",
			"DELETE FROM a WHERE ctid = '(0,1)'; INSERT INTO b SELECT", Outcome{Inserted: 1, Deleted: 1}},
		{"odd names", `CREATE TABLE "a ""'; %s $1" (t int PRIMARY KEY, u text, k int, "%d $2 ""\" text, recent int);
			INSERT INTO "a ""'; %s $1" VALUES (1, 'it''s'), (2, E'\\N\t')`,
			`UPDATE "a ""'; %s $1" SET "%d $2 ""\" = '' WHERE t = 2; DELETE FROM "a ""'; %s $1" WHERE t = 1`, Outcome{Inserted: 1, Updated: 1}},
		{"inheritance", "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b () INHERITS (a); INSERT INTO a VALUES (1); INSERT INTO b VALUES (2)",
			"INSERT INTO a VALUES (2); DELETE FROM b", Outcome{Inserted: 1, Deleted: 1}},
		{"key lost and rows doubled", accounts, `ALTER TABLE account DROP CONSTRAINT account_pkey, ALTER id DROP NOT NULL;
			INSERT INTO account SELECT * FROM account WHERE id < 3; INSERT INTO account VALUES (3), (NULL)`, Outcome{Deleted: 4}},
		{"values larger than a statement", "CREATE TABLE a (id int PRIMARY KEY, v text); INSERT INTO a SELECT i, repeat('v', 1500000) FROM generate_series(1, 4) i",
			"UPDATE a SET v = ''", Outcome{Updated: 4}},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := &rig{t, pgtest.Open(t, r.source.Server, r.source.Name), pgtest.Open(t, r.target.Server, r.target.Name), r.job}
			r.both(`DO $$ DECLARE t regclass; BEGIN
				FOR t IN SELECT oid FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace ORDER BY oid DESC
				LOOP EXECUTE 'DROP TABLE ' || t; END LOOP; END $$;` + c.setup)
			r.target.Exec(c.damage)
			expect(t, totals(r.compare()), c.want, nil)
			r.equalize(c.want)
		})
	}
}

func TestRandomDamage(t *testing.T) {
	t.Parallel()
	r := newRig(t, `CREATE TABLE keyed (a int, b text, u int UNIQUE, pad text, PRIMARY KEY (b, a)); CREATE TABLE loose (a int, pad text);
		INSERT INTO keyed SELECT i, i % 7, i, repeat('p', 200) FROM generate_series(1, 1500) i;
		INSERT INTO loose SELECT i % 300, repeat('p', 200) FROM generate_series(1, 1500) i`)
	for seed := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, 0))
		mutate := func(db *pgtest.DB) {
			for range 12 {
				m := 2 + random.IntN(200)
				db.Exec(strings.NewReplacer("$some", fmt.Sprintf("a %% %d = %d", m, random.IntN(m)), "$n", fmt.Sprint(random.IntN(3000))).Replace([]string{
					"DELETE FROM keyed WHERE $some", "DELETE FROM loose WHERE $some", "UPDATE keyed SET pad = '$n' WHERE $some",
					"INSERT INTO loose SELECT * FROM loose WHERE $some", "UPDATE loose SET a = $n WHERE $some",
					"INSERT INTO keyed SELECT i, i % 7, i FROM generate_series($n, $n + 40) i ON CONFLICT DO NOTHING",
					"WITH gone AS (DELETE FROM keyed WHERE $some RETURNING *) INSERT INTO keyed SELECT a, b, lag(u) OVER (), pad FROM (SELECT * FROM gone ORDER BY a) g",
				}[random.IntN(7)]))
			}
		}
		t.Log("seed", seed)
		horizon := r.horizon()
		mutate(r.source)
		want := totals(r.compare())
		got, err := r.now().Recover(t.Context(), r.scopes(), horizon)
		expect(t, got, want, err)
		pgtest.Equal(t, r.source, r.target)

		mutate(r.target)
		r.equalize(totals(r.compare()))
	}
}

func TestOnlyTheScopeAndTheSourcesColumnsAreWritten(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	r.source.Exec("CREATE TABLE a (id int PRIMARY KEY, v int); INSERT INTO a VALUES (1, 1), (2, 2), (11, 11)")
	r.target.Exec("CREATE TABLE a (own text DEFAULT 'new', v int8, id int PRIMARY KEY); INSERT INTO a VALUES ('kept', 0, 1), ('x', 3, 3), ('other', 12, 12)")
	got, err := r.now().Equalize(t.Context(), []Scope{{Table: public("a").Table, View: rows.Condition("id < 5 OR id IS NULL")}})
	expect(t, got, Outcome{Inserted: 1, Updated: 1, Deleted: 1}, err)
	r.target.Expect("SELECT * FROM a ORDER BY id", "kept|1|1\nnew|2|2\nother|12|12")

	r.source.Exec("ALTER TABLE a ADD later int")
	_, err = r.now().Equalize(t.Context(), r.scopes())
	expectError(t, err, "public.a", `no column "later"`)
}

func TestWritesAreMarkedGuardedAndFireNoTrigger(t *testing.T) {
	t.Parallel()
	r := newRig(t, "CREATE TABLE a (id int PRIMARY KEY, v int); CREATE TABLE b (id int); INSERT INTO a VALUES (1, 1), (2, 2); INSERT INTO b VALUES (1)")
	r.target.Exec(`UPDATE a SET id = 3 WHERE id = 2; UPDATE a SET v = 0; TRUNCATE b; ALTER TABLE b ADD FOREIGN KEY (id) REFERENCES a;
		CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''fired''; END';
		CREATE TRIGGER refuse BEFORE INSERT OR UPDATE OR DELETE ON a EXECUTE FUNCTION refuse()`)
	before := r.target.Contents()
	r.job.Guard = "DO $$ BEGIN RAISE 'not the owner'; END $$"
	for _, scope := range r.scopes() {
		_, err := r.now().Equalize(t.Context(), []Scope{scope})
		expectError(t, err, "not the owner")
		_, err = r.now().Copy(t.Context(), "first", []Scope{scope})
		expectError(t, err, "not the owner")
		_, err = r.job.RemoveStrays(t.Context(), scope)
		expectError(t, err, "not the owner")
	}
	pgtest.SameLines(t, before, r.target.Contents())

	var throttled atomic.Int64
	r.job.Guard, r.job.Throttle = "", func(_ context.Context, rows int) error { throttled.Add(int64(rows)); return nil }
	r.equalize(Outcome{Inserted: 2, Updated: 1, Deleted: 1})
	expect(t, throttled.Load(), 4, nil)
	r.target.Expect("SELECT origin FROM waybill.marker WHERE xmin = (SELECT xmin FROM b)", "test")
}

func TestAnOwnerWithNoOtherRightCanRepair(t *testing.T) {
	t.Parallel()
	r := newRig(t, accounts)
	r.job.Source.Endpoint = as(t, r.source, "east", "GRANT SELECT ON account TO $role")
	r.job.Target.Endpoint = as(t, r.target, "west", "ALTER TABLE account OWNER TO $role; GRANT USAGE ON SCHEMA waybill TO $role; GRANT ALL ON ALL TABLES IN SCHEMA waybill TO $role")
	copied, err := r.now().Copy(t.Context(), "first", []Scope{{Table: public("account").Table, View: rows.Condition("false")}})
	expect(t, copied.Rows, 0, err)
	r.target.Exec("UPDATE account SET id = 0 WHERE id = 1; UPDATE account SET balance = 0 WHERE id = 2")
	r.equalize(Outcome{Inserted: 1, Updated: 1, Deleted: 1})

	r.source.Exec("ALTER TABLE account ENABLE ROW LEVEL SECURITY; CREATE POLICY half ON account USING (id < 3000)")
	_, err = r.now().Equalize(t.Context(), r.scopes())
	expectError(t, err, "row-level security", "account", "BYPASSRLS")
	_, err = r.now().Compare(t.Context(), r.scopes(), CompareOptions{})
	expectError(t, err, "row-level security")
	pgtest.Equal(t, r.source, r.target)
}

func TestRowsAreSavedBeforeTheyAreLost(t *testing.T) {
	t.Parallel()
	r := newRig(t, "CREATE TABLE a (id int PRIMARY KEY, v text); INSERT INTO a VALUES (1, 'one'), (2, 'two')")
	r.target.Exec("UPDATE a SET v = 'mine' WHERE id = 1; UPDATE a SET id = 3, v = NULL WHERE id = 2")
	before := r.target.Contents()

	notAFolder := filepath.Join(t.TempDir(), "file")
	pgtest.Must(t, os.WriteFile(notAFolder, nil, 0o600))
	r.job.Saver = history.NewSaver(notAFolder, "repair")
	_, err := r.now().Equalize(t.Context(), r.scopes())
	expectError(t, err, "cannot save rows", "data_dir")
	pgtest.SameLines(t, before, r.target.Contents())

	r.job.Saver = history.NewSaver(t.TempDir(), "repair")
	r.equalize(Outcome{Inserted: 1, Updated: 1, Deleted: 1, Saved: 2})
	saved := historytest.Read(t, r.job.Saver.Path()) // before Close, as after a kill
	expect(t, len(saved), 2, r.job.Saver.Close())
	expect(t, fmt.Sprintln(saved[0].Table, saved[0].Reason, *saved[0].Row["id"], saved[0].Row["v"]), "public.a deleted 3 <nil>\n", nil)
	expect(t, fmt.Sprintln(saved[1].Reason, *saved[1].Row["id"], *saved[1].Row["v"]), "overwritten 1 mine\n", nil)
}

func TestAnotherWriterMakesARepairFailWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t, "CREATE TABLE a (id int PRIMARY KEY, v int); INSERT INTO a VALUES (1, 1), (2, 2)")
	r.target.Exec("UPDATE a SET v = 0")
	r.job.Throttle = func(context.Context, int) error { return r.target.Try("UPDATE a SET v = 7 WHERE id = 2") }
	_, err := r.now().Equalize(t.Context(), r.scopes())
	expectError(t, err, "reached 1 rows instead of 2")
	r.target.Expect("SELECT v FROM a ORDER BY id", "0\n7")
}

func TestMendWritesOnlyItsKeys(t *testing.T) {
	t.Parallel()
	r := newRig(t, `CREATE EXTENSION citext; CREATE TABLE a (n int, c citext, u int UNIQUE, PRIMARY KEY (c, n));
		INSERT INTO a VALUES (1, 'it''s', 1), (2, 'b', 2), (3, 'c', 3), (4, 'd', 4)`)
	r.target.Exec("DELETE FROM a WHERE n = 1; UPDATE a SET c = 'B' WHERE n = 2; UPDATE a SET u = -u WHERE n > 2; INSERT INTO a VALUES (5, 'e', 5)")
	got, err := r.now().Mend(t.Context(), public("a"), [][]string{{"it's", "1"}, {"b", "2"}, {"c", "3"}, {"c", "3"}, {"e", "5"}, {"none", "0"}})
	expect(t, got, Outcome{Inserted: 2, Updated: 1, Deleted: 2}, err)
	r.target.Expect("SELECT * FROM a ORDER BY n", "1|it's|1\n2|b|2\n3|c|3\n4|d|-4")

	r.target.Exec("UPDATE a SET u = 0 WHERE n = 3; UPDATE a SET u = 3 WHERE n = 4")
	got, err = r.now().Mend(t.Context(), public("a"), [][]string{{"c", "3"}})
	expect(t, got, Outcome{Updated: 2}, err)
	r.expectEqual()

	if _, err = r.now().Mend(t.Context(), public("a"), [][]string{{"c"}}); !errors.Is(err, ErrRewritten) {
		t.Fatalf("a key of another shape gave %v", err)
	}
}

func TestStrays(t *testing.T) {
	t.Parallel()
	r := newRig(t, "CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a SELECT generate_series(1, 12)")
	foreign := Scope{Table: public("a").Table, View: rows.Condition("id > 9")}
	report, err := Strays(t.Context(), r.job.Target, foreign, 2)
	pgtest.Must(t, err)
	expect(t, strings.Join(report.lines(), "\n"), `table public.a (on west): 0 missing, 3 extra, 0 changed
  misplaced (id)=(10)
  misplaced (id)=(11)
  and 1 more`, nil)

	r.job.Saver = history.NewSaver(t.TempDir(), "strays")
	got, err := r.job.RemoveStrays(t.Context(), foreign)
	expect(t, got, Outcome{Deleted: 3, Saved: 3}, err)
	expect(t, len(historytest.Read(t, r.job.Saver.Path())), 3, r.job.Saver.Close())
	r.target.Expect("SELECT count(*), max(id) FROM a", "9|9")
	report, err = Strays(t.Context(), r.job.Target, foreign, 2)
	expect(t, report.Differences(), 0, err)
}

func TestASpoolOverflowsToDisk(t *testing.T) {
	t.Parallel()
	const length = 2*spoolBytes/spoolEntryBytes + 7
	var todo plan
	defer todo.reset()
	for i := tid(1); i <= length; i++ {
		pgtest.Must(t, todo.add(difference{source: i, target: i + 1}))
	}
	expect(t, len(todo.changed.tail), 7*spoolEntryBytes, nil)
	var seen tid
	err := todo.changed.each(func(run []difference) error {
		for _, d := range run {
			if seen++; d != (difference{source: seen, target: seen + 1}) || len(run) > writeRows {
				return fmt.Errorf("entry %d is %+v, in a run of %d", seen, d, len(run))
			}
		}
		return nil
	})
	expect(t, seen, length, err)
}
