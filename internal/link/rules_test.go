package link

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/link/handover"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pgtest"
	"waybill/internal/rows"
	"waybill/internal/site"
)

func TestALinkCarriesPartOfATable(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(`CREATE TABLE customers (id int PRIMARY KEY, ssn text NOT NULL DEFAULT 'secret' CHECK (ssn <> ''), tenant int, bio text);
		CREATE UNIQUE INDEX ON customers (ssn); CREATE VIEW taxed AS SELECT ssn FROM customers; CREATE VIEW named AS SELECT id FROM customers;
		CREATE TABLE orders (region text, id int, customer int REFERENCES customers ON DELETE CASCADE, body text, PRIMARY KEY (region, id));
		ALTER TABLE customers ALTER bio SET STORAGE EXTERNAL; ALTER TABLE orders ALTER body SET STORAGE EXTERNAL;
		INSERT INTO customers SELECT n, 'secret' || n, n % 10, repeat(n::text, 4000) FROM generate_series(1, 30) n;
		ALTER TABLE customers ADD badge serial;
		INSERT INTO orders SELECT (ARRAY['EU', 'us'])[1 + id % 2], id, id, bio FROM customers`)
	spec := Spec{Name: "europe", From: site.Plain(source.Endpoint("east")), To: site.Plain(target.Endpoint("berlin")), DataDir: t.TempDir()}
	customers := rows.Rule{Schema: "public", Table: "customers", Where: "tenant IN (7, 9) AND ssn LIKE 's%'", Omit: []string{"ssn", "badge"}}
	orders := rows.Rule{Schema: "public", Table: "orders", Where: "lower(region) = 'eu'"}
	requireRefusal := func(err error, want string) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Fatalf("got %v, want %q", err, want)
		}
	}
	for want, bad := range map[string]rows.Rule{
		"IMMUTABLE":           {Where: "random() > 0.5"},
		"multiple commands":   {Where: "true); DROP TABLE orders; SELECT (1"},
		"identifies its rows": {Omit: []string{"id"}},
		"no column":           {Omit: []string{"snn"}},
		"could quote":         {Where: "ssn::bigint > 0", Omit: []string{"ssn"}},
	} {
		bad.Schema, bad.Table = "public", "customers"
		spec.Rules = rows.Rules{bad}
		requireRefusal(Check(t.Context(), spec).Err(), want)
	}
	agree := func(columns string) health.Status {
		t.Helper()
		spec.Rules = rows.Rules{customers, orders}
		pgtest.Must(t, Once(patient(t), spec))
		pgtest.SameLines(t, source.Query("SELECT "+columns+" FROM customers WHERE "+customers.Where), target.Query("TABLE customers"))
		pgtest.SameLines(t, source.Query("TABLE orders EXCEPT SELECT * FROM orders WHERE NOT "+orders.Where), target.Query("TABLE orders"))
		report, err := verify.Run(patient(t), spec, state.VerifyOptions{})
		if err != nil || !report.Equal() {
			t.Fatalf("%+v, %v", report, err)
		}
		return health.Of(t.Context(), spec)
	}
	agree("id, tenant, bio")
	target.Expect("SELECT to_regclass('taxed') IS NULL, count(*) FROM named", "t|6")

	for _, sql := range []string{
		"UPDATE customers SET tenant = 7 WHERE id IN (1, 2)", "UPDATE customers SET tenant = NULL WHERE id = 9",
		"UPDATE customers SET ssn = ssn || '!'", "DELETE FROM customers WHERE id IN (17, 18)",
		"UPDATE orders SET region = 'Eu' WHERE id = 3", "UPDATE orders SET region = 'uk' WHERE id = 4",
		"ALTER TABLE customers ADD phone text DEFAULT 'secret phone'", "INSERT INTO customers VALUES (40, 'secret', 9), (41, 'secret too', 8)",
	} {
		source.Exec(sql)
	}
	if status := agree("id, tenant, bio"); status.RowsDrifted > 0 || status.RowsApplied == 0 || !strings.Contains(fmt.Sprint(status.NotFollowed), "phone") {
		t.Fatalf("%+v", status)
	}
	target.Expect(`SELECT relname FROM pg_class WHERE relnamespace = 'waybill'::regnamespace AND relkind = 'r'
		AND query_to_xml(format('SELECT t::text FROM %s t', oid::regclass), false, false, '')::text ~ 'secret|736563726574'`, "")

	target.Exec("INSERT INTO customers VALUES (5, 5); DELETE FROM customers WHERE id = 7")
	_, err := verify.Run(patient(t), spec, state.VerifyOptions{Repair: true})
	pgtest.Must(t, err)
	source.Await("SELECT count(pg_drop_replication_slot(slot_name)) FROM pg_replication_slots WHERE database = current_database() AND NOT temporary", "1")
	source.Exec("UPDATE customers SET tenant = 16 - tenant WHERE id = 7; UPDATE customers SET tenant = 0 WHERE id = 1")
	agree("id, tenant, bio")
	_, err = handover.Switchover(patient(t), handover.Options{}, spec)
	requireRefusal(err, "only part")
	_, err = handover.Failover(patient(t), spec, handover.FailoverOptions{})
	requireRefusal(err, "only part")

	unruled := spec
	unruled.Rules = nil
	bare, err := state.Find(t.Context(), unruled)
	pgtest.Must(t, err)
	pgtest.Must(t, bare.Store(t.Context(), target.Connect())) // all that a sync does while the source is down
	_, err = handover.Failover(patient(t), unruled, handover.FailoverOptions{})
	requireRefusal(err, "a rule was removed")

	customers.Where, customers.Omit, customers.Keep = "tenant < 3", []string{"bio", "badge"}, []string{"phone"}
	agree("id, tenant, ssn, phone")

	source.Exec("ALTER TABLE customers RENAME TO clients")
	requireRefusal(Once(patient(t), spec), "public.clients")
}

