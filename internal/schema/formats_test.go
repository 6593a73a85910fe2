package schema

import (
	"os"
	"slices"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func fixture(t testing.TB, name string) []byte {
	data, err := os.ReadFile("testdata/" + name)
	pgtest.Must(t, err)
	return data
}

// The fixtures hold a mirror of table public.item, and an event that adds a column to it.
func TestVersion1StateAndEventsStillOpen(t *testing.T) {
	db := pgtest.Target(t)
	l := newLane(t, db, db)
	pgtest.Must(t, pg.Migrate(l.ctx, l.to, pg.Component{Name: mirrorComponent.Name, Steps: mirrorComponent.Steps[:1]}))
	db.Exec(string(fixture(t, "mirror-v1.sql")))
	event, err := parseEvent(strings.TrimSpace(string(fixture(t, "event-v1.txt"))))
	pgtest.Must(t, err)
	l.open()
	_, err = l.tryApply([]Event{event})
	pgtest.Must(t, err)
	db.Expect("TABLE item", "1|old")

	if _, err := parseEvent("{version,2}"); err == nil || !strings.Contains(err.Error(), "upgrade Waybill") {
		t.Fatalf("a later version's event: %v", err)
	}
}

func FuzzParseList(f *testing.F) {
	f.Add(`{a,"b c","",NULL,"NULL","q\"\\"}`)
	f.Add("{caf\xe9,")
	f.Fuzz(func(t *testing.T, text string) {
		elements, _ := parseList(text) // malformed text gives none
		for _, want := range [][]string{elements, {text, ""}} {
			if got, err := parseList(formatList(want)); err != nil || !slices.Equal(got, want) {
				t.Fatalf("%q came back as %q, %v", want, got, err)
			}
		}
	})
}

func FuzzParseEvent(f *testing.F) {
	f.Add(strings.TrimSpace(string(fixture(f, "event-v1.txt"))))
	f.Add(`{version,1,dropped,"{\"1259.5.0 {a,b}\"}",rewritten,7}`)
	f.Fuzz(func(t *testing.T, text string) {
		event, _ := parseEvent(text) // a malformed one has no objects
		for _, o := range event.objects {
			if again, err := parseObject(string(o.encode())); err != nil || !again.equal(o) {
				t.Fatalf("%s came back as %+v, %v", o.encode(), again, err)
			}
		}
	})
}

func FuzzParseArchive(f *testing.F) {
	for _, name := range []string{"archive-15.dump", "archive-18.dump"} {
		data := fixture(f, name)
		entries, err := parseArchive(data)
		if err != nil || !slices.ContainsFunc(entries, func(e entry) bool { return e.key.catalog == pgClass && len(e.needs) == 1 }) {
			f.Fatalf("%s: %+v, %v", name, entries, err)
		}
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if entries, err := parseArchive(data); err == nil && len(entries) > 0 {
			if _, err := parseArchive(data[:60]); err == nil {
				t.Fatal("an archive that was cut short was accepted")
			}
		}
	})
}

func TestSelection(t *testing.T) {
	for _, c := range []struct {
		pattern, schema, table string
		want                   bool
	}{
		{"orders", "any", "orders", true},
		{"PUBLIC.Order_*", "public", "order_lines", true},
		{"public.*", "publicity", "a", false},
		{`"Yard.A".b?y`, "Yard.A", "bay", true},
		{`"a*"`, "public", "ab", false},
		{`"say ""hi"""`, "public", `say "hi"`, true},
		{"a*", "public", "a/b", true},
		{"log_202[01]", "public", "log_2021", true},
		{"a.b", "public", "a.b", false},
	} {
		name := pg.Name{Schema: c.schema, Name: c.table}
		partition := pg.Name{Schema: "elsewhere", Name: "0"}
		only, without := Selection{Tables: []string{c.pattern}}, Selection{Exclude: []string{c.pattern}}
		if only.Validate() != nil || only.Includes(name, name) != c.want || only.Includes(partition, name) != c.want || without.Includes(name, name) == c.want {
			t.Errorf("%+v", c)
		}
	}
	for _, bad := range []string{"", "a.", "a.b.c", `"open`, "[a", "a\x00"} {
		if (Selection{Exclude: []string{bad}}).Validate() == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}
