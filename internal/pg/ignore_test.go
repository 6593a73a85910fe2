package pg_test

import (
	"testing"

	"waybill/internal/pg"
)

func TestAnIgnoreEntryCoversOnlyItsKindAndPattern(t *testing.T) {
	for _, text := range []string{"", "feed", "publication:", "column:id", "indexes:*"} {
		if _, err := pg.ParseIgnore(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
	entry, err := pg.ParseIgnore("publication:feed_*")
	list := pg.IgnoreList{entry}
	if err != nil || !list.Has(pg.KindPublication, "feed_1") || list.Has(pg.KindPublication, "food") || list.Has(pg.KindCollation, "feed_1") {
		t.Error(list, err)
	}
}
