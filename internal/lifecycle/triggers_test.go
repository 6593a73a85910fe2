package lifecycle

import (
	"testing"

	"waybill/internal/pgtest"
)

const traps = `
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE '% fired', TG_NAME; END $$;
CREATE TRIGGER plain BEFORE INSERT OR DELETE ON samples FOR EACH ROW EXECUTE FUNCTION refuse();
CREATE TRIGGER always AFTER INSERT OR DELETE ON samples FOR EACH ROW EXECUTE FUNCTION refuse();
CREATE TRIGGER replica AFTER DELETE ON rest FOR EACH ROW EXECUTE FUNCTION refuse();
CREATE TRIGGER off AFTER DELETE ON rest FOR EACH ROW EXECUTE FUNCTION refuse();
CREATE TRIGGER whole AFTER INSERT OR DELETE ON samples EXECUTE FUNCTION refuse();
CREATE TRIGGER whole AFTER DELETE ON rest EXECUTE FUNCTION refuse();
CREATE CONSTRAINT TRIGGER late AFTER INSERT OR DELETE ON samples INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse();
CREATE RULE keep AS ON DELETE TO rest DO INSTEAD NOTHING;
ALTER TABLE samples ENABLE ALWAYS TRIGGER always;
ALTER TABLE rest ENABLE REPLICA TRIGGER replica, DISABLE TRIGGER off`

func asEachRole(t *testing.T, test func(t *testing.T, w *world, superuser bool)) {
	t.Run("superuser", func(t *testing.T) { t.Parallel(); test(t, newWorld(t, 1), true) })
	t.Run("owner", func(t *testing.T) { t.Parallel(); test(t, newWorld(t, 1).asOwner(), false) })
}

func TestHousekeepingFiresNoTriggerAndLeavesThemAsTheyWere(t *testing.T) {
	t.Parallel()
	asEachRole(t, func(t *testing.T, w *world, _ bool) {
		w.withCold().Premake = 1
		w.Stages = append(w.Stages[:1], w.Stages[2])
		w.hot.Exec(samplesSchema + "DROP TABLE day1;" + addDefault + samplesRows + "; INSERT INTO samples VALUES (now());" + traps)
		const modes = `SELECT tgrelid::regclass, tgname, tgenabled FROM pg_trigger WHERE tgrelid::regclass::text IN ('samples', 'rest')
			UNION SELECT ev_class, rulename, ev_enabled FROM pg_rewrite WHERE rulename = 'keep' ORDER BY 1, 2`
		before := w.hot.Query(modes)
		equal(t, "moved", w.run().Summary.RowsMoved, 48)
		w.hot.Expect("SELECT count(*), (SELECT count(*) FROM rest) FROM samples", "1|0")
		restored := w.restore(Wanted{Since: june(1, 0)})
		equal(t, "released", w.release(restored.Holds[0], false), 48)
		pgtest.SameLines(t, before, w.hot.Query(modes))
		w.hot.Expect("SELECT count(*) FROM pg_trigger WHERE tgenabled = 'D'", "1")
	})
}

func TestPremakeSetsOffNoCascadeAndTheTableStillAges(t *testing.T) {
	t.Parallel()
	asEachRole(t, func(t *testing.T, w *world, superuser bool) {
		w.Premake = 2
		w.hot.Exec(samplesSchema + "DROP TABLE day1;" + addDefault + samplesRows + `; ALTER TABLE samples ADD PRIMARY KEY (ts, metric);
			CREATE TABLE notes (ts timestamptz, metric text, FOREIGN KEY (ts, metric) REFERENCES samples ON DELETE CASCADE);
			INSERT INTO samples VALUES (now() + '1 day', 'noted'), (now() + '2 days', 'plain');
			INSERT INTO notes SELECT ts, metric FROM samples WHERE metric = 'noted'`)
		equal(t, "moved", w.run().Summary.RowsMoved, 48)
		w.hot.Expect("SELECT count(*) FROM notes JOIN samples USING (ts, metric)", "1")
		w.hot.Expect("SELECT count(*) FROM rest", map[bool]string{true: "0", false: "1"}[superuser])
	})
}
