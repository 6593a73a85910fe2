package link

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"waybill/internal/fault"
	"waybill/internal/link/fence"
	"waybill/internal/link/handover"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/site"
)

const ledgerSchema = `CREATE TABLE entry (id serial PRIMARY KEY, note text);
	CREATE TABLE audit (entry int REFERENCES entry ON DELETE CASCADE);
	CREATE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO public.audit VALUES (NEW.id); RETURN NULL; END $$;
	CREATE TRIGGER record AFTER INSERT ON entry FOR EACH ROW EXECUTE FUNCTION record();
	INSERT INTO entry (note) SELECT 'first' FROM generate_series(1, 20)`

const addEntry = "INSERT INTO entry (note) VALUES ('later')"

// turn is the pair after a reversal, named as its user would: the same way in a file, and otherwise swapped.
func (p *pair) turn() *pair {
	turned := &pair{t: p.t, source: p.target, target: p.source, spec: p.spec}
	if p.spec.Name == "" {
		turned.spec = p.spec.Reversed()
	}
	return turned
}

// trySwitch gives the writes to the pair's target.
func (p *pair) trySwitch(ctx context.Context) error {
	back := p.spec.To.Home().Address() != p.target.Endpoint("").Address()
	result, err := handover.Switchover(ctx, handover.Options{Back: back}, p.spec)
	if errors.Is(err, handover.ErrFindings) {
		return fmt.Errorf("%w: %s", err, asJSON(result))
	}
	return err
}

func (p *pair) switchOver() *pair {
	p.t.Helper()
	pgtest.Must(p.t, p.trySwitch(patient(p.t)))
	return p.turn()
}

func fenced(db *pgtest.DB) bool {
	return pg.Code(db.Try("DELETE FROM entry WHERE false")) == fence.Code
}

// follows requires that the source takes writes, and that the target gets them and refuses its own.
func (p *pair) follows() {
	p.t.Helper()
	p.source.Exec(addEntry + "; UPDATE audit SET entry = entry")
	p.once()
	p.source.Expect("SELECT (SELECT count(*) FROM entry) = (SELECT count(*) FROM audit)", "t")
	if !fenced(p.target) {
		p.t.Fatal("the old source takes writes")
	}
	p.target.Await("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "0")
}

func (p *pair) dropLeavesNothing() {
	p.t.Helper()
	_, err := Drop(patient(p.t), p.spec)
	pgtest.Must(p.t, err)
	for _, db := range []*pgtest.DB{p.source, p.target} {
		db.Expect(`SELECT slot_name FROM pg_replication_slots WHERE database = current_database() UNION ALL SELECT pubname FROM pg_publication
			UNION ALL SELECT tgname FROM pg_trigger WHERE tgname LIKE 'waybill%' UNION ALL SELECT evtname FROM pg_event_trigger
			UNION ALL SELECT nspname FROM pg_namespace WHERE nspname = 'waybill'`, "")
		db.Exec(addEntry)
	}
}

func failsWith(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error about %q", err, text)
	}
}

func after(t *testing.T, step string, act func() error) context.Context {
	return fault.With(patient(t), func(passed string) error {
		if passed != step {
			return nil
		}
		return act()
	})
}

func killedAt(t *testing.T, step string) context.Context {
	return after(t, step, func() error { return fault.ErrKilled })
}

// clerk inserts entries until it is refused, and remembers those that were acknowledged.
func clerk(db *pgtest.DB, acknowledged *[]string) error {
	for {
		ids, err := db.TryQuery(addEntry + " RETURNING id; SELECT currval('entry_id_seq'), pg_sleep(0.005)")
		if err != nil {
			return err
		}
		*acknowledged = append(*acknowledged, strings.TrimSuffix(ids[0], "|"))
	}
}

