package schema

import (
	"flag"
	"fmt"
	"slices"
	"testing"

	"waybill/internal/change"
	"waybill/internal/pgtest"
	"waybill/internal/schema/schematest"
)

var (
	firstSeed = flag.Uint64("first-seed", 1, "the first seed of TestRandomDDL")
	seeds     = flag.Uint64("seeds", 1, "how many seeds TestRandomDDL tries")
)

// TestRandomDDL follows the same changes by events, and by a comparison of
// catalogs after every few. Rows are copied only for the tables that are reported
// stale or were written to, so a table wrongly left out ends up unequal.
func TestRandomDDL(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			source := pgtest.Source(t)
			source.Exec(schematest.Start)
			byEvents, byCatalogs := newLane(t, source, pgtest.Target(t)), newLane(t, source, pgtest.Target(t))
			byEvents.start()
			byCatalogs.start()
			byCatalogs.mirror.budget = 7 // as for a schema too large for one transaction
			random := schematest.NewRandom(t, source, seed)
			for round := range 5 {
				var written []change.OID
				for range 4 + 4*round {
					random.DDL()
					effects, err := byEvents.tryApply(byEvents.events())
					pgtest.Must(t, err)
					if effects.Doubt {
						t.Fatal("the events left doubt")
					}
					byEvents.reconcile(effects)
					changed := byEvents.write(random.DML)
					byEvents.reconcile(Effects{Stale: changed})
					written = append(written, changed...)
				}
				pgtest.Equal(t, source, byEvents.target)
				t.Log("by catalogs")
				effects := byCatalogs.converge()
				effects.merge(Effects{Stale: written})
				byCatalogs.reconcile(effects)
				pgtest.Equal(t, source, byCatalogs.target)
			}
			if problems := byCatalogs.notFollowed(); problems != "" {
				t.Fatal(problems)
			}
			schematest.Alike(t, source, byCatalogs.target)
			t.Log("by events")
			byEvents.requireEqual()
			t.Log("by a first copy")
			fresh := newLane(t, source, pgtest.Target(t))
			fresh.start()
			fresh.requireEqual()
		})
	}
}

// write runs DML on the source, and returns the tables whose rows it changed.
func (l *lane) write(dml func() string) []change.OID {
	versions := func() []string {
		return l.source.Query(`SELECT c.oid, query_to_xml(format('SELECT count(*), max(xmin::text::int8) FROM ONLY %s', c.oid::regclass), false, true, '')
			FROM pg_class c WHERE relkind = 'r' AND oid >= 16384 AND relnamespace <> 'waybill'::regnamespace`)
	}
	before := versions()
	dml()
	var changed []change.OID
	for _, version := range versions() {
		var oid change.OID
		if _, err := fmt.Sscanf(version, "%d|", &oid); err == nil && !slices.Contains(before, version) {
			changed = append(changed, oid)
		}
	}
	return changed
}
