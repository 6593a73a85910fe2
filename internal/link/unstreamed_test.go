package link

import (
	"errors"
	"strings"
	"testing"

	"waybill/internal/link/handover"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

const largeObjectsSQL = `SELECT oid, md5(lo_get(oid)), lomowner::regrole, obj_description(oid, 'pg_largeobject'),
	ARRAY(SELECT concat(grantor::regrole, grantee::regrole, privilege_type, is_grantable) FROM aclexplode(coalesce(lomacl, acldefault('L', lomowner))) ORDER BY 1)
	FROM pg_largeobject_metadata`

func TestLargeObjectsAreCarriedVerifiedAndRepaired(t *testing.T) {
	eachRole(t, func(t *testing.T, p *pair) {
		p.source.Exec(`CREATE TABLE contract (id int PRIMARY KEY, scan oid);
			SELECT lo_from_bytea(n, n::text::bytea) FROM generate_series(1001, 1600) n;
			SELECT lo_create(1), lo_from_bytea(2, repeat('ab', 1 << 19)::bytea), lo_create(3), lo_put(3, 2500000, 'after a hole');
			GRANT SELECT ON LARGE OBJECT 1001 TO PUBLIC; GRANT UPDATE ON LARGE OBJECT 1002 TO pg_monitor WITH GRANT OPTION;
			COMMENT ON LARGE OBJECT 1003 IS 'it''s signed'`)
		p.once()
		p.requireSame(largeObjectsSQL)
		if p.source.Value("SHOW is_superuser") == "on" {
			p.source.Exec(`SET ROLE pg_monitor; GRANT UPDATE ON LARGE OBJECT 1002 TO pg_signal_backend; RESET ROLE;
				GRANT UPDATE ON LARGE OBJECT 1002 TO pg_signal_backend`)
			p.once()
			p.source.Exec("REVOKE UPDATE ON LARGE OBJECT 1002 FROM pg_signal_backend") // which changes only who has granted it
		}

		const untouched = "SELECT xmin FROM pg_largeobject_metadata WHERE oid = 1100"
		written := p.target.Value(untouched)
		p.source.Exec(`SELECT lo_put(1004, 1, 'x'), lo_unlink(1005), lo_from_bytea(4000000000, 'new'), lo_truncate(lo_open(3, 131072), 2048);
			REVOKE ALL ON LARGE OBJECT 1001 FROM PUBLIC; COMMENT ON LARGE OBJECT 1003 IS NULL`)
		if _, err := verify.Run(patient(t), p.spec, state.VerifyOptions{}); err == nil || !strings.Contains(err.Error(), "no verdict") {
			t.Fatalf("changes that were yet to be carried gave %v", err)
		}
		p.once()
		p.requireSame(largeObjectsSQL)
		p.target.Expect(untouched, written)

		p.target.Exec(`SELECT lo_put(1010, 0, 'x'), lo_unlink(1011), lo_from_bytea(77, 'only here'); GRANT ALL ON LARGE OBJECT 1012 TO PUBLIC;
			ALTER LARGE OBJECT 77 OWNER TO ` + pg.Ident(p.spec.To.Home().User()))
		if report := p.compare(false); len(report.Objects) != 4 {
			t.Fatalf("the verdict is %s", asJSON(report))
		}
		if report := p.compare(true); !report.Equal() || report.Repaired.Saved != 2 {
			t.Fatalf("the verdict is %s", asJSON(report))
		}
		p.requireSame(largeObjectsSQL)

		p.once() // with no node, a switchover wants a recent sync
		p.source.Exec("SELECT lo_put(1020, 0, 'last')")
		_, err := handover.Switchover(patient(t), handover.Options{}, p.spec)
		pgtest.Must(t, err)
		p.target.Expect("SELECT lo_get(1020) = 'last'", "t")
		p.target.Exec("SET ROLE " + pg.Ident(p.spec.To.Home().User()) + "; SELECT lo_unlink(1021), lo_put(1022, 0, 'back'), lo_create(9)")
		pgtest.Must(t, Once(patient(t), p.spec.Reversed()))
		p.requireSame(largeObjectsSQL)
	})
}

func TestALargeObjectThatCannotBeReadIsNamedAndStopsASwitchover(t *testing.T) {
	p := newPair(t, "SELECT lo_from_bytea(7, 'secret')")
	p.asOwner()
	p.once()
	if report := p.compare(false); len(report.Objects) != 1 || report.Objects[0].Ignore.String() != "large-object:7" {
		t.Fatalf("the verdict is %s", asJSON(report))
	}
	p.target.Exec("DELETE FROM waybill.verdict")
	if _, err := handover.Switchover(patient(t), handover.Options{}, p.spec); !errors.Is(err, handover.ErrFindings) {
		t.Fatalf("the switchover gave %v", err)
	}
	p.spec.Ignore = pg.IgnoreList{{Kind: pg.KindLargeObject, Pattern: "7"}}
	p.once()
	p.requireEqual(false)
}

func TestTheUsersRowsInAnExtensionsTablesAreCarried(t *testing.T) {
	// No extension that comes with PostgreSQL has a configuration table, so one is given what its script would make.
	const extension = `CREATE EXTENSION hstore; CREATE TABLE job (id serial PRIMARY KEY, command text, built_in boolean);
		ALTER EXTENSION hstore ADD TABLE job; ALTER EXTENSION hstore ADD SEQUENCE job_id_seq;
		UPDATE pg_extension SET extconfig = ARRAY['job'::regclass::oid], extcondition = '{WHERE NOT built_in}' WHERE extname = 'hstore';
		INSERT INTO job VALUES (-1, current_database() || inet_server_port(), true);`
	p := newPair(t, extension+`INSERT INTO job VALUES (DEFAULT, 'bill', false);
		CREATE TABLE template (id int PRIMARY KEY); INSERT INTO template VALUES (1); ALTER EXTENSION hstore ADD TABLE template`)
	p.target.Exec(extension)
	builtIn := p.target.Value("SELECT command FROM job")
	requireCarried := func() {
		t.Helper()
		p.requireSame("SELECT * FROM job WHERE NOT built_in")
		p.target.Expect("SELECT command FROM job WHERE built_in", builtIn)
		p.requireSame("SELECT last_value, is_called FROM job_id_seq")
		p.requireSame("TABLE template")
		p.requireSame("SELECT objid::regclass FROM pg_depend WHERE deptype = 'e' AND classid = 'pg_class'::regclass")
	}
	for _, sql := range []string{
		"",
		`INSERT INTO job VALUES (DEFAULT, 'clean', false); DELETE FROM job WHERE id = 1; INSERT INTO template VALUES (2);
		CREATE TABLE later (); ALTER EXTENSION hstore ADD TABLE later`,
		"ALTER EXTENSION hstore DROP TABLE later; DROP TABLE later",
	} {
		p.source.Exec(sql)
		pgtest.Must(t, Once(patient(t), p.spec))
		requireCarried()
	}
	p.target.Exec("UPDATE job SET command = 'damaged' WHERE id = 2; DELETE FROM template")
	if report := p.compare(false); len(report.Tables) != 2 {
		t.Fatalf("the verdict is %s", asJSON(report))
	}
	p.requireEqual(true)
	requireCarried()
}
