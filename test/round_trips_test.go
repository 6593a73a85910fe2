package test

import (
	"testing"
	"time"

	"waybill/internal/pgtest"
	"waybill/test/harness"
	"waybill/test/proxy"
)

// Each round trip in a row costs a command one delay of a distant server. Lower a bound when a change saves some.
// None has room for one more for each of the 40 tables, sequences or indexes.
func TestRoundTripsInARow(t *testing.T) {
	const updateEach = `DO $$ BEGIN FOR i IN 1..40 LOOP EXECUTE format('UPDATE t%s SET name = 1 WHERE id = 1', i); END LOOP; END $$`
	commands := []struct {
		name   string
		before string // SQL
		args   []string
		most   int
	}{
		{name: "a first sync", args: []string{"sync", "--once"}, most: 130},
		{name: "an idle sync", args: []string{"sync", "--once"}, most: 40},
		{name: "a sync of a change to each table", before: updateEach, args: []string{"sync", "--once"}, most: 60},
		{name: "verify", args: []string{"verify"}, most: 70},
	}
	// On a busy machine a command polls more often, and overlaps less. So its best attempt counts.
	const attempts = 5
	met := map[string]bool{}
	for attempt := 0; attempt < attempts && len(met) < len(commands); attempt++ {
		source, target := pgtest.Source(t), pgtest.Target(t)
		source.Exec(`CREATE TABLE t0 (id serial PRIMARY KEY); INSERT INTO t0 DEFAULT VALUES;
			DO $$ BEGIN FOR i IN 1..40 LOOP EXECUTE format('
				CREATE TABLE t%s (id serial PRIMARY KEY, parent int REFERENCES t0, name text UNIQUE, n int CHECK (n > 0)) WITH (fillfactor = 10);
				INSERT INTO t%1$s (parent) SELECT 1 FROM generate_series(1, 900); GRANT SELECT ON t%1$s TO PUBLIC', i); END LOOP; END $$`)
		toSource, toTarget := proxyTo(t, source), proxyTo(t, target)
		// With no delay, work that runs side by side would take turns, and count as if it ran in a row.
		toSource.SetRoundTrip(20 * time.Millisecond)
		toTarget.SetRoundTrip(20 * time.Millisecond)
		w := harness.Link(t, toSource.Via(source.URL()), toTarget.Via(target.URL()))
		for _, command := range commands {
			source.Exec(command.before)
			var chain proxy.Chain
			toSource.CountIn(&chain)
			toTarget.CountIn(&chain)
			w.Must(command.args...)
			trips := chain.Length()
			t.Logf("%s made %d round trips in a row", command.name, trips)
			if trips <= command.most {
				met[command.name] = true
			}
		}
		pgtest.Equal(t, source, target)
	}
	for _, command := range commands {
		if !met[command.name] {
			t.Errorf("%s always made more than %d", command.name, command.most)
		}
	}
}
