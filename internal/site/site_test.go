package site

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const readingsSQL = "CREATE TABLE readings (k1 int, k2 int, v1 int, v2 text, PRIMARY KEY (k1, k2))"

func readings() Placement {
	return Placement{
		Name: "readings", Tables: []pg.Name{{Schema: "public", Name: "readings"}},
		Range:  []RangeColumn{{Name: "k1"}, {Name: "k2", Descending: true}},
		Starts: map[string][]string{"e1": nil, "e2": {"100", "50"}},
	}
}

func east(t *testing.T) (s Site, e1, e2 *pgtest.DB) {
	e1, e2 = pgtest.Source(t), pgtest.Source(t)
	e1.Exec(readingsSQL)
	e2.Exec(readingsSQL)
	return Site{Name: "east", Shards: []pg.Endpoint{e1.Endpoint("e1"), e2.Endpoint("e2")}, Placements: []Placement{readings()}}, e1, e2
}

func requireError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got error %v, want %q", err, want)
	}
}

func TestValidateSaysWhy(t *testing.T) {
	for want, spoil := range map[string]func(*Placement){
		"no tables":               func(p *Placement) { p.Tables = nil },
		"already in placement":    func(p *Placement) { p.Tables = append(p.Tables, p.Tables...) },
		"exactly one of":          func(p *Placement) { p.Hash = []string{"k1"} },
		"names a column twice":    func(p *Placement) { p.Range[1].Name = "k1" },
		"both hash and starts":    func(p *Placement) { p.Hash, p.Range = []string{"k1"}, nil },
		"e9, which is not a":      func(p *Placement) { p.Starts["e9"] = []string{"5"} },
		"start of e2 has 3":       func(p *Placement) { p.Starts["e2"] = []string{"1", "2", "3"} },
		"0 shards start at min":   func(p *Placement) { p.Starts["e1"] = []string{"5"} },
		"2 shards start at min":   func(p *Placement) { p.Starts["e2"] = nil },
		"it hashes 5 columns; ha": func(p *Placement) { p.Hash, p.Range = strings.Split("abcde", ""), nil },
	} {
		p := readings()
		spoil(&p)
		requireError(t, Site{Shards: []pg.Endpoint{{Name: "e1"}, {Name: "e2"}}, Placements: []Placement{p}}.Validate(), want)
	}
}

func TestTheStoredMapRules(t *testing.T) {
	s, e1, e2 := east(t)
	if _, err := s.Load(t.Context()); !errors.Is(err, ErrNoMap) {
		t.Fatalf("before Install: %v", err)
	}
	_, err := s.Install(t.Context(), e1.Connect())
	pgtest.Must(t, err)

	e3 := pgtest.Source(t)
	s.Shards = append(s.Shards, e3.Endpoint("e3"))
	s.Placements[0].Starts["e2"] = []string{"999"}
	m, err := s.Install(t.Context(), e1.Connect())
	pgtest.Must(t, err)
	if m.Version() != 1 || m.Named("readings").Predicate("e3") != "false" {
		t.Fatalf("a new shard changed the map: %+v", m.Named("readings"))
	}
	for _, db := range []*pgtest.DB{e1, e2, e3} {
		db.Expect("SELECT waybill.shard_for('readings', '[100, 51]'), waybill.shard_for('readings', '[100, 50]')", "e1|e2")
	}

	_, err = Site{Shards: s.Shards[:1], Placements: s.Placements}.Load(t.Context())
	requireError(t, err, "belongs to shard e2, which the file does not list")
	_, err = Site{Shards: []pg.Endpoint{e2.Endpoint("e1"), e1.Endpoint("e2")}, Placements: s.Placements}.Load(t.Context())
	requireError(t, err, "stores a map in which it is e2")
	s.Placements[0].Range[1].Descending = false
	_, err = s.Load(t.Context())
	requireError(t, err, "the stored map has range (k1 asc, k2 desc)")
}

func TestOrdinaryRolesAskButDoNotWrite(t *testing.T) {
	s, e1, _ := east(t)
	_, err := s.Install(t.Context(), e1.Connect())
	pgtest.Must(t, err)
	pgtest.Must(t, s.FenceShard(t.Context(), s.Home()))
	e1.Exec(fmt.Sprintf("CREATE ROLE app_%s; GRANT ALL ON readings TO app_%[1]s; SET ROLE app_%[1]s", e1.Name))
	e1.Exec("SELECT waybill.assert_owner('readings', '[100, 51]'); INSERT INTO readings VALUES (100, 51)")
	for sql, want := range map[string]string{
		"SELECT waybill.assert_owner('readings', '[100, 7]')": pg.WrongShard,
		"INSERT INTO readings VALUES (100, 50)":               pg.WrongShard,
		"UPDATE readings SET k2 = 50":                         pg.WrongShard,
		"SELECT waybill.assert_owner('readings', '[7]')":      "22023",
		"SELECT waybill.assert_owner('readings', NULL)":       "22023",
		"SELECT waybill.shard_for('other', '[1]')":            pg.UndefinedObject,
		"UPDATE waybill.ranges SET shard = 'e1'":              pg.InsufficientPrivilege,
		"DELETE FROM waybill.shard_map":                       pg.InsufficientPrivilege,
		"INSERT INTO waybill.barriers (barrier) VALUES ('')":  pg.InsufficientPrivilege,
	} {
		if err := e1.Try(sql); pg.Code(err) != want {
			t.Errorf("%s: got %v, want SQLSTATE %s", sql, err, want)
		}
	}
}

