package keyspace

import (
	"bytes"
	"math/rand/v2"
	"strings"
	"testing"
)

func bound(t *testing.T, key Key, text string) Position {
	t.Helper()
	values, err := ParseJSON(text)
	if err != nil {
		t.Fatal(err)
	}
	position, err := key.Bound(values)
	if err != nil {
		t.Fatal(err)
	}
	return position
}

func TestPositionsKeepTheOrderOfWholeKeys(t *testing.T) {
	key := Key{Parts: []Part{{"a", String, false}, {"b", Integer, true}, {"c", Bytes, true}}}
	ascending := []string{
		`[""]`, `["", null]`, `["", 9, "\\x"]`, `["a"]`, `["a", null, "\\x"]`, `["a", 50, null]`, `["a", 50, "\\x01"]`,
		`["a", 50, "\\x0000"]`, `["a", 50, "\\x00"]`, `["a", 50, "\\x"]`, `["a", -1]`, `["a\u0001"]`, `["ab"]`, `["é"]`, `[null]`,
	}
	var previous Position
	for _, text := range ascending {
		position := bound(t, key, text)
		if position <= previous {
			t.Errorf("%s does not come after %s", text, key.Format(previous))
		}
		if got := key.Format(position); got != text {
			t.Errorf("%s is shown as %s", text, got)
		}
		previous = position
	}
}

func TestMalformedValuesAreRefused(t *testing.T) {
	for typ, texts := range map[Type][]string{
		Integer:     {"", "1.5", "1e3", "9223372036854775808"},
		Boolean:     {"", "maybe"},
		Date:        {"2023-02-29", "2023-00-10", "2023-01-00", "0000-01-01", "23-01-01", "2023-01-01x", "4715-01-01 BC"},
		TimestampTZ: {"2023-01-01 25:00", "2023-01-01 10", "2023-01-01 10:00:00.1234567", "2023-01-01 10:00+", "294277-01-01"},
		UUID:        {"", "1234", strings.Repeat("g", 32)},
		Bytes:       {`\x0`, `a\b`},
		String:      {"a\x00", "\xff"},
	} {
		for _, text := range texts {
			if _, err := (Key{Parts: []Part{{"k", typ, false}}}).Bound([]Value{TextValue(text)}); err == nil {
				t.Errorf("%q passes as %s", text, typ)
			}
		}
	}
}

func TestEncodeRefusesPartOfAKey(t *testing.T) {
	key := Key{Parts: []Part{{"k1", Integer, false}, {"k2", Integer, true}}}
	if _, err := key.Encoder().Encode([]Value{TextValue("7")}); err == nil {
		t.Fatal("one value was routed as a key of two")
	}
}

func TestLookupDoesNotAllocate(t *testing.T) {
	for _, hashed := range []bool{false, true} {
		key := Key{hashed, []Part{{"a", Integer, false}, {"b", UUID, true}, {"c", TimestampTZ, false}, {"d", String, false}}}
		values := []Value{TextValue("-12345"), TextValue("0e37df36-f698-11e6-8dd4-cb9ced3df976"), TextValue("2026-06-01 12:00:00.25+00"), TextValue(strings.Repeat("x", 99))}
		encoder, set := key.Encoder(), Interval{"\x01", "\x80"}.Set()
		allocations := testing.AllocsPerRun(10, func() {
			position, err := encoder.Encode(values)
			if err != nil {
				t.Fatal(err)
			}
			set.At(position)
		})
		if allocations > 0 {
			t.Errorf("%s allocates %v times", key, allocations)
		}
	}
}

func TestStepsAgreeWithAnArray(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	position := func(n int) Position { return Position(bytes.Repeat([]byte{1}, n%12)) }
	var steps Steps[int]
	var want [12]int
	for range 2000 {
		start, value := random.IntN(12), random.IntN(3)
		end := start + 1 + random.IntN(12-start)
		steps = steps.With(Interval{position(start), position(end)}, value)
		for i := range want {
			if start <= i && i < end {
				want[i] = value
			}
			if got := steps.At([]byte(position(i))); got != want[i] {
				t.Fatalf("at %d: got %d, want %d, in %v", i, got, want[i], steps)
			}
		}
		for i := 1; i < len(steps); i++ {
			if steps[i].Value == steps[i-1].Value {
				t.Fatalf("equal neighbours in %v", steps)
			}
		}
	}
}

// FuzzBound requires that whatever is accepted as a key is shown as text that means the same key.
func FuzzBound(f *testing.F) {
	key := Key{Parts: []Part{{"a", TimestampTZ, true}, {"b", Bytes, false}, {"c", Date, false}, {"d", UUID, true}, {"e", Padded, true}}}
	f.Add(`["2026-06-01T12:00:00.25+05:30", "\\x00ff", "0044-03-15 BC", "0e37df36f69811e68dd4cb9ced3df976", "a "]`)
	f.Add(`["-infinity", null]`)
	f.Fuzz(func(t *testing.T, text string) {
		if key.Check(Position(text)) == nil {
			key.Predicate(Interval{Start: Position(text)}.Set(), "")
		}
		values, err := ParseJSON(text)
		if err != nil {
			return
		}
		if position, err := key.Bound(values); err == nil && position != "" && bound(t, key, key.Format(position)) != position {
			t.Fatalf("%s is shown as %s, which is another key", text, key.Format(position))
		}
	})
}
