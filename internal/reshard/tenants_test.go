package reshard

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"waybill/internal/fault"
	"waybill/internal/link"
	"waybill/internal/link/handover"
	"waybill/internal/link/health"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/site"
	"waybill/internal/task"
)

// An application that was not written for shards.
const tenantsSQL = `
CREATE TABLE plans (id serial PRIMARY KEY, price int);
CREATE TABLE tenants (id int PRIMARY KEY, plan int REFERENCES plans);
CREATE TABLE users (id bigserial PRIMARY KEY, tenant int NOT NULL REFERENCES tenants, email text);
CREATE UNIQUE INDEX ON users (lower(email));
CREATE TABLE posts (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, author bigint NOT NULL REFERENCES users ON DELETE CASCADE);
INSERT INTO plans (price) VALUES (10);
INSERT INTO tenants SELECT n, 1 FROM generate_series(1, 90) n;
INSERT INTO users (tenant, email) SELECT id, 'user' || id FROM tenants;
INSERT INTO posts (author) SELECT id FROM users;
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'a post was edited'; END $$;
CREATE TRIGGER final BEFORE UPDATE ON posts FOR EACH ROW EXECUTE FUNCTION refuse()`

// tend runs a node's job for the site, until the returned function is called.
func (s *shop) tend() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	tended := s.site
	var node task.WaitGroup
	node.Go(func() { _ = Tend(ctx, tended) }) // it ends only with ctx
	stop = func() { cancel(); node.Wait() }
	s.t.Cleanup(stop)
	return stop
}

// differences is what Verify says.
func (s *shop) differences() string {
	s.t.Helper()
	report, err := Verify(s.t.Context(), s.site)
	pgtest.Must(s.t, err)
	if report.Equal() {
		return ""
	}
	var text strings.Builder
	pgtest.Must(s.t, report.WriteText(&text))
	return text.String()
}

func requireWords(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Fatalf("no %q in:\n%s", word, text)
		}
	}
}

// requireNewIDs adds a user to every tenant, and requires that no id is on two shards.
func (s *shop) requireNewIDs() {
	s.t.Helper()
	seen := map[string]bool{}
	for _, db := range s.dbs {
		db.Exec("INSERT INTO users (tenant) SELECT id FROM tenants")
		for _, id := range db.Query("SELECT id FROM users") {
			if seen[id] {
				s.t.Fatalf("id %s was given out twice", id)
			}
			seen[id] = true
		}
	}
}

