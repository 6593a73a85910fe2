package lifecycle

import (
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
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

	// Another test's open transaction can keep VACUUM from freeing anything, so the rows are packed again until it has ended.
	s := newSession(w.Spec, false)
	defer s.close(t.Context())
	pgtest.Must(t, s.connectAll(t.Context()))
	table := s.home().tables[samples]
	pgtest.Eventually(t, func() error {
		pgtest.Must(t, table.Pack(t.Context(), s.home().work, *table.Adopted()))
		if size := w.hot.Value("SELECT pg_relation_size('samples_adopted') / count(*) FROM samples"); len(size) > 3 || size > "420" {
			return fmt.Errorf("each row still takes %s bytes", size)
		}
		return nil
	})
}

func TestAPartitionThatCanNeverExpireIsNamed(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec("INSERT INTO samples VALUES ('2300-01-01')")
	contains(t, strings.Join(w.run().Warnings, "\n"), "public.future", "never expire")
}
