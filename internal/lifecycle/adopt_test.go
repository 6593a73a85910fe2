package lifecycle

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/schema"
	"waybill/internal/task"
)

const plainSamples = `
CREATE TABLE hosts (name text PRIMARY KEY); INSERT INTO hosts VALUES ('a'), ('b');
CREATE TABLE samples (id int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n serial, ts timestamptz DEFAULT now(),
	host text REFERENCES hosts, value float8 CHECK (value >= 0), filler text DEFAULT repeat('x', 200));
CREATE INDEX ON samples (host) WHERE value > 1;
COMMENT ON TABLE samples IS 'it''s plain';
INSERT INTO samples (ts, host, value) SELECT now() - interval '4 days' + i * interval '1 minute', 'a', i FROM generate_series(1, 5000) i;
CREATE TABLE audit (id int8);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO public.audit VALUES (NEW.id); RETURN NEW; END $$;
CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON samples FOR EACH ROW EXECUTE FUNCTION audit();
CREATE VIEW recent WITH (security_barrier) AS SELECT id, ts, host FROM samples WHERE ts > now() - interval '1 minute';
CREATE FUNCTION total() RETURNS int8 BEGIN ATOMIC SELECT count(*) FROM samples; END;
GRANT SELECT (id, host), INSERT ON samples TO pg_monitor;
ALTER TABLE samples ENABLE ROW LEVEL SECURITY;
CREATE POLICY only_b ON samples FOR SELECT TO pg_monitor USING (host = 'b');
CREATE MATERIALIZED VIEW frozen AS SELECT max(value) FROM samples;`

func TestAPlainTableIsAdoptedWhileItIsWritten(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1).asOwner()
	w.hot.Exec(plainSamples)
	w.fail("lifecycle adopt", "time:")
	w.Time, w.Premake = "ts", 3
	adopted, err := Adopt(t.Context(), w.Spec)
	pgtest.Must(t, err)
	contains(t, strings.Join(adopted.Obstacles, "\n"), "primary key samples_pkey lacks the time column", "(id, ts)", "materialized view public.frozen")
	w.hot.Exec("DROP MATERIALIZED VIEW frozen; ALTER TABLE samples DROP CONSTRAINT samples_pkey, ADD PRIMARY KEY (id, ts)")
	w.at("bounded", 1, func() error { return fmt.Errorf("interrupted") })
	_, err = Adopt(w.context(), w.Spec)
	contains(t, fmt.Sprint(err), "interrupted")
	w.hot.Expect("SELECT count(*) FROM pg_constraint WHERE conname = 'waybill_adoption'", "0")

	writer, err := pgx.Connect(t.Context(), w.hot.URL())
	pgtest.Must(t, err)
	defer pg.Close(writer)
	done, written := make(chan struct{}), 0
	writing := task.Go(func() error {
		for ; ; written++ {
			select {
			case <-done:
				return nil
			default:
			}
			if _, err := writer.Exec(t.Context(), "INSERT INTO recent (host) VALUES ('b'); SELECT pg_sleep(0.005)"); err != nil {
				return err
			}
		}
	})
	_, err = Adopt(t.Context(), w.Spec)
	close(done)
	pgtest.Must(t, writing.Wait())
	pgtest.Must(t, err)
	w.hot.Exec("INSERT INTO samples (ts, host) VALUES (now() + interval '2 days', 'b'), (now() + interval '3 years', 'b')")
	written += 2
	w.hot.Expect("SELECT total(), count(DISTINCT id), count(DISTINCT n), count(DISTINCT tableoid) FROM samples", fmt.Sprintf("%d|%[1]d|%[1]d|3", 5000+written))
	w.hot.Expect("SELECT count(*), (SELECT reloptions FROM pg_class WHERE relname = 'recent'), obj_description('samples'::regclass) FROM recent",
		fmt.Sprint(written, "|{security_barrier=true}|it's plain"))
	contains(t, fmt.Sprint(w.hot.Try("INSERT INTO samples (ts, host) VALUES ('2300-01-01', 'c')")), "samples_host_fkey")
	_, err = writer.Exec(t.Context(), "SET ROLE pg_monitor")
	pgtest.Must(t, err)
	var visible int
	pgtest.Must(t, writer.QueryRow(t.Context(), "SELECT count(id) FROM samples").Scan(&visible))
	equal(t, "rows under the policy", visible, written)
	w.hot.Expect("SELECT has_column_privilege('pg_monitor', 'samples', 'value', 'SELECT'), has_any_column_privilege('pg_monitor', 'samples_adopted', 'SELECT')", "f|f")

	want := rowsOf(w.hots, "samples")
	yesterday := w.hot.Value("SELECT date_trunc('day', now() - interval '1 day')")
	w.run()
	pgtest.SameLines(t, want, rowsOf(append(w.hots, w.warm), "samples"))
	w.hot.Expect("SELECT min(ts) >= '"+yesterday+"', (SELECT count(*) FROM audit) FROM samples", fmt.Sprint("t|", written))
}

