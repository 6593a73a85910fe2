//go:build linux

package chaos

import (
	"errors"
	"slices"
	"strings"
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
	till.Exec("CREATE TABLE stock (id int PRIMARY KEY, n int); INSERT INTO stock SELECT i, i FROM generate_series(1, 2000) i")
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

// stockDigest follows SELECT.
const stockDigest = "md5(string_agg(s::text, '' ORDER BY id)) FROM stock s"

// spoilStock commits a mistake on the side that takes the writes, and returns its id and the digest from before it.
func (s *shop) spoilStock() (db *pgtest.DB, id, before string, err error) {
	settings, err := s.sides[0].TryQuery(readOnlySetting)
	if err != nil {
		return nil, "", "", err
	}
	side := min(len(settings), 1)
	db = s.sides[side].Session()
	rows, err := db.TryQuery("WITH mistake AS (UPDATE stock SET n = n + 1) SELECT pg_current_xact_id(), " + stockDigest)
	if err != nil {
		return nil, "", "", err
	}
	xid, before, _ := strings.Cut(rows[0], "|")
	return db, []string{"till/", "safe/"}[side] + xid, before, nil
}

// undoMistake spoils the stock amid the round's faults, and takes that back. Only a recovery excuses a failure.
func (w *world) undoMistake() fault {
	var db *pgtest.DB
	var id, before string
	spoil := func() (err error) {
		if db == nil {
			db, id, before, err = w.shop.spoilStock()
		}
		return err
	}
	return fault{
		victim: pairsOperator,
		inject: func() { _ = spoil() }, // its server may be down; finish tries again
		finish: func() {
			pgtest.Eventually(w.t, spoil)
			w.insistWith(w.pairs, "wait", "--timeout", "30s")
			pgtest.Eventually(w.t, func() error {
				result := w.pairs.Run("undo", "shop", id, "--apply")
				switch {
				case db.Value("SELECT "+stockDigest) == before:
					return nil
				case result.Status == 0:
					w.t.Fatalf("undo passed, and left the mistake:\n%s", result.Output())
				case strings.Contains(result.Output(), "has no transaction") &&
					strings.Contains(w.pairs.Run("history", "shop", "--since", "2m").Output(), "a recovery"):
					return nil
				}
				return errors.New(result.Output())
			})
		},
	}
}

func (s *shop) audit(t *testing.T) {
	pgtest.SameLines(t, s.sides[0].Query("TABLE stock"), s.sides[1].Query("TABLE stock"))
	sales := slices.Sorted(slices.Values(s.sides[0].Query("TABLE sale")))
	pgtest.SameLines(t, sales, s.sides[1].Query("TABLE sale"))
	for _, id := range s.acknowledged {
		if _, found := slices.BinarySearch(sales, id); !found {
			t.Fatalf("the acknowledged sale %s is lost", id)
		}
	}
}
