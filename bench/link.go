package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
)

func init() {
	// The first two want a source that no link has touched.
	register(
		workload{name: "copy", family: "link", run: firstCopy, about: "first copy of 2 million rows, with schema and indexes"},
		workload{name: "recovery", family: "link", run: recovery, about: "recovery from a dropped slot, with 1% of 2 million rows changed"},
		workload{name: "adopt", family: "link", run: adoption, about: "adoption of a target in which 1% of 2 million rows differ"},
		workload{name: "verify", family: "link", run: verify, about: "verification of 2 million rows"},
		workload{name: "backlog", family: "link", run: backlog, about: "a backlog of 200,000 pgbench transactions"},
		workload{name: "app", family: "link", run: appBacklog, about: "a backlog of 50,000 transactions on 20 wide tables of five indexes each"},
		workload{name: "lag", family: "link", run: lag, about: "lag at 1,000 pgbench transactions a second"},
		workload{name: "insert", family: "link", run: bulkInsert, about: "one INSERT of 1 million rows"},
		workload{name: "update", family: "link", run: bulkUpdate, about: "one UPDATE of 1 million rows"},
		workload{name: "history", family: "link", run: historyBacklog, about: "the backlog of 200,000 pgbench transactions, with history on"},
		workload{name: "undo", family: "link", run: undoDeletion, about: "undo of one DELETE of 1 million rows"},
		workload{name: "memory", family: "link", run: hugeTransaction, about: "one transaction of 1 GB"},
		workload{name: "objects", family: "link", run: largeObjects, about: "100,000 large objects", byName: true},
		workload{name: "tables", family: "link", run: manyTables, about: "200 tables against 2,000", byName: true},
	)
}

var (
	pgbenchTables = []string{"pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history"}
	allTables     = slices.Concat(pgbenchTables, []string{"inserted", "mark"})
)

// branches is pgbench's scale: each has 10 tellers and 100,000 accounts.
func (e *env) branches() int { return e.scaled(20) }

// pgbench is the source that the link workloads share, loaded once.
func (e *env) pgbench(ctx context.Context) (*db, error) {
	if e.bank != nil {
		return e.bank, nil
	}
	d, err := e.newDB(ctx, e.source)
	if err != nil {
		return nil, err
	}
	if _, err := output(e.program(ctx, "pgbench", "--initialize", "--quiet", "--scale", strconv.Itoa(e.branches()), d.directURL())); err != nil {
		return nil, err
	}
	e.bank = d
	return d, d.exec(ctx, `CREATE TABLE inserted (LIKE pgbench_accounts INCLUDING ALL);`, createMark, "CHECKPOINT")
}

const createMark = "CREATE TABLE mark (id int PRIMARY KEY, n bigint); INSERT INTO mark VALUES (1, 0)"

func (e *env) program(ctx context.Context, name string, arguments ...string) *exec.Cmd {
	return exec.CommandContext(ctx, e.install.Path(name), arguments...)
}

// replica is a target that one contender keeps.
type replica struct {
	e        *env
	from, to *db
}

func (e *env) newReplica(ctx context.Context, from *db) (replica, error) {
	to, err := e.newDB(ctx, e.target)
	return replica{e, from, to}, err
}

// ownSource makes a replica of a new database that holds what the statements create.
func (e *env) ownSource(ctx context.Context, statements ...string) (replica, error) {
	from, err := e.newDB(ctx, e.source)
	if err == nil {
		err = from.exec(ctx, statements...)
	}
	if err != nil {
		return replica{}, err
	}
	return e.newReplica(ctx, from)
}

func (r replica) arguments(command ...string) []string {
	return slices.Concat(command, []string{
		"--from", r.from.urlFrom(r.e.beside == "source"), "--to", r.to.urlFrom(r.e.beside == "target"),
		"--ignore", "publication:bench_*", // the peer's
	})
}

func (r replica) waybill(ctx context.Context, command ...string) (sample, error) {
	return r.e.waybill(ctx, r.arguments(command...)...)
}

// once times sync --once. A checkpoint first gives every run the same full-page writes to pay for.
func (r replica) once(ctx context.Context) (sample, error) {
	if err := r.to.exec(ctx, "CHECKPOINT"); err != nil {
		return sample{}, err
	}
	return r.waybill(ctx, "sync", "--once")
}

// unlink removes Waybill's link and its target.
func (r replica) unlink(ctx context.Context) error {
	_, err := r.waybill(ctx, "drop")
	return errors.Join(err, r.to.drop(ctx))
}

const publishAll = `DO $$ BEGIN
	EXECUTE 'CREATE PUBLICATION %s FOR TABLE ' || string_agg(tablename, ', ') FROM pg_tables WHERE schemaname = 'public'; END $$`

