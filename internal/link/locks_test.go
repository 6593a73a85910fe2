package link

import (
	"fmt"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pgtest"
)

// The catalog functions lock each of these objects in their own way.
const variedSchema = `CREATE TABLE slow (id int PRIMARY KEY); INSERT INTO slow VALUES (1);
	CREATE TABLE item (id serial PRIMARY KEY, n int DEFAULT 1 CHECK (n > 0));
	CREATE TABLE event (at int) PARTITION BY RANGE (at); CREATE TABLE event_0 PARTITION OF event DEFAULT;
	CREATE VIEW cheap AS SELECT * FROM item WHERE n < 5; CREATE SEQUENCE ticket`

const migration = `SET LOCAL lock_timeout = '30s'; LOCK item, event, cheap; ALTER SEQUENCE ticket OWNER TO pg_monitor`

const waitingForATable = `FROM pg_locks JOIN pg_stat_activity USING (pid)
	WHERE datname = current_database() AND application_name = 'waybill' AND locktype = 'relation' AND NOT granted`

func TestASnapshotKeepsNoLockOnWhatItIsNotReading(t *testing.T) {
	for _, phase := range []string{"recovery", "verification", "live verification"} {
		t.Run(phase, func(t *testing.T) {
			p := newPair(t, variedSchema)
			p.once()
			work := func() error {
				_, err := verify.Run(patient(t), p.spec, state.VerifyOptions{})
				return err
			}
			switch phase {
			case "recovery":
				p.source.Await("SELECT count(pg_drop_replication_slot(slot_name)) FROM pg_replication_slots WHERE database = current_database() AND NOT temporary", "1")
				work = func() error { return Once(patient(t), p.spec) }
			case "live verification":
				startNode(t, p.spec)
				awaitStatus(t, p.spec, func(s health.Status) bool { return s.Health == health.Healthy })
			}
			blocker := p.target.Session()
			blocker.Exec("BEGIN; LOCK slow")
			done := make(chan error)
			go func() { done <- work() }()
			p.target.Await("SELECT count(*) > 0 "+waitingForATable, "t")
			for _, db := range []*pgtest.DB{p.source, p.target} {
				db.Exec("BEGIN;" + migration + "; ROLLBACK")
			}
			blocker.Exec("ROLLBACK")
			pgtest.Must(t, <-done)
		})
	}
}

func TestALinkGivesWayToAMigrationAndShipsMeanwhile(t *testing.T) {
	p := newPair(t, variedSchema)
	startNode(t, p.spec)
	p.wait()
	for _, lock := range []string{"LOCK item, event, cheap", "ALTER SEQUENCE ticket OWNER TO pg_monitor"} {
		application := p.source.Session()
		application.Exec("BEGIN;" + lock)
		p.source.Exec("COMMENT ON TABLE slow IS '" + lock + "'") // which has the catalogs compared
		waits := map[string]bool{}
		pgtest.Eventually(t, func() error {
			for _, start := range p.source.Query("SELECT waitstart " + waitingForATable + " AND waitstart IS NOT NULL") {
				waits[start] = true
			}
			if len(waits) < 3 {
				return fmt.Errorf("%s: Waybill began to wait only at %v", lock, waits)
			}
			return nil
		})
		id := p.source.Value("INSERT INTO slow SELECT max(id) + 1 FROM slow RETURNING id")
		p.target.Await("SELECT max(id) FROM slow", id)
		application.Exec("ROLLBACK")
	}
	p.wait()
}
