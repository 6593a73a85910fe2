package lifecycle

import (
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
