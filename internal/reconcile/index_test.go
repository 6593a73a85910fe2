package reconcile

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

const indexed = `CREATE EXTENSION citext; CREATE TYPE duo AS (a int, b int);
	CREATE TABLE item (id int PRIMARY KEY, a int, b text, c citext, d duo, e varchar(9), tags int[]) WITH (fillfactor = 50, autovacuum_enabled = off);
	INSERT INTO item SELECT i, nullif(i % 9, 0) * 10, (ARRAY['a', 'B', NULL])[i % 3 + 1] || i % 20, (ARRAY['x', 'Y'])[i % 2 + 1],
		CASE i % 3 WHEN 0 THEN '(,)'::duo WHEN 1 THEN '(1,)' END, i, ARRAY[i] FROM generate_series(1, 500) i;`

// unseenBy runs a write that an index is not told of. With flag indislive, an update keeps the row's old entry.
func unseenBy(db *pgtest.DB, index, flag, write string) {
	set := func(value bool) {
		db.Exec(fmt.Sprintf("UPDATE pg_index SET %s = %t WHERE indexrelid = '%s'::regclass; ALTER TABLE item SET (fillfactor = 50)", flag, value, index))
	}
	set(false)
	db.Exec(write)
	set(true)
}

func names(objects []pg.Finding) string {
	var all []string
	for _, o := range objects {
		all = append(all, strings.TrimPrefix(o.Name, "public."))
	}
	return strings.Join(all, " ")
}

// eachMethod runs a test by scans on each version, and then with amcheck.
func eachMethod(t *testing.T, test func(t *testing.T, r *rig, amcheck bool)) {
	t.Parallel()
	t.Run("scan", func(t *testing.T) { test(t, newRig(t, indexed), false) })
	t.Run("scan on the source's version", func(t *testing.T) { test(t, rigOn(t, pgtest.Target(t), pgtest.Source(t), indexed), false) })
	t.Run("amcheck", func(t *testing.T) { test(t, newRig(t, indexed+"CREATE EXTENSION amcheck"), true) })
}

func TestSoundIndexesRaiseNoAlarm(t *testing.T) {
	eachMethod(t, func(t *testing.T, r *rig, amcheck bool) {
		r.target.Exec(`CREATE INDEX mixed ON item (a DESC NULLS LAST, b COLLATE "en-x-icu" NULLS FIRST, id DESC) INCLUDE (tags);
			CREATE INDEX pattern ON item (b text_pattern_ops DESC); CREATE INDEX folded ON item (c, e); CREATE INDEX records ON item (d);
			CREATE INDEX partial ON item (e) WHERE a = 10 AND b LIKE 'a%'; CREATE INDEX computed ON item (lower(b), (id % 7));
			CREATE INDEX arrays ON item (tags); CREATE INDEX hashed ON item USING hash (a); CREATE INDEX inverted ON item USING gin (tags);
			CREATE INDEX words ON item USING gin (to_tsvector('simple', b)); CREATE INDEX documents ON item USING gin ((('{"k": ' || id::text || '}')::jsonb) jsonb_path_ops);
			CREATE EXTENSION pg_trgm; CREATE INDEX trigrams ON item USING gin (e gin_trgm_ops);
			CREATE INDEX places ON item USING gist (point(id, a)); CREATE INDEX spans ON item USING spgist (int4range(0, a));
			CREATE INDEX ranges ON item USING brin (id); CREATE INDEX twin_1 ON item ((id + 1)); CREATE INDEX twin_2 ON item ((id + 1))`)
		report := r.compare()
		unchecked := strings.NewReplacer("twin_1", "twin", "twin_2", "twin").Replace(names(report.Unchecked))
		if want := map[bool]string{false: "ranges twin", true: "ranges"}[amcheck]; !report.Equal() || unchecked != want {
			t.Fatal(text(t, report))
		}
	})
}

func TestBadIndexesAreFoundAndRebuilt(t *testing.T) {
	eachMethod(t, func(t *testing.T, r *rig, _ bool) {
		for _, c := range []struct{ definition, flag, write, tamper string }{
			{definition: "(a DESC, id)", flag: "indisready", write: "INSERT INTO item VALUES (501)"},
			{definition: "(a) WHERE id > 400", flag: "indisready", write: "INSERT INTO item VALUES (502)"},
			{definition: "(lower(b))", flag: "indisready", write: "INSERT INTO item VALUES (503)"},
			{definition: "USING hash (a)", flag: "indisready", write: "INSERT INTO item VALUES (504, 10)"},
			{definition: "USING gin (tags)", flag: "indisready", write: "INSERT INTO item (id, tags) VALUES (505, '{1}')"},
			{definition: "USING gist (point(id, 0))", flag: "indisready", write: "INSERT INTO item VALUES (506)"},
			{definition: "((a + 1))", flag: "indislive", write: "UPDATE item SET a = 75 WHERE id = 1"},
			{definition: "(a)", flag: "indislive", write: "UPDATE item SET a = 76 WHERE id = 1"}, // it keeps its rank
			{definition: `(b COLLATE "C")`, tamper: `indcollation = ('"en-x-icu"'::regcollation::oid::text)::oidvector`},
			{definition: "(e)", tamper: "indisvalid = false"},
		} {
			// After a HOT update, another test's open transaction would keep the new index from being used.
			r.target.Exec("CREATE INDEX bad ON item " + c.definition + "; UPDATE pg_index SET indcheckxmin = false WHERE indexrelid = 'bad'::regclass")
			if c.tamper != "" {
				r.target.Exec("UPDATE pg_index SET " + c.tamper + " WHERE indexrelid = 'bad'::regclass")
			} else {
				unseenBy(r.target, "bad", c.flag, c.write)
				r.source.Exec(c.write)
			}
			if report := r.compare(); names(report.Objects) != "bad" || len(report.Tables) > 0 {
				t.Fatalf("%+v:\n%s", c, text(t, report))
			}
			rowsOnly, err := r.job.Compare(t.Context(), r.scopes(), CompareOptions{RowsOnly: true})
			expect(t, rowsOnly.Equal(), true, err)
			pgtest.Must(t, RebuildIndex(t.Context(), r.job.Target.Endpoint, public("bad").Table))
			expect(t, r.compare().Equal(), true, nil)
			r.target.Exec("DROP INDEX bad")
		}
	})
}

func TestRowsThatAUniqueIndexLetInAreMended(t *testing.T) {
	t.Parallel()
	r := newRig(t, indexed)
	key := public("item_pkey").Table
	for _, repair := range []func() (Outcome, error){
		func() (Outcome, error) { return r.now().Equalize(t.Context(), r.scopes()) },
		func() (Outcome, error) { return r.now().Mend(t.Context(), public("item"), [][]string{{"1"}, {"2"}}) },
	} {
		unseenBy(r.target, "item_pkey", "indisready", "INSERT INTO item SELECT * FROM item WHERE id = 1; INSERT INTO item VALUES (2)")
		expect(t, pg.Code(RebuildIndex(t.Context(), r.job.Target.Endpoint, key)), pg.UniqueViolation, nil)
		got, err := repair()
		expect(t, got, Outcome{Deleted: 2}, err)
		pgtest.Must(t, RebuildIndex(t.Context(), r.job.Target.Endpoint, key))
		r.expectEqual()
	}
}
