package reconcile

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/progress"
)

var errKilled = errors.New("killed")

// copyInChunks copies in chunks of 10 pages, and fails after so many rows unless that is 0.
func (r *rig) copyInChunks(j Job, failAfter int) (Copied, error) {
	if failAfter > 0 {
		j.Workers, j.Throttle = 1, func(_ context.Context, rows int) error {
			if failAfter -= rows; failAfter < 0 {
				return errKilled
			}
			return nil
		}
	}
	return j.copy(r.t.Context(), &copier{id: "first", chunkPages: 10}, r.scopes())
}

func (r *rig) interruptCopy(failAfter int) {
	r.t.Helper()
	if copied, err := r.copyInChunks(r.now(), failAfter); !errors.Is(err, errKilled) || copied.Rows == 0 {
		r.t.Fatalf("copied %+v, with error %v", copied, err)
	}
}

// meter is a progress.Reporter for one task.
type meter struct{ total, done atomic.Int64 }

func (m *meter) Start(_ string, total int64, _ progress.Unit) progress.Task {
	m.total.Store(total)
	return m
}
func (m *meter) Add(n int64) { m.done.Add(n) }
func (m *meter) Done()       {}

func TestCopyTakesItsSnapshot(t *testing.T) {
	t.Parallel()
	r := newRig(t, accounts+`TRUNCATE account; CREATE TYPE mood AS ENUM ('glad'); CREATE TABLE nothing (); CREATE TABLE empty (id int);
		CREATE TABLE as_text (r regclass, a aclitem[], i interval);
		CREATE TABLE made (id int GENERATED ALWAYS AS IDENTITY, m mood[], g int GENERATED ALWAYS AS (id * 2) STORED)`)
	r.target.Exec("ALTER TABLE account DROP balance; ALTER TABLE account ADD balance int")
	r.source.Exec(`INSERT INTO account SELECT i, i, repeat('x', 60) FROM generate_series(1, 6000) i; INSERT INTO nothing SELECT;
		INSERT INTO as_text VALUES ('made', '{postgres=r/postgres}', '1 day'); INSERT INTO made (m) VALUES ('{glad}'); ANALYZE account`)
	j, want := r.now(), r.source.Contents()
	r.source.Exec("UPDATE account SET note = 'later'; INSERT INTO empty VALUES (1)")

	var m meter
	copied, err := j.copy(progress.With(t.Context(), &m), &copier{id: "first", chunkPages: 10}, r.scopes())
	expect(t, copied, Copied{Rows: 6003, Horizon: j.Source.Snapshot.Xmin}, err)
	pgtest.SameLines(t, want, r.target.Contents())
	if m.done.Load() != 6003 || m.total.Load() < 6000 {
		t.Fatalf("progress was %d of %d", m.done.Load(), m.total.Load())
	}

	pgtest.Must(t, ForgetCopy(t.Context(), r.target.Connect(), "first"))
	r.target.Expect("SELECT count(*) FROM waybill.copied", "0")
	pgtest.Must(t, ForgetCopy(t.Context(), r.source.Connect(), "where there is no record"))
}

func TestCopyResumesWithNoKeyTwice(t *testing.T) {
	t.Parallel()
	// Other tests' snapshots and transactions would hold the horizon back.
	server := pgtest.NewServer(t, pgtest.SourceInstall(t))
	r := rigOn(t, pgtest.NewDB(t, server), pgtest.Target(t), accounts+"CREATE TABLE loose AS TABLE account")
	r.target.Exec("TRUNCATE account, loose")

	r.interruptCopy(2000)
	r.source.Exec("UPDATE account SET note = 'moved' WHERE id % 50 = 0; DELETE FROM account WHERE id % 70 = 0")
	r.interruptCopy(6000)
	r.source.Exec(gap + "; UPDATE loose SET note = 'moved' WHERE id % 50 = 0")

	j := r.now()
	copied, err := r.copyInChunks(j, 0) // the target's primary key rejects a second copy of a row
	if pgtest.Must(t, err); !copied.Resumed || copied.Rows > 5000 {
		t.Fatalf("the last attempt did %+v", copied)
	}
	_, err = j.Recover(t.Context(), r.scopes(), copied.Horizon)
	pgtest.Must(t, err)
	r.expectEqual()

	again, err := r.copyInChunks(r.now(), 0)
	expect(t, again, Copied{Resumed: true, Horizon: copied.Horizon}, err)
}

func TestCopyRedoesATableWhosePagesChanged(t *testing.T) {
	t.Parallel()
	r := newRig(t, accounts)
	r.target.Exec("TRUNCATE account")
	r.interruptCopy(2000)
	r.source.Exec("CREATE INDEX backwards ON account (id DESC); CLUSTER account USING backwards")
	copied, err := r.copyInChunks(r.now(), 0)
	expect(t, fmt.Sprint(copied.Rows, copied.Resumed), "6000 false", err)
	r.expectEqual()
}

func TestCopyReadsTheFirstFormatOfItsRecord(t *testing.T) {
	t.Parallel()
	r := newRig(t, accounts)
	r.target.Exec("DROP SCHEMA waybill CASCADE")
	pgtest.Must(t, pg.Migrate(t.Context(), r.target.Connect()))
	r.target.Exec(fixture(t, "copied-v1.sql"))
	pgtest.Must(t, pg.Migrate(t.Context(), r.target.Connect(), Component))
	copied, err := r.job.Copy(t.Context(), "first", r.scopes()) // the record is another cluster's, so the rows go
	expect(t, copied.Rows, 6000, err)
	r.expectEqual()
}

func TestManySmallTables(t *testing.T) {
	t.Parallel()
	const each = "DO $$ BEGIN FOR i IN 1..120 LOOP EXECUTE format('%s', i); END LOOP; END $$"
	r := newRig(t, fmt.Sprintf(each, "CREATE TABLE t%s (id int)"))
	r.source.Exec(fmt.Sprintf(each, "INSERT INTO t%s VALUES (%1$s)"))
	copied, err := r.now().Copy(t.Context(), "first", r.scopes())
	expect(t, copied.Rows, 120, err)
	r.target.Expect("SELECT count(DISTINCT xmin::text) FROM waybill.copied", "3")
	r.target.Exec("UPDATE t7 SET id = 0; DELETE FROM t119")
	r.equalize(Outcome{Inserted: 2, Deleted: 1})
}

func TestRelayReportsTheEndThatFailedFirst(t *testing.T) {
	t.Parallel()
	r := newRig(t, "CREATE TABLE a (n int CHECK (n <> -5))")
	pass := func(query string) error {
		_, err := relay(t.Context(), r.source.Connect().PgConn(), r.target.Connect().PgConn(), "COPY ("+query+") TO STDOUT", "COPY public.a FROM STDIN", nil)
		return err
	}
	expect(t, pg.Code(pass("SELECT 1 / (i - 200000) FROM generate_series(1, 300000) i")), "22012", nil)
	expect(t, pg.Code(pass("SELECT -generate_series(1, 2000000000)")), "23514", nil)
	r.target.Expect("SELECT count(*) FROM a", "0")
	pgtest.Must(t, pass("SELECT repeat('0', 3000000) || i FROM generate_series(1, 3) i")) // rows larger than every buffer together
	r.target.Expect("SELECT * FROM a", "1\n2\n3")
}