func TestAnApplicationIsPlannedSplitAndRebalanced(t *testing.T) {
	t.Parallel()
	ctx, whole := t.Context(), pgtest.Source(t)
	whole.Exec(tenantsSQL)
	design, err := Plan(ctx, whole.Endpoint("whole"), "public.users.tenant")
	pgtest.Must(t, err)
	if got := fmt.Sprint(design.Tables, design.Hash, design.Keys, design.Reference); got !=
		"[public.tenants public.users public.posts] [tenant] map[public.tenants:[id]] [public.plans]" {
		t.Fatal(got)
	}
	s := &shop{t: t, dbs: map[string]*pgtest.DB{}, site: site.Site{Name: "fleet", DataDir: t.TempDir(), Placements: []site.Placement{
		{Name: "tenants", Tables: design.Tables[:2], Hash: design.Hash, Keys: map[pg.Name][]string{design.Tables[0]: {"id"}}},
	}}}
	a, b := s.add("a", pgtest.Source(t)), s.add("b", pgtest.Source(t))
	spec := link.Spec{Name: "split", From: site.Plain(whole.Endpoint("whole")), To: s.site, DataDir: s.site.DataDir}
	requireWords(t, fmt.Sprint(link.Check(ctx, spec).Findings), "users_lower_idx", "posts_author_fkey", "users_id_seq", "tenants_plan_fkey")

	for _, change := range design.Changes {
		whole.Exec(change.SQL)
	}
	requireError(t, whole.Try("UPDATE posts SET author = author"), "a post was edited")
	s.site.Placements[0].Tables, s.site.Reference = design.Tables, design.Reference
	spec.To = s.site
	pgtest.Must(t, link.Once(ctx, spec))
	_, err = handover.Switchover(ctx, handover.Options{DryRun: true}, spec)
	requireError(t, err, "would stay behind")
	_, err = handover.Failover(ctx, spec, handover.FailoverOptions{})
	requireError(t, err, "public.users_id_seq")

	s.site.IDs = site.Interleave
	spec.To = s.site
	pgtest.Must(t, link.Once(ctx, spec))
	_, err = handover.Switchover(ctx, handover.Options{OneWay: true}, spec)
	pgtest.Must(t, err)
	s.requireNewIDs()
	requireError(t, b.Try("UPDATE plans SET price = 0"), "reference table")
	stop := s.tend()
	a.Exec("INSERT INTO plans (price) VALUES (20)")
	b.Await("SELECT max(price) FROM plans", "20")
	stop()

	c := s.add("c", pgtest.Source(t))
	planned, err := Rebalance(ctx, s.site, true)
	pgtest.Must(t, err)
	c.Expect("SELECT to_regnamespace('waybill') IS NULL", "t")
	_, err = Rebalance(fault.With(ctx, func(step string) error {
		if step == copied {
			return fault.ErrKilled
		}
		return nil
	}), s.site, false)
	if !errors.Is(err, fault.ErrKilled) {
		t.Fatal(err)
	}
	done, err := Rebalance(ctx, s.site, false)
	if err != nil || len(done.Moves) != len(planned.Moves) {
		t.Fatal(planned, done, err)
	}
	for _, db := range s.dbs {
		db.Expect("SELECT count(*) BETWEEN 28 AND 32, count(*) = (SELECT count(*) FROM posts) FROM tenants", "t|t")
	}
	s.requireNewIDs()
	if found := s.differences(); found != "" {
		t.Fatal(found)
	}

	c.Exec(`SET LOCAL session_replication_role = replica; DELETE FROM plans WHERE id = 1; ALTER TABLE posts ADD title text;
		ALTER TABLE users DISABLE TRIGGER waybill_range_insert;
		ALTER SEQUENCE users_id_seq INCREMENT 1; INSERT INTO tenants VALUES (` + a.Value("SELECT min(id) FROM tenants") + ", 2)")
	requireWords(t, s.differences(), "public.plans", "title", "users_id_seq", "wrong shard", "tenants_plan_fkey", "not fenced")
}

func TestThePlanNamesWhatItsSQLCannotDo(t *testing.T) {
	t.Parallel()
	whole := pgtest.Source(t)
	whole.Exec(tenantsSQL + `; CREATE TABLE likes (fan bigint REFERENCES users ON UPDATE SET NULL);
		CREATE VIEW busy AS SELECT u.*, count(*) FROM users u JOIN posts p ON p.author = u.id GROUP BY u.id`)
	design, err := Plan(t.Context(), whole.Endpoint("whole"), "public.tenants.id")
	pgtest.Must(t, err)
	requireWords(t, fmt.Sprint(design.Changes), "whose fan is NULL", "public.busy", "ON UPDATE NO ACTION")
}

func TestReferenceTablesThroughAMigration(t *testing.T) {
	t.Parallel()
	s := newShop(t, false)
	e1, e2 := s.dbs["e1"], s.dbs["e2"]
	s.migrate("CREATE SEQUENCE shared; CREATE TABLE rates (year int, id int DEFAULT nextval('shared')) PARTITION BY LIST (year)")
	s.site.IDs = site.Interleave
	s.site.Reference = []pg.Name{{Schema: "public", Name: "countries"}, {Schema: "public", Name: "rates"}}
	pgtest.Must(t, Fence(t.Context(), s.site))
	s.migrate("CREATE TABLE rates_1 PARTITION OF rates FOR VALUES IN (1); ALTER TABLE countries RENAME TO lands")
	requireError(t, e2.Try("INSERT INTO rates_1 VALUES (1)"), "reference table")

	s.site.Reference = append(s.site.Reference, pg.Name{Schema: "public", Name: "mistyped"})
	s.tend()
	e1.Exec("INSERT INTO lands VALUES ('fi'); INSERT INTO rates VALUES (1)")
	e2.Await("SELECT (SELECT count(*) FROM lands), (SELECT count(*) FROM rates)", "3|1")
	e2.Await("SELECT increment_by FROM pg_sequences WHERE sequencename = 'shared'", "2") // a trigger on a placed table may call it
}

