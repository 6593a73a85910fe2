package site

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/rows"
)

// samples has the awkward values of every allowed type.
var samples = []struct {
	typ    string
	values []string
}{
	{"int2", []string{"-32768", "-1", "0", "1", "255", "256", "32767"}},
	{"int4", []string{"-2147483648", "-256", "-1", "0", "7", "65536", "2147483647"}},
	{"int8", []string{"-9223372036854775808", "-4294967296", "-1", "0", "1", "4294967296", "9223372036854775807"}},
	{"bool", []string{"true", "false"}},
	{"text", []string{"", " ", "a", "a ", "a\x01", "B", "ab", "é", "日本語のかなり長いキー", `it's \ "%s"`, "twelve bytes", "eleven byte"}},
	{`varchar(30) COLLATE "und-x-icu"`, []string{"", "a", "A", "b", "B", "ä", "z", "twenty-three bytes long"}},
	{"char(5)", []string{"", "a", "a\x01", "a b", "B", "abcde"}},
	{"uuid", []string{"00000000-0000-0000-0000-000000000000", "00000000-0000-0000-0000-000000000100", "80000000-00ff-0000-0000-000000000000", "ffffffff-ffff-ffff-ffff-ffffffffffff"}},
	{"bytea", []string{`\x`, `\x00`, `\x0000`, `\x0001`, `\x00ff`, `\x01`, `\x1000`, `\x100f`, `\xff`, `\xff00ff00ff00ff00ff00ff00ff`}},
	{"date", []string{"-infinity", "4714-11-24 BC", "0001-12-31 BC", "0001-01-01", "1999-12-31", "2000-01-01", "2024-02-29", "5874897-12-31", "infinity"}},
	{"timestamp", []string{"-infinity", "4714-11-24 00:00 BC", "1999-12-31 23:59:59.999999", "2000-01-01", "2026-06-01 12:00:00.25", "294276-12-31 23:59:59.999999", "infinity"}},
	{"timestamptz", []string{"-infinity", "0044-03-15 12:00+01 BC", "1969-12-31 23:59:59.5-03:30", "2026-06-01T12:00:00Z", "2026-06-01 12:00+05:45", "infinity"}},
	{"public.tenant", []string{"-5", "0", "12"}},
}

// trial is a table of random keys, and a placement of it with random bounds.
type trial struct {
	relation *change.Relation // of the last query
	conn     *pgx.Conn
	random   *rand.Rand
	kinds    []int // indexes into samples
	site     Site
	placed   *Placed
}

func TestGoAndSQLAgreeOnEveryKey(t *testing.T) {
	for name, db := range map[string]*pgtest.DB{"source": pgtest.Source(t), "target": pgtest.Target(t)} {
		db.Exec("CREATE DOMAIN tenant AS int4")
		conn := db.Connect()
		pgtest.Must(t, pg.Migrate(t.Context(), conn, Component))
		for seed := range 6 * len(samples) {
			t.Run(fmt.Sprintf("%s/seed=%d", name, seed), func(t *testing.T) {
				tx, err := conn.Begin(t.Context())
				pgtest.Must(t, err)
				defer func() { pgtest.Must(t, tx.Rollback(t.Context())) }()
				tr := newTrial(t, tx, seed)
				tr.checkRouting(t)
				if tr.placed.Key.Hashed {
					tr.checkPartitionHash(t)
				} else {
					tr.checkOrder(t)
				}
			})
		}
	}
}

// newTrial leads with each type in turn: ascending, descending and hashed, alone and then with others.
func newTrial(t *testing.T, tx pgx.Tx, seed int) *trial {
	tr := &trial{conn: tx.Conn(), random: rand.New(rand.NewPCG(uint64(seed), 1)), kinds: []int{seed % len(samples)}}
	round := seed / len(samples)
	for n := round / 3 * (1 + tr.random.IntN(3)); n > 0; n-- {
		tr.kinds = append(tr.kinds, tr.random.IntN(len(samples)))
	}
	placement := Placement{Name: "p", Tables: []pg.Name{{Schema: "public", Name: "t"}}}
	var columns, rows []string
	for i, kind := range tr.kinds {
		name := fmt.Sprintf(`k"%%%d`, i)
		columns = append(columns, pg.Ident(name)+" "+samples[kind].typ)
		if round%3 == 2 {
			placement.Hash = append(placement.Hash, name)
		} else {
			placement.Range = append(placement.Range, RangeColumn{name, i == 0 && round%3 == 1 || i > 0 && tr.random.IntN(2) == 0})
		}
	}
	for range 30 * len(tr.kinds) {
		var row []string
		for _, value := range tr.key(len(tr.kinds)) {
			if row = append(row, "NULL"); value.Format != keyspace.Null {
				row[len(row)-1] = pg.Literal(string(value.Data))
			}
		}
		rows = append(rows, "("+strings.Join(row, ",")+")")
	}
	_, err := tx.Exec(t.Context(), "CREATE TABLE public.t ("+strings.Join(columns, ",")+"); INSERT INTO public.t VALUES "+strings.Join(rows, ","))
	pgtest.Must(t, err)
	tr.site = Site{Shards: []pg.Endpoint{{Name: "s0"}}, Placements: []Placement{placement}}
	m, err := tr.site.FirstMap(t.Context(), tx)
	pgtest.Must(t, err)
	pgtest.Must(t, Store(t.Context(), tx, "s0", m.With(tr.scatter(t, m.Named("p")))))
	tr.site.Shards = append(tr.site.Shards, pg.Endpoint{Name: "s1"}, pg.Endpoint{Name: "s2"})
	m, err = ReadMap(t.Context(), tx, tr.site)
	pgtest.Must(t, err)
	tr.placed = m.Named("p")
	return tr
}

