package undo_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"waybill/internal/history"
	"waybill/internal/link"
	"waybill/internal/link/handover"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/undo"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/reshard"
	"waybill/internal/rows"
	"waybill/internal/site"
)

var (
	seed   = flag.Uint64("seed", 1, "of the random transactions")
	rounds = flag.Int("rounds", 14, "how many of them")
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError})))
	pgtest.Main(m)
}

type pair struct {
	t              *testing.T
	ctx            context.Context
	source, target *pgtest.DB
	spec           link.Spec
}

func newPair(t *testing.T, schema string) *pair {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 2*pgtest.Patience)
	t.Cleanup(cancel)
	p := &pair{t: t, ctx: ctx, source: pgtest.Source(t), target: pgtest.Target(t)}
	p.source.Exec(schema)
	p.spec = link.Spec{
		Name: "dr", From: site.Plain(p.source.Endpoint("east")), To: site.Plain(p.target.Endpoint("west")), DataDir: t.TempDir(), History: time.Hour,
	}
	return p
}

func (p *pair) sync() {
	p.t.Helper()
	pgtest.Must(p.t, link.Once(p.ctx, p.spec))
}

func (p *pair) switchOver() {
	p.t.Helper()
	_, err := handover.Switchover(p.ctx, handover.Options{Timeout: pgtest.Patience}, p.spec)
	pgtest.Must(p.t, err)
}

// commit runs a transaction on a shard, and returns its id.
func commit(db *pgtest.DB, shard, sql string) string {
	return shard + "/" + db.Value(sql+"; SELECT pg_current_xact_id()")
}

func (p *pair) commit(sql string) string { return commit(p.source, "east", sql) }

func (p *pair) list(q undo.Query) undo.Listing {
	p.t.Helper()
	listing, err := undo.List(p.ctx, p.spec, q)
	pgtest.Must(p.t, err)
	return listing
}

func (p *pair) run(options undo.Options, ids ...string) *undo.Result {
	p.t.Helper()
	r, err := undo.Run(p.ctx, p.spec, ids, options)
	pgtest.Must(p.t, err)
	return r
}

func (p *pair) undo(ids ...string) {
	p.t.Helper()
	if r := p.run(undo.Options{Apply: true}, ids...); !r.Applied || !r.Complete {
		p.t.Fatalf("the undo of %v: %+v", ids, r)
	}
}

// refused requires that an undo changes nothing, and has conflicts that mention some texts.
func (p *pair) refused(id string, texts ...string) {
	p.t.Helper()
	before := p.source.Contents()
	r := p.run(undo.Options{Apply: true}, id)
	if r.Applied || r.Complete || len(r.Conflicts) != len(texts) {
		p.t.Fatalf("the undo of %s should have %d conflicts: %+v", id, len(texts), r)
	}
	for _, text := range texts {
		if !strings.Contains(fmt.Sprint(r.Conflicts), text) {
			p.t.Errorf("no conflict mentions %q: %v", text, r.Conflicts)
		}
	}
	pgtest.SameLines(p.t, before, p.source.Contents())
}

func ids(transactions []undo.Transaction) (list []string) {
	for _, t := range transactions {
		list = append(list, t.ID)
	}
	return list
}

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	pgtest.Must(t, err)
	return string(text)
}

func TestRandomTransactionsUndoneGiveBackEachState(t *testing.T) {
	p := newPair(t, read(t, "../../apply/testdata/zoo.sql")+read(t, "testdata/random.sql"))
	random := rand.New(rand.NewPCG(*seed, 0))
	// PostgreSQL 18 refuses to update a table whose full identity has a generated column that is not published.
	p.source.Exec(fmt.Sprintf("DROP TABLE derived_key; SELECT setseed(%f); SELECT shake(250)", random.Float64()))
	p.sync()
	states, made := [][]string{p.source.Contents()}, []string{}
	for range *rounds {
		made = append(made, p.commit(fmt.Sprintf("INSERT INTO audit DEFAULT VALUES; SELECT shake(%d)", 1+random.IntN(25))))
		states = append(states, p.source.Contents())
	}
	p.sync()
	for left := len(made); left > 0; {
		together := min(left, 1+random.IntN(3))
		left -= together
		p.undo(made[left : left+together]...)
		pgtest.SameLines(t, states[left], p.source.Contents())
	}
	p.sync()
	pgtest.Equal(t, p.source, p.target)

	listed := ids(p.list(undo.Query{}).Transactions)
	undos := listed[:len(listed)-len(made)]
	p.undo(undos...)
	pgtest.SameLines(t, states[len(made)], p.source.Contents())
}

