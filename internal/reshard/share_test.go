package reshard

import (
	"context"
	"testing"

	"waybill/internal/link"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/site"
)

// These tests are about a lane's share of the source, when it is not what the rows suggest.

func TestAStraysChangesLeaveTheRealRowAlone(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	for _, sql := range []string{"INSERT INTO accounts VALUES (105, -1)", "DELETE FROM accounts WHERE customer = 105"} {
		l.dbs["e1"].Exec("SET LOCAL session_replication_role = replica; " + sql)
	}
	if status := l.settle(); status.RowsDiscarded != 2 {
		t.Fatalf("%+v", status)
	}
}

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

func TestATableThatJoinsAPlacementGetsEveryShardsRows(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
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
}

func TestChangesThatWentUnpublishedBeforeACloseFallToTheNextOwner(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	e1 := l.dbs["e1"]
	publication := pg.Ident(e1.Value("SELECT pubname FROM pg_publication"))
	e1.Exec("ALTER PUBLICATION " + publication + " DROP TABLE accounts")
	l.purchase(5)
	l.move(5, "e2")
	l.settle()
}

func TestARangeBetweenOwnersGetsNoVerdictAndAMoveOutdatesTheLast(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	l.verify()
	l.killedAt(fenced, 5, "e2")
	l.once()
	_, err := verify.Run(l.patient(), l.spec, state.VerifyOptions{RowsOnly: true})
	requireError(t, err, "between two owners")
	l.move(5, "e2")
	l.once()
	if status := health.Of(t.Context(), l.spec); status.Health == health.Healthy {
		t.Fatalf("%+v", status)
	}
}

func TestAStuckLaneDoesNotHoldTheOthersWhileACommandWaits(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).fromHome("w1", "w2")
	l.read("e1")
	l.once()
	blocker := l.west["w1"].Session()
	blocker.Exec("BEGIN; LOCK accounts IN SHARE MODE")
	defer blocker.Exec("ROLLBACK")
	l.dbs["e1"].Exec("UPDATE accounts SET balance = 1")
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- link.Once(ctx, l.spec) }()
	defer func() { cancel(); <-ended }()

	w2 := l.west["w2"]
	w2.Await("SELECT count(*) > 0 FROM waybill.job_request WHERE asked_at < clock_timestamp() - interval '3 s'", "t") // it has reached the lanes
	l.dbs["e1"].Exec("UPDATE accounts SET balance = 1000")
	w2.Await("SELECT max(balance) FROM accounts", "1000")
}
