package test

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
	"waybill/test/harness"
)

const (
	// lostChanges reach the target, but not the history that survives.
	lostChanges = `UPDATE stock SET note = 'lost update' WHERE id = 500; INSERT INTO stock VALUES (8000, 0, 'lost insert');
		DELETE FROM stock WHERE id = 501`
	lostRows = 3
)

func standbyOf(t *testing.T, primary *pgtest.DB, settings ...string) *pgtest.DB {
	server, err := primary.Server.Standby(t.Context(), settings...)
	pgtest.Must(t, err)
	return pgtest.Open(t, pgtest.Own(t, server), primary.Name)
}

// eitherHost lists both servers in one URL.
func eitherHost(a, b *pgtest.DB) string {
	return strings.Replace(a.URL(), "/"+a.Name+"?", fmt.Sprintf(",127.0.0.1:%d/%s?", b.Server.Port, a.Name), 1)
}

func awaitReplay(primary, standby *pgtest.DB) {
	standby.Await("SELECT pg_last_wal_replay_lsn() >= '"+primary.Value("SELECT pg_current_wal_flush_lsn()")+"'", "t")
}

// expectFork checks that the target follows its new source, and saved what that cost it.
func (s shipped) expectFork() {
	s.t.Helper()
	s.source.Exec(stockChanges)
	s.expectForkRecovered()
}

func (s shipped) expectForkRecovered() {
	s.t.Helper()
	s.expectRecovered(1, stockChangedRows+lostRows)
	saved := harness.Saved(s.t, s.Waybill)
	requireText(s.t, saved, "lost update", "lost insert")
	if status := s.Status(); status.RowsSaved != int64(strings.Count(saved, "\n")) {
		s.t.Fatalf("%d rows are counted as saved, of:\n%s", status.RowsSaved, saved)
	}
	s.expectStreaming()
}

func TestAStandbyPromotedBehindTheTargetIsAFork(t *testing.T) {
	t.Parallel()
	primary := ownSource(t, pgtest.SourceInstall(t))
	standby := standbyOf(t, primary)
	s := ship(t, primary, eitherHost(primary, standby))
	awaitReplay(primary, standby)
	pgtest.Must(t, standby.Server.Stop())
	primary.Exec(lostChanges)
	s.Must("sync", "--once")

	pgtest.Must(t, primary.Server.Crash())
	pgtest.Must(t, standby.Server.Start(t.Context()))
	pgtest.Must(t, standby.Server.Promote(t.Context()))
	fillWAL(standby, 1) // so that positions alone cannot show the fork
	s.source = standby
	s.expectFork()
}

func TestAStandbyPromotedAheadOfTheTargetIsFoundAndRecoveredFrom(t *testing.T) {
	t.Parallel()
	primary := ownSource(t, pgtest.SourceInstall(t))
	standby := standbyOf(t, primary)
	s := ship(t, primary, eitherHost(standby, primary))
	primary.Exec(stockChanges)
	awaitReplay(primary, standby)
	pgtest.Must(t, primary.Server.Crash())

	s.Start("sync")
	awaitHealth(s.Waybill, health.Unavailable)
	pgtest.Must(t, standby.Server.Promote(t.Context()))
	s.Must("wait")
	pgtest.Equal(t, standby, s.target)
	if status := awaitHealth(s.Waybill, health.Healthy); status.Recoveries != 1 || status.RowsRecovered != stockChangedRows || status.RowsSaved != 0 {
		t.Fatalf("after the promotion: %+v", status)
	}
}

func TestARestoredColdCopyIsAFork(t *testing.T) {
	t.Parallel()
	original := ownSource(t, pgtest.SourceInstall(t))
	s := ship(t, original, original.URL())
	pgtest.Must(t, original.Server.Stop())
	backup, err := original.Server.Clone(t.Context())
	pgtest.Must(t, err)
	pgtest.Must(t, pgtest.Own(t, backup).Stop())
	pgtest.Must(t, original.Server.Start(t.Context()))
	original.Exec(lostChanges)
	s.Must("sync", "--once")

	// It has the same address, system identifier, timeline and slot.
	pgtest.Must(t, original.Server.Stop())
	backup.Port = original.Server.Port
	pgtest.Must(t, backup.Start(t.Context()))
	s.source = pgtest.Open(t, backup, original.Name)
	fillWAL(s.source, 1)
	s.expectFork()
}

func TestAnotherDatabaseAtTheSourcesAddressIsAForkOnceAccepted(t *testing.T) {
	t.Parallel()
	admin := ownSource(t, pgtest.SourceInstall(t))
	admin.Exec("CREATE DATABASE shop")
	source := pgtest.Open(t, admin.Server, "shop")
	s := ship(t, source, source.URL())
	const disconnect = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = 'shop'"
	admin.Exec(disconnect)
	admin.Exec("CREATE DATABASE backup TEMPLATE shop")
	source.Exec(lostChanges)
	s.Must("sync", "--once")

	admin.Exec(disconnect)
	admin.Exec("DROP DATABASE shop")
	admin.Exec("ALTER DATABASE backup RENAME TO shop")
	s.expectHeld("is not the one that this link has shipped from", "remove 1 of")
	source.Exec(stockChanges)
	s.Must("resync", "--accept-source")
	s.expectForkRecovered()
}

// Failover slots came with PostgreSQL 17. Before that, the same steps end in a recovery.
func TestASynchronisedFailoverSlotNeedsNoRecovery(t *testing.T) {
	t.Parallel()
	install := pgtest.TargetInstall(t)
	primary := ownSource(t, install)
	primary.Exec("SELECT pg_create_physical_replication_slot('standby')")
	settings := []string{"primary_slot_name=standby", "hot_standby_feedback=on"}
	if install.Major >= 17 {
		settings = append(settings, "sync_replication_slots=on")
	}
	standby := standbyOf(t, primary, settings...)
	s := ship(t, primary, eitherHost(primary, standby))

	recoveries, rows := int64(1), int64(stockChangedRows)
	if install.Major >= 17 {
		recoveries, rows = 0, 0
		node := s.Start("sync")
		pgtest.Eventually(t, func() error { // the standby keeps a slot only once that has passed its own horizon
			primary.Exec("SELECT pg_log_standby_snapshot()")
			if standby.Value("SELECT count(*)"+ownSlots+" AND synced") != "1" {
				return fmt.Errorf("the standby's slots are %s", standby.Value("SELECT to_jsonb(s) FROM pg_replication_slots s"))
			}
			return nil
		})
		node.Stop()
	}
	primary.Exec(stockChanges)
	awaitReplay(primary, standby)
	pgtest.Must(t, primary.Server.Crash())
	pgtest.Must(t, standby.Server.Promote(t.Context()))
	s.source = standby
	s.expectRecovered(recoveries, rows)
	s.expectStreaming()
}
