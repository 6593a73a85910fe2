package reconcile

import (
	"fmt"
	"testing"

	"waybill/internal/change"
	"waybill/internal/pgtest"
)

const gap = `UPDATE account SET balance = -1 WHERE id BETWEEN 1 AND 30; UPDATE account SET balance = balance WHERE id BETWEEN 31 AND 60;
	DELETE FROM account WHERE id BETWEEN 101 AND 400; INSERT INTO account SELECT generate_series(7001, 7020)`

var gapWrites = Outcome{Inserted: 20, Updated: 30, Deleted: 300}

// markOldRow damages a row that only a digest would read, which shows the method that a recovery used.
func (r *rig) markOldRow() { r.target.Exec("UPDATE account SET note = 'mark' WHERE id = 5000") }

func (r *rig) expectRecovery(horizon change.XID, want Outcome) {
	r.t.Helper()
	got, err := r.now().Recover(r.t.Context(), r.scopes(), horizon)
	expect(r.t, got, want, err)
}

func TestRecoverWritesOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	r := newRig(t, accounts)
	horizon := r.horizon()
	r.source.Exec(gap)
	r.source.Exec("VACUUM (FULL, FREEZE) account")
	r.markOldRow()
	r.expectRecovery(horizon, gapWrites)
	r.target.Await("SELECT n_tup_ins - 6000, n_tup_upd - 1, n_tup_del FROM pg_stat_user_tables WHERE relname = 'account' AND pg_stat_force_next_flush() IS NOT NULL", "20|30|300")
	r.expectRecovery(horizon, Outcome{})

	for _, useless := range []change.XID{0, r.horizon() + 1<<20} {
		r.markOldRow()
		r.expectRecovery(useless, Outcome{Updated: 1})
	}
	r.expectEqual()
}

func TestRecoverFindsKeysThatTheTargetHadLost(t *testing.T) {
	t.Parallel()
	r := newRig(t, accounts)
	r.target.Exec("UPDATE account SET id = -id WHERE id <= 100")
	r.expectRecovery(r.horizon(), Outcome{Inserted: 100, Deleted: 100})
	r.expectEqual()
}

func TestRecoverAcrossWraparound(t *testing.T) {
	t.Parallel()
	server := pgtest.NewServer(t, pgtest.SourceInstall(t), "autovacuum=off")
	r := rigOn(t, pgtest.Open(t, server, "postgres"), pgtest.Target(t), "")
	pgtest.JumpToXID(t, r.source, 1<<32-5)
	r.both(accounts + "ANALYZE account")
	r.markOldRow()
	horizon := r.horizon()
	for id := range 10 { // some before the ids wrap, and some after
		r.source.Exec(fmt.Sprintf("UPDATE account SET note = 'near' WHERE id = %d", 1000+id))
	}
	r.source.Exec(gap)
	r.source.Expect("SELECT pg_current_xact_id() > '4294967296'", "t")
	r.expectRecovery(horizon, Outcome{Inserted: 20, Updated: 40, Deleted: 300})

	// A horizon more than 2^31 ids old is out of age's reach.
	r.source.Exec("UPDATE account SET note = 'far' WHERE id = 2000")
	pgtest.JumpToXID(t, r.source, 1<<32+3<<30)
	r.source.Exec("UPDATE account SET note = 'far' WHERE id = 2001")
	r.expectRecovery(horizon, Outcome{Updated: 2})
	r.equalize(Outcome{Updated: 1}) // the mark
}

func TestSinceSQLRefusesHorizonsOutOfReach(t *testing.T) {
	snapshot := change.Snapshot{Xmin: 5 << 32, Xmax: 5<<32 + 10}
	for horizon, usable := range map[change.XID]bool{
		0: false, snapshot.Xmax + 1: false, snapshot.Xmax - 1<<32: false,
		snapshot.Xmax: true, snapshot.Xmax - 1<<31: true, snapshot.Xmax - 1<<32 + 1: true,
	} {
		if got := sinceSQL(horizon, snapshot) != ""; got != usable {
			t.Errorf("horizon %d: usable is %t", horizon, got)
		}
	}
}

func TestSharedCountsNoKeyThatTheSourceLacks(t *testing.T) {
	t.Parallel()
	r := newRig(t, accounts)
	for _, c := range []struct {
		sql         string
		least, most int64
	}{{gap, 4000, 5700}, {"UPDATE account SET id = -id", 0, 0}} {
		r.source.Exec(c.sql)
		shared, err := r.now().Shared(t.Context(), r.scopes())
		pgtest.Must(t, err)
		if rows := shared[r.scopes()[0].Table]; rows < c.least || rows > c.most {
			t.Errorf("after %s, it counts %d", c.sql, rows)
		}
	}
}
