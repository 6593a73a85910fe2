// Package job is how one process comes to own a lane, a move, a group or a topic,
// how commands reach that process, and how work that fails is started again.
//
// Invariant: only the holder of a job's latest epoch can commit. The owner's lock
// says who should hold it, so that two live processes do not take turns.
package job

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"log/slog"
	"time"

	"waybill/internal/pg"
	"waybill/internal/progress"
)

// Silence is how long an owner may keep a job without a sign of life.
const Silence = 6 * time.Second

var (
	// ErrStandBy is wrapped by errors that only mean "not now".
	ErrStandBy = errors.New("standing by")

	// ErrOwned reports that a live process has the job.
	ErrOwned = fmt.Errorf("another node owns it; %w", ErrStandBy)

	errLost = errors.New("this process no longer owns the job")
)

// Lost reports an error that comes of a later epoch.
func Lost(err error) bool { return errors.Is(err, errLost) || pg.Code(err) == "WB002" }

// Job is one job in one database, which must have had pg.Migrate before it is owned or asked.
type Job struct {
	Name string // such as "group events"

	// Table and Where name a row with a column "epoch", for a job whose commits
	// update such a row anyway. Without them, the epoch is kept in waybill.job.
	Table, Where string
}

func (j Job) epochRow() (table, where string) {
	if j.Table == "" {
		return "waybill.job", "name = " + pg.Literal(j.Name)
	}
	return j.Table, j.Where
}

// Key is the second key of the job's advisory locks. It is never negative, so it reads the same in pg_locks.
func (j Job) Key() int32 {
	hash := fnv.New32a()
	hash.Write([]byte(j.Name))
	return int32(hash.Sum32() >> 1)
}

// Lock gives conn's session the owner's lock, taking it from a frozen or cut-off owner if need be.
// The error may be ErrOwned.
func (j Job) Lock(ctx context.Context, conn pg.Querier) error {
	for {
		var locked bool
		err := conn.QueryRow(ctx, "SELECT pg_try_advisory_lock($1, $2)", pg.Once, pg.LockJobOwner, j.Key()).Scan(&locked)
		if err != nil || locked {
			return err
		}
		// A holder that has only just got the lock has had no time to report.
		var silent bool
		err = conn.QueryRow(ctx, `SELECT coalesce(bool_and(clock_timestamp() - $2::interval > greatest(
				(SELECT seen_at FROM waybill.job_status WHERE job = $1),
				(SELECT greatest(backend_start, state_change) FROM pg_stat_activity a WHERE a.pid = pg_locks.pid))), false) `+
			pg.LockJobOwner.HoldersSQL(j.Key()), j.Name, Silence).Scan(&silent)
		if err != nil && !pg.Missing(err) {
			return err
		}
		if !silent {
			return ErrOwned
		}
		slog.Warn("taking over from a node that has stopped reporting", "job", j.Name)
		if err := j.EvictOwner(ctx, conn); err != nil {
			return err
		}
	}
}

// Owned reports whether any session has the owner's lock.
func (j Job) Owned(ctx context.Context, q pg.Querier) (bool, error) {
	return pg.LockJobOwner.Held(ctx, q, j.Key())
}

// InterruptSQL starts a new epoch, and tells the owner. Follow its commit with EvictWriters.
func (j Job) InterruptSQL() string {
	table, where := j.epochRow()
	// The clock keeps epochs rising on a promoted standby that missed the last one.
	return fmt.Sprintf(`WITH raised AS (UPDATE %s SET epoch = greatest(epoch + 1, extract(epoch FROM clock_timestamp()) * 1e6)
		WHERE %s RETURNING epoch) SELECT epoch, %s FROM raised`, table, where, j.notifySQL())
}

func (j Job) channel() string   { return fmt.Sprintf("waybill_job_%d", j.Key()) }
func (j Job) notifySQL() string { return "pg_notify('" + j.channel() + "', '')" }

// EvictWriters ends the transactions that passed a lease's guard, and may be of an earlier epoch.
func (j Job) EvictWriters(ctx context.Context, q pg.Querier) error {
	return j.evict(ctx, q, pg.LockJobWriter)
}

// EvictOwner ends the session that has the owner's lock, unless it is q's own.
func (j Job) EvictOwner(ctx context.Context, q pg.Querier) error {
	return j.evict(ctx, q, pg.LockJobOwner)
}

func (j Job) evict(ctx context.Context, q pg.Querier, class pg.LockClass) error {
	sql := "SELECT pg_terminate_backend(pid) " + class.HoldersSQL(j.Key()) + " AND pid <> pg_backend_pid()"
	for attempt := 0; ; attempt++ {
		tag, err := q.Exec(ctx, sql)
		if err != nil {
			return fmt.Errorf("end the earlier owner of %s: %w", j.Name, err)
		}
		if tag.RowsAffected() == 0 {
			return nil
		}
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 5*time.Millisecond, time.Second)); err != nil {
			return err
		}
	}
}

// Forget removes what the database knows of a job that has ended for good.
func (j Job) Forget(ctx context.Context, q pg.Querier) error {
	_, err := q.Exec(ctx, fmt.Sprintf(`DELETE FROM waybill.job_request WHERE job = %[1]s;
		DELETE FROM waybill.job_status WHERE job = %[1]s; DELETE FROM waybill.job WHERE name = %[1]s`, pg.Literal(j.Name)))
	return err
}

// Status is an owner's last report.
type Status struct {
	Owner   string  `json:"owner"`
	State   string  `json:"state"`
	Reason  string  `json:"reason"`
	Backlog int64   `json:"backlog"`
	Age     float64 `json:"age"` // seconds since it was made

	Progress *progress.Figures `json:"progress"` // of its latest work on tables, in this state
	Working  bool              `json:"working"`  // that work has yet to end
	Notes    map[string]string `json:"notes"`

	Owned bool `json:"-"` // some session has the owner's lock now
}

// Alive reports that the job has an owner, and that this is its recent report.
func (s Status) Alive() bool { return s.Owned && s.Owner != "" && s.Age < Silence.Seconds() }

// Status reads what the job's present or last owner said. q must have no transaction open.
func (j Job) Status(ctx context.Context, q pg.Querier) (status Status, err error) {
	err = q.QueryRow(ctx, `SELECT coalesce((SELECT to_jsonb(s) || jsonb_build_object('age', extract(epoch FROM clock_timestamp() - seen_at))
		FROM waybill.job_status s WHERE job = $1), '{}'), EXISTS (SELECT `+pg.LockJobOwner.HoldersSQL(j.Key())+")", j.Name).Scan(&status, &status.Owned)
	if pg.Missing(err) { // nobody has owned a job there since the upgrade
		status.Owned, err = j.Owned(ctx, q)
	}
	if err != nil {
		return Status{}, fmt.Errorf("read the status of %s: %w", j.Name, err)
	}
	return status, nil
}