// The server is the test's own, since a transaction in any database can keep VACUUM from freeing rows.
func TestAnAdoptedTableGivesItsSpaceBackButNotUnderAHold(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1).straightToCold(30)
	w.hot = pgtest.NewDB(t, pgtest.NewServer(t, pgtest.SourceInstall(t), "autovacuum=off"))
	w.Stages[0].Site.Shards[0], w.Time, w.Stages[0].TTL = w.hot.Endpoint("e0"), "ts", 25*day
	w.hot.Exec(`CREATE TABLE samples AS SELECT now() - ago * interval '1 day' AS ts, repeat('x', 400) filler
		FROM unnest('{30,20,10,0}'::int[]) ago, generate_series(1, CASE ago WHEN 30 THEN 3000 WHEN 20 THEN 10 ELSE 1500 END)`)
	_, err := Adopt(t.Context(), w.Spec)
	pgtest.Must(t, err)
	const packed = "SELECT pg_relation_size('samples_adopted') / count(*) < 520 FROM samples"
	w.run()
	w.hot.Expect(packed, "t")

	w.Stages[0].TTL = 15 * day
	w.run()
	w.hot.Exec("INSERT INTO samples SELECT now(), repeat('x', 400) FROM generate_series(1, 300)") // the restored rows come last
	hold := w.restore(Wanted{Since: time.Now().Add(-25 * day)}).Holds[0]
	w.Stages[0].TTL = 5 * day
	w.run()
	equal(t, "rows removed", w.release(hold, false), 10)
	equal(t, "rows moved by the run that packs", w.run().Summary.RowsMoved, 0)
	w.hot.Expect(packed, "t")
}

func TestNewPartitionsKeepTheReplicaIdentityAndOptions(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	w.Time, w.Premake, w.Tables = "ts", 3, append(w.Tables, pg.Name{Schema: "public", Name: "keyed"})
	w.hot.Exec(`CREATE TABLE samples (ts timestamptz, note text) WITH (autovacuum_vacuum_scale_factor = 0.01, toast.autovacuum_enabled = off);
		CREATE TABLE keyed (ts timestamptz NOT NULL, id int NOT NULL, CONSTRAINT other UNIQUE (ts, id), CONSTRAINT chosen UNIQUE (id, ts));
		ALTER TABLE samples REPLICA IDENTITY FULL; ALTER TABLE keyed REPLICA IDENTITY USING INDEX chosen;
		CREATE PUBLICATION cdc FOR TABLE samples, keyed WITH (publish_via_partition_root)`)
	_, err := Adopt(t.Context(), w.Spec)
	pgtest.Must(t, err)
	w.hot.Exec(`INSERT INTO samples VALUES (now() + '2 days'), (now() + '1 year'); INSERT INTO keyed SELECT ts, 1 FROM samples;
		UPDATE samples SET note = ''; UPDATE keyed SET id = 2`)
	w.hot.Expect(`SELECT DISTINCT c.relreplident, c.reloptions, toast.reloptions FROM pg_partition_tree('samples')
		JOIN pg_class c ON c.oid = relid JOIN pg_class toast ON toast.oid = c.reltoastrelid`, "f|{autovacuum_vacuum_scale_factor=0.01}|{autovacuum_enabled=off}")
	w.hot.Expect("SELECT bool_and(indisreplident) FROM pg_partition_tree('chosen') JOIN pg_index ON indexrelid = relid", "t")

	// What a link has set stays on that one table, so that dropping the link undoes all of it.
	w.Tables = append(w.Tables, pg.Name{Schema: "public", Name: "linked"})
	pgtest.Must(t, pg.Migrate(t.Context(), w.hot.Connect(), schema.SourceComponent))
	w.hot.Exec("CREATE TABLE linked (ts timestamptz); ALTER TABLE linked REPLICA IDENTITY FULL; INSERT INTO waybill.full_identity VALUES ('linked', 'd')")
	_, err = Adopt(t.Context(), w.Spec)
	pgtest.Must(t, err)
	w.hot.Expect("SELECT relid FROM pg_partition_tree('linked') JOIN pg_class ON oid = relid WHERE relreplident = 'f'", "linked_adopted")
}

func TestWhatWouldBreakAfterAnAdoptionIsNamedBefore(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1).asOwner()
	w.Time, w.Options.DryRun = "ts", true
	w.hot.Exec(`CREATE TABLE samples (ts timestamptz, tsx date); CREATE TABLE samples2 ();
		CREATE VIEW alone AS SELECT ts FROM ONLY samples; CREATE VIEW harmless AS SELECT ts FROM samples, ONLY samples2;
		CREATE FUNCTION purge() RETURNS void LANGUAGE plpgsql AS 'BEGIN delete from only samples; END';
		CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.ts = now(); RETURN NEW; END';
		CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN IF NEW.ts = now() THEN NEW.tsx := NEW.ts; END IF; RETURN NEW; END';
		CREATE TRIGGER stamp BEFORE INSERT ON samples FOR EACH ROW EXECUTE FUNCTION stamp();
		CREATE TRIGGER harmless BEFORE UPDATE ON samples FOR EACH ROW EXECUTE FUNCTION stamp();
		CREATE TRIGGER look BEFORE INSERT ON samples FOR EACH ROW EXECUTE FUNCTION look();
		ALTER TABLE samples ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY`)
	adopted, err := Adopt(t.Context(), w.Spec)
	pgtest.Must(t, err)
	contains(t, strings.Join(adopted.Obstacles, "\n"), "view public.alone", "function public.purge()", "trigger stamp", "BYPASSRLS")
	equal(t, strings.Join(adopted.Obstacles, "\n"), len(adopted.Obstacles), 4)

	w.hot.Exec(`DROP TABLE samples CASCADE; CREATE TABLE samples (ts timestamptz) PARTITION BY RANGE (ts);
		ALTER TABLE samples ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY`)
	_, err = Erase(t.Context(), w.Spec, "ts IS NULL", false)
	contains(t, fmt.Sprint(err), "BYPASSRLS")
}

func TestAPartitionThatCanNeverExpireIsNamed(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec("INSERT INTO samples VALUES ('2300-01-01')")
	contains(t, strings.Join(w.run().Warnings, "\n"), "public.future", "never expire")
}
