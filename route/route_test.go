package route_test

import (
	"context"
	"errors"
	"log"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/localpg"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/reshard"
	"waybill/internal/site"
	"waybill/route"
)

const tablesSQL = `CREATE TABLE public.readings (k1 int, k2 int, v int, PRIMARY KEY (k1, k2));
	CREATE TABLE public.events (id uuid, at timestamptz, data bytea, name text)`

var placements = []site.Placement{{
	Name: "readings", Tables: []pg.Name{{Schema: "public", Name: "readings"}},
	Range:  []site.RangeColumn{{Name: "k1"}, {Name: "k2", Descending: true}},
	Starts: map[string][]string{"e1": nil, "e2": {"100", "50"}},
}, {
	Name: "events", Tables: []pg.Name{{Schema: "public", Name: "events"}}, Hash: []string{"id", "at", "data", "name"},
}}

// TestMain builds the site that examples/route finds through its environment.
func TestMain(m *testing.M) {
	ctx := context.Background()
	installs := localpg.Find(ctx, "initdb")
	if len(installs) == 0 {
		log.Fatal("PostgreSQL's server programs are not installed; run make test, which installs them")
	}
	server, err := localpg.New(ctx, installs[0], "fsync=off")
	if err != nil {
		log.Fatal(err)
	}
	status := 1
	if err = exampleSite(ctx, server); err == nil {
		status = pgtest.Run(m)
	}
	if err = errors.Join(err, server.Remove()); err != nil {
		log.Fatal(err)
	}
	os.Exit(status)
}

// Go refuses the example any of Waybill's internal packages, as it would any application.
func TestAnOutsideModuleRoutesItsKeys(t *testing.T) {
	program := exec.CommandContext(t.Context(), "go", "run", ".")
	program.Dir = "../examples/route"
	program.Env = append(os.Environ(), "GOPROXY=off", "GOWORK=off")
	output, err := program.CombinedOutput()
	if want := "[100 51] is on e1\n[100 7] is on e2\n"; err != nil || string(output) != want {
		t.Fatalf("got %v and\n%swant\n%s", err, output, want)
	}
}

func exampleSite(ctx context.Context, server *localpg.Server) error {
	s := site.Site{Name: "east", Placements: placements}
	for _, shard := range [][3]string{{"e1", "postgres", "EAST_1_URL"}, {"e2", "template1", "EAST_2_URL"}} {
		endpoint, err := pg.ParseEndpoint(shard[0], server.URL(shard[1]))
		if err != nil {
			return err
		}
		s.Shards = append(s.Shards, endpoint)
		err = errors.Join(os.Setenv(shard[2], server.URL(shard[1])), endpoint.With(ctx, func(conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, tablesSQL)
			return err
		}))
		if err != nil {
			return err
		}
	}
	_, err := reshard.Prepare(ctx, s, s.Home())
	return err
}

func open(t *testing.T) (router *route.Router, s site.Site, e1, e2 *pgtest.DB) {
	e1, e2 = pgtest.Source(t), pgtest.Source(t)
	e1.Exec(tablesSQL)
	e2.Exec(tablesSQL)
	s = site.Site{Name: "east", Shards: []pg.Endpoint{e1.Endpoint("e1"), e2.Endpoint("e2")}, Placements: placements}
	shards := map[string]route.DB{"e1": e1.Connect(), "e2": e2.Connect()}
	if _, err := route.Open(t.Context(), shards); err == nil || !strings.Contains(err.Error(), "range setup") {
		t.Fatalf("with no map: %v", err)
	}
	_, err := reshard.Prepare(t.Context(), s, s.Home())
	pgtest.Must(t, errors.Join(err, reshard.Fence(t.Context(), s)))
	router, err = route.Open(t.Context(), shards)
	pgtest.Must(t, err)
	return router, s, e1, e2
}

func run(t *testing.T, sql string, arguments ...any) func(pgx.Tx) error {
	return func(tx pgx.Tx) error {
		_, err := tx.Exec(t.Context(), sql, arguments...)
		return err
	}
}

func TestAStaleRouterFollowsAMove(t *testing.T) {
	router, s, e1, e2 := open(t)
	e1.Exec("INSERT INTO readings VALUES (1, 1, 0)")
	_, err := reshard.Move(t.Context(), s, reshard.Key{Placement: "readings", At: "[1, 1]"}, "e2")
	pgtest.Must(t, err)
	// On the old owner this would match no row, and raise nothing.
	pgtest.Must(t, router.Do(t.Context(), "readings", route.Key{1, 1}, run(t, "UPDATE public.readings SET v = 1")))
	e2.Expect("SELECT v FROM readings", "1")
}

func TestGoValuesLandWhereTheFenceExpectsThem(t *testing.T) {
	router, _, e1, e2 := open(t)
	for i := range 40 {
		key := route.Key{[16]byte{byte(i)}, time.Unix(int64(i)*1e7, 123456789).In(time.FixedZone("", 19800)), []byte{0, byte(i)}, `<"é\`}
		key[i%4] = []any{key[i%4], nil}[i/20]
		pgtest.Must(t, router.Do(t.Context(), "events", key, run(t, "INSERT INTO public.events VALUES ($1, $2, $3, $4)", key...)))
	}
	e1.Expect("SELECT count(*) BETWEEN 1 AND 39 FROM events", "t")
	e2.Expect("SELECT count(*) BETWEEN 1 AND 39 FROM events", "t")
}

func TestMistakesFailAtOnce(t *testing.T) {
	router, _, _, _ := open(t)
	err := router.Do(t.Context(), "readings", route.Key{1, 1}, run(t, "INSERT INTO public.readings VALUES (500, 1)"))
	if !route.IsWrongShard(err) {
		t.Errorf("a write to another shard's key: %v", err)
	}
	for placement, key := range map[string]route.Key{"readings": {1}, "events": {"x", nil, nil, nil}, "absent": {1}} {
		if shard, err := router.ShardFor(placement, key); err == nil {
			t.Errorf("%s %v is on %s", placement, key, shard)
		}
	}
}
