package link

import (
	"strings"
	"testing"

	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestATableThatIsRenamedOutOfThePatternsStaysInTheLink(t *testing.T) {
	p := newPair(t, "CREATE TABLE orders (id int PRIMARY KEY); CREATE TABLE notes (id int PRIMARY KEY)")
	p.spec.Tables = []string{"orders", "notes"}
	p.once()
	p.source.Exec("ALTER TABLE orders RENAME TO purchases; INSERT INTO purchases VALUES (1)")
	if report, err := verify.Run(patient(t), p.spec, state.VerifyOptions{}); err == nil && report.Equal() {
		t.Fatal("verify overlooked the renamed table")
	}
	p.once()
	stop := startNode(t, p.spec)
	p.wait()
	p.source.Exec("ALTER TABLE purchases RENAME TO sales; INSERT INTO sales VALUES (2)")
	p.wait()
	stop()

	p.spec.Tables = []string{"notes"}
	p.source.Exec("INSERT INTO sales VALUES (3)")
	pgtest.Must(t, Once(patient(t), p.spec))
	p.source.Expect("SELECT tablename FROM pg_publication_tables WHERE schemaname = 'public'", "notes")
}

func TestANewLinkSparesSubscribersOfAllTables(t *testing.T) {
	p := newPair(t, "CREATE TABLE orders (id int PRIMARY KEY); CREATE PUBLICATION feed FOR ALL TABLES WITH (publish = 'insert')")
	p.target.Exec("CREATE PUBLICATION onward FOR ALL TABLES")
	err := Once(patient(t), p.spec)
	if err == nil || !strings.Contains(err.Error(), "publication:onward") {
		t.Fatal(err)
	}
	for _, db := range []*pgtest.DB{p.source, p.target} {
		db.Expect("SELECT to_regnamespace('waybill') IS NULL", "t")
	}
	_, cure, _ := strings.Cut(err.Error(), "BEGIN;")
	cure, _, _ = strings.Cut(cure, "COMMIT;")
	p.source.Exec(cure)
	p.spec.Ignore = pg.IgnoreList{{Kind: pg.KindPublication, Pattern: "on*"}}
	p.once()
	p.source.Expect("SELECT tablename, pubupdate FROM pg_publication_tables JOIN pg_publication USING (pubname) WHERE pubname = 'feed'", "orders|f")

	p.spec.Ignore = nil
	p.source.Exec("CREATE PUBLICATION later FOR ALL TABLES")
	p.once()
	for _, f := range Check(t.Context(), p.spec).Findings {
		if strings.Contains(f.What, "onward") {
			t.Errorf("the link forgot what it ignores: %s", f)
		}
	}
}
