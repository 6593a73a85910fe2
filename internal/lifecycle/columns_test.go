package lifecycle

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

// A table that never ages takes the same changes, and says what the rows should show.
func TestOldRowsShowWhatTheyWouldHaveShownInHot(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).withCold()
	w.View, w.Entity, w.Fields = true, nil, nil
	w.hot.Exec("ALTER TABLE samples ADD a int DEFAULT 1, ADD b int DEFAULT 2, ADD reused text DEFAULT 'old'; CREATE TABLE stayed AS TABLE samples")
	w.run()
	w.Stages[1].TTL = never
	w.hot.Exec(addDay3 + "INSERT INTO samples VALUES ('2020-06-03', 'cpu', 1, 'h', 4); INSERT INTO stayed TABLE samples")
	w.run()
	for _, changes := range [][]string{
		{"ADD consent bool NOT NULL DEFAULT false", "ALTER consent SET DEFAULT true", "ADD later int", "ALTER later SET DEFAULT 5", "RENAME host TO machine"},
		{"RENAME a TO c", "RENAME b TO a", "RENAME c TO b", "DROP reused CASCADE", "RENAME ts TO at", "ADD tags text[] DEFAULT '{x,\"y z\"}'"},
		{"ADD reused numeric(5, 2) DEFAULT 1.5", "RENAME consent TO agreed"},
	} {
		for _, change := range changes {
			w.hot.Exec("ALTER TABLE samples " + change + "; ALTER TABLE stayed " + change)
		}
		w.run()
	}
	w.hot.Exec("CREATE VIEW mine AS SELECT agreed FROM waybill.samples_all; ALTER TABLE samples RENAME agreed TO yes; ALTER TABLE stayed RENAME agreed TO yes")
	w.run()
	const question = "SELECT count(*), min(machine), sum(a), sum(b), count(later), sum(reused), sum(yes::int), min(tags[2]) FROM "
	equal(t, "cold", w.inCold(question+"samples"), w.hot.Value(question+"stayed WHERE at < '2020-06-03'"))

	const twice = " ADD twice float8 GENERATED ALWAYS AS (value * 2) STORED;"
	w.hot.Exec("ALTER TABLE samples" + twice + "ALTER TABLE stayed" + twice)
	w.run()
	w.restore(Wanted{})
	pgtest.SameLines(t, rowsOf(w.hots, "stayed"), rowsOf(w.hots, "waybill.samples_all"))
}

// inEveryStage leaves two days in cold, and the rows of the second once more in warm and in hot.
func (w *world) inEveryStage() {
	w.hot.Exec("CREATE TABLE again AS SELECT * FROM samples WHERE ts >= '2020-06-02'")
	w.withCold().run()
	w.Stages[1].TTL = never
	w.hot.Exec(addDefault + `UPDATE again SET ts = '2021-01-01'; INSERT INTO samples TABLE again;
		UPDATE again SET ts = '2300-01-01'; INSERT INTO samples TABLE again; DROP TABLE again`)
	w.run()
}

func (w *world) erase(where string) (int64, error) {
	erased, err := Erase(w.t.Context(), w.Spec, where, true)
	return erased.Rows, err
}

func (w *world) mustErase(where string, want int64) {
	w.t.Helper()
	rows, err := w.erase(where)
	pgtest.Must(w.t, err)
	equal(w.t, "rows erased", rows, want)
}

// refusesToRead requires that erase, restore and the view each refuse a column, with the same words.
func (w *world) refusesToRead(column string, words ...string) {
	w.t.Helper()
	_, err := w.erase(column + " IS NULL")
	contains(w.t, fmt.Sprint(err), words...)
	_, err = Restore(w.t.Context(), w.Spec, Wanted{})
	contains(w.t, fmt.Sprint(err), words...)
	views, err := DuckDB(w.t.Context(), w.Spec, nil)
	pgtest.Must(w.t, err)
	output, err := tryDuckDB(w.t, views+"SELECT max("+column+") FROM samples")
	contains(w.t, fmt.Sprint(output, err), append(words, "exit status")...)
}

func TestEraseComparesByTheColumnsCollation(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec(`CREATE COLLATION ci (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
		CREATE DOMAIN label AS text COLLATE ci; ALTER TABLE samples ALTER host TYPE text COLLATE ci, ADD tag label; UPDATE samples SET tag = host`)
	w.inEveryStage()
	w.mustErase("host = 'H1' OR tag = 'H2'", 64)
	w.warm.Expect("SELECT DISTINCT host FROM samples", "h0")
	equal(t, "in cold", w.inCold("SELECT DISTINCT host FROM samples"), "h0")
	equal(t, "rows restored", w.restore(Wanted{Where: "host = 'H0'"}).Rows, 16)

	w.warm.Exec("ALTER TABLE samples ALTER host TYPE text")
	_, err := w.erase("host = 'H0'")
	contains(t, fmt.Sprint(err), `ALTER COLUMN "host" TYPE text COLLATE public.ci`)
	w.mustErase("value < 0", 0)
}

