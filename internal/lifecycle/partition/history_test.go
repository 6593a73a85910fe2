package partition

import (
	"encoding/json"
	"reflect"
	"testing"
)

// The text is a history as its first version stored it, and must always open.
func TestVersion1OfAColumnHistoryOpensWhole(t *testing.T) {
	const stored = `{"version": 1, "lineage": "db/16400", "heaps": [16410], "dropped": ["note"],
		"columns": [{"name": "machine", "number": 1, "type": "text", "older": null, "unknown": true},
			{"name": "twice", "number": 3, "type": "integer", "older": "2", "expression": "(n * 2)"}],
		"renamings": [{"id": 7, "names": {"host": "machine"}}]}`
	var got History
	if err := json.Unmarshal([]byte(stored), &got); err != nil {
		t.Fatal(err)
	}
	want := History{
		Version: 1, Lineage: "db/16400", Heaps: []int64{16410}, Dropped: []string{"note"},
		Columns: []TrackedColumn{
			{Name: "machine", Number: 1, Type: "text", Unknown: true},
			{Name: "twice", Number: 3, Type: "integer", Older: new("2"), Expression: "(n * 2)"},
		},
		Renamings: []Renaming{{ID: 7, Names: map[string]string{"host": "machine"}}},
	}
	if !reflect.DeepEqual(got, want) || got.Present("host", 6) != "machine" || got.Present("host", 7) != "host" {
		t.Errorf("got %+v", got)
	}
}

func TestALabelThatWasReusedDoesNotClaimOlderRows(t *testing.T) {
	renaming := func(id int64, to string) Renaming {
		return Renaming{ID: id, Labels: map[string]Relabeling{"e": {From: []string{"a"}, To: []string{to}}}}
	}
	h := History{Enums: map[string][]Label{"e": {{2, "second"}, {1, "first"}}}, Renamings: []Renaming{renaming(10, "first"), renaming(20, "second")}}
	for id, want := range map[int64]string{5: "first", 15: "second", 25: "a"} {
		if got := h.Relabeled("e", id).apply("a"); got != want {
			t.Errorf("in file %d it is %s, want %s", id, got, want)
		}
	}
}

func TestWidens(t *testing.T) {
	for types, want := range map[[2]string]bool{
		{"integer", "bigint"}: true, {"bigint", "integer"}: false, {"integer", "numeric(12,2)"}: false,
		{"numeric(10,2)", "numeric(12,4)"}: true, {"numeric(10,2)", "numeric(10,4)"}: false, {"numeric", "numeric(10,2)"}: false,
		{"character varying(5)", "text"}: true, {"text", "character varying(5)"}: false,
	} {
		if Widens(types[0], types[1]) != want {
			t.Errorf("%v: want %t", types, want)
		}
	}
}
