package reshard

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/rows"
	"waybill/internal/site"
)

// mover works on one range's move.
type mover struct {
	site     site.Site
	placed   *site.Placed
	r        site.Range // as last read or written
	id       int32
	from, to end
	owner    *ownership
}

var errOvertaken = errors.New("another command has just changed it")

// end is one of a move's two shards.
type end struct {
	pg.Endpoint
	conn *pgx.Conn // has the owner's lock
}

// The points between two of a move's commits, for package fault.
const (
	begun     = "begun"
	following = "following"
	copied    = "copied"
	verified  = "verified"
	fenced    = "fenced"
	drained   = "drained"
	opened    = "opened"
	published = "published"
	cleaned   = "cleaned"
)

func newMover(s site.Site, p *site.Placed, r site.Range, from, to string) (*mover, error) {
	for _, shard := range []string{from, to} {
		if s.Index(shard) < 0 {
			return nil, &pg.UserError{What: fmt.Sprintf("site %s has no shard %s", s.Name, pg.Literal(shard)), Next: "add it under shards in the file"}
		}
	}
	id := int32(crc32.ChecksumIEEE(fmt.Appendf(nil, "%s/%d", p.Name, r.ID)) >> 1)
	return &mover{
		site: s, placed: p, r: r,
		id: id, owner: newOwnership(id),
		from: end{Endpoint: s.Shards[s.Index(from)]}, to: end{Endpoint: s.Shards[s.Index(to)]},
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

// rowsOf is the range's rows in one of the placement's tables.
func (m *mover) rowsOf(root pg.Name) rows.Keys {
	return rows.Keys{Key: m.placed.For(root).Key, Set: m.r.Set()}
}

// where is SQL for those rows. row qualifies the columns.
func (m *mover) where(root pg.Name, row string) string {
	return m.placed.For(root).Key.Predicate(m.r.Set(), row)
}

// connect opens the session through which the move writes to one of its two shards.
func (m *mover) connect(ctx context.Context, e *end) (err error) {
	if e.conn, err = m.owner.connect(ctx, e.Endpoint); err != nil {
		return err
	}
	m.owner.watchLocks(ctx, e.Endpoint)
	if allowed, err := pg.EnterReplicaMode(ctx, e.conn); err != nil || allowed {
		return err
	}
	return &pg.UserError{
		What:  "cannot move rows on " + e.String(),
		Cause: "the role may not set session_replication_role, so triggers and foreign keys would fire",
		Next:  "connect as a superuser, or run GRANT SET ON PARAMETER session_replication_role TO " + pg.Ident(e.User()),
	}
}

// own takes the move on every shard, since an editor of the map has a lock on each. m.from must be connected.
func (m *mover) own(ctx context.Context) error {
	if err := m.connect(ctx, &m.to); err != nil {
		return err
	}
	if _, err := m.site.Install(ctx, m.from.conn); err != nil { // a new shard has no map yet
		return err
	}
	return m.owner.acquire(ctx, m.String(), m.site.Shards...)
}

// edit is the package's edit, with m.r brought up to date. The range must still be the one that was locked.
func (m *mover) edit(ctx context.Context, change func(*site.Editor) error) error {
	return edit(ctx, m.site, func(e *site.Editor, latest *site.Map) error {
		p := latest.Named(m.placed.Name)
		r := p.Ranges[p.Find(m.r.Start)]
		if r.ID != m.r.ID || r.Epoch != m.r.Epoch || (r.Move == nil) != (m.r.Move == nil) || r.Move != nil && *r.Move != *m.r.Move {
			return &pg.UserError{What: "cannot go on with " + m.String(), Err: errOvertaken, Next: "run this again after a look at " + ListCommand(m.site)}
		}
		return change(e)
	}, m.owner.enlist)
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
