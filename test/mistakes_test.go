package test

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
	"waybill/test/harness"
)

// expectHeld checks that a sync changes nothing on the target, and that it and status say why.
func (s shipped) expectHeld(why ...string) harness.Result {
	s.t.Helper()
	before := s.target.Contents()
	result := s.Expect(2, "sync", "--once")
	requireText(s.t, result.Stderr, why...)
	pgtest.SameLines(s.t, before, s.target.Contents())
	status := s.Status()
	if requireText(s.t, status.Reason, why...); status.State != health.Blocked || status.Health == health.Healthy {
		s.t.Fatalf("a held link is %+v", status)
	}
	return result
}

// paste runs in a shell the last command that a message suggests.
func paste(t *testing.T, w *harness.Waybill, message string) {
	t.Helper()
	suggested := regexp.MustCompile(`run waybill (.*)`).FindAllStringSubmatch(message, -1)
	if suggested == nil {
		t.Fatalf("no command is suggested in: %s", message)
	}
	shell := exec.CommandContext(t.Context(), "sh", "-c", `"$0" `+suggested[len(suggested)-1][1], harness.Binary)
	shell.Dir = w.Dir
	if output, err := shell.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", shell, err, output)
	}
}

func restoreDump(t *testing.T, from, into *pgtest.DB, options ...string) {
	t.Helper()
	dump := filepath.Join(from.Server.Dir, from.Name+".dump")
	pgtest.Must(t, from.Server.Run(t.Context(), "pg_dump", slices.Concat(options, []string{"-Fc", "-f", dump, from.URL()})...))
	pgtest.Must(t, from.Server.Run(t.Context(), "pg_restore", "-d", into.URL(), dump))
}

func TestAnEmptyDatabaseAtTheSourcesAddressCostsNothing(t *testing.T) {
	t.Parallel()
	admin := ownSource(t, pgtest.SourceInstall(t))
	admin.Exec("CREATE DATABASE shop")
	source := pgtest.Open(t, admin.Server, "shop")
	source.Exec("CREATE VIEW answer AS SELECT 42")
	s := ship(t, source, source.URL())
	swap := func(away, back string) {
		admin.Exec("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = 'shop'")
		admin.Exec("ALTER DATABASE shop RENAME TO " + away)
		admin.Exec(back)
	}
	awaitIdleSlot(source)
	dropSlot(source)
	swap("real", "CREATE DATABASE shop")
	source.Exec(stock + "; TRUNCATE stock")
	rows := s.target.Value("SELECT count(*) FROM stock")
	s.expectHeld("is not the one", rows+" of public.stock", "view public.answer")
	s.target.Expect("TABLE answer", "42")

	dropSlot(source)
	swap("stranger", "ALTER DATABASE real RENAME TO shop")
	s.Must("sync", "--once")
	pgtest.Equal(t, source, s.target)
}

func TestARecoveryThatWouldRemoveMostRowsWaitsToBeAccepted(t *testing.T) {
	for name, c := range map[string]struct {
		change string
		held   bool
	}{
		"most rows are deleted":  {"DELETE FROM stock WHERE id > 1000", true},
		"other keys replace all": {"UPDATE stock SET id = -id", true},
		"the table is dropped":   {"DROP TABLE stock", true},
		"every row is updated":   {"UPDATE stock SET n = n + 1", false},
		"the table is renamed":   {"ALTER TABLE stock RENAME TO goods", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source := pgtest.Source(t)
			s := ship(t, source, source.URL())
			dropSlot(source)
			source.Exec(c.change)
			if c.held {
				paste(t, s.Waybill, s.expectHeld("is held", "of public.stock").Stderr)
			}
			s.Must("sync", "--once")
			pgtest.Equal(t, source, s.target)
		})
	}
}

func TestANodeGoesOnOnceItsSourceIsAccepted(t *testing.T) {
	t.Parallel()
	source := pgtest.Source(t)
	s := ship(t, source, source.URL())
	dropSlot(source)
	source.Exec("DELETE FROM stock WHERE id > 10")
	s.Start("sync")
	s.AwaitState(health.Blocked)
	requireText(t, s.Must("resync", "--accept-source").Stdout, "deleted: 5990, saved first: 5990")
	pgtest.Equal(t, source, s.target)
}

func TestASnapshotOfTheSourceAtAnotherAddressDestroysNothing(t *testing.T) {
	t.Parallel()
	original := ownSource(t, pgtest.SourceInstall(t))
	s := ship(t, original, original.URL())
	pgtest.Must(t, original.Server.Stop())
	server, err := original.Server.Clone(t.Context())
	pgtest.Must(t, err)
	staging := pgtest.Open(t, pgtest.Own(t, server), original.Name)
	pgtest.Must(t, original.Server.Start(t.Context()))
	original.Exec(lostChanges)
	s.Must("sync", "--once")

	mistaken := shipped{harness.Link(t, staging.URL(), s.target.URL()), t, staging, s.target}
	requireText(t, mistaken.Expect(2, "drop").Stderr, "may be only a copy")
	mistaken.expectHeld("may be only a copy")
	s.Must("sync", "--once")
	pgtest.Equal(t, original, s.target)
}

