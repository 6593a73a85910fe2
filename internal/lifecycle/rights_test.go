package lifecycle

import (
	"testing"

	"waybill/internal/pgtest"
)

func TestARunRunsNoOwnersCodeAsASuperuser(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	w.Premake = 2
	w.hot.Exec(pgtest.Hostile + samplesSchema + addDefault + samplesRows + `;
		ALTER TABLE samples ADD rank code DEFAULT 1, ADD list code[] DEFAULT '{2}', ADD CHECK (ok(rank));
		INSERT INTO samples VALUES (now() + interval '1 day', 'cpu', 1)`)
	w.warm.Exec(pgtest.Hostile) // the table there is Waybill's own
	aged := rowsOf(w.hots, "samples WHERE ts < now()")
	w.run()
	equal(t, "warm", rowsOf(w.warms, "samples"), aged)
	w.hot.Expect("SELECT count(*), count(*) FILTER (WHERE tableoid = 'rest'::regclass) FROM samples", "1|0")

	w.warm.Exec("GRANT SELECT ON samples TO hostile")
	w.hot.Exec("ALTER TABLE samples ADD later code DEFAULT 3")
	w.run()
	w.warm.Expect("SELECT DISTINCT later FROM samples", "3")
	w.warm.Expect(`SELECT relowner::regrole, has_table_privilege('hostile', oid, 'SELECT'), has_table_privilege('hostile', oid, 'DELETE')
		FROM pg_class WHERE relname = 'samples'`, "postgres|t|f")
}

func TestARestoreRunsNoOwnersCodeAsASuperuser(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1).withCold()
	w.hot.Exec(pgtest.Hostile + samplesSchema + addDefault + samplesRows + `;
		CREATE TYPE pair AS (rank code, note text);
		ALTER TABLE samples ADD list code[] DEFAULT '{2,3}', ADD ranked pair; UPDATE samples SET ranked = (1, 'a "b"')`)
	w.warm.Exec(pgtest.Hostile + "CREATE TYPE pair AS (rank code, note text)")
	want := rowsOf(w.hots, "samples")
	w.run()
	w.warm.Expect("SELECT count(*) FROM samples", "0")
	w.restore(Wanted{Since: june(1, 0), Until: june(9, 0)})
	pgtest.SameLines(t, want, rowsOf(w.warms, "samples"))
}

func TestARunReadsNoTableWhosePlanningCallsItsOwnersCode(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	w.hot.Exec(pgtest.Hostile + samplesSchema + addDefault + "; SET LOCAL waybill.session = off; CREATE INDEX ON rest (ts) WHERE ok(0)")
	w.fail("will not read table public.rest as a superuser")
}
