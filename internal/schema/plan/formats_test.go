package plan

import (
	"os"
	"slices"
	"strings"
	"testing"

	"waybill/internal/pg"
)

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
	fixture, err := os.ReadFile("../testdata/event-v1.txt")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(strings.TrimSpace(string(fixture)))
	f.Add(`{version,1,dropped,"{\"1259.5.0 {a,b}\"}",rewritten,7}`)
	f.Fuzz(func(t *testing.T, text string) {
		event, _ := ParseEvent(text) // a malformed one has no objects
		for _, o := range event.objects {
			if again, err := parseObject(string(o.encode())); err != nil || !again.equal(o) {
				t.Fatalf("%s came back as %+v, %v", o.encode(), again, err)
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