func TestADetachedPartitionKeepsItsRule(t *testing.T) {
	p := newPair(t, `CREATE TABLE visits (day int, tenant int, ssn text, PRIMARY KEY (day, tenant)) PARTITION BY LIST (day);
		CREATE INDEX ON visits (ssn);
		CREATE TABLE monday PARTITION OF visits FOR VALUES IN (1);
		INSERT INTO visits SELECT 1, n, 'secret' FROM generate_series(1, 4) n`)
	p.spec.Name = "europe"
	p.spec.Rules = rows.Rules{{Schema: "public", Table: "visits", Where: "tenant % 2 = 0", Omit: []string{"ssn"}}}
	requireRuled := func(tables ...string) {
		t.Helper()
		for _, table := range tables {
			pgtest.SameLines(t, p.source.Query("SELECT day, tenant FROM "+table+" WHERE tenant % 2 = 0"), p.target.Query("TABLE "+table))
		}
		report, err := verify.Run(patient(t), p.spec, state.VerifyOptions{})
		if err != nil || !report.Equal() {
			t.Fatalf("%s, %v", asJSON(report), err)
		}
	}
	pgtest.Must(t, Once(patient(t), p.spec))

	t.Log("while no node runs")
	p.source.Exec(`ALTER TABLE visits DETACH PARTITION monday; INSERT INTO monday VALUES (1, 5, 'secret'), (1, 6, 'secret')`)
	pgtest.Must(t, Once(patient(t), p.spec))
	requireRuled("monday")

	t.Log("under a node, and with a new name")
	stop := startNode(t, p.spec)
	for range 2 { // the second is another table of the same name
		p.source.Exec(`DROP TABLE IF EXISTS tuesday; CREATE TABLE tuesday PARTITION OF visits FOR VALUES IN (2);
			INSERT INTO visits VALUES (2, 1, 'secret'), (2, 2, 'secret')`)
		pgtest.Must(t, Wait(patient(t), p.spec))
	}
	requireRuled("visits")
	p.source.Exec(`ALTER TABLE visits DETACH PARTITION tuesday; ALTER TABLE tuesday RENAME TO attic;
		CREATE TABLE tuesday PARTITION OF visits FOR VALUES IN (2); INSERT INTO attic VALUES (2, 3, 'secret'), (2, 4, 'secret')`)
	pgtest.Must(t, Wait(patient(t), p.spec))
	requireRuled("attic")
	stop()
	p.source.Exec(`INSERT INTO attic VALUES (2, 5, 'secret'), (2, 6, 'secret')`)
	pgtest.Must(t, Once(patient(t), p.spec))
	requireRuled("attic", "monday", "visits")

	t.Log("a rule of its own comes first, and a later table of the same name has none")
	p.source.Exec("DROP TABLE monday; CREATE TABLE monday AS SELECT 1 AS tenant")
	p.spec.Rules = append(p.spec.Rules, rows.Rule{Schema: "public", Table: "attic", Where: "true"})
	pgtest.Must(t, Once(patient(t), p.spec))
	for _, table := range []string{"TABLE attic", "TABLE monday"} {
		pgtest.SameLines(t, p.source.Query(table), p.target.Query(table))
	}
}

