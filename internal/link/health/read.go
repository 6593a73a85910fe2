package health

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/cursor"
	"waybill/internal/history"
	"waybill/internal/job"
	"waybill/internal/link/share"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/site"
	"waybill/internal/task"
)

// sourceFacts is what status reads from one source shard.
type sourceFacts struct {
	err  error
	now  time.Time
	slot capture.Slot

	undecided []string // columns that wait for a rule
}

// laneFacts is what status reads about one lane from its target.
type laneFacts struct {
	from, to string
	err      error // the target could not be read
	source   sourceFacts

	stored  cursor.Stored
	report  job.Status
	verdict *state.Verdict
	alarm   string // something that the target lacks, since it refused it
}

// Of describes a link as it runs now.
func Of(ctx context.Context, spec state.Spec) (status Status) {
	// Most links run as they are written, so a shard that hangs need not be waited for twice.
	guessCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	guess := task.Go(func() error {
		status = AsWritten(guessCtx, spec)
		return nil
	})
	d := state.Orient(ctx, spec)
	if d.Turned {
		cancel()
	}
	if guess.Wait() != nil || d.Turned {
		status = AsWritten(ctx, d.Spec)
	}
	// What is left to do of a handover comes first.
	switch {
	case d.Last != nil && d.Last.CutShort():
		status.Reason = d.Unfinished().Error()
	case d.Ended():
		status.Reason = d.HandedOver().Error()
	case d.Last != nil && d.Last.Phase != state.Joined:
		status.Reason = "the old source has not rejoined since the failover; " + status.Reason
	case d.Fenced:
		status.Reason = "the source is fenced by a switchover; if that was cut short, run it again"
	default:
		return status
	}
	if status.Health != Diverged {
		status.Health = Unavailable
	}
	return status
}

// AsWritten describes the link from a Spec's source to its target, whatever handovers there are.
func AsWritten(ctx context.Context, spec state.Spec) Status {
	l, findErr := state.Find(ctx, spec)
	if findErr != nil {
		l = state.New(spec, state.Row{}, nil)
	}
	sources := make([]sourceFacts, len(spec.From.Shards))
	reading := task.Go(func() error {
		for i, err := range state.Glance(ctx, l.From.Shards, func(ctx context.Context, i int, conn *pgx.Conn) error {
			return sources[i].read(ctx, conn, l, i)
		}) {
			sources[i].err = err
		}
		return nil
	})

	var stale []site.Stale
	comparing := task.Go(func() error {
		stale = staleShards(ctx, spec)
		return nil
	})

	targets := len(l.To.Shards)
	lanes := make([]laneFacts, len(sources)*targets)
	problems := make([]schema.Problems, targets)
	historyBytes := make([]int64, targets)
	failures := slices.Repeat([]error{findErr}, targets)
	if findErr == nil {
		failures = state.Glance(ctx, l.To.Shards, func(ctx context.Context, target int, conn *pgx.Conn) error {
			return pg.IfInstalled(ctx, conn, state.TargetTables, func() (err error) {
				for source := range sources {
					if err := lanes[source*targets+target].read(ctx, conn, l.Lane(source)); err != nil {
						return err
					}
				}
				if l.HistoryMS != 0 {
					if historyBytes[target], err = history.Size(ctx, conn, []string{l.ID}); err != nil {
						return err
					}
				}
				problems[target], err = schema.NotFollowed(ctx, conn, l.ID, l.Ignored)
				return err
			})
		})
	}
	_, _ = reading.Wait(), comparing.Wait() // Glance reports for each shard
	var unfollowed []string
	var remarks []pg.Finding
	for i := range lanes {
		f := &lanes[i]
		f.from, f.to, f.source = l.From.Shards[i/targets].Name, l.To.Shards[i%targets].Name, sources[i/targets]
		if !errors.Is(findErr, state.ErrNoLink) {
			f.err = failures[i%targets]
		}
		if f.verdict != nil {
			f.verdict.Overlook(l.Ignored)
			remarks = append(remarks, f.verdict.Remarks...)
		}
		f.alarm = problems[i%targets].Alarm
		if len(stale) > 0 {
			f.alarm = stale[0].String()
		}
		unfollowed = slices.Concat(unfollowed, problems[i%targets].Lines, f.stored.Polled)
	}

	status := assess(spec, lanes, l.Paused, l.VerifyInterval())
	status.Name, status.From, status.To = cmp.Or(l.Label, l.From.Name+"-to-"+l.To.Name), l.From.Name, l.To.Name
	for _, source := range sources {
		status.RetainedWALBytes += source.slot.Retained
		unfollowed = append(unfollowed, source.undecided...)
	}
	status.HistorySeconds = l.HistoryKeep().Seconds()
	for _, bytes := range historyBytes {
		status.HistoryBytes += bytes
	}
	status.NotFollowed = slices.Compact(slices.Sorted(slices.Values(unfollowed)))
	status.Remarks, status.Ignored = pg.SortFindings(remarks), append(pg.IgnoreList{}, l.Ignored...)
	if errors.Is(findErr, state.ErrNoLink) && status.Health != Unavailable {
		status.Health, status.Reason = Unverified, "no link joins these databases yet; start one with "+spec.Command("sync")
	}
	return status
}

// staleShards lists the shards of both sites that have missed a move. One that does not answer shows as an outage.
func staleShards(ctx context.Context, spec state.Spec) []site.Stale {
	ctx, cancel := context.WithTimeout(ctx, state.GlanceTimeout)
	defer cancel()
	from, _ := spec.From.Stale(ctx)
	to, _ := spec.To.Stale(ctx)
	return append(from, to...)
}

func (facts *sourceFacts) read(ctx context.Context, conn *pgx.Conn, l *state.Link, shard int) (err error) {
	var slot string
	if l.Keys[shard] != "" {
		slot = l.Slot(shard)
	} else if readers, err := state.RegisteredFor(ctx, conn, l.Spec); err != nil {
		return err
	} else if len(readers) == 1 {
		slot = readers[0].Slot // the target is away, which is when retained WAL matters most
	}
	if facts.slot, err = capture.ReadSlot(ctx, conn, slot); err != nil {
		return err
	}
	if facts.undecided, err = share.Undecided(ctx, conn, l.Ruled); err != nil {
		return err
	}
	return conn.QueryRow(ctx, "SELECT clock_timestamp()").Scan(&facts.now)
}

func (f *laneFacts) read(ctx context.Context, conn *pgx.Conn, key state.LaneKey) (err error) {
	if f.stored, err = key.Read(ctx, conn); err != nil {
		return err
	}
	if f.report, err = key.Job().Status(ctx, conn); err != nil {
		return err
	}
	f.verdict, err = key.ReadVerdict(ctx, conn)
	return err
}
