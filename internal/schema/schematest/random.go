package schematest

import (
	_ "embed" // the statement makers
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

// Start is the schema that a Random begins with.
//
//go:embed start.sql
var Start string

// randomSQL is paragraphs: a WITH clause, then queries that each list statements
// which might be run next. The last one writes rows. # stands for a new number.
//
//go:embed random.sql
var randomSQL string

// Random makes seeded changes to a database that began as Start.
type Random struct {
	t      testing.TB
	db     *pgtest.DB
	source *rand.Rand
	count  int
}

// NewRandom returns a Random whose changes depend only on the seed.
func NewRandom(t testing.TB, db *pgtest.DB, seed uint64) *Random {
	return &Random{t: t, db: db, source: rand.New(rand.NewPCG(seed, 0))} //nolint:gosec // it must repeat
}

// DDL makes one change of schema, and returns its statements.
func (r *Random) DDL() string {
	paragraphs := strings.Split(randomSQL, "\n\n")
	for {
		if sql, ok := r.try(paragraphs[0], paragraphs[1+r.source.IntN(len(paragraphs)-2)]); ok {
			return sql
		}
	}
}

// DML tries to insert, update or delete some rows, and returns the statement if it could.
func (r *Random) DML() string {
	paragraphs := strings.Split(randomSQL, "\n\n")
	sql, _ := r.try(paragraphs[0], paragraphs[len(paragraphs)-1])
	return sql
}

const queryCanceled = "57014"

// try runs one of the query's statements. The server judges whether it makes sense.
func (r *Random) try(with, query string) (string, bool) {
	r.count++
	candidates := r.db.Query(strings.ReplaceAll(with+"\nSELECT sql FROM ("+query+"\n) candidate(sql) ORDER BY sql COLLATE \"C\"", "#", strconv.Itoa(r.count)))
	if len(candidates) == 0 {
		return "", false
	}
	sql := candidates[r.source.IntN(len(candidates))]
	if err := r.db.Try(sql); err != nil {
		if code := pg.Code(err); code == "" || code == queryCanceled {
			r.t.Fatalf("the application's statement did not end: %v\n%s", err, sql)
		}
		return "", false
	}
	r.t.Log(sql)
	return sql, true
}
