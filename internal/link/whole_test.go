package link

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"waybill/internal/history"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/reconcile"
	"waybill/internal/rows"
)

const shop = `CREATE TABLE customer (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, email text UNIQUE, tags jsonb,
		loud text GENERATED ALWAYS AS (upper(email)) STORED);
	CREATE TABLE sale (id int PRIMARY KEY, customer int REFERENCES customer, cents int);
	CREATE TABLE note (body text);
	INSERT INTO customer (email, tags) SELECT 'c' || g, '["new"]' FROM generate_series(1, 300) g;
	INSERT INTO sale SELECT g, g, 100 FROM generate_series(1, 300) g;
	INSERT INTO note VALUES ('it''s \ here');
	CREATE MATERIALIZED VIEW takings AS SELECT sum(cents) FROM sale;
	CREATE FUNCTION vat() RETURNS int LANGUAGE sql RETURN 19;`

func TestADifferentDefinitionIsFoundMendedOrIgnored(t *testing.T) {
	p := newPair(t, shop)
	p.once()
	p.target.Exec("ALTER TABLE customer DROP CONSTRAINT customer_email_key; CREATE INDEX mine ON sale (cents)")
	if report := p.compare(false); report.Equal() || !strings.Contains(asJSON(report.Objects), "constraint:public.customer.customer_email_key") {
		t.Fatalf("found %s", asJSON(report))
	}
	if s := health.Of(t.Context(), p.spec); s.Health != health.Diverged {
		t.Errorf("status is %s", asJSON(s))
	}
	if report := p.compare(true); !report.Equal() || len(report.Mended) != 1 || len(report.Remarks) != 1 {
		t.Fatalf("after a repair, found %s", asJSON(report))
	}
	p.requireSame("SELECT conname FROM pg_constraint WHERE conrelid = 'customer'::regclass AND contype = 'u'")

	p.once() // with no node, a switchover wants a recent sync
	failsWith(t, p.trySwitch(patient(t)), "index:public.mine")
	p.spec.Ignore = pg.IgnoreList{{Kind: pg.KindIndex, Pattern: "public.mine"}}
	p.once()
	p.switchOver()
}

func TestAdoptionWritesOnlyWhatDiffersAndSavesWhatItOverwrites(t *testing.T) {
	p := newPair(t, shop)
	p.target.Exec(shop)
	p.target.Exec("UPDATE customer SET tags = '[\"mine\"]' WHERE id = 1; INSERT INTO note VALUES (NULL)")
	backup := p.target.Contents()
	untouched := p.target.Value("SELECT xmin FROM sale WHERE id = 9")
	p.source.Exec(`DELETE FROM sale WHERE id = 2; DELETE FROM customer WHERE id = 2; UPDATE sale SET cents = 5 WHERE id = 3;
		CREATE OR REPLACE FUNCTION vat() RETURNS int LANGUAGE sql RETURN 20; CREATE TABLE later AS SELECT 1 AS n;
		REFRESH MATERIALIZED VIEW takings`)
	failsWith(t, Once(patient(t), p.spec), "--adopt")

	p.spec.Adopt = true
	p.once()
	p.requireSame("SELECT vat(), * FROM takings")
	p.requireEqual(false)
	p.target.Expect("SELECT count(*) FROM sale WHERE xmin::text <> "+pg.Literal(untouched), "1")

	files, err := history.List(p.spec.DataDir)
	if err != nil || len(files) != 1 || files[0].Rows != 5 {
		t.Fatalf("saved %s: %v", asJSON(files), err)
	}
	var script strings.Builder
	pgtest.Must(t, history.WriteSQL(&script, files[0].Path))
	p.source.Exec(script.String() + "DROP TABLE later; REFRESH MATERIALIZED VIEW takings")
	p.once()
	pgtest.SameLines(t, backup, p.target.Contents())
}

func TestAdoptionThatWouldEmptyTheTargetIsHeld(t *testing.T) {
	p := newPair(t, shop+"TRUNCATE customer CASCADE")
	p.target.Exec(shop)
	p.spec.Adopt = true
	failsWith(t, Once(patient(t), p.spec), "600 of the target's 601 rows")
	p.target.Expect("SELECT count(*) FROM sale", "300")
	_, err := Resync(patient(t), p.spec, state.ResyncOptions{AcceptSource: true})
	pgtest.Must(t, err)
	p.once()
}

func TestCheckNamesEveryTableThatMayNotTakeTheRows(t *testing.T) {
	p := newPair(t, "")
	misfits := map[string]string{
		"split":   "TABLE split (id int, n bigint) PARTITION BY HASH (id)",
		"seen":    "VIEW seen AS SELECT 1 AS id",
		"narrow":  "TABLE narrow (id int, n smallint)",
		"checked": "TABLE checked (id int CHECK (id > 5), n bigint)",
		"demands": "TABLE demands (id int, n bigint, more int NOT NULL)",
		"wide":    "TABLE wide (id bigint, n numeric, more int)",
	}
	for name, definition := range misfits {
		p.source.Exec(fmt.Sprintf("CREATE TABLE %s (id int, n bigint); INSERT INTO %[1]s VALUES (1, 1 << 20)", name))
		p.target.Exec("CREATE " + definition)
	}
	obstacles := fmt.Sprint(Check(t.Context(), p.spec).Err())
	for name := range misfits {
		if named := strings.Contains(obstacles, "public."+name); named != (name != "wide") {
			t.Errorf("about %s, check says:\n%s", name, obstacles)
		}
	}
	p.target.Exec("DROP TABLE split, narrow, checked, demands; DROP VIEW seen")
	pgtest.Must(t, Check(t.Context(), p.spec).Err())
	pgtest.Must(t, Once(patient(t), p.spec))
	p.requireSame("SELECT id, n FROM wide")
}