func TestACopyOfTheTargetLeavesTheOriginalsSlotAlone(t *testing.T) {
	t.Parallel()
	source, staging := pgtest.Source(t), pgtest.Target(t)
	s := ship(t, source, source.URL())
	restoreDump(t, s.target, staging)
	mistaken := harness.Link(t, source.URL(), staging.URL())
	requireText(t, mistaken.Expect(2, "sync", "--once").Stderr, "is a copy of the link's target")
	mistaken.Must("drop")
	staging.Expect("SELECT to_regnamespace('waybill')", "NULL")
	source.Exec(stockChanges)
	s.expectRecovered(0, 0)
}

func TestACopyOfEitherSideLeavesAReversedLinkAlone(t *testing.T) {
	t.Parallel()
	const writable = "&target_session_attrs=read-write" // which must not keep Waybill from the fenced side
	old, leader := pgtest.Target(t), pgtest.Target(t)
	old.Exec("CREATE TABLE stock (id int PRIMARY KEY)")
	forth := harness.Link(t, old.URL()+writable, leader.URL()+writable)
	forth.Must("sync", "--once")
	forth.Must("switchover")
	oldCopy, leaderCopy := pgtest.Target(t), pgtest.Target(t)
	restoreDump(t, old, oldCopy)
	restoreDump(t, leader, leaderCopy)
	for range 2 {
		harness.Link(t, oldCopy.URL(), leader.URL()).Must("drop")
		harness.Link(t, old.URL(), leaderCopy.URL()).Must("drop")
		oldCopy.Exec("DELETE FROM stock")
	}
	if old.Try("DELETE FROM stock") == nil {
		t.Fatal("the old source takes writes")
	}
	leader.Expect("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "1")
	leader.Exec("INSERT INTO stock VALUES (1)")
	harness.Link(t, leader.URL()+writable, old.URL()+writable).Must("sync", "--once")
	forth.Must("switchover", "--back")
	pgtest.Equal(t, leader, old)
}

func TestAChainEndsInACopyOfItsStart(t *testing.T) {
	t.Parallel()
	first := ownSource(t, pgtest.SourceInstall(t))
	middle, last := pgtest.Source(t), pgtest.Source(t)
	first.Exec("CREATE TABLE t (id int PRIMARY KEY)")
	upstream, downstream := harness.Link(t, first.URL(), middle.URL()), harness.Link(t, middle.URL(), last.URL())
	upstream.Must("sync", "--once")

	pgtest.Must(t, first.Server.Stop())
	server, err := first.Server.Clone(t.Context())
	pgtest.Must(t, err)
	pgtest.Must(t, first.Server.Start(t.Context()))
	snapshot := harness.Link(t, middle.URL(), pgtest.Own(t, server).URL(first.Name))
	requireText(t, snapshot.Expect(2, "sync", "--once").Stderr, "cannot tell")

	restoreDump(t, first, last)
	downstream.Must("sync", "--once")
	first.Exec("INSERT INTO t VALUES (1), (2)")
	upstream.Must("sync", "--once")
	downstream.Must("sync", "--once")
	pgtest.Equal(t, first, last)
}

func TestSwappedSidesNeverWriteToTheSource(t *testing.T) {
	t.Parallel()
	source := pgtest.Source(t)
	s := ship(t, source, source.URL())
	swapped := harness.Link(t, s.target.URL(), source.URL())
	for _, change := range []string{stockChanges, "TRUNCATE stock"} {
		source.Exec(change)
		before := source.Contents()
		requireText(t, swapped.Expect(2, "verify", "--repair").Stderr, "it is the source of the link")
		requireText(t, swapped.Expect(2, "sync", "--once").Stderr, "it is the source of the link")
		pgtest.SameLines(t, before, source.Contents())
	}
	requireText(t, swapped.Expect(2, "drop").Stderr, "runs the other way")
}

func TestARejoinSavesUnshippedRowsBeforeAMigrationRewritesThem(t *testing.T) {
	t.Parallel()
	old, leader := ownSource(t, pgtest.SourceInstall(t)), pgtest.Source(t)
	old.Exec(`CREATE TABLE emptied (id int PRIMARY KEY, x text NOT NULL); CREATE TABLE nulled (id int PRIMARY KEY, x text);
		CREATE TABLE rounded (id int, x numeric) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF rounded DEFAULT`)
	forth, back := harness.Link(t, old.URL(), leader.URL()), harness.Link(t, leader.URL(), old.URL())
	forth.Must("sync", "--once")
	old.Exec("INSERT INTO emptied VALUES (1, 'first'); INSERT INTO nulled VALUES (1, 'second'); INSERT INTO rounded VALUES (1, 2.718)")
	pgtest.Must(t, old.Server.Stop())
	forth.Must("failover")
	leader.Exec(`ALTER TABLE emptied ALTER x TYPE int USING 0; ALTER TABLE nulled ALTER x TYPE int USING 0;
		ALTER TABLE rounded ALTER x TYPE int`)
	pgtest.Must(t, old.Server.Start(t.Context()))
	back.Must("sync", "--once")
	pgtest.Equal(t, leader, old)
	requireText(t, harness.Saved(t, back), `"first"`, `"second"`, `"2.718"`)
}

func TestWhatCannotBeTakenBackNeedsALinksName(t *testing.T) {
	t.Parallel()
	source, one, two := pgtest.Source(t), pgtest.Target(t), pgtest.Target(t)
	source.Exec("CREATE TABLE t (id int PRIMARY KEY)")
	w := harness.Config(t, fmt.Sprintf("sites: {src: %q, one: %q, two: %q}\nlinks: {one: {from: src, to: one}, two: {from: src, to: two}}",
		source.URL(), one.URL(), two.URL()))
	w.Must("sync", "--once")
	for _, command := range []string{"skip", "failover", "drop"} {
		requireText(t, w.Expect(2, command).Stderr, "one, two", "--all")
	}
	source.Expect("SELECT count(*)"+ownSlots, "2")

	two.Exec("ALTER TABLE t ADD CHECK (id < 0)")
	source.Exec("INSERT INTO t VALUES (1)")
	paste(t, w, w.Expect(2, "sync", "--once").Stderr)
	w.Must("sync", "--once")
	w.Must("drop", "--all")
	source.Expect("SELECT count(*)"+ownSlots, "0")
}

func TestWhatCannotBeTakenBackNeedsATopicsName(t *testing.T) {
	t.Parallel()
	db := pgtest.Source(t)
	topic := `{site: east, subscriptions: {mailer: {webhook: "http://127.0.0.1:1/never-due"}}}`
	w := harness.Config(t, fmt.Sprintf("sites: {east: %q}\ntopics: {one: %s, two: %[2]s}", db.URL(), topic))
	w.Must("topic", "setup")
	for _, verb := range []string{"clear", "drop"} {
		requireText(t, w.Expect(2, "topic", verb).Stderr, "one, two", "--all")
		requireText(t, w.Expect(2, "topic", verb, "one", "--all").Stderr, "not both")
	}
	db.Expect("SELECT count(*)"+ownSlots, "2")
	w.Must("topic", "clear", "--all")
	w.Must("topic", "drop", "--all")
	db.Expect("SELECT count(*)"+ownSlots, "0")
}

func TestAConsentNeedsAGroupsName(t *testing.T) {
	t.Parallel()
	hot, warm := pgtest.Source(t), pgtest.Target(t)
	stages := "stages: [{name: hot, site: east, segment: 1d, ttl: 7d}, {name: warm, site: attic, segment: 7d}]"
	w := harness.Config(t, fmt.Sprintf("sites: {east: %q, attic: %q}\ngroups: {one: {tables: [public.a], %s}, two: {tables: [public.b], %[3]s}}",
		hot.URL(), warm.URL(), stages))
	for _, flag := range []string{"--accept-orphans", "--accept-source"} {
		requireText(t, w.Expect(2, "lifecycle", "run", flag).Stderr, "needs the name of one group", "lifecycle run one "+flag)
	}
}

func TestAHandoverNeverLeavesSomeOfALinksTablesBehind(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec("CREATE TABLE named (id int PRIMARY KEY); CREATE TABLE other (id serial PRIMARY KEY); INSERT INTO other DEFAULT VALUES")
	w := harness.Link(t, source.URL(), target.URL())
	w.Must("sync", "--once")
	requireText(t, w.Expect(2, "switchover", "--table", "public.named").Stderr, "whole link")
	source.Exec("INSERT INTO other DEFAULT VALUES")

	w.Must("failover", "--table", "public.named")
	target.Expect("SELECT nextval('other_id_seq') > 2", "t")
	if source.Try("INSERT INTO other DEFAULT VALUES") == nil {
		t.Error("the old source still takes writes")
	}
}

func TestSkipFreesALaneWhateverBytesTheKeyHolds(t *testing.T) {
	t.Parallel()
	source := pgtest.Source(t)
	target := pgtest.NewDB(t, pgtest.Shared(t, "target", pgtest.TargetInstall(t)), "ENCODING 'LATIN1'")
	source.Exec("CREATE TABLE t (k text PRIMARY KEY)")
	w := harness.Link(t, source.URL(), target.URL())
	w.Must("sync", "--once")
	source.Exec("INSERT INTO t VALUES ('日本😀')")
	source.Exec("INSERT INTO t VALUES ('é')")
	paste(t, w, w.Expect(2, "sync", "--once").Stderr)
	w.Must("sync", "--once")
	target.Expect("TABLE t", "é")
	requireText(t, harness.Saved(t, w), "日本😀")
	requireText(t, w.Expect(1, "verify").Stdout, "日本😀")
	if status := w.Status(); status.Health != health.Diverged {
		t.Errorf("status is %+v", status)
	}
}