func (tr *trial) key(length int) []keyspace.Value {
	values := make([]keyspace.Value, length)
	for i := range values {
		choices := samples[tr.kinds[i]].values
		if n := tr.random.IntN(len(choices) + 1); n < len(choices) {
			values[i] = keyspace.TextValue(choices[n])
		}
	}
	return values
}

// scatter splits at keys like those of the rows, and deals the ranges to three shards.
func (tr *trial) scatter(t *testing.T, p *Placed) *Placed {
	for range 12 {
		length := len(tr.kinds)
		if !p.Key.Hashed {
			length = 1 + tr.random.IntN(length)
		}
		at, err := p.Key.Bound(tr.key(length))
		pgtest.Must(t, err)
		if p.Ranges[p.Find(at)].Start != at {
			p, err = p.Split(at)
			pgtest.Must(t, err)
		}
	}
	for _, r := range p.Ranges {
		r.Shard = fmt.Sprint("s", tr.random.IntN(3))
		p = p.WithRange(r)
	}
	return p
}

// query returns rows in one wire format, as a stream would carry them.
func (tr *trial) query(t *testing.T, sql string, kind change.Kind) (*Router, [][]change.Value) {
	t.Helper()
	format := map[change.Kind]int16{change.Text: 0, change.Binary: 1}[kind]
	result := tr.conn.PgConn().ExecParams(t.Context(), sql, nil, nil, nil, []int16{format}).Read()
	if result.Err != nil {
		t.Fatalf("%v\n%s", result.Err, sql)
	}
	var rel change.Relation
	for _, field := range result.FieldDescriptions {
		rel.Columns = append(rel.Columns, change.Column{Name: field.Name, Type: field.DataTypeOID, Key: true})
	}
	rows := make([][]change.Value, len(result.Rows))
	for i, row := range result.Rows {
		for _, data := range row {
			if rows[i] = append(rows[i], change.Value{Kind: kind, Data: data}); data == nil {
				rows[i][len(rows[i])-1].Kind = change.Null
			}
		}
	}
	tr.relation = &rel
	router, err := tr.placed.Router(&rel)
	pgtest.Must(t, err)
	return router, rows
}

func (tr *trial) checkRouting(t *testing.T) {
	p := tr.placed
	sql := fmt.Sprintf("SELECT format('%%s %%s %%s %%s', %s, %s, %s, waybill.shard_for('p', jsonb_build_array(%s))), * FROM public.t",
		p.Predicate("s0"), p.Predicate("s1"), p.Predicate("s2"), pg.Idents(p.Columns()))
	for _, kind := range []change.Kind{change.Text, change.Binary} {
		router, found := tr.query(t, sql, kind)
		sieve := rows.And(rows.All, p.Rows(p.Owned("s0"))).Sieve(tr.relation)
		for _, row := range found {
			shard, err := router.Route(row)
			pgtest.Must(t, err)
			if want := []string{"t f f s0", "f t f s1", "f f t s2"}[shard]; string(row[0].Data) != want {
				t.Fatalf("%s: Go says %q and SQL says %q for %q\n%s", p.Key, want, row[0].Data, row[1:], sql)
			}
			inside := sieve(change.Change{Op: change.Insert, New: change.NewTuple(row...)}) == rows.Inside
			if inside != (row[0].Data[0] == 't') {
				t.Fatalf("%s: the sieve of s0 disagrees with its SQL, which says %q for %q", p.Key, row[0].Data, row[1:])
			}
		}
	}
}

func (tr *trial) checkOrder(t *testing.T) {
	var order []string
	for _, part := range tr.placed.Key.Parts {
		term := pg.Ident(part.Column)
		if part.Type == keyspace.String || part.Type == keyspace.Padded {
			term += ` COLLATE "C"`
		}
		order = append(order, term+map[bool]string{true: " DESC"}[part.Descending])
	}
	router, rows := tr.query(t, "SELECT * FROM public.t ORDER BY "+strings.Join(order, ","), change.Text)
	var positions []string
	for _, row := range rows {
		position, err := router.Position(row)
		pgtest.Must(t, err)
		positions = append(positions, string(position))
	}
	if !slices.IsSorted(positions) {
		t.Fatalf("%s: positions are not in the order of ORDER BY: %q", tr.placed.Key, rows)
	}
}

// checkPartitionHash asks PostgreSQL about two large prime moduli, which together pin 62 bits of the hash.
func (tr *trial) checkPartitionHash(t *testing.T) {
	columns := pg.Idents(tr.placed.Columns())
	_, err := tr.conn.Exec(t.Context(), "CREATE TABLE public.hashed (LIKE public.t) PARTITION BY HASH ("+columns+")")
	pgtest.Must(t, err)
	router, rows := tr.query(t, "SELECT ctid::text, * FROM public.t", change.Binary)
	var cases []string
	for _, row := range rows {
		position, err := router.Position(row)
		pgtest.Must(t, err)
		for _, modulus := range []uint64{2147483647, 2147483629} {
			cases = append(cases, fmt.Sprintf("('%s'::tid, %d, %d)", row[0].Data, modulus, binary.BigEndian.Uint64(position)%modulus))
		}
	}
	var agreed int
	pgtest.Must(t, tr.conn.QueryRow(t.Context(), fmt.Sprintf(`SELECT count(*) FILTER (WHERE satisfies_hash_partition('public.hashed'::regclass, m, r, %s))
		FROM public.t JOIN (VALUES %s) c(id, m, r) ON id = t.ctid`, columns, strings.Join(cases, ","))).Scan(&agreed))
	if agreed != len(cases) {
		t.Fatalf("%v: PostgreSQL agrees with %d of %d hashes", tr.placed.Key.Parts, agreed, len(cases))
	}
}
