package reshard

import (
	"context"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/site"
)

// The classes of a move's advisory locks. The second key is the move's id.
const (
	runnerLock = 1463900581 // held on both shards by the process that runs the move
	writerLock = 1463900582 // shared by its other connections while they write
)

// mover is the sole right to work on one range's move. It writes through the
// sessions that hold its locks, or under guard, so a mover that has lost them writes nothing.
type mover struct {
	site     site.Site
	placed   *site.Placed
	r        site.Range // as last read or written
	id       int32
	from, to end

	watches []func() // each stops a watch over the locks on one shard

	onStep func(step) error // a test's chance to act, or to die
}

// end is one of a move's two shards.
type end struct {
	pg.Endpoint
	conn *pgx.Conn
}

// step names a point between two of a move's commits.
type step string

const (
	begun     step = "begun"
	following step = "following"
	copied    step = "copied"
	verified  step = "verified"
	fenced    step = "fenced"
	drained   step = "drained"
	opened    step = "opened"
	published step = "published"
	cleaned   step = "cleaned"
)

func newMover(s site.Site, p *site.Placed, r site.Range, from, to string) (*mover, error) {
	for _, shard := range []string{from, to} {
		if s.Index(shard) < 0 {
			return nil, &pg.UserError{What: fmt.Sprintf("site %s has no shard %s", s.Name, pg.Literal(shard)), Next: "add it under shards in the file"}
		}
	}
	return &mover{
		site: s, placed: p, r: r,
		id:   int32(crc32.ChecksumIEEE(fmt.Appendf(nil, "%s/%d", p.Name, r.ID)) >> 1),
		from: end{Endpoint: s.Shards[s.Index(from)]}, to: end{Endpoint: s.Shards[s.Index(to)]},
		onStep: func(step) error { return nil },
	}, nil
}

func (m *mover) String() string {
	return fmt.Sprintf("range %s of %s", m.placed.Key.FormatInterval(m.r.Interval), m.placed.Name)
}

// moveCommand is the command that runs this move, or resumes it.
func (m *mover) moveCommand() string {
	return m.site.Command("range", "move", m.site.Name, m.placed.Name, "--at", m.placed.Key.Format(m.r.Start), "--to", m.to.Name)
}

func (m *mover) abortCommand() string {
	return m.site.Command("range", "abort", m.site.Name, m.placed.Name, "--at", m.placed.Key.Format(m.r.Start))
}

// where is SQL for the range's rows. row qualifies the columns.
func (m *mover) where(row string) string { return m.placed.Key.Predicate(m.r.Set(), row) }

// lock takes the move's lock on both shards, in an order that no two movers disagree on.
func (m *mover) lock(ctx context.Context) error {
	ends := []*end{&m.from, &m.to}
	if m.to.Name < m.from.Name {
		slices.Reverse(ends)
	}
	for _, e := range ends {
		if err := m.connect(ctx, e); err != nil {
			return err
		}
	}
	return nil
}

func (m *mover) connect(ctx context.Context, e *end) (err error) {
	if e.conn, err = e.Connect(ctx); err != nil {
		return err
	}
	m.watches = append(m.watches, e.WatchLocks(ctx))
	// The sessions of a mover that was killed may take a moment to notice.
	_, err = e.conn.Exec(ctx, fmt.Sprintf(`SET lock_timeout = '5s'; SELECT pg_advisory_lock(%d, %d);
		SET lock_timeout = 0; SELECT pg_advisory_xact_lock(%d, %[2]d); SET lock_timeout = '1s'`, runnerLock, m.id, writerLock))
	if pg.Code(err) == pg.LockNotAvailable {
		return &pg.UserError{What: "another process is moving " + m.String(), Next: "let it finish, or stop it and run this again"}
	}
	if err != nil {
		return fmt.Errorf("lock the move on %s: %w", e.Name, err)
	}
	if allowed, err := pg.EnterReplicaMode(ctx, e.conn); err != nil || allowed {
		return err
	}
	return &pg.UserError{
		What:  "cannot move rows on " + e.String(),
		Cause: "the role may not set session_replication_role, so triggers and foreign keys would fire",
		Next:  "connect as a superuser, or run GRANT SET ON PARAMETER session_replication_role TO " + pg.Ident(e.User()),
	}
}

// guard is SQL for the write transactions of other connections to the new shard.
func (m *mover) guard() string {
	return fmt.Sprintf(`SELECT pg_advisory_xact_lock_shared(%d, %d); DO $$ BEGIN
		IF NOT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND granted AND (classid, objid, pid) = (%d, %[2]d, %[4]d)) THEN
			RAISE 'this process has lost its lock on the move';
		END IF; END $$`, writerLock, m.id, runnerLock, m.to.conn.PgConn().PID())
}

func (m *mover) close() {
	pg.Close(m.from.conn)
	pg.Close(m.to.conn)
	for _, stop := range m.watches {
		stop()
	}
}

// edit is the package's edit, with m.r brought up to date. The range must still be the one that was locked.
func (m *mover) edit(ctx context.Context, change func(*site.Editor) error) error {
	return edit(ctx, m.site, func(e *site.Editor, latest *site.Map) error {
		p := latest.Named(m.placed.Name)
		r := p.Ranges[p.Find(m.r.Start)]
		if r.ID != m.r.ID || r.Epoch != m.r.Epoch || (r.Move == nil) != (m.r.Move == nil) || r.Move != nil && *r.Move != *m.r.Move {
			return &pg.UserError{What: "another command has just changed " + m.String(), Next: "run this again after a look at " + ListCommand(m.site)}
		}
		return change(e)
	})
}

// commit stores on one shard a map in which the range is r, and restarts the lanes into it.
// with runs in that transaction, and may be nil.
func (m *mover) commit(ctx context.Context, e *site.Editor, shard string, r site.Range, with func(pgx.Tx, *site.Map) error) error {
	latest, err := e.Map()
	if err != nil {
		return err
	}
	next := latest.With(latest.Named(m.placed.Name).WithRange(r))
	lanes := m.inbound(m.site.Shards[m.site.Index(shard)])
	err = e.Commit(ctx, shard, next, func(tx pgx.Tx) error {
		if with != nil {
			if err := with(tx, next); err != nil {
				return err
			}
		}
		return lanes.Interrupt(ctx, tx)
	})
	if err != nil {
		return err
	}
	m.r = r
	return lanes.Evict(ctx, e.Conn(shard))
}

// in is the range in a phase of this move.
func (m *mover) in(phase site.Phase) site.Range {
	r := m.r
	r.Move = &site.Move{From: m.from.Name, To: m.to.Name, Phase: phase}
	return r
}

// end takes the move out of the map.
func (m *mover) end(ctx context.Context) error {
	return m.edit(ctx, func(e *site.Editor) error {
		r := m.r
		r.Move = nil
		if err := m.commit(ctx, e, r.Shard, r, nil); err != nil {
			return err
		}
		return e.Publish(ctx)
	})
}
