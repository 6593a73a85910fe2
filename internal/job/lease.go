package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/puddle/v2"

	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/task"
)

// Durably makes the open transaction's commit wait for the disk, and for synchronous standbys.
const Durably = "SELECT set_config('synchronous_commit', 'on', true)"

// Claim is a process's bid for a job.
type Claim struct {
	Job
	Shard pg.Endpoint
	Owner string // the process's name in status; "" is host:pid

	// Prepare, if set, is one statement that runs first in the transaction that starts the epoch.
	// It can make the row that Job names, or refuse.
	Prepare pg.Step

	// Lost, if set, is called from another goroutine when a later epoch begins.
	Lost func(error)
}

// Lease is the ownership of a job for one epoch. It is safe for concurrent use.
type Lease struct {
	claim Claim
	epoch int64
	conn  *pgx.Conn // has the owner's lock, and belongs to the caller
	pool  *pg.Pool

	keeper     *task.Task
	stopKeeper context.CancelFunc

	mu      sync.Mutex
	report  report
	wake    context.CancelFunc // ends the keeper's present wait
	backlog func() int
	inbox   inbox
	notes   map[string]string
	idle    bool // the last report had nothing to tell

	gauge progress.Gauge
}

type report struct {
	state, reason string
	fresh         bool // it has yet to be stored
}

// Acquire is Lock and then Begin.
func (c Claim) Acquire(ctx context.Context, conn *pgx.Conn) (*Lease, error) {
	if err := c.Lock(ctx, conn); err != nil {
		return nil, err
	}
	return c.Begin(ctx, conn)
}

// Await is Acquire that stands by while a live process has the job, until keepWaiting returns an error.
func (c Claim) Await(ctx context.Context, conn *pgx.Conn, keepWaiting func(first bool) error) (lease *Lease, err error) {
	err = Run(ctx, Promptly, func(ctx context.Context) (err error) {
		lease, err = c.Acquire(ctx, conn)
		return err
	}, func(f Failure) error {
		if errors.Is(f.Err, ErrOwned) {
			return keepWaiting(f.New)
		}
		return f.Err
	})
	return lease, err
}

// Begin starts an epoch on conn, which has the owner's lock. That fences every
// earlier owner, and makes durable what they committed. The caller must Release the lease.
func (c Claim) Begin(ctx context.Context, conn *pgx.Conn) (*Lease, error) {
	host, _ := os.Hostname() // only a label
	c.Owner = cmp.Or(c.Owner, fmt.Sprintf("%s:%d", host, os.Getpid()))
	l := &Lease{claim: c, conn: conn, report: report{state: Starting, fresh: true}, wake: func() {}, notes: map[string]string{}}
	var listener *pgx.Conn
	connecting := task.Go(func() (err error) {
		listener, err = l.listen(ctx)
		return err
	})
	err := cmp.Or(l.startEpoch(ctx), connecting.Wait())
	l.inbox.stale = true // a request may have come before the keeper was listening
	if err == nil {
		l.pool, err = c.Shard.Pool(2)
	}
	if err != nil {
		pg.Close(listener)
		return nil, err
	}
	ctx, l.stopKeeper = context.WithCancel(context.WithoutCancel(ctx))
	l.keeper = task.Go(func() error {
		err := task.Guard(func() error { return l.keep(ctx, listener) })
		if c.Lost != nil && (Lost(err) || task.OnlyPanic(err) != nil) {
			c.Lost(err)
		}
		return err
	})
	return l, nil
}

// The states that every kind of job has.
const (
	Starting = "starting" // until a lease's first Report
	Stopped  = "stopped"
)

// startEpoch also makes the first report, and fetches the requests that are waiting.
func (l *Lease) startEpoch(ctx context.Context) error {
	steps := []pg.Step{pg.Do(ctx, "BEGIN; "+Durably)}
	if l.claim.Prepare != nil {
		steps = append(steps, l.claim.Prepare)
	}
	if l.claim.Table == "" {
		steps = append(steps, pg.Do(ctx, "INSERT INTO waybill.job VALUES ($1) ON CONFLICT DO NOTHING", l.claim.Name))
	}
	steps = append(steps, func(q pg.Querier) error { return q.QueryRow(ctx, l.claim.InterruptSQL()).Scan(&l.epoch, nil) })
	if err := pg.Transact(ctx, l.conn, steps, nil); err != nil {
		return fmt.Errorf("claim %s on %s: %w", l.claim.Name, l.claim.Shard.Name, err)
	}
	return pg.Together(ctx, l.conn,
		func(q pg.Querier) error { return l.claim.EvictWriters(ctx, q) },
		func(q pg.Querier) error { return l.exchange(ctx, q) })
}

