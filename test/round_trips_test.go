package test

import (
	"testing"

	"waybill/internal/pgtest"
	"waybill/test/harness"
	"waybill/test/proxy"
)

// Each round trip in a row costs a command one delay of a distant server. Lower a bound when a change saves some.
func TestRoundTripsInARow(t *testing.T) {
	commands := []struct {
		name string
		args []string
		most int
	}{
		{"a first sync", []string{"sync", "--once"}, 780},
		{"an idle sync", []string{"sync", "--once"}, 280},
		{"verify", []string{"verify"}, 240},
	}
	// On a busy machine a command polls more often, and overlaps less. So its best attempt counts.
	const attempts = 5
	met := map[string]bool{}
	for attempt := 0; attempt < attempts && len(met) < len(commands); attempt++ {
		source, target := pgtest.Source(t), pgtest.Target(t)
		source.Exec(`CREATE TABLE customer (id serial PRIMARY KEY, name text);
			CREATE TABLE sale (id serial PRIMARY KEY, customer int REFERENCES customer);
			INSERT INTO customer (name) SELECT generate_series(1, 100);
			INSERT INTO sale (customer) SELECT id FROM customer`)
		toSource, toTarget := proxyTo(t, source), proxyTo(t, target)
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
