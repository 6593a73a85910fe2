package link

import (
	"fmt"
	"testing"
	"time"

	"waybill/internal/link/health"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/site"
	"waybill/test/proxy"
)

// newDistantPair has a node running, far enough from the target to send batches ahead.
func newDistantPair(t *testing.T, schema, onTarget string) (*pair, *proxy.Proxy) {
	p := newPair(t, schema)
	route, err := proxy.New(p.target.Server.Port)
	pgtest.Must(t, err)
	t.Cleanup(route.Close)
	target, err := pg.ParseEndpoint("target", route.Via(p.target.URL()))
	pgtest.Must(t, err)
	p.spec.To = site.Plain(target)
	p.once()
	p.target.Exec(onTarget)
	route.SetRoundTrip(20 * time.Millisecond)
	startNode(t, p.spec)
	// The first verification stops the lane, which then waits for its answers.
	awaitStatus(t, p.spec, func(s health.Status) bool { return s.VerifiedAt != nil })
	p.ship("INSERT INTO t VALUES (0, 'the table is known')")
	return p, route
}

// ship is wait for a target that may have more objects than the source.
func (p *pair) ship(sql string) {
	p.t.Helper()
	p.source.Exec(sql)
	pgtest.Must(p.t, Wait(patient(p.t), p.spec))
	p.requireSame("TABLE t")
}

const plainTable = "CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE);"

func TestABatchDoesNotWaitForTheLastOnesAnswer(t *testing.T) {
	p, route := newDistantPair(t, plainTable, "SELECT")
	const lane = "SELECT epoch FROM waybill.cursor"
	epoch := p.target.Value(lane)
	route.SilenceAt("never answered", proxy.ToClient)
	for id, v := range []string{"never answered", "sent all the same"} {
		p.source.Exec(fmt.Sprintf("INSERT INTO t VALUES (%d, '%s')", id+1, v))
		p.target.Await("SELECT v FROM t ORDER BY id DESC LIMIT 1", v)
	}
	p.target.Expect(lane, epoch)
	route.Cut()
	route.Mend()
	p.ship("INSERT INTO t VALUES (3, 'after')")
}

// gate makes the first commit of row 1 wait for a lock, and then fail.
const gate = `CREATE SEQUENCE tries;
	CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
	  IF nextval('public.tries') = 1 THEN PERFORM pg_advisory_xact_lock(1); RAISE serialization_failure; END IF;
	  RETURN NULL; END $$;
	CREATE CONSTRAINT TRIGGER gate AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW WHEN (new.id = 1) EXECUTE FUNCTION gate();
	ALTER TABLE t ENABLE ALWAYS TRIGGER gate`

func TestNoBatchCommitsAheadOfOneThatFails(t *testing.T) {
	p, route := newDistantPair(t, plainTable, gate)
	keeper := p.target.Session()
	keeper.Exec("SELECT pg_advisory_lock(1)")
	p.source.Exec("INSERT INTO t VALUES (1, 'fails once')")
	p.target.Await("SELECT is_called FROM tries", "t")
	route.SilenceAt("right behind it", 0) // only to hear it pass
	p.source.Exec("INSERT INTO t VALUES (2, 'right behind it')")
	pgtest.Eventually(t, func() error {
		if unheard := route.Unheard(); len(unheard) > 0 {
			return fmt.Errorf("%q was not sent", unheard)
		}
		return nil
	})
	keeper.Exec("SELECT pg_advisory_unlock(1)")
	p.ship("INSERT INTO t VALUES (3, 'after')")

	t.Log("a missing row, and values that change places, amid a stream of batches")
	p.target.Exec("DELETE FROM t WHERE id = 3")
	p.source.Exec("INSERT INTO t SELECT i, i FROM generate_series(10, 19) i")
	p.source.Exec(`DO $$ BEGIN FOR n IN 1..100 LOOP
		UPDATE t SET v = n || 'th' WHERE id = 3 AND n % 50 = 0;
		UPDATE t SET v = 'spare' WHERE id = 10;
		FOR i IN 11..19 LOOP UPDATE t SET v = (SELECT min(c::text) FROM generate_series(10, 19) c WHERE c::text NOT IN (SELECT v FROM t)) WHERE id = i; END LOOP;
		UPDATE t SET v = (SELECT min(c::text) FROM generate_series(10, 19) c WHERE c::text NOT IN (SELECT v FROM t)) WHERE id = 10;
		COMMIT; PERFORM pg_sleep(0.003); END LOOP; END $$`)
	p.ship("SELECT")
}
