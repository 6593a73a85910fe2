package link

import (
	"strings"
	"testing"

	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/reconcile"
	"waybill/internal/site"
)

// asOwner makes an ordinary role own both databases, run the source's statements, and run the link.
func (p *pair) asOwner() {
	role := pg.Ident("owner_" + p.source.Name)
	for db, into := range map[*pgtest.DB]*site.Site{p.source: &p.spec.From, p.target: &p.spec.To} {
		db.Exec("CREATE ROLE " + role + " LOGIN REPLICATION; ALTER DATABASE " + db.Name + " OWNER TO " + role +
			"; ALTER SCHEMA public OWNER TO " + role)
		endpoint, err := pg.ParseEndpoint(into.Name, db.URLAs("owner_"+p.source.Name))
		pgtest.Must(p.t, err)
		*into = site.Plain(endpoint)
	}
	p.source.Exec("SET ROLE " + role)
}

// eachRole runs a test as a superuser, and as an ordinary owner.
func eachRole(t *testing.T, test func(t *testing.T, p *pair)) {
	t.Parallel()
	t.Run("superuser", func(t *testing.T) { test(t, newPair(t, "")) })
	t.Run("owner", func(t *testing.T) {
		p := newPair(t, "")
		p.asOwner()
		test(t, p)
	})
}

func (p *pair) compare(repair bool) *reconcile.Report {
	p.t.Helper()
	report, err := verify.Run(patient(p.t), p.spec, state.VerifyOptions{Repair: repair})
	pgtest.Must(p.t, err)
	return report
}

func (p *pair) requireEqual(repair bool) {
	p.t.Helper()
	if report := p.compare(repair); !report.Equal() || len(report.Unchecked) > 0 {
		p.t.Fatalf("the verdict is %s", asJSON(report))
	}
}

// requireSame judges by plain SQL.
func (p *pair) requireSame(sql string) {
	p.t.Helper()
	pgtest.SameLines(p.t, p.source.Query(sql), p.target.Query(sql))
}

func TestRowsArrivePastWhateverFunctionsAndChecksExpect(t *testing.T) {
	eachRole(t, func(t *testing.T, p *pair) {
		if p.source.Server.Install.Major < 17 { // later ones refuse these
			p.source.Exec(`CREATE FUNCTION tidy(text) RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT lower($1)';
				CREATE FUNCTION plain(text) RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT tidy($1)';
				CREATE TABLE town (id serial PRIMARY KEY, name text, slug text GENERATED ALWAYS AS (plain(name)) STORED);
				CREATE UNIQUE INDEX ON town (plain(name));
				CREATE MATERIALIZED VIEW summary AS SELECT 1 AS id, max(plain(name)) FROM town`)
		} else {
			p.source.Exec(`CREATE TABLE town (id serial PRIMARY KEY, name text);
				CREATE MATERIALIZED VIEW summary AS SELECT 1 AS id, max(name) FROM town`)
		}
		p.source.Exec(`CREATE UNIQUE INDEX ON summary (id); INSERT INTO town (name) VALUES ('Evry'); REFRESH MATERIALIZED VIEW summary;
			CREATE TABLE zone (code text PRIMARY KEY); INSERT INTO zone VALUES ('north'), ('closed');
			CREATE FUNCTION known(text) RETURNS boolean LANGUAGE plpgsql STABLE AS 'BEGIN RETURN $1 IN (TABLE zone); END';
			CREATE DOMAIN place AS text CHECK (VALUE IS NULL OR known(VALUE));
			CREATE DOMAIN weight AS int;
			CREATE TABLE depot (id int PRIMARY KEY, zone text CHECK (known(zone)), near place, grams weight,
			  due timestamptz CHECK (due >= now())) PARTITION BY RANGE (id);
			CREATE TABLE depot_all PARTITION OF depot DEFAULT;
			INSERT INTO depot VALUES (1, 'north', NULL, 0, NULL), (2, 'closed', 'closed', 1, now());
			DELETE FROM zone WHERE code = 'closed';
			ALTER DOMAIN weight ADD CHECK (VALUE > 0) NOT VALID`)
		requireWhole := func() {
			t.Helper()
			pgtest.Equal(t, p.source, p.target)
			p.requireSame("TABLE summary")
			p.requireSame("SELECT conname FROM pg_constraint WHERE contype = 'c' AND connamespace = 'public'::regnamespace")
			p.requireSame("SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'")
			p.requireSame("SELECT proname, proconfig FROM pg_proc WHERE pronamespace = 'public'::regnamespace")
		}
		p.once()
		requireWhole()

		p.source.Exec(`INSERT INTO town (name) SELECT 'Nimes' || n FROM generate_series(1, 50) n; UPDATE depot SET zone = 'north' WHERE id = 1`)
		p.source.Exec("REFRESH MATERIALIZED VIEW CONCURRENTLY summary")
		p.source.Exec("INSERT INTO depot (id, zone, due) VALUES (3, 'north', now())")
		p.once()
		requireWhole()
		p.requireEqual(false)

		p.target.Exec("DELETE FROM depot; UPDATE town SET name = 'Metz' WHERE id = 1")
		p.requireEqual(true)
		requireWhole()

		p.target.Exec("ALTER TABLE depot ADD CONSTRAINT only_here CHECK (id < 4)")
		p.source.Exec("INSERT INTO depot (id, zone) VALUES (4, 'north')")
		if err := Once(patient(t), p.spec); err == nil || !strings.Contains(err.Error(), "skip") {
			t.Fatalf("a check of the target's own gave %v", err)
		}
	})
}

func TestALentPathGivesNobodyASuperusersRights(t *testing.T) {
	p := newPair(t, pgtest.Hostile+`
		CREATE FUNCTION size(int2) RETURNS boolean LANGUAGE sql IMMUTABLE AS 'SELECT public.ok($1)';
		RESET ROLE;
		CREATE FUNCTION size(int8) RETURNS boolean LANGUAGE sql IMMUTABLE AS 'SELECT true';
		CREATE FUNCTION fits(int2) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN size($1); END';
		CREATE TABLE crate (id int2 PRIMARY KEY CHECK (fits(id)));
		SET waybill.session = off; INSERT INTO crate VALUES (1)`)
	p.target.Exec("DO $$ BEGIN CREATE ROLE hostile; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$")
	constraint := "SELECT oid FROM pg_constraint WHERE conname = 'crate_id_check' AND convalidated"
	p.once()
	first := p.target.Value(constraint)
	p.source.Exec("INSERT INTO crate VALUES (2)")
	p.once()
	// The function fails for a superuser, and the rows would then have arrived only with the check lifted.
	if first == "" || p.target.Value(constraint) != first {
		t.Error("the check did not run with an ordinary role's rights")
	}
}

func TestAStaleGeneratedValueIsNamedAndNoRepairIsClaimed(t *testing.T) {
	p := newPair(t, `CREATE FUNCTION vat(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT $1 / 5';
		CREATE TABLE bill (id int PRIMARY KEY, net int, tax int GENERATED ALWAYS AS (vat(net)) STORED);
		INSERT INTO bill VALUES (1, 100);
		CREATE OR REPLACE FUNCTION vat(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT $1 / 4'`)
	pgtest.Must(t, Once(patient(t), p.spec))
	report := p.compare(true)
	if len(report.Objects) != 1 || report.Repaired.Rows() != 0 {
		t.Fatalf("the verdict is %s", asJSON(report))
	}
	p.source.Exec(strings.TrimSuffix(report.Objects[0].Fix, " on source"))
	p.once()
}
