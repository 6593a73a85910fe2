package health

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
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

	slotUnknown bool  // the target is away, and the source has no one slot for it
	serverLimit int64 // max_slot_wal_keep_size in bytes, or negative
	nodeRuns    bool  // some node has a reader here, whether or not it has the lanes just now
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

	unfollowed   schema.Problems
	historyBytes int64 // of the whole target shard; only its first lane has them
	hidden       bool  // the role may not see what could quote a row
}

// Of describes a link as it runs now.
func Of(ctx context.Context, spec state.Spec) Status { return Within(ctx, spec, MaxHealthyLag) }

// Within is Of with another limit on the lag.
func Within(ctx context.Context, spec state.Spec, maxLag time.Duration) (status Status) {
	// Most links run as they are written, so a shard that hangs need not be waited for twice.
	guessCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	guess := task.Go(func() error {
		status = asWritten(guessCtx, spec, maxLag)
		return nil
	})
	d := state.Orient(ctx, spec)
	if d.Turned {
		cancel()
	}
	if guess.Wait() != nil || d.Turned {
		status = asWritten(ctx, d.Spec, maxLag)
	}
	return status.amid(d).withMemo(ctx, d.Spec)
}

// amid puts first what is left to do of a handover.
func (s Status) amid(d state.Direction) Status {
	switch {
	case d.Last != nil && d.Last.CutShort():
		s.Reason = d.Unfinished().Error()
	case d.Restored:
		s.Reason = "the old source was restored to a time before the handover, and takes writes until a sync reaches it"
	case d.Ended():
		s.Reason = d.HandedOver().Error()
	case d.Last != nil && d.Last.Phase != state.Joined:
		s.Reason = "the old source has not rejoined since the failover; " + s.Reason
	case d.Fenced:
		s.Reason = "the source is fenced by a switchover; if that was cut short, run it again"
	default:
		return s
	}
	if s.Health != Diverged {
		s.Health = Unavailable
	}
	s.SwitchoverObstacles = s.switchoverObstacles()
	return s
}

// AsWritten describes the link from a Spec's source to its target, whatever handovers there are.
func AsWritten(ctx context.Context, spec state.Spec) Status {
	return asWritten(ctx, spec, MaxHealthyLag)
}

func asWritten(ctx context.Context, spec state.Spec, maxLag time.Duration) Status {
	var stale []site.Stale
	comparing := task.Go(func() error {
		stale = staleShards(ctx, spec)
		return nil
	})

	l, findErr := state.Find(ctx, spec)
	if findErr != nil {
		l = state.New(spec, state.Row{}, nil)
	}
	sources := make([]sourceFacts, len(spec.From.Shards))
	reading := task.Go(func() error {
		for i, err := range state.Glance(ctx, l.From.Shards, func(ctx context.Context, i int, conn *pgx.Conn) error {
			return sources[i].read(ctx, conn, l, i, findErr != nil && !errors.Is(findErr, state.ErrNoLink))
		}) {
			sources[i].err = err
		}
		return nil
	})

	targets := len(l.To.Shards)
	lanes := make([]laneFacts, len(sources)*targets)
	failures := slices.Repeat([]error{findErr}, targets)
	if each, ok := findErr.(interface{ Unwrap() []error }); ok && len(each.Unwrap()) == targets {
		failures = each.Unwrap() // no shard answered, and each has its own reason
	}
	if findErr == nil {
		failures = state.Glance(ctx, l.To.Shards, func(ctx context.Context, target int, conn *pgx.Conn) error {
			into := make([]*laneFacts, len(sources))
			for source := range sources {
				into[source] = &lanes[source*targets+target]
			}
			return pg.IfInstalled(ctx, conn, state.TargetTables, func() error { return readTarget(ctx, conn, l, into) })
		})
	}
	_, _ = reading.Wait(), comparing.Wait() // Glance reports for each shard
	var unfollowed, polled []string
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
		f.alarm = f.unfollowed.Alarm
		if len(stale) > 0 {
			f.alarm = stale[0].String()
		}
		unfollowed, polled = append(unfollowed, f.unfollowed.Lines...), append(polled, f.stored.Polled...)
	}

	status := assess(spec, lanes, l.Paused, limits{maxLag, l.VerifyInterval()})
	status.ReadAt = time.Now().UTC()
	status.RetainedWALLimit, status.FullestSlot = walLimit(spec, lanes, targets)
	status.Name, status.From, status.To = cmp.Or(l.Label, l.From.Name+"-to-"+l.To.Name), l.From.Name, l.To.Name
	for _, source := range sources {
		status.RetainedWALBytes += source.slot.Retained
		unfollowed = append(unfollowed, source.undecided...)
	}
	status.HistorySeconds, status.HistoryUnread = l.HistoryKeep().Seconds(), status.TargetUnread
	for _, f := range lanes[:targets] {
		status.HistoryBytes += f.historyBytes
		status.HistoryUnread = status.HistoryUnread || f.hidden && l.HistoryMS != 0
	}
	status.partial = len(l.Ruled.Active()) > 0
	status.NotFollowed = slices.Compact(slices.Sorted(slices.Values(unfollowed)))
	status.NotStreamed = slices.Compact(slices.Sorted(slices.Values(polled)))
	status.Remarks, status.Ignored = pg.SortFindings(remarks), append(pg.IgnoreList{}, l.Ignored...)
	if errors.Is(findErr, state.ErrNoLink) && status.Health != Unavailable {
		status.Health, status.Reason = Unverified, "no link joins these databases yet; start one with "+spec.Command("sync")
	}
	status.SwitchoverObstacles = status.switchoverObstacles()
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