const shop = `
CREATE TABLE customer (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, email text NOT NULL, name text);
CREATE UNIQUE INDEX customer_email ON customer (lower(email));
CREATE TABLE payment (id int PRIMARY KEY, customer int NOT NULL REFERENCES customer ON DELETE CASCADE, amount numeric(6, 2));
CREATE TABLE audit (what text);
ALTER TABLE audit REPLICA IDENTITY FULL;
INSERT INTO customer (email, name) SELECT i || '@example.com', 'C' || i FROM generate_series(1, 5) i;
INSERT INTO payment SELECT i, 1 + i % 4, i FROM generate_series(1, 3000) i;
CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO public.audit VALUES (TG_OP); RETURN NULL; END $$;
CREATE TRIGGER log AFTER INSERT OR DELETE ON customer FOR EACH ROW EXECUTE FUNCTION log();
`

// The owner has no replica mode, so foreign keys and their cascades stay in force while it writes.
func TestLaterWritesStayAndConflictsAreNamed(t *testing.T) {
	for _, role := range []string{"superuser", "owner"} {
		t.Run(role, func(t *testing.T) {
			p := newPair(t, "SELECT")
			if role == "owner" {
				p.target.Exec("CREATE ROLE shopkeeper")
				p.source.Exec("CREATE ROLE shopkeeper LOGIN REPLICATION; ALTER DATABASE " + p.source.Name + " OWNER TO shopkeeper;" +
					"GRANT CREATE ON SCHEMA public TO PUBLIC; SET ROLE shopkeeper")
				east, err := pg.ParseEndpoint("east", p.source.URLAs("shopkeeper"))
				pgtest.Must(t, err)
				p.spec.From = site.Plain(east)
			}
			p.source.Exec(shop)
			p.sync()
			joined := p.commit("INSERT INTO customer (email) VALUES ('new@example.com')")
			renamed := p.commit("UPDATE customer SET name = 'oops' WHERE id IN (4, 5)")
			before := p.source.Contents()
			purged := p.commit("DELETE FROM customer WHERE id <= 2")
			p.sync()
			after := p.source.Contents()
			if plan := p.run(undo.Options{}, purged); plan.Rows != 2+1500+2 || plan.Applied {
				t.Fatalf("the plan is %+v", plan)
			}
			pgtest.SameLines(t, after, p.source.Contents())
			p.undo(purged)
			pgtest.SameLines(t, before, p.source.Contents())
			p.source.Expect("SELECT tgenabled FROM pg_trigger WHERE tgname = 'log'", "O")

			p.source.Exec("INSERT INTO payment VALUES (9000, 6, 1); UPDATE customer SET name = 'meant' WHERE id = 5")
			p.refused(joined, "(id)=(6) a row of public.payment refers to it")
			p.refused(renamed, "(id)=(5)")
			if r := p.run(undo.Options{Apply: true, SkipConflicts: true}, renamed); !r.Applied || r.Complete || r.Rows != 1 {
				t.Fatalf("skipping gave %+v", r)
			}
			p.source.Expect("SELECT name FROM customer WHERE id IN (4, 5) ORDER BY id", "C4\nmeant")

			// The customer cannot come back, and so neither can its payment.
			p.source.Exec("DELETE FROM payment WHERE customer = 3 AND id > 2")
			left := p.commit("DELETE FROM customer WHERE id = 3")
			p.source.Exec("UPDATE customer SET email = '3@EXAMPLE.COM' WHERE id = 4")
			cleared := p.commit("DELETE FROM audit WHERE what = 'INSERT'")
			p.sync()
			p.refused(left, "(id)=(3) another row has its value in customer_email", "(id)=(2) the row of public.customer")
			p.undo(cleared)
			p.refused(cleared, "taken back already")

			// No row is left, so the target sees no difference that the conversion made.
			emptied := p.commit("DELETE FROM payment")
			p.sync()
			p.source.Exec("ALTER TABLE payment ALTER amount TYPE numeric(6, 2) USING amount / 100")
			p.refused(emptied, "would not be converted")
			p.sync()
			p.source.Exec("ALTER TABLE payment RENAME TO receipt")
			p.sync()
			p.refused(emptied, "would not be converted")
		})
	}
}

