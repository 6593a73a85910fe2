package link

import (
	"os"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
)

// The files are dumps of a linked pair as the first version of each table left it.
func TestALinkStoredByVersionOneGoesOn(t *testing.T) {
	p := newPair(t, "SELECT")
	for name, db := range map[string]*pgtest.DB{"source": p.source, "target": p.target} {
		dump, err := os.ReadFile("testdata/" + name + "_v1.sql")
		pgtest.Must(t, err)
		db.Exec(string(dump))
	}
	// The source is then as if it had been upgraded in place: its identity and address in another cluster.
	p.target.Exec("UPDATE waybill.link SET sources = jsonb_set(sources, '{0,address}', '\"" + p.spec.From.Home().Address() + "\"')")
	if s := health.Of(t.Context(), p.spec); s.RowsApplied != 3 || s.SafeTime == nil || s.VerifiedAt == nil {
		t.Errorf("status is %s", asJSON(s))
	}
	p.source.Exec("UPDATE items SET name = 'changed' WHERE id = 1")
	p.once()
	if s := health.Of(t.Context(), p.spec); s.Recoveries != 1 || s.RowsSaved != 1 {
		t.Errorf("status is %s", asJSON(s))
	}
}
