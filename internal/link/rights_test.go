package link

import (
	"os"
	"strings"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
)

// requireNoEscape reads the servers' logs, since a statement that fails may be tried again in another way.
func (p *pair) requireNoEscape() {
	p.t.Helper()
	for _, db := range []*pgtest.DB{p.source, p.target} {
		log, err := os.ReadFile(db.Server.Log())
		pgtest.Must(p.t, err)
		if _, context, found := strings.Cut(string(log), "ERROR:  ran as a superuser"); found {
			p.t.Fatalf("an ordinary role's function ran as a superuser: %.1500s", context)
		}
	}
}

func newHostilePair(t *testing.T, schema string) *pair {
	p := newPair(t, pgtest.Hostile+schema)
	p.target.Exec("DO $$ BEGIN CREATE ROLE hostile; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$")
	return p
}

func TestDDLThatRunsCodeAsItIsReadRunsAsItsAuthor(t *testing.T) {
	const objects = `SET LOCAL waybill.session = off;
		CREATE TABLE listed# (id int PRIMARY KEY, list code[] DEFAULT '{1}');
		CREATE INDEX ON listed# (id) WHERE list = '{2}';
		CREATE VIEW shown# AS SELECT '{3}'::code[];
		CREATE TABLE computed# (id int PRIMARY KEY, fine boolean GENERATED ALWAYS AS (ok(4) AND id > 0) STORED);
		CREATE TABLE parted# (id code) PARTITION BY LIST (id);
		CREATE TABLE part# PARTITION OF parted# FOR VALUES IN (5);
		INSERT INTO listed# VALUES (1); INSERT INTO computed# VALUES (1); INSERT INTO parted# VALUES (5);`
	p := newHostilePair(t, strings.ReplaceAll(objects, "#", "_first")+"RESET ROLE; REVOKE CREATE ON SCHEMA public FROM hostile")
	p.once()
	p.requireEqual(false)

	p.source.Exec("GRANT CREATE ON SCHEMA public TO hostile; SET LOCAL ROLE hostile;" + strings.ReplaceAll(objects, "#", "_later") + `
		CREATE INDEX passing ON listed_first (id) WHERE ok(6);
		ALTER TABLE listed_first ADD FOREIGN KEY (id) REFERENCES computed_first;
		DROP INDEX passing`)
	p.once()
	p.requireEqual(false)
	p.requireNoEscape()
}

func TestATableArrivesThatItsOwnerCouldNotHaveMade(t *testing.T) {
	p := newHostilePair(t, `RESET ROLE; CREATE SCHEMA closed;
		CREATE TABLE closed.customer (id int PRIMARY KEY, other int); GRANT REFERENCES (other) ON closed.customer TO hostile;
		CREATE SCHEMA kinds; CREATE DOMAIN kinds.label AS text;
		CREATE TABLE closed.invoice (id int PRIMARY KEY REFERENCES closed.customer, labels kinds.label[] DEFAULT '{}');
		ALTER TABLE closed.invoice OWNER TO hostile;
		SET LOCAL waybill.session = off; CREATE INDEX ON closed.invoice (ok(id + 1));
		INSERT INTO closed.customer VALUES (1); INSERT INTO closed.invoice VALUES (1)`)
	p.once()
	p.requireEqual(false)
	p.requireNoEscape()
}

func TestWhatAMissingRoleOwnsIsNotLeftToASuperuser(t *testing.T) {
	p := newHostilePair(t, "")
	p.once()
	role := "absent_" + p.source.Name
	p.source.Exec("CREATE ROLE " + role + "; GRANT CREATE ON SCHEMA public TO " + role + "; SET LOCAL ROLE " + role + `;
		CREATE TABLE item (id int PRIMARY KEY); INSERT INTO item VALUES (1);
		CREATE INDEX ON item (ok(id)); CREATE MATERIALIZED VIEW summary AS SELECT ok(id) FROM item`)
	p.once()
	p.target.Expect("SELECT DISTINCT relowner::regrole FROM pg_class WHERE relname IN ('item', 'summary')", "pg_database_owner")
	p.target.Exec("CREATE ROLE " + role)
	p.once()
	p.requireEqual(false)
	p.requireNoEscape()
}

func TestASuperuserReadsNoTableWhosePlanningCallsItsOwnersCode(t *testing.T) {
	p := newHostilePair(t, `SET LOCAL waybill.session = off;
		CREATE FUNCTION fine(int) RETURNS boolean LANGUAGE sql IMMUTABLE AS 'SELECT public.ok($1)';
		CREATE TABLE item (id int PRIMARY KEY); INSERT INTO item VALUES (1);
		CREATE INDEX ON item (fine(id)) WHERE id > 0;
		CREATE STATISTICS folded ON (ok(0) AND id > 0) FROM item`)
	const refusal = "will not read table public.item as a superuser"
	if report := Check(patient(t), p.spec); !strings.Contains(asJSON(report), refusal) {
		t.Errorf("check found %s", asJSON(report))
	}
	failsWith(t, Once(patient(t), p.spec), refusal)

	p.source.Exec("DROP STATISTICS folded")
	p.once()
	p.requireEqual(false)
	p.requireNoEscape()
}

func TestWhatACrashTakesFromAnUnloggedTableIsSaved(t *testing.T) {
	t.Parallel()
	source := pgtest.NewDB(t, pgtest.NewServer(t, pgtest.SourceInstall(t)))
	p := pairOf(t, source, pgtest.Target(t), "CREATE UNLOGGED TABLE basket (id int PRIMARY KEY); INSERT INTO basket VALUES (1), (2), (3)")
	requireSaved := func(rows int64) {
		t.Helper()
		p.once()
		if status := health.Of(t.Context(), p.spec); status.RowsSaved != rows {
			t.Fatalf("status is %s", asJSON(status))
		}
	}
	p.once()
	p.source.Exec("DELETE FROM basket WHERE id = 3")
	requireSaved(0)

	pgtest.Must(t, source.Server.Crash())
	pgtest.Must(t, source.Server.Start(t.Context()))
	p.source = source.Session()
	requireSaved(2)
}

func TestDropWaitsIfItCannotTellACopyFromItsOriginal(t *testing.T) {
	p := newPair(t, accounts)
	p.once()
	p.switchOver()
	p.target.Exec("ALTER TABLE waybill.handover RENAME TO unreadable")
	_, err := Drop(patient(t), p.spec)
	failsWith(t, err, "from a copy of it")
	p.target.Expect("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "1")
}