func TestHistoryOutlivesChangesOfSchema(t *testing.T) {
	p := newPair(t, shop+`CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE diary (id serial PRIMARY KEY, m mood); INSERT INTO diary (m) VALUES ('calm');
		CREATE TABLE secret (id int PRIMARY KEY); INSERT INTO secret VALUES (1); ALTER TABLE secret ENABLE ROW LEVEL SECURITY`)
	p.target.Exec("CREATE ROLE analyst; CREATE ROLE backup IN ROLE pg_read_all_data; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO analyst")
	p.sync()
	emptied := p.commit("TRUNCATE payment; DELETE FROM secret")
	rekeyed := p.commit("UPDATE customer SET id = DEFAULT, name = 'moved' WHERE id = 5")
	dropped := p.commit("DROP TABLE diary; DROP TYPE mood")
	p.source.Exec("ALTER TABLE payment RENAME amount TO total; ALTER TABLE payment RENAME TO receipt")
	p.source.Exec("ALTER TABLE receipt ADD currency text DEFAULT 'EUR'; ALTER TABLE customer ADD tier int; UPDATE customer SET tier = id")
	narrowed := p.commit("ALTER TABLE customer DROP email")
	p.sync()

	large := p.list(undo.Query{Limit: 1}).Transactions
	if !slices.Equal(ids(large), []string{narrowed, dropped}) {
		t.Fatalf("the newest and the next large one are %+v", large)
	}
	p.target.Expect("SELECT email FROM "+large[0].Tables[0].OldValues+" WHERE id = 1", "1@example.com")
	p.target.Expect("TABLE "+*large[1].Tables[0].Kept, "1|calm")
	receipt := pg.Name{Schema: "public", Name: "receipt"}
	want := undo.Effect{Table: receipt, Deleted: 3000, Truncated: true}
	if found := p.list(undo.Query{Table: receipt}).Transactions; len(found) != 1 || found[0].Tables[0] != want {
		t.Fatalf("the table's history is %+v", found)
	}
	versions := p.list(undo.Query{Table: receipt, Key: history.Key{"id": "02999"}}).Versions
	if len(versions) != 1 || versions[0].ID != emptied || *versions[0].Before["amount"] != "2999.00" {
		t.Fatalf("the row's versions are %+v", versions)
	}

	p.target.Expect("SELECT count(*) FROM waybill.history_part WHERE has_table_privilege('analyst', 'waybill.' || name, 'SELECT')", "0")
	pages := p.target.Value("SELECT name FROM waybill.history_part WHERE paged")
	p.target.Expect("SET LOCAL ROLE backup; SELECT count(*) FROM waybill."+pages, "0")

	p.refused(narrowed, "old values are kept")
	p.refused(dropped, "create it again")
	p.source.Exec("CREATE TABLE diary (id serial PRIMARY KEY, m text)")
	p.undo(emptied, rekeyed, dropped)
	p.source.Expect("SELECT count(*), sum(total), min(currency) FROM receipt", "3000|4501500.00|EUR")
	p.source.Expect("SELECT id, name, tier FROM customer WHERE id >= 5", "5|C5|6")
	p.source.Expect("INSERT INTO diary (m) VALUES ('new') RETURNING id", "2")
}

