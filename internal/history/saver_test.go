package history_test

import (
	"path/filepath"
	"reflect"
	"testing"

	"waybill/internal/history"
	"waybill/internal/history/historytest"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestSavedFormat(t *testing.T) {
	dir := t.TempDir()
	saver := history.NewSaver(dir, "../a link")
	pgtest.Must(t, saver.Sync())
	if saver.Path() != "" {
		t.Fatalf("%s was made for no row", saver.Path())
	}

	row := map[string]*string{"id": new("7"), "none": nil, "raw": new("caf\xe9"), "text": new("<café>\n")}
	for range 2 {
		pgtest.Must(t, saver.Save(pg.Name{Schema: "public", Name: "Odd"}, "deleted", row))
		pgtest.Must(t, saver.Sync())
	}
	pgtest.Must(t, saver.Close())

	want := historytest.Read(t, filepath.Join("testdata", "saved-v1.jsonl"))[0]
	saved := historytest.Read(t, saver.Path())
	if len(saved) != 2 || filepath.Dir(saver.Path()) != filepath.Join(dir, "saved") {
		t.Fatalf("%s has %d rows", saver.Path(), len(saved))
	}
	for _, got := range saved {
		if got.SavedAt = want.SavedAt; !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}