func TestSwitchOverAndBackUnderLoad(t *testing.T) {
	p := newPair(t, ledgerSchema)
	p.spec.Name = "dr"
	p.once()
	startNode(t, p.spec)
	acknowledged := make([][]string, 2)
	for round := range 2 {
		p.wait()
		var clerks sync.WaitGroup
		for i := range acknowledged {
			session := p.source.Session()
			clerks.Go(func() {
				if err := clerk(session, &acknowledged[i]); pg.Code(err) != fence.Code {
					t.Errorf("a writer stopped with %v", err)
				}
			})
		}
		p.source.Await(fmt.Sprint("SELECT count(*) > ", 40*(round+1), " FROM entry"), "t")
		p = p.switchOver()
		clerks.Wait()
		// With no wait in between: the command has returned, so every commit is there.
		all := strings.Join(append(acknowledged[0], acknowledged[1]...), ",")
		p.source.Expect("SELECT count(*) FROM unnest('{"+all+"}'::int[]) id FULL JOIN (SELECT id FROM entry WHERE id > 20) e USING (id) WHERE e.id IS NULL", "0")
		p.source.Expect("SELECT count(*) FROM audit", fmt.Sprint(20+len(acknowledged[0])+len(acknowledged[1])))
	}
	p.source.Exec("ALTER TABLE entry ADD amount int; CREATE TABLE newcomer AS SELECT 1 AS n")
	p.wait()
	p.follows()
	if err := p.target.Try("DELETE FROM newcomer"); pg.Code(err) != fence.Code {
		t.Errorf("a table made after the switchover is not fenced: %v", err)
	}
	status := health.Of(t.Context(), p.spec)
	if status.Name != "dr" || status.From != "source" || status.Recoveries != 0 || status.RowsDrifted != 0 {
		t.Fatalf("status is %s", asJSON(status))
	}
}

func TestSwitchoverWithoutAFile(t *testing.T) {
	p := newPair(t, ledgerSchema+"; CREATE UNLOGGED TABLE scratch (n int)")
	p.once()
	// No stream carries the unlogged row, so only the drain behind the fence can.
	err := p.trySwitch(after(t, "prepared", func() error { return p.source.Try(addEntry + "; INSERT INTO scratch VALUES (1)") }))
	pgtest.Must(t, err)
	pgtest.Equal(t, p.source, p.target)
	back := p.turn()
	p.switchOver() // the same command again changes nothing
	failsWith(t, Once(patient(t), p.spec), "swap --from and --to")
	failsWith(t, Run(patient(t), p.spec), "swap --from and --to")
	_, err = state.FindOrCreate(patient(t), p.spec) // as a node would that had not heard
	failsWith(t, err, "was reversed")
	back.follows()
	if status := health.Of(t.Context(), back.spec); status.RowsApplied > 30 {
		t.Fatalf("the reverse link copied rows: %s", asJSON(status))
	}
	back.switchOver().follows()
	p.dropLeavesNothing()
}

func TestSwitchoverKilledAtEachStep(t *testing.T) {
	p := newPair(t, ledgerSchema)
	p.spec.Name = "dr"
	p.once()
	p = p.switchOver() // from now on the target has a fence too, which shows when it opens
	p.follows()
	// Each run gets one step further than the last.
	for _, step := range []string{"prepared", "fenced", "drained", "confirmed", "decided", "stopped", "opened", "started"} {
		_ = p.source.Try(addEntry) // refused once the fence is up
		if err := p.trySwitch(killedAt(t, step)); !errors.Is(err, fault.ErrKilled) {
			t.Fatalf("%s: %v", step, err)
		}
		sourceOpen, targetOpen := !fenced(p.source), !fenced(p.target)
		if sourceOpen != (step == "prepared") || targetOpen != (step == "opened" || step == "started") {
			t.Fatalf("after %s the source is open: %v, and the target: %v", step, sourceOpen, targetOpen)
		}
		if reason := health.Of(t.Context(), p.spec).Reason; !sourceOpen && !strings.Contains(reason, "cut short") {
			t.Errorf("after %s status says %q", step, reason)
		}
		if targetOpen {
			pgtest.Equal(t, p.source, p.target)
		}
	}
	p.switchOver().follows()
}

// A node that hears of the switchover clears the old source too, and may be half a step ahead of the command.
func TestSwitchoverWhileANodeClearsTheOldSource(t *testing.T) {
	p := newPair(t, ledgerSchema)
	p.once()
	node := p.source.Session()
	switched := make(chan error)
	go func() {
		err := p.trySwitch(after(t, "started", func() error {
			return node.Try(`SELECT pg_terminate_backend(active_pid, 60000) FROM pg_replication_slots WHERE database = current_database() AND active;
				SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database();
				BEGIN; SET LOCAL session_replication_role = replica; DELETE FROM waybill.format WHERE component = 'reader';` + state.SourceTables.Drop)
		}))
		switched <- err
	}()
	p.source.Await("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' AND query ~ 'waybill.reader'", "1")
	node.Exec("COMMIT")
	pgtest.Must(t, <-switched)
}