func TestGapsSwitchoverAndExpiry(t *testing.T) {
	p := newPair(t, shop)
	p.sync()
	early := p.commit("DELETE FROM payment WHERE id <= 10")
	p.sync()
	p.source.Await("SELECT count(*) FILTER (WHERE active) FROM pg_replication_slots WHERE database = current_database()", "0")
	p.source.Exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()")
	unseen := p.commit("DELETE FROM payment WHERE id = 11")
	p.sync()
	gaps := p.list(undo.Query{}).Gaps
	if len(gaps) != 1 || !strings.Contains(gaps[0].Reason, "recovery") {
		t.Fatalf("the gaps are %+v", gaps)
	}
	for line, err := range history.Read(gaps[0].File) {
		if pgtest.Must(t, err); *line.Row["id"] != "11" {
			t.Errorf("the recovery saved %v", line)
		}
	}
	if _, err := undo.Run(p.ctx, p.spec, []string{unseen}, undo.Options{}); !errors.Is(err, undo.ErrNotKept) {
		t.Fatalf("the undo of a transaction in a gap: %v", err)
	}

	p.target.Exec("DELETE FROM payment WHERE id = 20")
	drifted := p.commit("DELETE FROM payment WHERE id IN (20, 21)")
	p.sync()
	p.refused(drifted, "history lacks some")
	_, err := verify.Run(p.ctx, p.spec, state.VerifyOptions{RowsOnly: true})
	pgtest.Must(t, err)

	p.source.Exec("INSERT INTO audit VALUES ('once')")
	cleared := p.commit("DELETE FROM audit")
	p.sync()
	p.undo(cleared)
	p.sync()

	p.switchOver()
	if r := p.run(undo.Options{Apply: true}, cleared); r.Applied {
		t.Errorf("the new writer took a transaction back again: %+v", r)
	}
	late := commit(p.target, "west", "DELETE FROM payment WHERE id BETWEEN 30 AND 39")
	p.sync()
	p.undo(early, late)
	p.target.Expect("SELECT count(*) FROM payment", "2997")
	p.sync()
	pgtest.Equal(t, p.target, p.source)
	if status := health.Of(p.ctx, p.spec); status.HistoryBytes == 0 {
		t.Errorf("status shows no history: %+v", status)
	}

	old := p.target.Value("UPDATE waybill.history_part SET closes_at = now() - interval '2h' RETURNING name")
	p.sync()
	p.target.Expect("SELECT to_regclass('waybill."+old+"')", "NULL")
	if listed := ids(p.list(undo.Query{}).Transactions); slices.Contains(listed, early) || !slices.Contains(listed, late) {
		t.Errorf("after the first part has expired, the history has %v", listed)
	}
	_, err = link.Drop(p.ctx, p.spec)
	pgtest.Must(t, err)
	for _, db := range []*pgtest.DB{p.source, p.target} {
		db.Expect("SELECT to_regnamespace('waybill')", "NULL")
	}
}

func TestHistoryOmitsWhatARuleOmits(t *testing.T) {
	p := newPair(t, `CREATE TABLE person (id int PRIMARY KEY, tenant int, ssn text); INSERT INTO person SELECT i, i % 2, 'secret' FROM generate_series(1, 6) i;
		CREATE TABLE call (day int, tax text) PARTITION BY LIST (day); CREATE TABLE old PARTITION OF call FOR VALUES IN (0);
		CREATE TABLE new PARTITION OF call DEFAULT; INSERT INTO call VALUES (0, 'secret'), (1, 'ann'), (5, 'bob');
		CREATE TABLE bare (LIKE call) PARTITION BY LIST (day); CREATE TABLE last PARTITION OF bare DEFAULT; INSERT INTO bare VALUES (0, 'secret')`)
	p.sync()
	p.commit("DELETE FROM person WHERE id = 1; DROP TABLE old, last; ALTER TABLE call RENAME tax TO ssn; ALTER TABLE call RENAME TO visit")
	p.sync()
	kept := p.target.Query("SELECT name FROM waybill.history_part WHERE NOT paged")
	p.spec.Rules = rows.Rules{
		{Schema: "public", Table: "person", Where: "tenant = 1", Omit: []string{"ssn"}}, {Schema: "public", Table: "visit", Omit: []string{"ssn"}},
		{Schema: "public", Table: "bare", Omit: []string{"tax"}},
	}
	p.sync()
	for _, name := range kept {
		p.target.Expect("TABLE waybill."+name, "")
	}
	p.commit("UPDATE visit SET day = 2 WHERE ssn = 'ann'")
	twin := p.commit("UPDATE visit SET day = 2 WHERE ssn = 'bob'")
	deleted := p.commit("DELETE FROM person WHERE id = 3")
	entered := p.commit("UPDATE person SET tenant = 1 WHERE id = 2")
	p.sync()
	p.target.Expect("SELECT count(*) FROM waybill.history_part WHERE NOT paged", "2")
	if erased := p.list(undo.Query{Key: history.Key{"id": "1"}}); len(erased.Versions) > 0 || !strings.Contains(fmt.Sprint(erased.Gaps), "erased") {
		t.Errorf("the history from before the rule is %+v", erased)
	}
	if versions := p.list(undo.Query{Key: history.Key{"id": "3"}}).Versions; len(versions) != 1 || len(versions[0].Before) != 2 {
		t.Errorf("the deleted row is %+v", versions)
	}
	p.refused(deleted, "omits column")
	p.refused(entered, "filter")
	p.refused(twin, "other rows could pass", "several rows match")
	p.run(undo.Options{Apply: true, SkipConflicts: true}, twin)
	p.source.Expect("TABLE visit ORDER BY ssn", "2|ann\n2|bob")
}

