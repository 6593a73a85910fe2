package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

const (
	errandPoll = time.Second

	// After drift or a failed verification, the next one in the background waits this long.
	reverifyAfter = time.Minute
)

// runErrands does a feed's long jobs, one at a time: the verifications and
// resyncs that commands ask for, and the verifications that fall due.
func (f *feed) runErrands(ctx context.Context) error {
	schedules := map[*lane]*schedule{}
	for {
		for _, l := range f.lanes() {
			for _, r := range l.attendant.pending(askVerify, askResync) {
				if err := f.runErrand(ctx, l, r); err != nil {
					return err
				}
			}
			if schedules[l] == nil {
				schedules[l] = &schedule{}
			}
			if !f.forCommand && !f.borrowed {
				f.verifyIfDue(ctx, l, schedules[l])
			}
		}
		select {
		case <-f.errands:
		case <-time.After(errandPoll):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (f *feed) runErrand(ctx context.Context, l *lane, r request) error {
	f.busy.Add(1)
	defer f.busy.Add(-1)
	var reply answer
	var err error
	if r.Question.Kind == askVerify {
		reply.Report, err = l.verify(ctx, live{f, l}, r.Question.Verify, 0)
	} else {
		reply.Outcome, err = f.resync(ctx, l, r.Question.Resync)
	}
	if ctx.Err() != nil || errors.Is(err, errDetached) || pg.Code(err) == notOwner {
		return context.Cause(ctx) // the lane's next feed takes the request up
	}
	if err != nil {
		reply.Failure = err.Error()
	}
	if err := l.attendant.answer(ctx, r, reply); err != nil && !pg.Unavailable(err) && !passing(err) {
		return err
	}
	return nil
}

// schedule holds back a lane's next verification in the background.
type schedule struct {
	notBefore time.Time
	drifted   int64
}

func (f *feed) verifyIfDue(ctx context.Context, l *lane, s *schedule) {
	now, pause := l.shared.Load(), min(reverifyAfter, f.link.verifyEvery())
	if now.rowsDrifted != s.drifted {
		s.drifted = now.rowsDrifted
		if !time.Now().Before(s.notBefore) {
			s.notBefore = time.Now().Add(pause)
		}
	}
	var due bool
	err := l.attendant.with(ctx, func(conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `SELECT NOT EXISTS (SELECT FROM waybill.verdict WHERE link = $1 AND source = $2
			AND verified_at > clock_timestamp() - $3::interval AND recoveries = $4 AND rows_drifted = $5 AND ranges_gained = $6)`,
			l.key.link, l.key.source, f.link.verifyEvery(), now.recoveries, now.rowsDrifted, now.gained).Scan(&due)
	})
	if err != nil || !due || time.Now().Before(s.notBefore) {
		return // the lane itself reports a target that is away
	}
	// The budget: one connection to each side, and at least as long at rest as at work.
	began := time.Now()
	report, err := l.verify(ctx, live{f, l}, VerifyOptions{Repair: f.spec.AutoRepair}, 1)
	s.notBefore = time.Now().Add(time.Since(began))
	switch {
	case ctx.Err() != nil:
	case err != nil:
		s.notBefore = s.notBefore.Add(min(pause, 10*time.Second))
		f.log.Warn("could not verify", "to", l.target.Name, "error", err)
	case !report.Equal():
		f.log.Error("the target differs from its source; run "+f.spec.Command("verify")+" for the keys, and add --repair to mend them",
			"to", l.target.Name, "tables", len(report.Tables), "other_objects", len(report.Objects))
	default:
		f.log.Info("verified", "to", l.target.Name, "rows", report.RowsCompared, "repaired", report.Repaired.Rows())
	}
}

var errDetached = errors.New("the lane stopped")

// holdLane is atSyncPoint for work on one lane.
func (f *feed) holdLane(ctx context.Context, l *lane, conn *pgx.Conn, work func(*syncPoint) error) error {
	return f.atSyncPoint(ctx, conn, true, func(p *syncPoint) error {
		switch {
		case !slices.Contains(p.lanes, l):
			return errDetached
		case l.trouble != "":
			return errors.New(l.trouble)
		}
		return work(p)
	})
}

// resync is a recovery on request, of some tables or all.
func (f *feed) resync(ctx context.Context, l *lane, options ResyncOptions) (outcome reconcile.Outcome, err error) {
	chosen := schema.Selection{Tables: options.Tables}
	err = f.source.With(ctx, func(conn *pgx.Conn) error {
		return f.holdLane(ctx, l, conn, func(p *syncPoint) error {
			leaves := slices.DeleteFunc(l.mirror.Leaves(), func(leaf schema.Leaf) bool { return !chosen.Includes(leaf.Name, leaf.Root) })
			if len(leaves) == 0 && len(options.Tables) > 0 {
				return &pg.UserError{What: fmt.Sprintf("no table of this link matches %q", options.Tables), Next: "check the patterns of --table"}
			}
			horizon, err := horizonAt(ctx, conn, l.key.link, options.Since)
			if err != nil {
				return err
			}
			l.attendant.set(Recovering, "resync was asked for")
			defer l.report()
			var moved []change.OID
			outcome, err = l.saving(l.job(p.snapshot), "resync", func(job reconcile.Job) (outcome reconcile.Outcome, err error) {
				moved, err = l.tolerantly(leaves, func(scopes []reconcile.Scope) error {
					done, err := job.Recover(ctx, scopes, horizon)
					outcome.Add(done)
					return err
				})
				return outcome, err
			})
			l.record.markStale(moved...)
			l.record.Recoveries++
			l.record.RowsRecovered += outcome.Rows()
			l.forgetTables()
			return errors.Join(err, l.save(ctx))
		})
	})
	return outcome, err
}
