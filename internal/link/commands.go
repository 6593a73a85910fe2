package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

var errAnswered = errors.New("the command has its answer")

// Once applies everything that was committed before the call: rows, schema and
// sequences. It creates the link if need be, and leaves the work to a node if one is running.
func Once(ctx context.Context, spec Spec) error {
	b := orient(ctx, spec)
	if err := b.refuseStaleFlags(); err != nil {
		return err
	}
	if err := b.rejoin(ctx); err != nil {
		return err
	}
	l, err := findOrCreate(ctx, b.Spec)
	if err != nil {
		return err
	}
	_, err = l.command(ctx, ofEveryLane(question{Kind: askSettle}))
	if err != nil {
		return err
	}
	return b.refence(ctx)
}

// Wait returns once a node has done what Once does. The node may have yet to start, and the link to exist.
func Wait(ctx context.Context, spec Spec) error {
	var reached, found bool
	for {
		l, err := findCurrent(ctx, spec)
		switch {
		case err == nil && !slices.Contains(l.keys, ""):
			// A target shard that has yet to store a new link looks the same as one that has dropped it.
			_, err = l.askAll(ctx, ofEveryLane(question{Kind: askSettle}), always)
			if l.Dropping || !errors.Is(err, errDropped) && !pg.Missing(err) {
				return err
			}
			found = true
		case found && errors.Is(err, errNoLink):
			return errDropped
		case err == nil || errors.Is(err, errNoLink):
			reached = true
		case ctx.Err() == nil && (!pg.Unavailable(err) || !reached && pg.Code(err) != "" && !strings.HasPrefix(pg.Code(err), "57")):
			return err // a wrong name or password, which no node will mend
		}
		if err := pg.Sleep(ctx, requestPoll); err != nil {
			return err
		}
	}
}

// ResyncOptions limit a resync.
type ResyncOptions struct {
	Tables []string  `json:"tables"` // patterns; none means all
	Since  time.Time `json:"since"`  // only rows changed since then; zero means all

	// AcceptSource lets a recovery go on that is held because it would destroy much of the target.
	AcceptSource bool `json:"accept_source"`
}

// Resync makes the target equal to the source, first saving the rows that it overwrites.
func Resync(ctx context.Context, spec Spec, options ResyncOptions) (total reconcile.Outcome, err error) {
	if err := (schema.Selection{Tables: options.Tables}).Validate(); err != nil {
		return total, err
	}
	l, err := findWhole(ctx, spec)
	if err != nil {
		return total, err
	}
	answers, err := l.command(ctx, ofEveryLane(question{Kind: askResync, Resync: options}))
	for _, a := range answers {
		total.Add(a.Outcome)
	}
	return total, err
}

// Skipped is a transaction that was saved instead of applied.
type Skipped struct {
	From    string `json:"from"`
	To      string `json:"to"`
	File    string `json:"file"` // on the node that owns the lane
	Changes int64  `json:"changes"`
}

// Skip saves and passes the transaction that blocks each blocked lane.
func Skip(ctx context.Context, spec Spec) ([]Skipped, error) {
	l, err := findWhole(ctx, spec)
	if err != nil {
		return nil, err
	}
	blocked := make([]map[int]question, len(l.To.Shards))
	err = errors.Join(glance(ctx, l.To.Shards, func(ctx context.Context, target int, conn *pgx.Conn) error {
		blocked[target] = map[int]question{}
		for source := range l.keys {
			_, r, _, err := readPosition(ctx, conn, l.lane(source))
			if err != nil {
				return err
			}
			if r.Blocked != "" {
				blocked[target][source] = question{Kind: askSkip, At: r.CarefulUntil}
			}
		}
		return nil
	})...)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(blocked, func(lanes map[int]question) bool { return len(lanes) > 0 }) {
		return nil, &pg.UserError{What: "no transaction blocks this link", Next: "see " + l.Command("status")}
	}
	answers, err := l.command(ctx, func(source, target int) (question, bool) {
		q, ok := blocked[target][source]
		return q, ok
	})
	var skipped []Skipped
	for _, a := range answers {
		if a.Skipped != nil {
			skipped = append(skipped, *a.Skipped)
		}
	}
	return skipped, err
}

// findWhole is find for commands that need every source shard to have joined.
func findWhole(ctx context.Context, spec Spec) (*link, error) {
	l, err := findCurrent(ctx, spec)
	if err != nil {
		return nil, err
	}
	if i := slices.Index(l.keys, ""); i >= 0 {
		return nil, &pg.UserError{What: l.From.Shards[i].String() + " is not part of the link yet", Next: "run " + l.Command("sync", "--once") + " first"}
	}
	l.keepSelection()
	return l, nil
}