func TestATableThatIsAttachedTakesTheRule(t *testing.T) {
	p := newPair(t, `CREATE TABLE visits (day int, tenant int, ssn text, PRIMARY KEY (day, tenant)) PARTITION BY LIST (day);
		CREATE TABLE monday (LIKE visits INCLUDING ALL); INSERT INTO monday SELECT 1, n FROM generate_series(1, 4) n;
		CREATE TABLE tuesday (LIKE visits INCLUDING ALL); INSERT INTO tuesday SELECT 2, n, 'secret' FROM generate_series(1, 4) n`)
	p.spec.Name = "europe"
	p.spec.Rules = rows.Rules{{Schema: "public", Table: "visits", Where: "tenant % 2 = 0"}}
	attach := func(partition, columns string) {
		t.Helper()
		stop := startNode(t, p.spec)
		defer stop()
		pgtest.Must(t, Wait(patient(t), p.spec))
		p.source.Exec("ALTER TABLE visits ATTACH PARTITION " + partition)
		p.target.Await("SELECT count(*) FROM pg_partition_tree('visits')", p.source.Value("SELECT count(*) FROM pg_partition_tree('visits')"))
		pgtest.Must(t, Wait(patient(t), p.spec))
		pgtest.SameLines(t, p.source.Query("SELECT "+columns+" FROM visits WHERE tenant % 2 = 0"), p.target.Query("TABLE visits"))
	}
	pgtest.Must(t, Once(patient(t), p.spec))
	attach("monday FOR VALUES IN (1)", "*")
	p.spec.Rules[0].Omit = []string{"ssn"}
	pgtest.Must(t, Once(patient(t), p.spec))
	attach("tuesday FOR VALUES IN (2)", "day, tenant")
}

func TestTwoRulesThatOnceHadOneTableKeepTheirOwnPartitions(t *testing.T) {
	const visits = `CREATE TABLE visits (tenant int) PARTITION BY LIST (tenant); CREATE TABLE %s PARTITION OF visits DEFAULT;
		INSERT INTO visits VALUES (1), (2)`
	p := newPair(t, fmt.Sprintf(visits, "first"))
	p.spec.Name = "europe"
	p.spec.Rules = rows.Rules{{Schema: "public", Table: "visits", Where: "tenant = 1"}}
	pgtest.Must(t, Once(patient(t), p.spec))
	p.source.Exec("ALTER TABLE visits RENAME TO old; " + fmt.Sprintf(visits, "second"))
	p.spec.Rules = append(p.spec.Rules, rows.Rule{Schema: "public", Table: "old", Where: "tenant = 2"})
	pgtest.Must(t, Once(patient(t), p.spec))
	p.target.Expect("SELECT (TABLE visits), (TABLE old)", "1|2")
}

