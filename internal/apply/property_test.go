package apply

import (
	_ "embed" // the tables
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

//go:embed testdata/zoo.sql
var zooSQL string

var (
	seed   = flag.Uint64("seed", 1, "seed of the property test")
	rounds = flag.Int("rounds", 2, "rounds of the property test")
)

// Random transactions, applied folded, must equal the same applied one by one,
// and the source. The newest server is a source too: it sends generated columns.
func TestFoldedEqualsOneByOne(t *testing.T) {
	for name, open := range map[string]func(testing.TB) *pgtest.DB{"source": pgtest.Source, "newest source": pgtest.Target} {
		t.Run(name, func(t *testing.T) {
			t.Logf("repeat with -seed %d", *seed)
			random := rand.New(rand.NewPCG(*seed, uint64(len(name))))
			src := newSource(t, open(t), zooSQL)
			// The filler gives the target's types other OIDs.
			setup := "CREATE TYPE filler AS ENUM ();" + zooSQL + "ALTER TABLE other_identity REPLICA IDENTITY DEFAULT"
			oneByOne, folded, asText, alternating := newTarget(t, setup), newTarget(t, setup), newTarget(t, setup), newTarget(t, setup)
			tables := describeZoo(src)
			for range *rounds {
				src.Exec(fmt.Sprintf("SELECT setseed(%f)", random.Float64()))
				for _, table := range tables {
					src.Exec(table.transaction(random))
				}
				for range 20 {
					src.Exec(tables[random.IntN(len(tables))].transaction(random) + tables[random.IntN(len(tables))].transaction(random))
				}
				binary, text := src.peek(change.Binary), src.peek(change.Text)
				src.advance()

				pgtest.Must(t, oneByOne.Apply(t.Context(), nil, oneByOne.fill(NewOrderedBatch(), binary), nil))
				folded.apply(binary)
				asText.writeInPieces(random, text)
				alternating.apply(alternate(random, binary, text))
				want := src.Contents()
				for _, got := range []*target{oneByOne, folded, asText, alternating} {
					pgtest.SameLines(t, want, got.Contents())
				}
			}
		})
	}
}

// writeInPieces applies changes as a transaction too large for one batch.
func (g *target) writeInPieces(random *rand.Rand, changes []change.Change) {
	for piece := range slices.Chunk(changes, 200+random.IntN(2000)) {
		drift, err := g.Write(g.t.Context(), nil, g.fill(NewBatch(), piece))
		if err != nil || drift != nil {
			g.t.Fatalf("drift %v, error %v", drift, err)
		}
	}
	pgtest.Must(g.t, g.Finish(g.t.Context(), nil, "COMMIT"))
}

// alternate switches between encodings, and between two bindings of each table, at random.
func alternate(random *rand.Rand, binary, text []change.Change) []change.Change {
	mixed := slices.Clone(binary)
	var useText, rebind bool
	for i := range mixed {
		if random.IntN(50) == 0 {
			useText, rebind = random.IntN(2) == 0, random.IntN(4) == 0
		}
		if useText {
			mixed[i].Old, mixed[i].New = text[i].Old, text[i].New
		}
		if rebind {
			mixed[i].Relation = text[i].Relation
		}
	}
	return mixed
}

type zooTable struct {
	name    string
	columns []zooColumn
}

type zooColumn struct{ name, value string }

func describeZoo(src source) []zooTable {
	var tables []zooTable
	for _, name := range src.Query(`SELECT oid::regclass FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace ORDER BY relname`) {
		table := zooTable{name: name}
		for _, line := range src.Query(`SELECT quote_ident(attname),
				coalesce('(' || col_description(attrelid, attnum) || ')::' || format_type(atttypid, atttypmod), 'DEFAULT')
			FROM pg_attribute WHERE attrelid = ` + pg.Literal(name) + `::regclass AND attnum > 0 AND attgenerated = '' ORDER BY attnum`) {
			column, value, _ := strings.Cut(line, "|")
			table.columns = append(table.columns, zooColumn{column, value})
		}
		tables = append(tables, table)
	}
	return tables
}

// transaction writes a few statements. Those that break a constraint roll back alone.
func (z zooTable) transaction(random *rand.Rand) string {
	var sql strings.Builder
	attempt := func(times int, statement string) {
		fmt.Fprintf(&sql, "SELECT attempt(%s) FROM generate_series(1, %d);", pg.Literal(statement), times)
	}
	some := fmt.Sprintf(" WHERE random() < %.2f", random.Float64()/2)
	one := " WHERE ctid = (SELECT ctid FROM ONLY " + z.name + " ORDER BY random() LIMIT 1)"
	for range 1 + random.IntN(5) {
		switch n := random.IntN(40); {
		case n < 12:
			attempt(1+random.IntN(70), z.insert())
		case n < 18:
			attempt(1, "DELETE FROM ONLY "+z.name+some)
		case n < 19:
			attempt(1, "TRUNCATE ONLY "+z.name)
		case z.columns == nil:
		case n < 28:
			attempt(1+random.IntN(30), z.update(random)+one)
		case z.name == "deferred" && n < 32:
			attempt(1, "UPDATE deferred SET id = id + 1") // two rows share a key meanwhile
		default:
			attempt(1, z.update(random)+some+" OR random() < 0.5")
		}
	}
	return sql.String()
}

func (z zooTable) insert() string {
	if z.columns == nil {
		return "INSERT INTO " + z.name + " DEFAULT VALUES"
	}
	var names, values []string
	for _, c := range z.columns {
		names, values = append(names, c.name), append(values, c.value)
	}
	return fmt.Sprintf("INSERT INTO %s (%s) VALUES (%s)", z.name, strings.Join(names, ", "), strings.Join(values, ", "))
}

func (z zooTable) update(random *rand.Rand) string {
	var assignments []string
	for _, i := range random.Perm(len(z.columns))[:min(len(z.columns), 1+random.IntN(2))] {
		assignments = append(assignments, z.columns[i].name+" = "+z.columns[i].value)
	}
	return "UPDATE ONLY " + z.name + " SET " + strings.Join(assignments, ", ")
}