// Epoch tells this ownership from all others of the job.
func (l *Lease) Epoch() int64 { return l.epoch }

// GuardSQL must begin each transaction that writes for the job. It fails if a
// later epoch has begun, and otherwise lets the next owner end the transaction.
func (l *Lease) GuardSQL() string {
	return fmt.Sprintf("SELECT pg_advisory_xact_lock_shared(%d, %d); %s", pg.LockJobWriter, l.claim.Key(), l.CheckSQL())
}

// Enlist guards all that a session will ever write for the job, as GuardSQL does one transaction.
func (l *Lease) Enlist(ctx context.Context, conn *pgx.Conn) error {
	_, err := conn.Exec(ctx, fmt.Sprintf("SELECT pg_advisory_lock_shared(%d, %d); %s", pg.LockJobWriter, l.claim.Key(), l.CheckSQL()))
	return err
}

// CheckSQL is one statement that fails if a later epoch has begun.
func (l *Lease) CheckSQL() string {
	return "SELECT waybill.require_epoch(EXISTS (SELECT " + l.epochSQL() + "))"
}

// Check fails if a later epoch has begun. It comes before a change that no transaction covers, such as to a file.
func (l *Lease) Check(ctx context.Context) error {
	return l.with(ctx, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, l.CheckSQL())
		return err
	})
}

// epochSQL is a FROM clause that has a row for as long as the epoch lasts.
func (l *Lease) epochSQL() string {
	table, where := l.claim.epochRow()
	return fmt.Sprintf("FROM %s WHERE %s AND epoch = %d", table, where, l.epoch)
}

// Write runs work in a guarded transaction, on a connection of the lease's own.
func (l *Lease) Write(ctx context.Context, work func(pgx.Tx) error) error {
	return l.with(ctx, func(conn *pgx.Conn) error {
		return pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{BeginQuery: "BEGIN; " + l.GuardSQL()}, work)
	})
}

// Read lends one of those connections to work that writes nothing.
func (l *Lease) Read(ctx context.Context, work func(*pgx.Conn) error) error {
	return l.with(ctx, work)
}

// with counts a released lease as lost, since the owner's other goroutines may not have heard of the release.
func (l *Lease) with(ctx context.Context, work func(*pgx.Conn) error) error {
	err := l.pool.With(ctx, work)
	if errors.Is(err, puddle.ErrClosedPool) {
		return errLost
	}
	return err
}

// Report says, for status, what the owner is doing and why. It does not wait.
func (l *Lease) Report(state, reason string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.report.state != state {
		l.gauge.Clear()
	}
	if l.report.state != state || l.report.reason != reason {
		l.report = report{state, reason, true}
		l.wake()
	}
}

// Note says something for status that stands until an owner, this or a later one, changes it. "" takes it back.
// It goes with the next report.
func (l *Lease) Note(subject, text string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.notes[subject] = text
}

// Gauge is where the owner's work on tables shows in its reports.
func (l *Lease) Gauge() *progress.Gauge { return &l.gauge }

// Repeat makes the last report news again, for the commands that have asked something since.
func (l *Lease) Repeat() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.report.fresh = true
	l.wake()
}

// ReportBacklog has each report include the size of some work that is waiting.
func (l *Lease) ReportBacklog(size func() int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.backlog = size
}

// Release gives the job up, and leaves a last report if the database can still
// be told. The owner's connection must not be in use, and is left open.
func (l *Lease) Release(state, reason string) {
	l.mu.Lock()
	l.report, l.backlog = report{state, reason, true}, nil
	l.mu.Unlock()
	l.stopKeeper()
	_ = l.keeper.Wait() // only ever its context's error
	l.pool.Close()
	if l.conn.IsClosed() || l.conn.PgConn().TxStatus() != 'I' {
		return
	}
	// On closing, the server would let go of the lock only a moment after the next owner asks for it.
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_, _ = l.conn.Exec(ctx, "SELECT pg_advisory_unlock($1, $2)", pg.Once, pg.LockJobOwner, l.claim.Key())
}