func TestAMaterializedViewWithOtherRowsStopsASwitchover(t *testing.T) {
	eachRole(t, func(t *testing.T, p *pair) {
		p.source.Exec(`CREATE TABLE stage (id int PRIMARY KEY); INSERT INTO stage VALUES (1), (2);
			CREATE MATERIALIZED VIEW nightly AS TABLE stage; CREATE UNIQUE INDEX ON nightly (id);
			CREATE MATERIALIZED VIEW steady AS SELECT 1 AS n; CREATE MATERIALIZED VIEW unfilled AS TABLE stage WITH NO DATA;
			UPDATE stage SET id = 3 WHERE id = 2`)
		requireViews := func(remarks, unchecked int) *reconcile.Report {
			t.Helper()
			report := p.compare(false)
			if !report.Equal() || len(report.Remarks) != remarks || len(report.Unchecked) != unchecked {
				t.Fatalf("found %s", asJSON(report))
			}
			return report
		}
		p.once()
		cure := requireViews(1, 0).Remarks[0].Fix
		failsWith(t, p.trySwitch(patient(t)), "contents:public.nightly")

		t.Log("a refresh that comes during the comparison, or has yet to arrive, is no difference and no proof")
		report, err := verify.Run(after(t, "views listed", func() error { return p.source.Try(cure) }), p.spec, state.VerifyOptions{})
		if err != nil || len(report.Unchecked) != 1 {
			t.Fatalf("found %s, error %v", asJSON(report), err)
		}
		requireViews(0, 1)
		p.once()
		p.requireSame("SELECT id FROM nightly ORDER BY id")
		requireViews(0, 0)

		if p.source.Value("SHOW is_superuser") == "off" {
			p.target.Exec("ALTER MATERIALIZED VIEW steady OWNER TO pg_monitor")
			if report := p.compare(false); len(report.Unchecked) != 1 || !strings.Contains(report.Unchecked[0].Detail, "SELECT") {
				t.Fatalf("with a view that the role may not read, found %s", asJSON(report))
			}
			p.target.Exec("ALTER MATERIALIZED VIEW steady OWNER TO " + pg.Ident(p.spec.To.Home().User()))
			requireViews(0, 0)
		}

		t.Log("a refresh after the comparison calls the switchover off")
		late := after(t, "prepared", func() error { return p.source.Try("REFRESH MATERIALIZED VIEW CONCURRENTLY nightly") })
		failsWith(t, p.trySwitch(late), "public.nightly was refreshed after")

		t.Log("a view whose rows are ignored is still refreshed")
		p.source.Exec("INSERT INTO stage VALUES (4); REFRESH MATERIALIZED VIEW nightly; DELETE FROM stage WHERE id < 4")
		p.spec.Ignore = pg.IgnoreList{{Kind: pg.KindContents, Pattern: "public.nightly"}}
		p.once()
		p.target.Expect("TABLE nightly", "4")
		pgtest.Must(t, p.trySwitch(after(t, "prepared", func() error { return p.source.Try("REFRESH MATERIALIZED VIEW nightly") })))
	})
}

func TestRowsOnlyFindsTheRowsThatAParentShows(t *testing.T) {
	const tables = `CREATE TABLE sale (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF sale FOR VALUES IN (1);
		INSERT INTO sale VALUES (1); CREATE MATERIALIZED VIEW sales AS SELECT count(*) FROM sale; CREATE VIEW v AS SELECT 1`
	p := newPair(t, tables)
	p.target.Exec(tables)
	ruled := p.spec
	ruled.Rules = rows.Rules{{Schema: "public", Table: "sale", Where: "id > 0"}}
	if report, err := verify.Run(patient(t), ruled, state.VerifyOptions{RowsOnly: true}); err != nil || len(report.Unchecked) != 1 {
		t.Fatalf("a view over filtered rows gave %s, error %v", asJSON(report), err)
	}
	for _, linked := range []bool{false, true} {
		if linked {
			p.spec.Adopt = true
			p.once()
		}
		p.target.Exec(`CREATE TABLE more PARTITION OF sale FOR VALUES IN (2, 3); INSERT INTO sale VALUES (2), (3);
			ALTER TABLE sale DETACH PARTITION one; REFRESH MATERIALIZED VIEW sales; COMMENT ON VIEW v IS 'no row'; CREATE INDEX ON one (id)`)
		report, err := verify.Run(patient(t), p.spec, state.VerifyOptions{RowsOnly: true, Repair: true})
		pgtest.Must(t, err)
		var names []string
		for _, f := range slices.Concat(report.Objects, report.Remarks) {
			names = append(names, f.Name)
		}
		if fmt.Sprint(names) != "[public.more public.one public.sales]" {
			t.Fatalf("linked %t, found %s", linked, asJSON(report))
		}
		p.target.Exec("DROP TABLE more; ALTER TABLE sale ATTACH PARTITION one FOR VALUES IN (1)")
	}
}

func TestCheckNamesAGrantorThatTheRoleCannotActAs(t *testing.T) {
	p := newPair(t, "")
	p.asOwner()
	p.source.Exec(`CREATE TABLE t (id int PRIMARY KEY); GRANT SELECT ON t TO pg_monitor WITH GRANT OPTION;
		SET ROLE pg_monitor; GRANT SELECT ON t TO PUBLIC`)
	if report := asJSON(Check(t.Context(), p.spec)); !strings.Contains(report, "cannot grant as role") {
		t.Errorf("check says %s", report)
	}
}
