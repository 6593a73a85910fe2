package reshard

import (
	"testing"

	"waybill/internal/link"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/site"
)

// These tests are about a lane's share of the source, when it is not what the rows suggest.

func TestALinkFromOneShardShipsWhatMovesInAndOut(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.spec.From = site.Site{Name: "e2", Shards: l.site.Shards[1:]}
	l.once()
	for _, to := range []string{"e2", "e1"} {
		l.move(5, to)
		l.once()
		pgtest.SameLines(t, l.dbs["e2"].Query("TABLE accounts"), l.west["w1"].Query("TABLE accounts"))
	}
}

func TestALanesShareFollowsThePlacement(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	t.Log("a table that joins a placement gets every shard's rows")
	for name, customer := range map[string]string{"e1": "5", "e2": "105"} {
		l.dbs[name].Exec("CREATE TABLE notes (customer int PRIMARY KEY); INSERT INTO notes VALUES (" + customer + ")")
		l.dbs[name].Exec("CREATE TABLE staged (LIKE visits); INSERT INTO staged VALUES (" + customer + ")")
	}
	l.requireLeftBehind("notes")
	placed := &l.spec.From.Placements[0]
	placed.Tables = append(placed.Tables, pg.Name{Schema: "public", Name: "notes"})
	l.migrate("DROP TABLE visits; ALTER TABLE staged RENAME TO visits") // which joins by its new name
	l.settle()
	l.west["w1"].Expect("TABLE notes ORDER BY 1", "5\n105")

	t.Log("a stray's changes leave the real row alone")
	e1 := l.dbs["e1"]
	for _, sql := range []string{"INSERT INTO accounts VALUES (105, -1)", "DELETE FROM accounts WHERE customer = 105"} {
		e1.Exec("SET LOCAL session_replication_role = replica; " + sql)
	}
	if status := l.settle(); status.RowsDiscarded != 2 {
		t.Fatalf("%+v", status)
	}

	t.Log("changes that went unpublished before a close fall to the next owner")
	e1.Exec("ALTER PUBLICATION " + pg.Ident(e1.Value("SELECT pubname FROM pg_publication")) + " DROP TABLE accounts")
	l.purchase(5)
	l.move(5, "e2")
	l.settle()

	t.Log("a key that is renamed in one table stops the link by name")
	l.migrate("ALTER TABLE visits RENAME customer TO client")
	requireError(t, link.Once(l.patient(), l.spec), "public.visits")
	_, err := Move(l.patient(), l.site, at(5), "e1")
	requireError(t, err, "public.visits")
}
