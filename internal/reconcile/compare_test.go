package reconcile

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"waybill/internal/pgtest"
)

func TestCompareReadsEachSideAsOfItsSnapshot(t *testing.T) {
	t.Parallel()
	r := newRig(t, accounts)
	r.target.Exec("UPDATE account SET balance = -1, note = '' WHERE id = 1234; DELETE FROM account WHERE id = 99")
	j := r.now()
	j.Target.Snapshot = export(t, r.target)
	r.source.Exec("DELETE FROM account WHERE id < 2000")
	r.target.Exec("UPDATE account SET balance = 0")

	report, err := j.Compare(t.Context(), r.scopes(), CompareOptions{})
	pgtest.Must(t, err)
	expect(t, text(t, report), `table public.account (east -> west): 1 missing, 0 extra, 1 changed
  missing (id)=(99)
  changed (id)=(1234) in balance, note
Compared 6000 rows in 1 table: 2 differences.
`, nil)
	expect(t, report.Tables[0].Complete(), true, nil)

	j.Workers = 1
	report, err = j.Compare(t.Context(), r.scopes(), CompareOptions{MaxKeys: 1})
	pgtest.Must(t, err)
	expect(t, fmt.Sprint(len(report.Tables[0].Rows), report.Tables[0].Differences(), report.Tables[0].Complete()), "1 2 false", nil)
}

func TestCompareNamesTablesAndColumns(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	r.source.Exec("CREATE TABLE a (id int PRIMARY KEY, lost int, n int); INSERT INTO a VALUES (1, 1, 1), (2, 2, 2); CREATE TABLE b ()")
	r.target.Exec("CREATE TABLE a (n int8, id int, own int); INSERT INTO a VALUES (1, 1), (0, 2); CREATE TABLE c ()")
	report, err := r.now().Compare(t.Context(), append(r.scopes(), public("c")), CompareOptions{})
	pgtest.Must(t, err)
	expect(t, text(t, report), `table public.a (east -> west): 0 missing, 0 extra, 1 changed
  changed (id)=(2) in n
table public.a on west: column "lost" is missing
table public.a on west: column "n" is bigint, but integer on east
table public.a on west: column "own" is extra: east has no such column
table public.b on west: is missing
table public.c on west: is extra: east has no such table
Compared 2 rows in 1 table: 6 differences.
`, nil)
}

func TestDDLAfterTheSnapshotIsNeverReadAsRows(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	for i, ddl := range []string{
		"TRUNCATE $t", "VACUUM FULL $t", "DROP TABLE $t", "ALTER TABLE $t RENAME TO $t_old; CREATE TABLE $t (LIKE $t_old)",
		"ALTER TABLE $t RENAME v TO w", "ALTER TABLE $t DROP v, ADD v timestamp", "ALTER TABLE $t ALTER v TYPE timestamptz",
	} {
		scope := public(fmt.Sprint("t", i))
		name := scope.Table.Name
		r.both("CREATE TABLE " + name + " (v timestamp); INSERT INTO " + name + " VALUES ('2026-01-01')")
		j := r.now()
		r.source.Exec(strings.ReplaceAll(ddl, "$t", name))
		_, compareErr := j.Compare(t.Context(), []Scope{scope}, CompareOptions{})
		_, equalizeErr := j.Equalize(t.Context(), []Scope{scope})
		_, copyErr := j.Copy(t.Context(), "first", []Scope{scope})
		for _, err := range []error{compareErr, equalizeErr, copyErr} {
			if !errors.Is(err, ErrRewritten) {
				t.Errorf("%s: got %v", ddl, err)
			}
		}
		r.target.Expect("SELECT count(v) FROM "+name, "1")
	}
}

func TestALockIsAwaitedInShortTries(t *testing.T) {
	t.Parallel()
	r := newRig(t, "CREATE TABLE a (id int); INSERT INTO a VALUES (1)")
	j, scopes, holder := r.now(), r.scopes(), r.source.Session()
	holder.Exec("BEGIN; LOCK a")
	var group errgroup.Group
	var report *Report
	group.Go(func() (err error) {
		report, err = j.Compare(t.Context(), scopes, CompareOptions{})
		return err
	})
	const waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
	r.source.Await(waiting, "1")
	r.source.Await(waiting, "0")
	holder.Exec("COMMIT")
	pgtest.Must(t, group.Wait())
	expect(t, report.Equal(), true, nil)
}

func readOnlyRig(t *testing.T) *rig {
	r := newRig(t, accounts)
	r.target.Exec("DROP SCHEMA waybill CASCADE")
	r.job.Source.Endpoint = as(t, r.source, "east", "GRANT SELECT ON account TO $role")
	r.job.Target.Endpoint = as(t, r.target, "west", "GRANT SELECT ON account TO $role")
	return r
}

func (r *rig) compareUnlinked(ctx context.Context, patience time.Duration) (*Report, error) {
	return CompareUnlinked(ctx, r.job.Source.Endpoint, r.job.Target.Endpoint, []Scope{public("account")}, CompareOptions{Patience: patience})
}

func TestUnlinkedReportsLoss(t *testing.T) {
	t.Parallel()
	r := readOnlyRig(t)
	r.target.Exec("UPDATE account SET balance = -1 WHERE id = 5; DELETE FROM account WHERE id = 6")
	report, err := r.compareUnlinked(t.Context(), 100*time.Millisecond)
	pgtest.Must(t, err)
	expect(t, text(t, report), `table public.account (east -> west): 1 missing, 0 extra, 1 changed
  changed (id)=(5) in balance
  missing (id)=(6)
Compared 6000 rows in 1 table: 2 differences.
`, nil)
}

func TestUnlinkedExcusesLag(t *testing.T) {
	t.Parallel()
	r := readOnlyRig(t)
	r.source.Exec(gap)
	w, pairs, err := r.job.start(t.Context(), r.scopes(), false)
	pgtest.Must(t, err)
	defer w.close()
	var found findings
	watches, err := w.startWatches(t.Context(), pairs, &found)
	expect(t, len(watches[0].keys), int(gapWrites.Rows()), err)

	// The target arrives where the source was, but the two are never equal at once.
	r.source.Exec("UPDATE account SET balance = -2 WHERE id = 1")
	r.target.Exec(gap)
	pgtest.Must(t, w.settle(t.Context(), watches, CompareOptions{}, &found))
	expect(t, found.report.Equal(), true, nil)
}

func TestUnlinkedGivesNoVerdictOnARowThatKeepsChanging(t *testing.T) {
	t.Parallel()
	r := readOnlyRig(t)
	r.target.Exec("UPDATE account SET note = 'wrong' WHERE id = 1")
	w, pairs, err := r.job.start(t.Context(), r.scopes(), false)
	pgtest.Must(t, err)
	defer w.close()
	var found findings
	watches, err := w.startWatches(t.Context(), pairs, &found)
	pgtest.Must(t, err)
	r.both("UPDATE account SET balance = balance + 1 WHERE id = 1")
	expectError(t, w.settle(t.Context(), watches, CompareOptions{Patience: time.Nanosecond}, &found), "could not tell lag from loss", "public.account")
}
