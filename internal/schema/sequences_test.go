package schema

import (
	"math"
	"testing"

	"waybill/internal/pgtest"
)

func TestSequencesFollow(t *testing.T) {
	l := started(t, `CREATE TABLE a (id serial, ref int8 GENERATED ALWAYS AS IDENTITY); CREATE SEQUENCE "Down" INCREMENT -1;
		CREATE SEQUENCE untouched START 70; CREATE SEQUENCE ahead`)
	l.source.Exec(`INSERT INTO a SELECT FROM generate_series(1, 5); SELECT nextval('"Down"'), nextval('ahead'); CREATE SEQUENCE absent`)
	l.target.Exec("SELECT setval('ahead', 50)")
	sequences, err := ReadSequences(l.ctx, l.from, Selection{})
	pgtest.Must(t, err)
	behind := func() (names string) {
		list, err := SequencesBehind(l.ctx, l.to, sequences)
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
	pgtest.Must(t, SetSequences(l.ctx, l.to, sequences, false))
	l.target.Expect(positions, "-1 5 5 50 -")
	pgtest.Must(t, SetSequences(l.ctx, l.to, sequences, true))
	l.target.Expect(positions, "-1 5 5 1 -")
	if got := behind(); got != "absent " {
		t.Fatalf("behind: %s", got)
	}

	l.target.Exec("INSERT INTO a OVERRIDING SYSTEM VALUE VALUES (900, -3)")
	pgtest.Must(t, AdvanceSequences(l.ctx, l.to, Selection{}, 100))
	l.target.Expect(positions, "-101 1000 105 101 170")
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
		if got := (Sequence{Last: c.last, Increment: c.increment, min: c.min, max: c.max}).advanced(c.seen, c.margin); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