// subscribe copies the schema and the rows by built-in replication, in its fastest form.
func (r replica) subscribe(ctx context.Context) error {
	schema, err := output(r.e.program(ctx, "pg_dump", "--schema-only", "--table", "public.*", r.from.url()))
	if err != nil {
		return err
	}
	restore := r.e.program(ctx, "psql", "-Xq", "-v", "ON_ERROR_STOP=1", r.to.directURL())
	restore.Stdin = strings.NewReader(schema)
	if _, err := output(restore); err != nil {
		return err
	}
	streaming := "parallel"
	if r.e.install.Major < 16 {
		streaming = "on"
	}
	if err := r.from.exec(ctx, fmt.Sprintf(publishAll, r.to.name)); err != nil {
		return err
	}
	if err := r.to.exec(ctx, fmt.Sprintf("CREATE SUBSCRIPTION %s CONNECTION '%s' PUBLICATION %[1]s WITH (binary, streaming = %[3]s)",
		r.to.name, r.from.url(), streaming)); err != nil {
		return err
	}
	// State s is enough: the rows are in, and only a handshake remains.
	return r.to.await(ctx, "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel")
}

func (r replica) enable(ctx context.Context) error {
	return r.to.exec(ctx, "ALTER SUBSCRIPTION "+r.to.name+" ENABLE")
}

func (r replica) disable(ctx context.Context) error {
	if err := r.to.exec(ctx, "ALTER SUBSCRIPTION "+r.to.name+" DISABLE"); err != nil {
		return err
	}
	return r.from.await(ctx, "SELECT NOT active FROM pg_replication_slots WHERE slot_name = '"+r.to.name+"'")
}

func (r replica) unsubscribe(ctx context.Context) error {
	return errors.Join(r.to.exec(ctx, "DROP SUBSCRIPTION "+r.to.name), r.from.exec(ctx, "DROP PUBLICATION "+r.to.name), r.to.drop(ctx))
}

// awaitMark commits a mark on the source, and returns when the target shows it.
func (r replica) awaitMark(ctx context.Context) error {
	var n int64
	if err := r.from.scan(ctx, "UPDATE mark SET n = n + 1 RETURNING n", &n); err != nil {
		return err
	}
	return r.to.await(ctx, fmt.Sprintf("SELECT n >= %d FROM mark", n))
}

// drain times the subscription from its start until it has applied everything.
func (r replica) drain(ctx context.Context) (sample, error) {
	if err := r.to.exec(ctx, "CHECKPOINT"); err != nil {
		return sample{}, err
	}
	s, err := timed(func() error {
		if err := r.enable(ctx); err != nil {
			return err
		}
		return r.awaitMark(ctx)
	})
	return s, errors.Join(err, r.disable(ctx))
}

// pair is both contenders on one source, each with its own slot, so that they drain the same backlog.
type pair struct {
	source        *db
	ours, builtIn replica
}

func (p *pair) all() []*db { return []*db{p.source, p.ours.to, p.builtIn.to} }

// standingPair copies the shared source both ways, once, and leaves both stopped.
func (e *env) standingPair(ctx context.Context) (*pair, error) {
	if e.pair != nil {
		return e.pair, nil
	}
	source, err := e.pgbench(ctx)
	if err != nil {
		return nil, err
	}
	e.pair, err = e.newPair(ctx, source)
	return e.pair, err
}

// newPair needs a source that has the table mark.
func (e *env) newPair(ctx context.Context, source *db) (*pair, error) {
	ours, errOurs := e.newReplica(ctx, source)
	builtIn, errBuiltIn := e.newReplica(ctx, source)
	if err := errors.Join(errOurs, errBuiltIn); err != nil {
		return nil, err
	}
	if err := builtIn.subscribe(ctx); err != nil {
		return nil, err
	}
	if _, err := builtIn.drain(ctx); err != nil {
		return nil, err
	}
	if _, err := ours.once(ctx); err != nil {
		return nil, err
	}
	return &pair{source, ours, builtIn}, nil
}

// settle leaves nothing of earlier work to the next run: no changes, no dead rows, and no WAL to read again.
func (p *pair) settle(ctx context.Context) error {
	if _, err := p.builtIn.drain(ctx); err != nil {
		return err
	}
	if _, err := p.ours.once(ctx); err != nil {
		return err
	}
	if err := each(p.all(), func(_ int, d *db) error {
		return d.exec(ctx, "VACUUM (ANALYZE)")
	}); err != nil {
		return err
	}
	// A slot's restart point moves only to a list of running transactions, which a checkpoint logs.
	for range 2 {
		if err := p.source.exec(ctx, "CHECKPOINT",
			"SELECT pg_replication_slot_advance('"+p.builtIn.to.name+"', pg_current_wal_flush_lsn())"); err != nil {
			return err
		}
		if _, err := p.ours.waybill(ctx, "sync", "--once"); err != nil {
			return err
		}
	}
	return nil
}
