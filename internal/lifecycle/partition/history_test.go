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