func TestARenameLetsNoOmittedValueThrough(t *testing.T) {
	eachRole(t, func(t *testing.T, p *pair) {
		renames := map[string]string{
			"aside":   "ALTER TABLE % RENAME name TO old; ALTER TABLE % RENAME ssn TO name",
			"swapped": "ALTER TABLE % RENAME name TO old; ALTER TABLE % RENAME ssn TO name; ALTER TABLE % RENAME old TO ssn",
			"alike":   "ALTER TABLE % DROP name; ALTER TABLE % RENAME ssn TO name; ALTER TABLE % ADD ssn text",
			"kept":    "ALTER TABLE % DROP name; ALTER TABLE % RENAME ssn TO name",
		}
		p.spec.Name = "europe"
		for table := range renames {
			p.source.Exec("CREATE TABLE " + table + " (id int PRIMARY KEY, name text, ssn text)")
			rule := rows.Rule{Schema: "public", Table: table, Omit: []string{"ssn"}}
			if table == "kept" {
				rule.Keep = []string{"name"}
			}
			p.spec.Rules = append(p.spec.Rules, rule)
		}
		pgtest.Must(t, Once(patient(t), p.spec))
		// The column is dropped from the target in the end, so a trigger tells what it ever held.
		p.target.Exec(`CREATE TABLE seen (what text); GRANT ALL ON seen TO PUBLIC; CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql
			AS 'BEGIN INSERT INTO public.seen VALUES (TG_TABLE_NAME || NEW::text); RETURN NULL; END'`)
		for table := range renames {
			p.target.Exec(strings.ReplaceAll("CREATE TRIGGER see AFTER INSERT OR UPDATE ON % FOR EACH ROW EXECUTE FUNCTION see();"+
				"ALTER TABLE % ENABLE ALWAYS TRIGGER see", "%", table))
		}
		stop := startNode(t, p.spec)
		for table := range renames {
			p.source.Exec("INSERT INTO " + table + " VALUES (1, 'Ada', 'secret')")
		}
		p.target.Await("SELECT count(*) FROM seen", "4")
		var migration string
		for table, sql := range renames {
			migration += strings.ReplaceAll(sql+"; UPDATE % SET id = 2;", "%", table)
		}
		p.source.Exec(migration)
		p.target.Await("SELECT count(*) FROM pg_attribute WHERE attrelid = 'alike'::regclass AND attname = 'name'", "0")
		stop()
		p.target.Exec("UPDATE waybill.lane SET forked = true, recovery = 'a fork'") // a recovery that goes by names
		if err := Once(patient(t), p.spec); err == nil || !strings.Contains(err.Error(), "under omit or keep") {
			t.Errorf("the link goes on: %v", err)
		}
		p.target.Expect("SELECT what FROM seen WHERE what ~ 'secret'", "")
		p.target.Expect("SELECT to_jsonb(k) ? 'name' FROM kept k", "f")

		for i := range p.spec.Rules {
			p.spec.Rules[i].Omit, p.spec.Rules[i].Keep = []string{"name"}, nil
		}
		pgtest.Must(t, Once(patient(t), p.spec))
		p.target.Expect("SELECT k.id, a.id FROM kept k, alike a", "2|2")
		p.target.Expect("SELECT what FROM seen WHERE what ~ 'secret'", "")
	})
}

func TestAFilterThatMeansOtherRowsIsReconciled(t *testing.T) {
	p := newPair(t, `CREATE FUNCTION bound() RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 1';
		CREATE FUNCTION ok(int) RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT $1 = public.bound()';
		CREATE TABLE swapped (id int PRIMARY KEY, a int, b int); INSERT INTO swapped VALUES (1, 1, 0), (2, 0, 1);
		CREATE TABLE called AS TABLE swapped`)
	p.spec.Name = "europe"
	p.spec.Rules = rows.Rules{{Schema: "public", Table: "swapped", Where: "a = 1"}, {Schema: "public", Table: "called", Where: "ok(a)"}}
	pgtest.Must(t, Once(patient(t), p.spec))
	p.source.Exec("ALTER TABLE swapped RENAME a TO c; ALTER TABLE swapped RENAME b TO a; ALTER TABLE swapped RENAME c TO b")
	pgtest.Must(t, Once(patient(t), p.spec))
	p.target.Expect("SELECT id FROM swapped", "2")

	defer startNode(t, p.spec)()
	p.source.Exec("INSERT INTO called VALUES (3, 1), (4, 0)")
	pgtest.Must(t, Wait(patient(t), p.spec))
	p.source.Exec("CREATE OR REPLACE FUNCTION bound() RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 0'; INSERT INTO called VALUES (5, 1), (6, 0)")
	pgtest.Must(t, Wait(patient(t), p.spec))
	p.target.Expect("SELECT id FROM called ORDER BY id", "2\n4\n6")
}

func TestANewPartitionOmitsWhatWasRenamed(t *testing.T) {
	eachRole(t, func(t *testing.T, p *pair) {
		p.source.Exec("CREATE TABLE visits (day int PRIMARY KEY, name text, ssn text) PARTITION BY LIST (day)")
		p.spec.Name, p.spec.Rules = "europe", rows.Rules{{Schema: "public", Table: "visits", Omit: []string{"ssn"}}}
		pgtest.Must(t, Once(patient(t), p.spec))
		p.source.Exec(`ALTER TABLE visits DROP name; ALTER TABLE visits RENAME ssn TO name;
			CREATE TABLE monday PARTITION OF visits DEFAULT; INSERT INTO visits VALUES (1, 'secret')`)
		if err := Once(patient(t), p.spec); err == nil {
			t.Error("the link goes on")
		}
		p.target.Expect("SELECT m FROM monday m", "")
		p.spec.Rules[0].Omit = []string{"name"}
		pgtest.Must(t, Once(patient(t), p.spec))
		p.target.Expect("TABLE visits", "1")
	})
}
