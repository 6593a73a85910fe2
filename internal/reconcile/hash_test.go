package reconcile

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/rows"
)

const userTypes = `CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE duo AS (a int, b text);
	CREATE DOMAIN padded AS bpchar; CREATE DOMAIN price AS numeric;
	CREATE COLLATION folded (provider = icu, locale = 'und-u-ks-level2', deterministic = false);`

// lookalikes are values that some plainer hash, or the type's own equality, confuses.
var lookalikes = [][3]string{
	{"numeric", "5", "-5"}, {"numeric", "1.0", "1.00"}, {"numeric", "'NaN'", "'Infinity'"}, {"numeric", "NULL", "'NaN'"},
	{"price", "1.0", "1.00"}, {"float8", "0", "'-0'"}, {"float8", "NULL", "0"}, {"float4", "0", "'-0'"},
	{"float8", "0.1", "0.10000000000000002"}, {"int8", "1", "4294967296"}, {"int4", "NULL", "0"}, {"int2", "1", "-1"},
	{"timestamp", "'2000-01-01 00:00:00.000001'", "'2000-01-01 01:11:34.967296'"},
	{"timestamptz", "'2000-01-01 00:00:00.000001'", "'2000-01-01 01:11:34.967296'"},
	{"time", "'00:00:00.000001'", "'01:11:34.967296'"}, {"timetz", "'12:00+00'", "'13:00+01'"}, {"date", "'infinity'", "'-infinity'"},
	{"interval", "'1 day'", "'24 hours'"}, {"citext", "'a'", "'A'"}, {"text COLLATE folded", "'a'", "'A'"}, {"text", "NULL", "''"},
	{"bpchar", "'a'", "'a '"}, {"padded", "'a'", "'a '"}, {"char(3)", "'a'", "' a'"}, {"varchar(3)", "'a'", "'a '"},
	{"int[]", "'{1,2}'", "'[0:1]={1,2}'"}, {"int[]", "'{1,2}'", "'{{1},{2}}'"}, {"text[]", "'{NULL}'", `'{"NULL"}'`},
	{"jsonb", "'1.0'", "'1.00'"}, {"jsonb", "NULL", "'null'"}, {"json", `'{"a":1}'`, `'{"a": 1}'`}, {"xml", "'<a/>'", "'<a></a>'"},
	{"point", "'(1,2)'", "'(2,1)'"}, {"box", "'(0,0),(1,4)'", "'(0,0),(2,2)'"}, {"tsvector", "'a:1'", "'a:2'"},
	{"money", "1", "-1"}, {"varbit", "'0'", "'00'"}, {"bit(2)", "'01'", "'10'"}, {"bytea", `'\x00'`, `'\x0000'`}, {"bool", "NULL", "false"},
	{"inet", "'10.0.0.1/8'", "'10.0.0.1'"}, {"mood", "'sad'", "'glad'"}, {"mood[]", "'{sad}'", "'{glad}'"}, {"duo", "NULL", "'(,)'"},
	{"numrange", "'[1.0,2)'", "'[1.00,2)'"}, {`"char"`, "'a'", "'b'"}, {"name", "'a'", "'A'"}, {"regclass", "'same'", "'pg_class'"},
	{"uuid", "NULL", "'00000000-0000-0000-0000-000000000000'"},
}

func TestEveryLookalikeIsNamedAndRepaired(t *testing.T) {
	t.Parallel()
	var columns, first, second []string
	for i, l := range lookalikes {
		columns, first = append(columns, fmt.Sprintf("c%02d %s", i, l[0])), append(first, l[1])
		second = append(second, fmt.Sprintf("UPDATE same SET c%02d = %s WHERE id = %[1]d", i, l[2]))
	}
	r := newRig(t, userTypes+"CREATE TABLE same (id int PRIMARY KEY, "+strings.Join(columns, ", ")+");"+
		fmt.Sprintf("INSERT INTO same SELECT generate_series(0, %d), %s", len(lookalikes)-1, strings.Join(first, ", ")))
	r.expectEqual()

	for _, damaged := range []*pgtest.DB{r.target, r.source} { // so that each form is written once
		damaged.Exec(strings.Join(second, ";"))
		named := map[string]string{}
		for _, row := range r.compare().Tables[0].Rows {
			named[row.Key[0]] = strings.Join(row.Columns, ",")
		}
		for i, l := range lookalikes {
			if got, want := named[fmt.Sprint(i)], fmt.Sprintf("c%02d", i); got != want {
				t.Errorf("%v: named columns %q, want %q", l, got, want)
			}
		}
		r.equalize(Outcome{Updated: int64(len(lookalikes))})
	}
}

func TestValuesThatChangeFormInTransitRaiseNoAlarm(t *testing.T) {
	t.Parallel()
	r := newRig(t, "CREATE TABLE odd (f float8, x xml, forces_text regclass)")
	r.source.Exec(`INSERT INTO odd VALUES ('Infinity'::float8 - 'Infinity', E'<?xml version="1.0"?>\n\n\n<a/>')`)
	_, err := r.now().Equalize(t.Context(), r.scopes())
	pgtest.Must(t, err)
	expect(t, text(t, r.compare()), "Compared 1 row in 1 table: equal.\n", nil)
}

