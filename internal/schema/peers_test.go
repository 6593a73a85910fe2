package schema

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pgtest"
	"waybill/internal/schema/schematest"
)

// twoShards returns lanes from two sources, with the same schema under different OIDs, to one target.
func twoShards(t *testing.T, schema string) (home, other *lane) {
	target := pgtest.Target(t)
	home, other = newLane(t, pgtest.Source(t), target), newLane(t, pgtest.Source(t), target)
	home.options.Sources, other.options.Sources, other.options.Source = []string{"s1", "s2"}, []string{"s1", "s2"}, "s2"
	for _, l := range []*lane{home, other} {
		l.source.Exec(schema)
		l.install()
	}
	pgtest.Must(t, home.create())
	other.open()
	pgtest.Must(t, other.mirror.Adopt(other.ctx, other.catalog()))
	pgtest.Must(t, home.mirror.Finish(home.ctx, home.endpoint))
	return home, other
}

func (l *lane) poll() Effects {
	l.t.Helper()
	effects, err := l.tryApply(nil)
	pgtest.Must(l.t, err)
	return effects
}

const columnsOfItem = "SELECT string_agg(attname || ' ' || atttypid::regtype || CASE WHEN attnotnull THEN '!' ELSE '' END, ', ' ORDER BY attnum)" +
	" FROM pg_attribute WHERE attrelid = 'item'::regclass AND attnum > 0 AND NOT attisdropped"

func TestAdditionsApplyAtFirstArrivalAndTheRestAtTheLast(t *testing.T) {
	a, b := twoShards(t, "CREATE TABLE item (id int PRIMARY KEY, old text NOT NULL)")
	const add = "ALTER TABLE item ADD n int NOT NULL DEFAULT 1 CHECK (n > 0); ALTER TABLE item DROP old; CREATE TABLE fresh (id int PRIMARY KEY)"
	if effects := b.apply(add); effects.Waiting != "" || b.staleNames(effects) != "fresh" {
		t.Fatalf("first arrival: %+v", effects)
	}
	a.target.Expect(columnsOfItem, "id integer!, old text, n integer")
	a.target.Exec("INSERT INTO item (id, n) VALUES (1, -1); DELETE FROM item; INSERT INTO fresh VALUES (1)")
	requireContains(t, a.notFollowed(), `column "old"`, "source shard s1")

	if stale := a.staleNames(a.apply(add)); stale != "fresh item" {
		t.Fatalf("stale at the second arrival: %q", stale)
	}
	a.target.Exec("DELETE FROM fresh")
	a.requireEqual()

	const change = "ALTER TABLE item RENAME n TO m; ALTER TABLE item ALTER m TYPE bigint; ALTER TABLE item RENAME TO thing"
	effects := a.apply(change)
	requireContains(t, effects.Waiting, `column "n"`, "source shard s2")
	a.open() // the events behind it outlast the process
	requireContains(t, a.poll().Waiting, "source shard s2")
	a.target.Expect(columnsOfItem, "id integer!, n integer!")

	for b.apply(change); a.poll().Waiting+b.poll().Waiting != ""; {
	}
	for _, l := range []*lane{a, b} {
		if leaves := l.mirror.Leaves(); len(leaves) != 2 || leaves[1].Name.Name != "thing" {
			t.Fatalf("leaves: %v", leaves)
		}
		l.requireEqual()
	}
}

func TestAShardFarAheadReusesNames(t *testing.T) {
	a, b := twoShards(t, "CREATE TABLE item (id int PRIMARY KEY)")
	const scratch = "CREATE TABLE scratch (id serial PRIMARY KEY, n int); CREATE INDEX ON scratch (n); CREATE VIEW v AS SELECT n FROM scratch"
	migration := []string{scratch, "DROP TABLE scratch CASCADE", scratch,
		"ALTER TABLE item ADD x int", "ALTER TABLE item DROP x", "ALTER TABLE item ADD x date"}
	a.apply(migration...)
	for _, sql := range migration {
		b.apply(sql)
		a.poll()
	}
	if waiting := b.poll().Waiting + a.poll().Waiting; waiting != "" {
		t.Fatal(waiting)
	}
	a.requireEqual()
}

func TestApplyDoesNotWaitForAnotherLane(t *testing.T) {
	a, b := twoShards(t, "CREATE TABLE item (id int PRIMARY KEY)")
	pgtest.Must(t, pgx.BeginFunc(a.ctx, a.to, func(pgx.Tx) error {
		_, err := a.mirror.Apply(a.ctx, nil)
		requireContains(t, b.apply("ALTER TABLE item ADD n int").Waiting, "another source shard")
		return err
	}))
	if effects := b.poll(); effects.Waiting != "" || !effects.Changed {
		t.Fatalf("after the other lane's commit: %+v", effects)
	}
	b.requireEqual()
}

// One shard runs a whole series of migrations before the other begins.
func TestRandomDDLFromTwoShards(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { migrateTwoShards(t, seed) })
	}
}

func migrateTwoShards(t *testing.T, seed uint64) {
	a, b := twoShards(t, schematest.Start+"TRUNCATE plain, annex.keyless, split")
	random := schematest.NewRandom(t, a.source, 100+seed)
	for range 4 {
		var statements []string
		for range 8 {
			statements = append(statements, random.DDL())
		}
		_, err := a.tryApply(a.events())
		pgtest.Must(t, err)
		for _, sql := range statements {
			b.apply(sql)
			a.poll()
		}
		for polls := 0; ; polls++ {
			waiting := a.poll().Waiting + b.poll().Waiting
			if waiting == "" {
				break
			}
			if polls == 100 {
				t.Fatal(waiting)
			}
		}
	}
	for _, l := range []*lane{a, b} {
		l.converge()
		l.reconcile(Effects{})
	}
	if problems := a.notFollowed(); problems != "" {
		t.Fatal(problems)
	}
	schematest.Equal(t, a.source, a.target)
}