func TestObstaclesSayWhy(t *testing.T) {
	s, e1, e2 := east(t)
	e1.Exec(`CREATE TABLE other (id int PRIMARY KEY, tenant int, price float8, twice int GENERATED ALWAYS AS (id * 2) STORED);
		CREATE TABLE wide (id text)`)
	west := Plain(pgtest.Target(t).Endpoint("west"))
	hashed := func(s Site, column string, tables ...string) Site {
		s.Placements = []Placement{{Name: "p", Hash: []string{column}}}
		for _, table := range tables {
			s.Placements[0].Tables = append(s.Placements[0].Tables, pg.Name{Schema: "public", Name: table})
		}
		return s
	}
	expect := func(from, to Site, want string) {
		t.Helper()
		found, err := Obstacles(t.Context(), from, to)
		pgtest.Must(t, err)
		if !strings.Contains(fmt.Sprint(found), want) {
			t.Errorf("got %v, want %q", found, want)
		}
	}
	expect(s, west, "[]")
	expect(s, hashed(west, "price", "other"), "has type double precision")
	expect(s, hashed(west, "twice", "other"), "is generated")
	expect(s, hashed(west, "nothing", "other"), "has no column nothing")
	expect(s, hashed(west, "id", "absent"), "table public.absent does not exist")
	expect(s, hashed(west, "id", "other", "wide"), "unlike int8")
	expect(hashed(s, "tenant", "other"), west, "two source shards could write the same key")
	expect(s, hashed(west, "tenant", "other"), "ALTER TABLE public.other REPLICA IDENTITY FULL")
	e1.Exec("ALTER TABLE other REPLICA IDENTITY FULL")
	expect(s, hashed(west, "tenant", "other"), "[]")
	e2.Exec("INSERT INTO readings VALUES (100, 51)")
	expect(s, west, "e2 holds (k1, k2)=(100,51)")
	e1.Expect("SELECT to_regnamespace('waybill')", "NULL")
}

func TestRangePredicatesUseTheIndex(t *testing.T) {
	s, e1, _ := east(t)
	m, err := s.FirstMap(t.Context(), e1.Connect())
	pgtest.Must(t, err)
	p := m.Named("readings")
	end, err := p.Key.Bound([]keyspace.Value{keyspace.TextValue("110")})
	pgtest.Must(t, err)
	e1.Exec("INSERT INTO readings SELECT n / 4, n FROM generate_series(1, 20000) n; ANALYZE readings")
	plan := e1.Value("EXPLAIN SELECT * FROM readings WHERE " + p.Key.Predicate(keyspace.Interval{Start: p.Ranges[1].Start, End: end}.Set(), ""))
	if !strings.Contains(plan, "Index Cond: ((k1 >= '100'::bigint) AND (k1 < '110'::bigint))") && !strings.Contains(plan, "NOT NULL) AND (k1 >= '100'::bigint) AND (k1 < '110'::bigint))") {
		t.Fatal(plan)
	}
}

func TestSplitAndMergeRecordParents(t *testing.T) {
	p := &Placed{Ranges: []Range{{ID: 1, Shard: "a", Epoch: 1}}}
	p, err := p.Split("m")
	pgtest.Must(t, err)
	high := p.Ranges[1]
	high.Shard, high.Epoch = "b", 4
	_, twoOwners := p.WithRange(high).Merge("m")
	_, notBound := p.Merge("n")
	_, isBound := p.Split("m")
	if !errors.Is(twoOwners, ErrTwoOwners) || !errors.Is(notBound, ErrNotBound) || !errors.Is(isBound, ErrIsBound) {
		t.Fatal(twoOwners, notBound, isBound)
	}
	high.Shard = "a"
	p, err = p.WithRange(high).Merge("m")
	pgtest.Must(t, err)
	if got := fmt.Sprint(high.Parents, p.Ranges); got != "[1] [{{ } 4 [2 3] a 4 <nil>}]" {
		t.Fatal(got)
	}
}

func TestMapFormat1StillOpens(t *testing.T) {
	data, err := os.ReadFile("testdata/map-v1.json")
	pgtest.Must(t, err)
	m, err := ParseMap(data)
	pgtest.Must(t, err)
	db := pgtest.Source(t)
	conn := db.Connect()
	pgtest.Must(t, pg.Migrate(t.Context(), conn, Component))
	pgtest.Must(t, pgx.BeginFunc(t.Context(), conn, func(tx pgx.Tx) error { return Store(t.Context(), tx, "e2", m) }))
	db.Expect("SELECT waybill.shard_for('readings', '[100, 51]'), waybill.shard_for('readings', '[100, 50]')", "e1|e2")
	requireError(t, db.Try("SELECT waybill.assert_owner('readings', '[100, 50]')"), "WB001")

	_, err = ParseMap([]byte(strings.Replace(string(data), `"format": 1`, `"format": 2`, 1)))
	requireError(t, err, "upgrade Waybill")
	_, err = ParseMap([]byte(strings.Replace(string(data), `"start": ""`, `"start": "02"`, 1)))
	requireError(t, err, "a gap")
	pgtest.Must(t, pg.Remove(t.Context(), conn, Component))
	db.Expect("SELECT to_regnamespace('waybill')", "NULL")
}

func FuzzParseMap(f *testing.F) {
	data, err := os.ReadFile("testdata/map-v1.json")
	pgtest.Must(f, err)
	f.Add(data)
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := ParseMap(data)
		if err != nil {
			return
		}
		for _, p := range m.placements {
			p.Predicate(p.Ranges[p.Find("")].Shard)
		}
		again, err := json.Marshal(m)
		pgtest.Must(t, err)
		_, err = ParseMap(again)
		pgtest.Must(t, err)
	})
}
