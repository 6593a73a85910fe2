package reader

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/link/health"
	"waybill/internal/link/lane"
	"waybill/internal/link/load"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/reconcile"
)

const (
	errandPoll = time.Second

	// After drift or a failed verification, the next one in the background waits this long.
	reverifyAfter = time.Minute

	rememberEvery = time.Minute
)

// runErrands does a feed's long jobs, one at a time: the verifications and
// resyncs that commands ask for, and the verifications that fall due.
func (f *feed) runErrands(ctx context.Context) error {
	schedules := make([]schedule, len(f.source.Link.To.Shards))
	attends := !f.source.Memory.ForCommand && !f.borrowed
	for remembered := time.Now(); ; {
		for _, h := range f.lanes() {
			err := serve(ctx, f, h, state.Resync, func(options state.ResyncOptions) (reconcile.Outcome, error) { return f.resync(ctx, h, options) })
			if err != nil {
				return err
			}
			err = serve(ctx, f, h, state.Verify, func(options state.VerifyOptions) (*reconcile.Report, error) { return f.live(h).Verify(ctx, options, 0) })
			if err != nil {
				return err
			}
			if attends {
				f.verifyIfDue(ctx, h, &schedules[h.Index])
			}
		}
		if attends && f.source.Index == 0 && time.Since(remembered) > rememberEvery {
			remembered = time.Now()
			health.Remember(ctx, f.source.Link)
		}
		if err := doze(ctx, f.errands, errandPoll); err != nil {
			return err
		}
	}
}

// serve answers a lane's requests of one kind.
func serve[Q, A any](ctx context.Context, f *feed, h *lane.Handle, kind job.Kind[Q, A], do func(Q) (A, error)) error {
	for _, r := range kind.Pending(h.Lease) {
		f.session.busy.Add(1)
		answer, failure := do(r.Question)
		f.session.busy.Add(-1)
		if ctx.Err() != nil || errors.Is(failure, lane.ErrDetached) || job.Lost(failure) {
			return context.Cause(ctx) // the lane's next feed takes the request up
		}
		if err := state.Lasting(r.Answer(ctx, answer, failure)); err != nil {
			return err
		}
	}
	return nil
}

func (f *feed) resync(ctx context.Context, h *lane.Handle, options state.ResyncOptions) (outcome reconcile.Outcome, err error) {
	hold := func(work func(*lane.Lane, *source.Snapshot) error) error {
		return f.source.Endpoint.With(ctx, func(conn *pgx.Conn) error { return f.live(h).AtSyncPoint(ctx, conn, work) })
	}
	var postponed bool
	err = hold(func(l *lane.Lane, snapshot *source.Snapshot) (err error) {
		outcome, postponed, err = load.Resync(ctx, l, snapshot, options)
		return err
	})
	if err != nil || !postponed {
		return outcome, err
	}
	err = hold(func(l *lane.Lane, _ *source.Snapshot) error {
		rest, err := load.FinishResync(ctx, l)
		outcome.Add(rest)
		return err
	})
	return outcome, err
}

// live is how to work on one lane of this feed.
func (f *feed) live(h *lane.Handle) verify.Live {
	return verify.Live{Lane: h, Sequences: f.lastSequences, AtSyncPoint: func(
		ctx context.Context, conn *pgx.Conn, work func(*lane.Lane, *source.Snapshot) error,
	) error {
		return f.points.at(ctx, conn, true, func(point *syncPoint) error {
			result := lane.ErrDetached
			err := point.each(func(l *lane.Lane) error {
				switch now, reason := l.State(); {
				case l.Handle != h:
				case now == cursor.Stuck, now == cursor.AwaitingSchema:
					result = errors.New(reason)
				default:
					result = work(l, &point.Snapshot)
				}
				return nil
			})
			return cmp.Or(err, result)
		})
	}}
}

// schedule holds back a lane's next verification in the background.
type schedule struct {
	notBefore time.Time
	drifted   int64

	last   *state.Verdict // as read at readAt
	readAt time.Time
}

// isVerified goes by a verdict that was read a while ago, since a newer one only puts the next off.
func (s *schedule) isVerified(now *lane.Standing, interval time.Duration) bool {
	last, since := s.last, time.Since(s.readAt)
	return last != nil && since < reverifyAfter && last.Age+since.Seconds() < interval.Seconds() &&
		last.Recoveries == now.Recoveries && last.RowsDrifted == now.RowsDrifted && last.RangesGained == now.RangesGained
}

func (f *feed) verifyIfDue(ctx context.Context, h *lane.Handle, s *schedule) {
	link, log, now := f.source.Link, f.source.Log, h.Standing()
	pause := min(reverifyAfter, link.VerifyInterval())
	if now.RowsDrifted != s.drifted {
		s.drifted = now.RowsDrifted
		if !time.Now().Before(s.notBefore) {
			s.notBefore = time.Now().Add(pause)
		}
	}
	if time.Now().Before(s.notBefore) || s.isVerified(now, link.VerifyInterval()) {
		return
	}
	err := h.Lease.Read(ctx, func(conn *pgx.Conn) (err error) {
		s.last, err = f.source.Key.ReadVerdict(ctx, conn)
		s.readAt = time.Now()
		return err
	})
	if err != nil || s.isVerified(now, link.VerifyInterval()) {
		return // the lane itself reports a target that is away
	}
	// The budget: one connection to each side, and at least as long at rest as at work.
	began := time.Now()
	report, err := f.live(h).Verify(ctx, state.VerifyOptions{Repair: link.AutoRepair}, 1)
	s.notBefore = time.Now().Add(time.Since(began))
	switch {
	case ctx.Err() != nil:
	case err != nil:
		s.notBefore = s.notBefore.Add(min(pause, 10*time.Second))
		log.Warn("could not verify", "to", h.Target.Name, "error", err)
	case !report.Equal():
		log.Error("the target differs from its source; run "+link.Command("verify")+" for the keys, and add --repair to mend them",
			"to", h.Target.Name, "tables", len(report.Tables), "other_objects", len(report.Objects))
		health.Remember(ctx, link)
	default:
		log.Info("verified", "to", h.Target.Name, "rows", report.RowsCompared, "repaired", report.Repaired.Rows())
	}
}