func TestTheWidestTable(t *testing.T) {
	t.Parallel()
	columns := make([]string, 1599)
	for i := range columns {
		columns[i] = fmt.Sprintf("c%d int2 DEFAULT %[1]d", i)
	}
	r := newRig(t, "CREATE TABLE wide (id int PRIMARY KEY, "+strings.Join(columns, ", ")+"); INSERT INTO wide VALUES (1)")
	r.target.Exec("UPDATE wide SET c7 = c1500, c1500 = c7")
	expect(t, fmt.Sprint(r.compare().Tables[0].Rows[0].Columns), "[c1500 c7]", nil)
	r.equalize(Outcome{Updated: 1})
}

func TestValuesExchangedBetweenRowsAreSeen(t *testing.T) {
	t.Parallel()
	r := newRig(t, "CREATE TABLE swap (id int PRIMARY KEY, v int); INSERT INTO swap SELECT i, i FROM generate_series(0, 39) i")
	r.target.Exec("UPDATE swap SET v = id # 1")
	source, target := r.source.Connect(), r.target.Connect()
	table, err := pg.LoadTable(t.Context(), source, public("swap").Table)
	pgtest.Must(t, err)
	for pair := range 20 {
		swapped := Scope{Table: table.Name, View: rows.Condition(fmt.Sprintf("id / 2 = %d", pair))}.Rows()
		want, err := Selection{source, swapped, table.Columns}.Digest(t.Context())
		pgtest.Must(t, err)
		got, err := Selection{target, swapped, table.Columns}.Digest(t.Context())
		if pgtest.Must(t, err); got == want || got.Rows != 2 {
			t.Fatalf("pair %d: digests are %v and %v", pair, want, got)
		}
	}
}

func TestDigestsAddUpOverPartitions(t *testing.T) {
	t.Parallel()
	db := pgtest.Source(t)
	db.Exec(`CREATE TABLE whole (id int, v text) PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF whole FOR VALUES FROM (0) TO (50);
		CREATE TABLE high (v text, id int); ALTER TABLE whole ATTACH PARTITION high DEFAULT;
		INSERT INTO whole SELECT i, i FROM generate_series(1, 100) i`)
	conn := db.Connect()
	digest := func(name string) Digest {
		table, err := pg.LoadTable(t.Context(), conn, public(name).Table)
		pgtest.Must(t, err)
		d, err := Selection{conn, rows.Query{From: table.Name.SQL(), View: rows.All}, table.Columns}.Digest(t.Context())
		pgtest.Must(t, err)
		return d
	}
	low, high := digest("low"), digest("high")
	sum := Digest{low.Rows + high.Rows, low.Sum + high.Sum}
	expect(t, sum, digest("whole"), nil)
	expect(t, sum.Rows, 100, nil)
}

func TestEncodingsAndCollationsMayDiffer(t *testing.T) {
	t.Parallel()
	const icu = "ENCODING UTF8 LOCALE_PROVIDER icu ICU_LOCALE 'de'"
	for _, c := range []struct{ name, source, target, letter string }{
		{"latin1 to icu", "ENCODING LATIN1", icu, "é"},
		{"utf8 to win1252", icu, "ENCODING WIN1252", "€"},
		{"ascii to utf8", "ENCODING SQL_ASCII", icu, "é"},
		{"ascii to ascii", "ENCODING SQL_ASCII", "ENCODING SQL_ASCII", "\xff"},
	} {
		t.Run(c.name, func(t *testing.T) {
			source := pgtest.NewDB(t, pgtest.Shared(t, "source", pgtest.SourceInstall(t)), c.source)
			target := pgtest.NewDB(t, pgtest.Shared(t, "target", pgtest.TargetInstall(t)), c.target)
			r := rigOn(t, source, target, "CREATE TABLE word (w text PRIMARY KEY, fixed char(6), j jsonb, list text[])")
			if c.name == "ascii to utf8" {
				r.both("ALTER TABLE word ALTER fixed TYPE bpchar") // one side would pad by bytes, and the other by letters
			}
			source.Exec(strings.ReplaceAll(`INSERT INTO word SELECT (ARRAY['a', 'B', '?'])[i % 3 + 1] || i, '?', '{"k": "?"}', '{?}'
				FROM generate_series(1, 4000) i`, "?", c.letter))
			r.equalize(Outcome{Inserted: 4000})

			target.Exec("UPDATE word SET list = NULL WHERE w = '" + c.letter + "2'; DELETE FROM word WHERE w = 'B1'")
			report := r.compare().Tables[0]
			expect(t, fmt.Sprint(report.Rows), "[{missing [B1]  []} {changed ["+c.letter+"2]  [list]}]", nil)
			expect(t, report.Complete(), c.letter != "\xff", nil)
			r.equalize(Outcome{Inserted: 1, Updated: 1})
		})
	}
}
