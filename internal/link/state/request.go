package state

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/task"
)

// None is a question or an answer that says nothing more than its kind.
type None struct{}

// What a command can ask of a lane's owner.
const (
	Settle job.Kind[None, None]                       = "settle" // apply all that is committed: rows, schema and sequences
	Verify job.Kind[VerifyOptions, *reconcile.Report] = "verify"
	Resync job.Kind[ResyncOptions, reconcile.Outcome] = "resync"
	Skip   job.Kind[change.LSN, Skipped]              = "skip" // the transaction at that position
	Pin    job.Kind[None, None]                       = "pin"  // keep all of the reader's lanes at one position
)

// VerifyOptions say how far a verification goes.
type VerifyOptions struct {
	Repair   bool `json:"repair"`
	RowsOnly bool `json:"rows_only"` // leave out the index checks, and say nothing of definitions

	// Ignore is overlooked in the report and the repair. The verdict goes by the link's own list.
	Ignore pg.IgnoreList `json:"ignore"`

	// Only narrows the comparison to some of the link's tables. Such a one cannot make the link healthy.
	Only schema.Selection `json:"only"`
}

// Partial reports a verification of only some tables.
func (o VerifyOptions) Partial() bool { return len(o.Only.Tables)+len(o.Only.Exclude) > 0 }

// ResyncOptions limit a resync.
type ResyncOptions struct {
	Tables []string  `json:"tables"` // patterns; none means all
	Since  time.Time `json:"since"`  // only rows changed since then; zero means all

	// AcceptSource lets a recovery go on that is held because it would destroy much of the target.
	AcceptSource bool `json:"accept_source"`
}

// Skipped is a transaction that was saved instead of applied.
type Skipped struct {
	From    string `json:"from"`
	To      string `json:"to"`
	File    string `json:"file"` // on the node that owns the lane
	Changes int64  `json:"changes"`
}

// CommandPatience is how long a command waits for a server to come back.
const CommandPatience = 30 * time.Second

// Patience is what an asker sits out.
type Patience struct {
	NoOwner bool // nobody owns the lane
	Always  bool // also a pause, any halt, and a target that stays away

	Mends cursor.State // a halt that the request is there to end
}

// ErrUnowned ends a wait for a lane that no process owns.
var ErrUnowned = errors.New("no node owns the lane")

// Question is a request, and how long to wait for its answer.
type Question[Q, A any] struct {
	Kind job.Kind[Q, A]
	Body Q
	Patience
}

// Ask waits for the answer of a lane's owner. A request lapses with its
// connection, so it is made again after the target restarts.
func (q Question[Q, A]) Ask(ctx context.Context, l *Link, source, target int) (answer A, err error) {
	lastReached := time.Now()
	err = job.Run(ctx, job.Promptly, func(ctx context.Context) error {
		return l.To.Shards[target].With(ctx, func(conn *pgx.Conn) (err error) {
			answer, err = q.askOn(ctx, conn, l.Spec, l.Lane(source))
			lastReached = time.Now()
			return err
		})
	}, func(f job.Failure) error {
		if pg.Unavailable(f.Err) && (q.Always || time.Since(lastReached) < CommandPatience) {
			return nil
		}
		return f.Err
	})
	return answer, err
}

// AskAll is Ask for every lane at once.
func (q Question[Q, A]) AskAll(ctx context.Context, l *Link) ([]A, error) {
	answers := make([]A, len(l.Keys)*len(l.To.Shards))
	asking, ctx := task.WithContext(ctx)
	for i := range answers {
		asking.Go(func() (err error) {
			answers[i], err = q.Ask(ctx, l, i/len(l.To.Shards), i%len(l.To.Shards))
			return err
		})
	}
	return answers, asking.Wait()
}

func (q Question[Q, A]) askOn(ctx context.Context, conn *pgx.Conn, spec Spec, key LaneKey) (A, error) {
	answer, err := q.Kind.Ask(ctx, conn, key.Job(), q.Body, func(w job.Wait) error {
		state := cursor.State(w.State)
		halted := state == cursor.Blocked || state == cursor.Held || state == cursor.Stuck
		switch {
		case halted && q.NoOwner && !q.Always && state != q.Mends:
			return &Halt{Spec: spec, State: state, Reason: w.Reason}
		case w.Owned:
			return nil
		}
		var paused bool
		err := conn.QueryRow(ctx, "SELECT paused FROM waybill.link WHERE id = $1 AND NOT dropping", key.Link).Scan(&paused)
		switch {
		case err != nil:
			return err
		case !q.NoOwner:
			return ErrUnowned
		case paused && !q.Always:
			return &pg.UserError{What: "the link is paused", Next: "run " + spec.Command("resume")}
		}
		return nil
	})
	if errors.Is(err, job.ErrForgotten) || errors.Is(err, pgx.ErrNoRows) {
		err = ErrDropped
	}
	return answer, err
}

// A node lets go of its lanes between two sessions. So that a command can tell
// that from no node at all, each reader shares a lock on its source while it lives.

// Announce shows a reader's presence for as long as the session lasts.
func (k LaneKey) Announce(ctx context.Context, source *pgx.Conn) error {
	_, err := source.Exec(ctx, "SELECT pg_advisory_lock_shared($1, $2)", pg.LockReaderAlive, k.Job().Key())
	return err
}

// Announced reports whether any node has a reader for the lane.
func (k LaneKey) Announced(ctx context.Context, source pg.Querier) (bool, error) {
	return pg.LockReaderAlive.Held(ctx, source, k.Job().Key())
}