func TestRenamedEnumLabelsAreFollowed(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec("CREATE TYPE place AS ENUM ('h0', 'h1', 'h2'); ALTER TABLE samples ADD place place, ADD places place[]; UPDATE samples SET place = host::place")
	w.inEveryStage()
	w.hot.Exec("ALTER TABLE samples ADD home place DEFAULT 'h2'")
	w.run()
	rename := func(from, to string) { w.hot.Exec("ALTER TYPE place RENAME VALUE '" + from + "' TO '" + to + "'") }
	rename("h2", "two")
	w.mustErase("place = 'two'", 32)
	rename("h0", "aside")
	rename("h1", "h0")
	rename("aside", "h1")
	const question, answer = "SELECT DISTINCT host, place, home FROM samples ORDER BY 1", "h0|h1|two\nh1|h0|two"
	equal(t, "in cold", w.inCold(question), answer)
	w.refusesToRead("places", "label", "--accept-cast")
	w.Options.AcceptCast = "places"
	w.run()
	w.restore(Wanted{})
	w.warm.Expect(question, answer)

	w.hot.Exec("DELETE FROM waybill.lifecycle_columns")
	rename("two", "2")
	w.fail("RENAME VALUE")
}

func TestAColumnThatFilesCannotAnswerForIsRefused(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ change, column, words string }{
		"a renaming that the catalog has lost": {"ALTER TABLE samples RENAME value TO v; DELETE FROM waybill.lifecycle_columns", "v", `a column "value"`},
		"another type":                         {"ALTER TABLE samples ALTER value TYPE int8 USING value * 10", "value", "--accept-cast"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := metrics(t, 1).straightToCold(30)
			w.Fields = nil
			w.hot.Exec("ALTER TABLE samples ADD n int DEFAULT 3")
			w.run()
			w.hot.Exec("ALTER TABLE samples ALTER n TYPE int8; " + c.change)
			w.run()
			w.refusesToRead(c.column, c.words)
			w.mustErase("host = 'h1' AND n = 3", 16)
			equal(t, "the other columns", w.inCold("SELECT count(*), max(n) FROM samples"), "32|3")

			if c.column == "v" { // as the refusals advise
				w.hot.Exec("ALTER TABLE samples RENAME v TO value")
				w.run()
				w.hot.Exec("ALTER TABLE samples RENAME value TO v")
			} else {
				w.hot.Exec("ALTER TABLE samples ALTER value TYPE numeric USING value / 10.0")
				w.Options.AcceptCast = "value"
				w.run()
			}
			w.restore(Wanted{})
			w.hot.Expect("SELECT max("+c.column+") FROM samples", "23.5")
		})
	}
}

func TestAGuessAtOldRowsValuesIsNamed(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).straightToCold(30)
	w.run()
	w.hot.Exec("ALTER TABLE samples ADD plan text NOT NULL DEFAULT 'free', ADD z int DEFAULT 3; ALTER TABLE samples ALTER plan DROP DEFAULT, ALTER z SET DEFAULT 4")
	w.hot.Exec("VACUUM FULL samples")
	contains(t, strings.Join(w.run().Warnings, "\n"), `"plan" of public.samples`, "guess: NULL", "guess: '4'")
	views, err := DuckDB(t.Context(), w.Spec, nil)
	pgtest.Must(t, err)
	contains(t, views, "guess: '4'")
	_, err = Restore(t.Context(), w.Spec, Wanted{})
	contains(t, fmt.Sprint(err), `ALTER COLUMN "plan" DROP NOT NULL`)
}

