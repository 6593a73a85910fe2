package test

import (
	"testing"
	"time"

	"waybill/internal/pgtest"
	"waybill/test/harness"
	"waybill/test/proxy"
)

// Each round trip in a row costs a command one delay of a distant server. Lower a bound when a change saves some.
// None has room for one more for each of the 40 tables, sequences or indexes. A first sync includes pg_dump's, which do grow.
func TestRoundTripsInARow(t *testing.T) {
	commands := []struct {
		name string
		args []string
		most int
	}{
		{"a first sync", []string{"sync", "--once"}, 440},
		{"an idle sync", []string{"sync", "--once"}, 120},
		{"verify", []string{"verify"}, 125},
	}
	// On a busy machine a command polls more often, and overlaps less. So its best attempt counts.
	const attempts = 5
	met := map[string]bool{}
	for attempt := 0; attempt < attempts && len(met) < len(commands); attempt++ {
		source, target := pgtest.Source(t), pgtest.Target(t)
		source.Exec(`CREATE TABLE t0 (id serial PRIMARY KEY); INSERT INTO t0 DEFAULT VALUES;
			DO $$ BEGIN FOR i IN 1..40 LOOP EXECUTE format('
				CREATE TABLE t%s (id serial PRIMARY KEY, parent int REFERENCES t0, name text UNIQUE);
				INSERT INTO t%1$s VALUES (DEFAULT, 1); GRANT SELECT ON t%1$s TO PUBLIC', i); END LOOP; END $$`)
		toSource, toTarget := proxyTo(t, source), proxyTo(t, target)
		// With no delay, work that runs side by side would take turns, and count as if it ran in a row.
		toSource.SetRoundTrip(20 * time.Millisecond)
		toTarget.SetRoundTrip(20 * time.Millisecond)
		w := harness.Link(t, toSource.Via(source.URL()), toTarget.Via(target.URL()))
		for _, command := range commands {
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
