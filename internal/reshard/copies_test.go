package reshard

import (
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestNoRangeMovesBetweenAnOriginalAndACopy(t *testing.T) {
	t.Parallel()
	s := newShop(t, false)
	original, admin := s.dbs["e2"], s.dbs["e1"]
	admin.Exec("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '" + original.Name + "'")
	admin.Exec("CREATE DATABASE staging_" + original.Name + " TEMPLATE " + original.Name)
	staging := pgtest.Open(t, original.Server, "staging_"+original.Name)
	s.dbs["e2"], s.site.Shards[1] = staging, staging.Endpoint("e2")
	_, err := Move(t.Context(), s.site, at(5), "e2")
	requireError(t, err, "waybill range setup east --moved")
	s.dbs["e1"].Expect("SELECT count(*) FROM accounts", "100")

	s.site.Reference = []pg.Name{{Schema: "public", Name: "countries"}}
	requireError(t, (&referenceCopy{site: s.site, shard: s.site.Shards[1]}).follow(t.Context()), "--moved")
	s.site.Reference = nil

	pgtest.Must(t, s.site.AcceptShards(t.Context()))
	s.move(5, "e2")
	s.audit()

	s.site.Shards[1] = original.Endpoint("e2") // which is now the stranger
	requireError(t, Split(t.Context(), s.site, at(50)), "--moved")
}
