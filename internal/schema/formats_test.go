package schema

import (
	"os"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/schema/plan"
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
	pgtest.Must(t, pg.Migrate(l.ctx, l.to, pg.Component{Name: MirrorComponent.Name, Steps: MirrorComponent.Steps[:1]}))
	db.Exec(string(fixture(t, "mirror-v1.sql")))
	event, err := plan.ParseEvent(strings.TrimSpace(string(fixture(t, "event-v1.txt"))))
	pgtest.Must(t, err)
	l.open()
	_, err = l.tryApply([]Event{event})
	pgtest.Must(t, err)
	db.Expect("TABLE item", "1|old")

	if _, err := plan.ParseEvent("{version,2}"); err == nil || !strings.Contains(err.Error(), "upgrade Waybill") {
		t.Fatalf("a later version's event: %v", err)
	}
}