// walLimit adds up how much WAL each source's slot may keep, and says how many percent the fullest that answers has.
// Both are nil if only a node's flags could tell.
func walLimit(spec state.Spec, lanes []laneFacts, targets int) (total, fullest *int64) {
	total = new(int64)
	for fromOneSource := range slices.Chunk(lanes, targets) {
		var limit int64
		for _, f := range fromOneSource {
			noted, _ := strconv.ParseInt(f.report.Notes[state.WALLimitNote], 10, 64) // 0 if there is no note
			limit = cmp.Or(limit, noted)
		}
		if limit == 0 && spec.File == "" {
			return nil, nil
		}
		limit = cmp.Or(limit, spec.MaxRetainedWAL, state.DefaultMaxRetainedWAL)
		source := fromOneSource[0].source
		if source.err == nil && source.serverLimit >= 0 {
			limit = min(limit, source.serverLimit)
		}
		*total += limit
		percent := 100 * source.slot.Retained / max(1, limit)
		if source.err == nil && !source.slotUnknown && (fullest == nil || percent > *fullest) {
			fullest = &percent
		}
	}
	return total, fullest
}

// readTarget reads the lanes into one shard, one from each source.
func readTarget(ctx context.Context, conn *pgx.Conn, l *state.Link, lanes []*laneFacts) error {
	var mayRead bool
	if err := conn.QueryRow(ctx, "SELECT has_table_privilege('waybill.lane', 'SELECT')").Scan(&mayRead); err != nil {
		return err
	}
	if !mayRead {
		for source, f := range lanes {
			if err := f.readAsMonitor(ctx, conn, l.Lane(source), l.Ignored); err != nil {
				return err
			}
		}
		return nil
	}
	unfollowed, err := schema.NotFollowed(ctx, conn, l.ID, l.Ignored)
	if err != nil {
		return err
	}
	if l.HistoryMS != 0 {
		if lanes[0].historyBytes, err = history.Size(ctx, conn, []string{l.ID}); err != nil {
			return err
		}
	}
	for source, f := range lanes {
		f.unfollowed = unfollowed
		if err := f.read(ctx, conn, l.Lane(source)); err != nil {
			return err
		}
	}
	return nil
}

func (facts *sourceFacts) read(ctx context.Context, conn *pgx.Conn, l *state.Link, shard int, targetAway bool) (err error) {
	var slot string
	key := l.Lane(shard)
	if key.Source != "" {
		slot = l.Slot(shard)
	} else if readers, err := state.RegisteredFor(ctx, conn, l.Spec); err != nil {
		return err
	} else if len(readers) == 1 {
		// The target is away, which is when retained WAL matters most.
		slot, key.Link = readers[0].Slot, readers[0].Link
		if key.Source, err = pg.Identity(ctx, conn); err != nil {
			return err
		}
	} else {
		facts.slotUnknown = targetAway
	}
	if facts.slot, err = capture.ReadSlot(ctx, conn, slot); err != nil {
		return err
	}
	if facts.undecided, err = share.Undecided(ctx, conn, l.Ruled); err != nil {
		return err
	}
	return conn.QueryRow(ctx, `SELECT clock_timestamp(), pg_size_bytes(current_setting('max_slot_wal_keep_size')),
		EXISTS (SELECT `+pg.LockReaderAlive.HoldersSQL(key.Job().Key())+")").Scan(&facts.now, &facts.serverLimit, &facts.nodeRuns)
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