func TestAMoveBreaksNoKeyAndLeavesItsRangeAnOwner(t *testing.T) {
	t.Parallel()
	s := newShop(t, false)
	pgtest.Must(t, Fence(t.Context(), s.site))
	e1, e2 := s.dbs["e1"], s.dbs["e2"]
	refused := func(want string, hook func(string) error) {
		t.Helper()
		_, err := move(t.Context(), s.site, at(7), "e2", hook)
		requireError(t, err, want)
		if owners := s.writable(7); fmt.Sprint(owners) != "[e1]" {
			t.Fatalf("%v take the range's writes", owners)
		}
	}
	nothing := func(string) error { return nil }
	s.site.IDs = ""
	refused("orders_id_seq", nothing)
	s.site.IDs = site.Keep
	s.migrate("CREATE TABLE notes (customer int REFERENCES accounts)")
	refused("notes_customer_fkey", nothing)
	s.migrate("DROP TABLE notes; CREATE TABLE notes () INHERITS (accounts)")
	refused("inherits from", nothing)
	s.migrate("DROP TABLE notes; ALTER TABLE accounts ADD country text REFERENCES countries, ADD UNIQUE (note)")
	e1.Exec("INSERT INTO countries VALUES ('fi'); UPDATE accounts SET country = 'fi' WHERE customer = 7")
	refused("accounts_country_fkey", nothing)
	e2.Exec("INSERT INTO countries VALUES ('fi')")
	refused("accounts_note_key", func(step string) error {
		if step != fenced {
			return nil
		}
		e2.Exec("UPDATE accounts SET note = 'twin' WHERE customer = 107")
		return e1.Try("SET LOCAL session_replication_role = replica; UPDATE accounts SET note = 'twin' WHERE customer = 7")
	})
	e2.Exec("UPDATE accounts SET note = NULL WHERE customer = 107")

	s.killedAt(fenced, 7, "e2")
	s.tend()
	e2.Await("SELECT document::text !~ 'phase' AND waybill.shard_for('customers', '[7]') = 'e2' FROM waybill.shard_map", "t")
	e1.Await("SELECT document::text !~ 'phase' FROM waybill.shard_map", "t")
	s.audit()
}

// standby keeps all that a shard's standby would have of the map and the fence, and returns its promotion.
func standby(db *pgtest.DB) (promote func()) {
	db.Exec("CREATE TABLE waybill.earlier AS TABLE waybill.shard_map")
	fence := db.Query("SELECT replace(pg_get_triggerdef(oid), 'CREATE', 'CREATE OR REPLACE') FROM pg_trigger WHERE tgname ~ '^waybill_range_' AND tgparentid = 0")
	return func() {
		db.Exec("UPDATE waybill.shard_map SET (version, document) = (SELECT version, document FROM waybill.earlier);" + strings.Join(fence, ";"))
	}
}

