package link

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func (p *pair) verify(options state.VerifyOptions, wantEqual bool) {
	p.t.Helper()
	if report, err := verify.Run(patient(p.t), p.spec, options); err != nil || report.Equal() != wantEqual {
		p.t.Fatal(asJSON(report), err)
	}
}

func TestVerifyLeavesALaneToANodeThatIsBetweenSessions(t *testing.T) {
	p := newPair(t, accounts)
	p.once()
	p.source.Exec("UPDATE accounts SET balance = balance + 1")
	found, err := state.Find(t.Context(), p.spec)
	pgtest.Must(t, err)
	pgtest.Must(t, found.Lane(0).Announce(t.Context(), p.source.Connect()))

	epoch, verified := p.target.Value("SELECT epoch FROM waybill.cursor"), make(chan error, 1)
	go func() {
		_, err := verify.Run(patient(t), p.spec, state.VerifyOptions{})
		verified <- err
	}()
	p.target.Await("SELECT epoch > "+epoch+" FROM waybill.cursor", "t")
	startNode(t, p.spec)
	pgtest.Must(t, <-verified)
	p.source.Await(fmt.Sprint("SELECT count(*) FROM pg_locks WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND classid = ", pg.LockReaderAlive), "2")
}

func TestComparingOnlyRowsDoesNotClearABadIndex(t *testing.T) {
	p := newPair(t, accounts+"CREATE INDEX bad ON accounts (balance)")
	p.once()
	p.target.Exec("UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'bad'::regclass")
	p.verify(state.VerifyOptions{}, false)
	p.verify(state.VerifyOptions{RowsOnly: true}, true)
	if s := health.Of(t.Context(), p.spec); s.Health != health.Diverged {
		t.Fatalf("status is %s", asJSON(s))
	}
	p.verify(state.VerifyOptions{Repair: true}, true)
	if s := health.Of(t.Context(), p.spec); s.Health == health.Diverged {
		t.Fatalf("status is %s", asJSON(s))
	}
}

func TestVerifyingSomeTablesChangesOnlyTheirVerdicts(t *testing.T) {
	p := newPair(t, "CREATE TABLE a (n int); CREATE TABLE b (n int)")
	p.once()
	p.target.Exec("INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)")
	only := func(table string, repair bool, want string) {
		t.Helper()
		p.spec.Tables = []string{table}
		p.verify(state.VerifyOptions{Repair: repair}, repair)
		p.target.Expect("SELECT jsonb_path_query_array(differences, '$.table') FROM waybill.verdict", want)
	}
	only("a", false, `["public.a"]`)
	only("b", false, `["public.b", "public.a"]`)
	only("a", true, `["public.b"]`)
	only("b", true, `[]`)
	if s := health.Of(t.Context(), p.spec); s.Health == health.Diverged || s.Health == health.Healthy {
		t.Fatalf("status is %s", asJSON(s))
	}
}

func TestOnlySyncChangesALinksTables(t *testing.T) {
	p := newPair(t, accounts+"CREATE TABLE kept (); CREATE TABLE other ()")
	p.spec.Name, p.spec.ExcludeTables = "named", []string{"other"}
	pgtest.Must(t, Once(patient(t), p.spec))
	p.spec.ExcludeTables = nil
	for pattern, want := range map[string]string{"account": "no table", "*": "public.other is not part"} {
		p.spec.Tables = []string{pattern}
		if report, err := verify.Run(patient(t), p.spec, state.VerifyOptions{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Fatal(report, err)
		}
	}
	p.spec.Tables = []string{"kept"}
	p.verify(state.VerifyOptions{}, true)
	pgtest.Must(t, Pause(t.Context(), p.spec))
	p.target.Expect("SELECT tables, exclude_tables, (SELECT count(*) FROM waybill.verdict) FROM waybill.link", "NULL|{other}|0")
}

func TestASequenceThatWasJustReplacedIsNoDifference(t *testing.T) {
	p := newPair(t, accounts+"CREATE SEQUENCE spare")
	startNode(t, p.spec)
	p.wait()
	p.source.Exec("DROP SEQUENCE spare; DROP TABLE accounts; CREATE TABLE accounts (id serial PRIMARY KEY)")
	p.verify(state.VerifyOptions{}, true)
}