func ofEveryLane(q question) func(source, target int) (question, bool) {
	return func(int, int) (question, bool) { return q, true }
}

// command asks the lanes, and runs the link's readers until they have answered.
// If a node is running, those only stand by.
func (l *link) command(ctx context.Context, questions func(source, target int) (question, bool)) ([]answer, error) {
	for _, shard := range l.To.Shards {
		err := shard.Briefly(ctx, func(conn *pgx.Conn) error {
			if err := l.refuseOtherTables(ctx, conn); err != nil {
				return err
			}
			return l.store(ctx, conn)
		})
		if err != nil {
			return nil, err
		}
	}
	ctx, finish := context.WithCancelCause(ctx)
	var reading sync.WaitGroup
	defer reading.Wait()
	defer finish(errAnswered)
	reading.Go(func() {
		err := runReaders(ctx, l.Spec, true)
		// An answer given just before the failure still counts.
		_ = pg.Sleep(ctx, 2*requestPoll)
		finish(err)
	})
	return l.askAll(ctx, questions, whileWorking)
}

// refuseOtherTables keeps a running node from answering for its own tables, when the command means others.
func (l *link) refuseOtherTables(ctx context.Context, conn *pgx.Conn) error {
	if !l.reselects() {
		return nil
	}
	for source := range l.keys {
		if owned, err := isOwned(ctx, conn, l.lane(source)); err != nil {
			return err
		} else if owned {
			return &pg.UserError{What: "a node is running this link with other table patterns", Next: "restart it with the new ones"}
		}
	}
	return nil
}

func (l *link) askAll(ctx context.Context, questions func(source, target int) (question, bool), p patience) ([]answer, error) {
	answers := make([]answer, len(l.keys)*len(l.To.Shards))
	asking, ctx := errgroup.WithContext(ctx)
	for i := range answers {
		source, target := i/len(l.To.Shards), i%len(l.To.Shards)
		if q, ok := questions(source, target); ok {
			asking.Go(func() (err error) {
				answers[i], err = l.ask(ctx, source, target, q, p)
				return err
			})
		}
	}
	return answers, asking.Wait()
}

// Pause stops a link's apply. When it returns, nothing more will be written until Resume.
func Pause(ctx context.Context, spec Spec) error { return setPaused(ctx, spec, true) }

// Resume lets a paused link go on.
func Resume(ctx context.Context, spec Spec) error { return setPaused(ctx, spec, false) }

func setPaused(ctx context.Context, spec Spec, paused bool) error {
	l, err := findCurrent(ctx, spec)
	if err != nil {
		return err
	}
	l.keepSelection()
	var failures []error
	for _, shard := range l.To.Shards {
		failures = append(failures, shard.With(ctx, func(conn *pgx.Conn) error {
			if err := l.store(ctx, conn); err != nil {
				return err
			}
			tag, err := conn.Exec(ctx, "UPDATE waybill.link SET paused = $2 WHERE id = $1 AND paused <> $2", l.ID, paused)
			if err == nil && (paused || tag.RowsAffected() > 0) {
				err = l.interrupt(ctx, conn)
			}
			return err
		}))
	}
	return errors.Join(failures...)
}

// interrupt starts a new epoch for every lane into one target shard. Their owners
// can commit nothing more, and start again from what is stored.
func (l *link) interrupt(ctx context.Context, conn *pgx.Conn) error {
	for _, source := range l.Sources {
		key := laneKey{l.ID, source.Key}
		if err := l.endEpoch(ctx, conn, key); err != nil {
			return fmt.Errorf("interrupt the lane from %s: %w", source.Name, err)
		}
		if err := evict(ctx, conn, writerLock, key); err != nil {
			return err
		}
	}
	return nil
}

// endEpoch never waits long for the cursor: the owner may have just left it locked by a prepared transaction.
func (l *link) endEpoch(ctx context.Context, conn *pgx.Conn, key laneKey) error {
	for {
		if err := settleInDoubt(ctx, conn, l.To.Home(), key); err != nil && pg.Code(err) != pg.UndefinedObject {
			return err
		}
		_, err := conn.Exec(ctx, fmt.Sprintf("SET LOCAL lock_timeout = '1s'; UPDATE waybill.cursor SET epoch = epoch + 1 WHERE link = %s AND source = %s",
			pg.Literal(key.link), pg.Literal(key.source)))
		if pg.Code(err) != pg.LockNotAvailable {
			return err
		}
	}
}
