package source

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/job"
	"waybill/internal/link/share"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/publish"
	"waybill/internal/schema"
	"waybill/internal/site"
	"waybill/internal/task"
)

// Prepare leaves the source with its tables published and a usable slot. A slot
// made here starts later than any cursor, which the trust decision sees.
//
// targets has a connection to each target shard, or nil for one that is away. waiting hears why Prepare is slow.
func (s *Shard) Prepare(ctx context.Context, targets []*pgx.Conn, waiting func(reason string)) error {
	// The heartbeats' session is opened before the history is read, and used last. So that is the history of the server that it writes to.
	var beats *state.Heartbeats
	identifying := task.Go(func() (err error) {
		if beats, err = state.OpenHeartbeats(ctx, s.Endpoint, s.Link.ID); err == nil {
			s.History, err = capture.ReadHistory(ctx, s.Endpoint)
		}
		return err
	})
	err := s.Endpoint.Briefly(ctx, func(conn *pgx.Conn) error { return s.prepare(ctx, conn, targets, waiting) })
	err = cmp.Or(err, identifying.Wait())
	if s.Beats = beats; err != nil {
		return err
	}
	_, err = s.Beats.Write(ctx, rand.Text())
	return err
}

func (s *Shard) prepare(ctx context.Context, conn *pgx.Conn, targets []*pgx.Conn, waiting func(string)) error {
	entry, err := s.Link.Register(ctx, conn, s.Index, targets)
	if err != nil {
		return err
	}
	if err := s.AwaitOwner(ctx, waiting, func() error { return s.Locate(ctx, conn, entry) }); err != nil {
		return err
	}
	if err := s.fence(ctx); err != nil {
		return err
	}
	if s.LogsDDL, err = schema.Install(ctx, conn); err != nil {
		return err
	}
	if _, err := s.Publish(ctx, conn); err != nil {
		return err
	}
	for _, target := range targets {
		// PostgreSQL 17 brought infinite intervals, which older servers misread in binary.
		if target != nil && pg.Major(conn.PgConn()) >= 17 && pg.Major(target.PgConn()) < 17 {
			s.Memory.TextOnly.Store(true)
		}
	}
	return pg.Together(ctx, conn, func(q pg.Querier) error {
		return q.QueryRow(ctx, "SELECT current_setting('max_slot_wal_keep_size') = '-1'").Scan(&s.Unguarded)
	}, func(q pg.Querier) error { return entry.EnsureSlot(ctx, q) })
}

// Locate is as much of Prepare as it takes to compare rows.
func (s *Shard) Locate(ctx context.Context, conn *pgx.Conn, entry state.Registration) (err error) {
	s.Echoes = nil
	for _, target := range entry.Targets {
		s.Echoes = append(s.Echoes, pg.Origin(target.Identity))
	}
	if s.Seat, err = pg.FindSeat(ctx, conn, s.Endpoint); err != nil {
		return err
	}
	if s.Layout, err = share.Install(ctx, conn, s.Link.From, s.Link.To, s.Index); err != nil {
		return err
	}
	selection := s.Link.Selection()
	selection.Rules = entry.Recall(selection.Rules)
	if s.Layout, err = s.Layout.WithRules(ctx, conn, selection); err != nil {
		return err
	}
	if err := s.Layout.LocateParts(ctx, conn); err != nil {
		return err
	}
	s.Layout, err = s.Layout.WithMeanings(ctx, conn)
	return err
}

// AwaitOwner repeats try for as long as it fails because a range is changing owner.
func (s *Shard) AwaitOwner(ctx context.Context, waiting func(reason string), try func() error) error {
	began := time.Now()
	return job.Run(ctx, job.Policy{First: 20 * time.Millisecond, Last: time.Second, Settled: time.Hour},
		func(context.Context) error { return try() },
		func(f job.Failure) error {
			moving := errors.Is(f.Err, share.ErrTargetMoving) || errors.Is(f.Err, share.ErrSourceMoving)
			if !moving || s.Memory.ForCommand && time.Since(began) > job.Promptly.Last {
				return f.Err
			}
			waiting(f.Err.Error())
			return nil
		})
}

// fence makes the shard reject writes to other shards' keys. Order is kept
// without it, so a role that lacks the right only gets a warning.
func (s *Shard) fence(ctx context.Context) error {
	err := s.Link.From.FenceShard(ctx, s.Endpoint)
	if pg.Code(err) == pg.InsufficientPrivilege {
		s.Log.Warn("the source accepts writes to ranges that it does not own; as the tables' owner, run "+
			s.Link.From.Command("range", "setup", s.Link.From.Name), "error", err)
		return nil
	}
	return err
}

// RequireLayout restarts the session if a table has joined or left a placement, a key or a ruled table was renamed, or a filter
// means other rows, as q sees the source. It returns the target's map, with its tables called as they are there.
func (s *Shard) RequireLayout(ctx context.Context, q pg.Querier) (*site.Map, error) {
	if _, err := s.Layout.WithRules(ctx, q, s.Link.Selection()); err != nil {
		s.Restart(err)
		return nil, err
	}
	from, err := s.Layout.From.In(ctx, q)
	if err != nil {
		return nil, err
	}
	to, err := s.Layout.To.In(ctx, q)
	if err != nil {
		return nil, err
	}
	sameFilters, err := s.Layout.MeansSame(ctx, q)
	if err != nil {
		return nil, err
	}
	if !sameFilters || !from.SameMembers(s.Layout.From) || !to.SameMembers(s.Layout.To) {
		return nil, s.StartOver()
	}
	return to, nil
}

// Snapshot is the source at one instant.
type Snapshot struct {
	pg.Export
	Conn        *pgx.Conn      // keeps it alive
	Published   publish.Result // as of just before it
	Fingerprint string
	TargetMap   *site.Map       // with its tables called as they are here
	Catalog     *schema.Catalog // nil if every lane's schema matches the fingerprint
	Time        time.Time       // on the source, just after it; set only if the link keeps history
}

// Describe fills in the fingerprint and the target's map of a snapshot that has just been exported.
func (s *Shard) Describe(ctx context.Context, snapshot *Snapshot) (err error) {
	if s.Link.KeepsHistory() {
		if err := snapshot.Conn.QueryRow(ctx, "SELECT clock_timestamp()", pg.Once).Scan(&snapshot.Time); err != nil {
			return err
		}
	}
	if snapshot.Fingerprint, err = schema.Fingerprint(ctx, snapshot.Conn); err != nil {
		return err
	}
	snapshot.TargetMap, err = s.RequireLayout(ctx, snapshot.Conn)
	return err
}