func TestEachRowGoesToItsShard(t *testing.T) {
	const schema = "CREATE TABLE account (tenant int, id int, note text, PRIMARY KEY (tenant, id))"
	p := newPair(t, schema+"; INSERT INTO account SELECT i % 10, i, 'n' FROM generate_series(1, 100) i")
	second := pgtest.Target(t)
	account := pg.Name{Schema: "public", Name: "account"}
	p.spec.To = site.Site{
		Name: "fleet", Shards: []pg.Endpoint{p.target.Endpoint("s1"), second.Endpoint("s2")},
		Placements: []site.Placement{{Name: "tenant", Tables: []pg.Name{account}, Hash: []string{"tenant"}}},
	}
	p.sync()
	const all = "TABLE account"
	first, other := p.target.Query(all), second.Query(all)
	id := p.commit("DELETE FROM account WHERE id > 50; UPDATE account SET tenant = tenant + 1 WHERE id <= 20")
	p.sync()
	if found := p.list(undo.Query{}).Transactions; len(found) != 1 || found[0].Tables[0].Deleted < 50 {
		t.Fatalf("the history is %+v", found)
	}
	p.switchOver()
	p.undo(id)
	pgtest.SameLines(t, first, p.target.Query(all))
	pgtest.SameLines(t, other, second.Query(all))
}

func TestAnUndoDoubtsWhatHistoryCannotShow(t *testing.T) {
	p := newPair(t, shop+"CREATE TABLE aside (id int PRIMARY KEY)")
	p.spec.ExcludeTables = []string{"public.aside"}
	p.sync()
	partly := p.commit("INSERT INTO aside VALUES (1); UPDATE customer SET name = 'oops' WHERE id = 1")
	p.sync()
	p.spec.ExcludeTables = nil
	p.sync()
	if r := p.run(undo.Options{}, partly); r.Complete || !strings.Contains(fmt.Sprint(r.Warnings), "left some tables out") {
		t.Errorf("a table was left out at the time, and the plan is %+v", r)
	}

	p.source.Exec("INSERT INTO audit VALUES ('twin')")
	twin := p.commit("INSERT INTO audit VALUES ('twin')")
	paid := p.commit("INSERT INTO payment VALUES (9001, 1, 1), (9002, 1, 1)")
	p.source.Exec("ALTER TABLE payment ADD note text DEFAULT 'none', ADD receipt int; UPDATE payment SET receipt = 7 WHERE id = 9002")
	p.sync()
	p.undo(twin)
	p.refused(twin, "taken back already")
	p.refused(paid, "(id)=(9002) the row has a value")

	cents := p.commit("DELETE FROM payment WHERE id = 1")
	p.source.Exec("ALTER TABLE payment ALTER amount TYPE numeric USING amount / 100")
	p.sync()
	p.refused(cents, "would not be converted")

	p.source.Exec("UPDATE waybill.identity SET id = gen_random_uuid()")
	if _, err := undo.Run(p.ctx, p.spec, []string{cents}, undo.Options{Apply: true}); err == nil || !strings.Contains(err.Error(), "not the database") {
		t.Errorf("an undo on a stranger: %v", err)
	}
}