func TestAShardThatMissedARangesRowsIsNotOpenedForThem(t *testing.T) {
	t.Parallel()
	s, ctx := newShop(t, false), t.Context()
	pgtest.Must(t, Fence(ctx, s.site))
	requireOwners := func(customer int, want string) {
		t.Helper()
		if owners := fmt.Sprint(s.writable(customer)); owners != want {
			t.Fatalf("%s take the writes of customer %d, and %s should", owners, customer, want)
		}
	}
	promote := standby(s.dbs["e1"])
	for customer, to := range map[int]string{7: "e2", 107: "e1"} {
		_, err := move(ctx, s.site, at(customer), to, func(string) error { return nil })
		pgtest.Must(t, err)
	}
	promote()
	pgtest.Must(t, s.site.Depose(ctx))
	requireOwners(7, "[e2]")
	requireOwners(107, "[]")
	requireError(t, Fence(ctx, s.site), "may lack its rows")
	requireOwners(107, "[]")

	pgtest.Must(t, s.site.AcceptShards(ctx))
	pgtest.Must(t, Fence(ctx, s.site))
	requireOwners(107, "[e1]")
}

func TestALinkFromElsewhereDoesNotMakeASiteItsTarget(t *testing.T) {
	t.Parallel()
	s, catalog := newShop(t, false), pgtest.Source(t)
	s.site.IDs = ""
	catalog.Exec("CREATE TABLE products (id int PRIMARY KEY)")
	home := site.Plain(s.site.Home())
	pgtest.Must(t, link.Once(t.Context(), link.Spec{From: site.Plain(catalog.Endpoint("catalog")), To: home, DataDir: t.TempDir()}))
	_, err := move(t.Context(), s.site, at(7), "e2", func(string) error { return nil })
	requireError(t, err, "orders_id_seq")
}

func TestALinkOutlastsAStaleShardAndAHalfDoneMigration(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	promote := standby(l.dbs["e1"])
	l.killedAt(fenced, 5, "e2")
	pgtest.Must(t, Abort(t.Context(), l.site, at(5))) // the link passes a close and an open of one shard
	l.purchase(5)
	l.move(5, "e2")
	if status := l.settle(); status.Recoveries > 0 {
		t.Fatalf("%+v", status)
	}
	promote()
	if status := health.Of(t.Context(), l.spec); status.Health != health.Diverged || !strings.Contains(status.Reason, "second owner") {
		t.Fatalf("%+v", status)
	}
	l.read("e1", "e2")
	l.settle()
	if owners := l.writable(5); fmt.Sprint(owners) != "[e2]" {
		t.Fatalf("%v take the range's writes", owners)
	}

	t.Log("a migration runs on one shard, and is rolled back")
	e2 := l.dbs["e2"]
	for _, sql := range []string{"ALTER TABLE accounts ADD rank int", "ALTER TABLE accounts RENAME note TO memo", "ALTER TABLE visits DROP page"} {
		e2.Exec(sql)
	}
	requireWords(t, l.awaitBarrier("e2", "shard e2").Reason, "shard e1", "note")
	e2.Exec("UPDATE accounts SET memo = 'during' WHERE customer = 5")
	e2.Exec("ALTER TABLE visits ADD page text; ALTER TABLE accounts RENAME memo TO note; ALTER TABLE accounts DROP rank")
	l.purchase(5, 105)
	l.settle()

	e2.Exec("ALTER TABLE visits ADD rank int") // which makes no lane wait
	e2.Exec("ALTER TABLE visits DROP rank")
	l.settle()
}

func TestALinkCarriesARangeThatAShardHasRegained(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	promote := standby(l.dbs["e1"])
	l.move(105, "e1")
	l.settle()
	promote()
	l.loseSlot("e1")
	l.once() // e1's lane recovers without the range
	l.west["w1"].Exec("UPDATE accounts SET note = 'the only copy' WHERE customer = 105")
	saved := health.Of(t.Context(), l.spec).RowsSaved
	pgtest.Must(t, l.site.AcceptShards(t.Context()))
	pgtest.Must(t, Fence(t.Context(), l.site))
	l.purchase(105)
	if status := l.settle(); status.RowsSaved == saved {
		t.Fatalf("the range's rows were overwritten, and not saved: %+v", status)
	}

	t.Log("a sync does not end while no lane owes a range's changes")
	l.west["w1"].Exec("UPDATE waybill.reached SET abandoned = true")
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	if link.Once(ctx, l.spec) == nil {
		t.Fatal("it ended")
	}
}
