package reconcile

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// rig is a source and a target, with a job between them.
type rig struct {
	t              *testing.T
	source, target *pgtest.DB
	job            Job
}

// newRig runs setup on both sides.
func newRig(t *testing.T, setup string) *rig {
	return rigOn(t, pgtest.Source(t), pgtest.Target(t), setup)
}

func rigOn(t *testing.T, source, target *pgtest.DB, setup string) *rig {
	t.Helper()
	r := &rig{t: t, source: source, target: target, job: Job{
		Source: Side{Endpoint: source.Endpoint("east")}, Target: Side{Endpoint: target.Endpoint("west")}, Origin: "test",
	}}
	r.both(setup)
	pgtest.Must(t, pg.Migrate(t.Context(), target.Connect(), Component))
	return r
}

func (r *rig) both(sql string) {
	r.t.Helper()
	r.source.Exec(sql)
	r.target.Exec(sql)
}

// scopes are all of the source's tables that hold rows.
func (r *rig) scopes() (scopes []Scope) {
	r.t.Helper()
	conn := r.source.Connect()
	defer pg.Close(conn)
	tables, err := pg.UserTables(r.t.Context(), conn)
	pgtest.Must(r.t, err)
	for _, t := range tables {
		if !t.Partitioned {
			scopes = append(scopes, Scope{Table: t.Name})
		}
	}
	return scopes
}

func public(name string) Scope { return Scope{Table: pg.Name{Schema: "public", Name: name}} }

func export(t *testing.T, db *pgtest.DB) pg.Export {
	t.Helper()
	snapshot, err := pg.ExportSnapshot(t.Context(), db.Connect())
	pgtest.Must(t, err)
	return snapshot
}

// now is the job with a new snapshot of the source.
func (r *rig) now() Job {
	j := r.job
	j.Source.Snapshot = export(r.t, r.source)
	return j
}

// horizon is past every transaction so far, whatever other tests have open.
func (r *rig) horizon() (next change.XID) {
	r.t.Helper()
	_, err := fmt.Sscan(r.source.Value("SELECT pg_current_xact_id()"), &next)
	pgtest.Must(r.t, err)
	return next
}

func (r *rig) compare() *Report {
	r.t.Helper()
	report, err := r.now().Compare(r.t.Context(), r.scopes(), CompareOptions{})
	pgtest.Must(r.t, err)
	return report
}

func (r *rig) expectEqual() {
	r.t.Helper()
	pgtest.Equal(r.t, r.source, r.target)
	if report := r.compare(); !report.Equal() {
		r.t.Fatalf("false alarm:\n%s", text(r.t, report))
	}
}

// equalize must write want, and leave the sides equal.
func (r *rig) equalize(want Outcome) {
	r.t.Helper()
	got, err := r.now().Equalize(r.t.Context(), r.scopes())
	expect(r.t, got, want, err)
	r.expectEqual()
}

func expect[T comparable](t *testing.T, got, want T, err error) {
	t.Helper()
	pgtest.Must(t, err)
	if got != want {
		t.Fatalf("got  %+v\nwant %+v", got, want)
	}
}

func expectError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got error %v, want one with %q", err, part)
		}
	}
}

func text(t *testing.T, report *Report) string {
	t.Helper()
	var out strings.Builder
	pgtest.Must(t, report.WriteText(&out))
	return out.String()
}

// totals is what repairing the report's rows would write.
func totals(report *Report) (o Outcome) {
	for _, t := range report.Tables {
		o.Add(Outcome{Inserted: t.Missing, Updated: t.Changed, Deleted: t.Extra})
	}
	return o
}

// as addresses db as a new role, which grants then equips.
func as(t *testing.T, db *pgtest.DB, shard, grants string) pg.Endpoint {
	t.Helper()
	role := "role_" + db.Name
	db.Exec("CREATE ROLE " + role + " LOGIN; REVOKE TEMP ON DATABASE " + db.Name + " FROM PUBLIC;" + strings.ReplaceAll(grants, "$role", role))
	endpoint, err := pg.ParseEndpoint(shard, db.URLAs(role))
	pgtest.Must(t, err)
	return endpoint
}

// accounts is large enough not to be read as a small table.
const accounts = `CREATE TABLE account (id int PRIMARY KEY, balance int, note text);
	INSERT INTO account SELECT i, i % 100, repeat('x', 60) FROM generate_series(1, 6000) i;`