func TestValuesThatHaveOtherSpellings(t *testing.T) {
	p := newPair(t, `CREATE EXTENSION citext; CREATE TYPE tier AS ENUM ('pro', 'promo'); CREATE DOMAIN price AS numeric;
		CREATE TABLE member (mail citext PRIMARY KEY, tier tier, past tier[]); CREATE TABLE rate (id price PRIMARY KEY, n numeric);
		CREATE TABLE tag (id text PRIMARY KEY); INSERT INTO tag VALUES ('a'), ('A'); INSERT INTO rate VALUES (1.50, 1.25), (15, 2);
		INSERT INTO member VALUES ('Ann@x', 'pro', NULL), ('bo@x', 'promo', '{pro}'), ('cy@x', 'promo', NULL)`)
	p.sync()
	deleted := p.commit("DELETE FROM member; DELETE FROM rate; DELETE FROM tag")
	p.source.Exec("ALTER TYPE tier RENAME VALUE 'pro' TO 'legacy'; ALTER TYPE tier ADD VALUE 'pro'; ALTER TABLE rate ALTER n TYPE int")
	p.source.Exec("INSERT INTO member VALUES ('di@x', 'pro')")
	later := p.commit("DELETE FROM member")
	p.sync()
	for _, key := range []string{"ann@X", "1.5", "a"} {
		if versions := p.list(undo.Query{Key: history.Key{"": key}}).Versions; len(versions) != 1 {
			t.Errorf("the versions of %s are %+v", key, versions)
		}
	}
	p.undo(later)
	p.refused(deleted, "(Ann@x) it has the enum label 'pro'", "(bo@x)", "does not fit", "would not be converted")
	p.run(undo.Options{Apply: true, SkipConflicts: true}, deleted)
	p.source.Expect("SELECT mail, tier, (SELECT count(*) FROM rate), (SELECT count(*) FROM tag) FROM member ORDER BY 1", "cy@x|promo|0|2\ndi@x|pro|0|2")
}

func TestAnUndoLooksAtEveryShard(t *testing.T) {
	const schema = `CREATE TABLE plan (id int PRIMARY KEY, name text); CREATE TABLE note (tenant int); ALTER TABLE note REPLICA IDENTITY FULL;
		CREATE TABLE account (tenant int PRIMARY KEY, plan int REFERENCES plan)`
	p := newPair(t, schema)
	second := pgtest.Source(t)
	second.Exec(schema)
	name := func(table string) pg.Name { return pg.Name{Schema: "public", Name: table} }
	p.spec.From = site.Site{
		Name: "fleet", Shards: []pg.Endpoint{p.source.Endpoint("east"), second.Endpoint("far")}, Reference: []pg.Name{name("plan")},
		Placements: []site.Placement{{
			Name: "tenant", Tables: []pg.Name{name("account"), name("note")},
			Range: []site.RangeColumn{{Name: "tenant"}}, Starts: map[string][]string{"east": nil, "far": {"100"}},
		}},
	}
	p.sync()
	const plans = "INSERT INTO plan VALUES (7), (8)"
	offered := p.commit(plans)
	second.Exec("SET LOCAL session_replication_role = replica; " + plans)
	renamed := p.commit("UPDATE plan SET name = 'oops'")
	joined := commit(second, "far", "INSERT INTO account VALUES (200, 7); INSERT INTO note VALUES (150)")
	p.sync()
	p.undo(renamed)
	p.refused(offered, "(id)=(7) a row of public.account on shard far")
	if r := p.run(undo.Options{}, offered, joined); !r.Complete {
		t.Errorf("the row that refers to it goes too, and the plan is %+v", r)
	}

	cleared := commit(second, "far", "DELETE FROM note")
	p.sync()
	p.undo(cleared)
	_, err := reshard.Move(p.ctx, p.spec.From, reshard.Key{Placement: "tenant", At: "[150]"}, "east")
	pgtest.Must(t, err)
	p.refused(cleared, "taken back already")
	p.source.Expect("TABLE note", "150")
}

func TestHistoryOfVersionOneIsTakenBack(t *testing.T) {
	p := newPair(t, "CREATE TABLE item (id int PRIMARY KEY, name text)")
	p.sync()
	p.target.Exec(read(t, "testdata/history_v1.sql"))
	if versions := p.list(undo.Query{Key: history.Key{"id": "2"}}).Versions; len(versions) != 2 {
		t.Errorf("the row's versions are %+v", versions)
	}
	p.undo("east/1401357", "east/1401358")
	p.source.Expect("TABLE item ORDER BY id", "1|one\n2|NULL")
}
