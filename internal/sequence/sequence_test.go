package sequence

import (
	"math"
	"testing"

	"waybill/internal/pgtest"
	"waybill/internal/schema"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestASelectionHasTheSequencesThatItsTablesUse(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("CREATE TABLE other (id serial, shared serial); CREATE TABLE keep (id int DEFAULT nextval('other_shared_seq'))")
	sequences, err := Read(t.Context(), db.Connect(), schema.Selection{Tables: []string{"keep"}})
	if err != nil || len(sequences) != 1 || sequences[0].Name.Name != "other_shared_seq" {
		t.Fatalf("sequences: %v, %v", sequences, err)
	}
}

func TestSequencesFollow(t *testing.T) {
	source, target := pgtest.Source(t), pgtest.Target(t)
	for _, db := range []*pgtest.DB{source, target} {
		db.Exec(`CREATE TABLE a (id serial, ref int8 GENERATED ALWAYS AS IDENTITY); CREATE SEQUENCE "Down" INCREMENT -1;
			CREATE SEQUENCE untouched START 70; CREATE SEQUENCE ahead`)
	}
	ctx, from, to := t.Context(), source.Connect(), target.Connect()
	source.Exec(`INSERT INTO a SELECT FROM generate_series(1, 5); SELECT nextval('"Down"'), nextval('ahead'); CREATE SEQUENCE absent`)
	target.Exec("SELECT setval('ahead', 50)")
	sequences, err := Read(ctx, from, schema.Selection{})
	pgtest.Must(t, err)
	behind := func() (names string) {
		list, err := FindBehind(ctx, to, sequences)
		pgtest.Must(t, err)
		for _, b := range list {
			names += b.Name.Name + " "
		}
		return names
	}
	if got := behind(); got != "Down a_id_seq a_ref_seq absent " {
		t.Fatalf("behind: %s", got)
	}
	const positions = "SELECT string_agg(coalesce(last_value::text, '-'), ' ' ORDER BY sequencename) FROM pg_sequences WHERE schemaname = 'public'"
	pgtest.Must(t, Set(ctx, to, sequences, false))
	target.Expect(positions, "-1 5 5 50 -")
	pgtest.Must(t, Set(ctx, to, sequences, true))
	target.Expect(positions, "-1 5 5 1 -")
	if got := behind(); got != "absent " {
		t.Fatalf("behind: %s", got)
	}

	target.Exec("INSERT INTO a OVERRIDING SYSTEM VALUE VALUES (900, -3)")
	pgtest.Must(t, Advance(ctx, to, schema.Selection{}, 100))
	target.Expect(positions, "-101 1000 105 101 170")
}

func TestAdvancedStaysInStepAndInBounds(t *testing.T) {
	for _, c := range []struct {
		last, increment, min, max, seen, margin, want int64
	}{
		{last: 3, increment: 10, min: 1, max: 9999, seen: 50, margin: 15, want: 73},
		{last: -1, increment: -2, min: -9999, max: -1, seen: -1, margin: 5, want: -7},
		{last: 10, increment: 1, min: 1, max: 30, seen: 20, margin: 1000, want: 25},
		{last: 10, increment: 1, min: 1, max: 30, seen: 30, margin: 1, want: 30},
		{last: math.MinInt64, increment: 1, min: math.MinInt64, max: math.MaxInt64, seen: 0, margin: math.MaxInt64, want: math.MaxInt64 / 2},
	} {
		if got := (Position{Last: c.last, Increment: c.increment, min: c.min, max: c.max}).advanced(c.seen, c.margin); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