func TestDuckDBShowsAwkwardNamesAndDefaults(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).straightToCold(1)
	w.hot.Exec(`ALTER TABLE samples ADD "Id" int DEFAULT 1, ADD id int DEFAULT 2`)
	w.run()
	w.hot.Exec(`ALTER TABLE samples ADD texts text[] DEFAULT '{"a,b","c\"d",NULL,"NULL"," x",it''s,[z]}', ADD nan numeric DEFAULT 'NaN',
		ADD huge numeric[] DEFAULT '{1e30,2}', ADD d date DEFAULT '0044-03-15 BC', ADD seen timestamptz DEFAULT '0044-03-15 12:00 BC',
		ADD bytes bytea[] DEFAULT '{"\\x01ff"}', ADD spans interval[] DEFAULT '{"-1 day +02:00"}', ADD empty int[] DEFAULT '{}';
		INSERT INTO samples (ts) VALUES ('2300-01-01')`)
	views, err := DuckDB(t.Context(), w.Spec, nil)
	pgtest.Must(t, err)
	for _, question := range []string{
		"array_to_string(texts, '/')", "(texts[3] IS NULL)::int", "(nan = 'NaN'::float8)::int", "huge[1]::float8", "d - DATE '2000-01-01'",
		"extract(epoch FROM seen)::int8", "octet_length(bytes[1])", "extract(epoch FROM spans[1])::int8", "(empty IS NULL)::int",
	} {
		query := "SELECT DISTINCT " + question + " FROM samples"
		if got, err := tryDuckDB(t, views+query); got != w.hot.Value(query) {
			t.Errorf("%s is %s (%v), and %s in PostgreSQL", question, got, err, w.hot.Value(query))
		}
	}
	equal(t, "names that differ in case", duckdb(t, views+"SELECT DISTINCT Id_1, id_2 FROM samples"), "1|2")
}

func TestDuckDBAnswersAsPostgreSQLDid(t *testing.T) {
	t.Parallel()
	w, _ := awkward(t)
	w.straightToCold(1)
	w.hot.Exec(`ALTER TABLE samples ADD price numeric, ADD prices numeric[], ADD wei numeric(78, 0), ADD mood kinds.mood;
		UPDATE samples SET price = 99 + id * 17.50 + 1 / 3.0, prices = ARRAY[id * 9.0, 100], wei = 10::numeric ^ (id * 15),
			mood = CASE id WHEN 1 THEN 'sad' ELSE 'it''s fine' END::kinds.mood`)
	questions := []string{
		"max(price)::numeric(20, 10)", "sum(price)::numeric(20, 10)", "max(prices[1])::int", "count(*) FILTER (WHERE wei > 1e40)",
		"count(*) FILTER (WHERE n > 1)", "min(mood)::text", "max(id) FILTER (WHERE mood = (SELECT min(mood) FROM samples))", "sum(b::int)",
		"min(i2)", "max(i8)", "count(*) FILTER (WHERE f4 < 0)", "max(f8) > 0", "min(small)::numeric(9, 2)", "min(big)", `max(length("Odd ""name"""))`,
		"max(octet_length(bytes))", "max(u::text)", "count(*) FILTER (WHERE d < '2000-01-01')", "max(t)", "count(*) FILTER (WHERE local > '2000-01-01')",
		"count(*) FILTER (WHERE ts >= '2020-06-02 00:00:00+00')", "max(jb ->> 'a')::float8::int", "count(j)", "max(ints[3])", "count(texts)", "sum(positive)",
		"count(*) FILTER (WHERE padded = 'a')", "min(cash)::numeric(20, 2)", "count(*) FILTER (WHERE span > interval '9 days')", "count(zoned)",
		"count(*) FILTER (WHERE stamps[1] = 'infinity')",
	}
	for _, text := range strings.Fields("bits varbits address mac shape document words query path during several class lsn letter right_ moods pair spans store") {
		questions = append(questions, "max(length(concat("+text+")))")
	}
	var query, answers []string
	for _, question := range questions {
		query = append(query, "SELECT ("+question+")::text FROM samples;")
		answers = append(answers, w.hot.Value(query[len(query)-1]))
	}
	w.run()
	for i, answer := range strings.Split(w.inCold(strings.Join(query, "")), "\n") {
		if answer != answers[i] {
			t.Errorf("%s is %s, and was %s", questions[i], answer, answers[i])
		}
	}
	equal(t, "every value", w.inCold("SELECT count(DISTINCT hash(s)) FROM samples s"), "4")
	equal(t, "one type in the files", duckdb(t, "SELECT DISTINCT typeof(price), typeof(small), typeof(ints) FROM read_parquet('"+
		w.dir+"/cold/**/*.parquet', union_by_name = true)"), "DECIMAL(38,18)|DECIMAL(9,2)|INTEGER[]")
}

func TestAQueryThatBeganBeforeALoadCountsItsRowsOnce(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.View, w.Stages[0].TTL = true, never
	w.run()
	w.Stages[0].TTL = day
	reader := w.hot.Connect()
	_, err := reader.Exec(t.Context(), "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
	pgtest.Must(t, err)
	var rows int
	w.at("copied", 1, func() error {
		defer pg.Close(reader)
		return reader.QueryRow(t.Context(), "SELECT count(*) FROM waybill.samples_all").Scan(&rows)
	})
	w.run()
	equal(t, "rows", rows, 48)
}
