//go:build linux

package chaos

import (
	"slices"
	"testing"

	"waybill/internal/pgtest"
)

// shop sells on whichever side of its link takes writes. That link only ever switches over, so it may lose nothing.
type shop struct {
	sides        [2]*pgtest.DB
	acknowledged []string // the sales' ids
}

func newShop(till, safe *pgtest.DB) *shop {
	till.Exec("CREATE TABLE sale (id serial PRIMARY KEY)")
	return &shop{sides: [2]*pgtest.DB{till, safe}}
}

const readOnlySetting = `SELECT setconfig FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase
	WHERE datname = current_database() AND 'default_transaction_read_only=on' = ANY (setconfig)`

// seller makes one sale each time it is called. Like a client that lists both hosts,
// it changes sides only when its own makes new sessions read-only.
func (s *shop) seller() func() {
	db, other := s.sides[0].Session(), s.sides[1].Session()
	return func() {
		_ = db.Try("SET default_transaction_read_only = off") // it may have begun behind a fence; its server may be down
		ids, err := db.TryQuery("INSERT INTO sale DEFAULT VALUES RETURNING id")
		if err == nil {
			s.acknowledged = append(s.acknowledged, ids...)
		} else if settings, _ := db.TryQuery(readOnlySetting); len(settings) > 0 { // its server may be down
			db, other = other, db
		}
	}
}

func (s *shop) audit(t *testing.T) {
	sales := slices.Sorted(slices.Values(s.sides[0].Query("TABLE sale")))
	pgtest.SameLines(t, sales, s.sides[1].Query("TABLE sale"))
	for _, id := range s.acknowledged {
		if _, found := slices.BinarySearch(sales, id); !found {
			t.Fatalf("the acknowledged sale %s is lost", id)
		}
	}
}