func TestDropUndoesAKilledSwitchover(t *testing.T) {
	p := newPair(t, ledgerSchema)
	p.once()
	if err := p.trySwitch(killedAt(t, "confirmed")); !errors.Is(err, fault.ErrKilled) {
		t.Fatal(err)
	}
	p.dropLeavesNothing()
}

func TestSwitchoverRefusalsLeaveTheSourceOpen(t *testing.T) {
	p := newPair(t, ledgerSchema)
	refused := func(text string) {
		t.Helper()
		err := p.trySwitch(patient(t))
		failsWith(t, err, text)
		p.source.Exec(addEntry)
		p.target.Expect("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "0")
	}
	refused("cannot find a link")
	p.once()
	p.target.Exec("UPDATE waybill.cursor SET ship_time = ship_time - interval '11 s'")
	refused("behind")

	p.once()
	p.target.Exec("UPDATE entry SET note = 'damaged' WHERE id = 1")
	_, err := verify.Run(patient(t), p.spec, state.VerifyOptions{})
	pgtest.Must(t, err)
	pgtest.Must(t, Once(patient(t), p.spec))
	refused("diverged")
	pgtest.Must(t, Once(patient(t), p.spec))
	_, err = verify.Run(patient(t), p.spec, state.VerifyOptions{Repair: true})
	pgtest.Must(t, err)

	// A change that the target rejects is met only behind the fence.
	p.spec.Ignore = pg.IgnoreList{{Kind: pg.KindConstraint, Pattern: "*"}}
	p.once()
	p.target.Exec("ALTER TABLE entry ADD CHECK (note <> 'bad')")
	if err := p.trySwitch(killedAt(t, "fenced")); !errors.Is(err, fault.ErrKilled) {
		t.Fatal(err)
	}
	p.source.Exec("SET LOCAL session_replication_role = replica; UPDATE entry SET note = 'bad' WHERE id = 1")
	refused("entry")
}

// A role without replica mode holds the target's triggers back, and must pass the fence by its marker.
func TestSwitchoverWithoutSuperuser(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	p := &pair{t: t, source: source, target: target, spec: Spec{DataDir: t.TempDir()}}
	role := source.Name + "_owner"
	for _, side := range []struct {
		db   *pgtest.DB
		site *site.Site
	}{{source, &p.spec.From}, {target, &p.spec.To}} {
		side.db.Exec("CREATE ROLE " + role + " LOGIN REPLICATION; ALTER DATABASE " + side.db.Name + " OWNER TO " + role + "; ALTER SCHEMA public OWNER TO " + role)
		endpoint, err := pg.ParseEndpoint(side.db.Name, side.db.URLAs(role))
		pgtest.Must(t, err)
		*side.site = site.Plain(endpoint)
	}
	source.Exec("SET LOCAL ROLE " + role + ";" + ledgerSchema)
	p.once()
	back := p.switchOver()
	back.source.Exec("DELETE FROM entry WHERE id = 1; ALTER TABLE entry ADD amount int; ALTER TABLE audit ADD checked date")
	back.follows()
	if status := health.Of(t.Context(), back.spec); status.RowsDrifted+status.Recoveries != 0 {
		t.Errorf("status is %s", asJSON(status))
	}
	back.switchOver().follows()
	source.Expect("SELECT convalidated FROM pg_constraint WHERE contype = 'f'", "t")
}

// A node runs one reader for each source shard of its file, whichever way the link runs.
func TestShardedSwitchover(t *testing.T) {
	t.Parallel()
	whole, left, right := pgtest.Source(t), pgtest.Target(t), pgtest.Target(t)
	whole.Exec("CREATE TABLE entry (id int PRIMARY KEY, note text); INSERT INTO entry SELECT generate_series(1, 200)")
	whole.Exec("CREATE TABLE plan (id int PRIMARY KEY); INSERT INTO plan VALUES (1)")
	spec := Spec{Name: "split", DataDir: t.TempDir(), From: site.Plain(whole.Endpoint("whole")), To: site.Site{
		Name: "halves", Shards: []pg.Endpoint{left.Endpoint("left"), right.Endpoint("right")},
		Placements: []site.Placement{{
			Name: "entries", Tables: []pg.Name{{Schema: "public", Name: "entry"}},
			Range: []site.RangeColumn{{Name: "id"}}, Starts: map[string][]string{"left": nil, "right": {"100"}},
		}},
	}}
	ctx, stop := context.WithCancel(t.Context())
	var node sync.WaitGroup
	defer node.Wait()
	defer stop()
	node.Go(func() {
		if err := RunReader(ctx, spec, "whole"); ctx.Err() == nil {
			t.Errorf("the node gave up: %v", err)
		}
	})
	agree := func() {
		t.Helper()
		pgtest.Must(t, Wait(patient(t), spec))
		pgtest.SameLines(t, whole.Query("TABLE entry"), append(left.Query("TABLE entry"), right.Query("TABLE entry")...))
	}
	for round, writers := range [][]*pgtest.DB{{left, right}, {whole}} {
		agree()
		_, err := handover.Switchover(patient(t), handover.Options{Back: round == 1}, spec)
		pgtest.Must(t, err)
		for _, db := range []*pgtest.DB{whole, left, right} {
			if fenced(db) == slices.Contains(writers, db) {
				t.Fatalf("%s is fenced: %v", db.Name, fenced(db))
			}
		}
		for _, db := range writers {
			db.Exec("UPDATE entry SET note = concat(note, 'x'); DELETE FROM entry WHERE id = (SELECT max(id) FROM entry)")
		}
		if round == 0 { // an every-shard table that changes on the home alone loses nothing, but is named
			left.Exec("INSERT INTO plan VALUES (2)")
			agree()
			for _, differences := range []int{1, 0} {
				report, err := verify.Run(patient(t), spec, state.VerifyOptions{RowsOnly: true})
				if err != nil || len(report.Objects) != differences {
					t.Fatalf("%+v, %v", report, err)
				}
				right.Exec("INSERT INTO plan VALUES (2) ON CONFLICT DO NOTHING")
			}
		}
	}
	agree()
	whole.Expect("SELECT note, count(*) FROM entry GROUP BY 1", "xx|197")
}

func TestHandoverOfFormat1(t *testing.T) {
	p := newPair(t, "")
	fixture, err := os.ReadFile("testdata/handover_v1.sql")
	pgtest.Must(t, err)
	pgtest.Must(t, pg.Migrate(t.Context(), p.target.Connect()))
	p.target.Exec(strings.ReplaceAll(string(fixture), "east.example:5432/shop", p.spec.From.Home().Address()))
	result, err := handover.Failover(patient(t), p.spec, handover.FailoverOptions{})
	if err != nil || result.SafeTime == nil || result.SafeTime.Year() != 2026 {
		t.Fatalf("got %s, error %v", asJSON(result), err)
	}
	if b := state.Orient(t.Context(), p.spec); !b.Turned || b.Last.Successor().ID != "d682ed4ca4d9" {
		t.Fatalf("got %s", asJSON(b.Last))
	}
}

func TestChainFollowsASwitchover(t *testing.T) {
	ab := newPair(t, ledgerSchema)
	ab.once()
	bc, ad := pairOf(t, ab.target, pgtest.Target(t), ""), pairOf(t, ab.source, pgtest.Target(t), "")
	bc.once()
	ad.once()
	ab.once() // with no node, a link is as far behind as its last sync is old
	_, err := handover.Switchover(patient(t), handover.Options{}, ab.spec, ad.spec)
	failsWith(t, err, "only one side can take its writes")
	ab.source.Exec(addEntry)
	ba := ab.switchOver()
	ba.source.Exec(addEntry)
	for _, p := range []*pair{ba, bc, ad} {
		p.once()
	}
	ad.target.Expect("SELECT count(*) FROM audit", "22")

	// A would get B's rows and never pass them on.
	failsWith(t, ad.trySwitch(patient(t)), "another link")
}
