package reshard

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/site"
)

// Moved describes a finished move. Its counts are of this run alone.
type Moved struct {
	Placement string `json:"placement"`
	Start     string `json:"start"`
	End       string `json:"end"`
	From      string `json:"from"` // the same as To if the range was there already
	To        string `json:"to"`
	Epoch     int64  `json:"epoch"`

	RowsCopied   int64   `json:"rows_copied"`
	RowsVerified int64   `json:"rows_verified"`
	PauseSeconds float64 `json:"pause_seconds"` // for which no shard accepted writes to the range
}

func (m Moved) String() string {
	if m.From == m.To {
		return fmt.Sprintf("Range %s .. %s of %s is on %s already.", m.Start, m.End, m.Placement, m.To)
	}
	return fmt.Sprintf("Moved range %s .. %s of %s from %s to %s: %d rows copied, %d verified, writes paused for %.0f ms.",
		m.Start, m.End, m.Placement, m.From, m.To, m.RowsCopied, m.RowsVerified, m.PauseSeconds*1000)
}

// attempts is how often a move starts its copy again because a table changed under it.
const attempts = 5

// Move gives the range that holds a key to another shard, or resumes doing so.
func Move(ctx context.Context, s site.Site, key Key, to string) (Moved, error) {
	for again := true; ; again = false {
		m, err := findMove(ctx, s, key, to)
		if err != nil {
			return Moved{}, err
		}
		resumed := m.r.Move != nil
		result, err := m.complete(ctx)
		if !again || !resumed || !errors.Is(err, errOvertaken) { // as by a node, for which this has waited
			return result, err
		}
	}
}

func (m *mover) complete(ctx context.Context) (result Moved, err error) {
	defer m.owner.release(ctx)
	s, key := m.site, m.placed.Key
	result = Moved{Placement: m.placed.Name, Start: key.Format(m.r.Start), End: key.FormatEnd(m.r.End), From: m.from.Name, To: m.to.Name}
	if m.from.Name == m.to.Name {
		err = m.edit(ctx, func(e *site.Editor) error { return e.Publish(ctx) }) // all that a killed run can have left
	} else {
		err = m.run(ctx, &result)
	}
	result.Epoch = m.r.Epoch
	switch {
	case err == nil || m.r.Move == nil || errors.Is(err, errOvertaken):
	case m.owner.replaced(ctx):
		err = &pg.UserError{What: "another process has taken over the move of " + m.String(), Next: "to see how it stands, run " + ListCommand(s), Err: err}
	default:
		err = fmt.Errorf("%w\n%s", err, m.state())
	}
	return result, err
}

func findMove(ctx context.Context, s site.Site, key Key, to string) (*mover, error) {
	current, err := s.Load(ctx)
	if err != nil {
		return nil, err
	}
	p, at, err := key.locate(current)
	if err != nil {
		return nil, err
	}
	r := p.Ranges[p.Find(at)]
	if r.Move == nil {
		return newMover(s, p, r, r.Shard, to)
	}
	m, err := newMover(s, p, r, r.Move.From, r.Move.To)
	if err == nil && to != r.Move.To {
		err = &pg.UserError{What: fmt.Sprintf("%s is moving to %s", m, r.Move.To), Next: m.waysOut()}
	}
	return m, err
}

func (m *mover) waysOut() string {
	return "finish the move with " + m.moveCommand() + " or undo it with " + m.abortCommand()
}

// state tells the user what an interrupted move has left.
func (m *mover) state() string {
	switch m.r.Move.Phase {
	case site.Copying:
		return fmt.Sprintf("Shard %s still owns %s; %s", m.from.Name, m, m.waysOut())
	case site.Fenced:
		return fmt.Sprintf("No shard accepts writes to %s; %s", m, m.waysOut())
	default:
		return fmt.Sprintf("Shard %s now owns %s. To delete its leftovers on %s, run %s", m.to.Name, m, m.from.Name, m.moveCommand())
	}
}

func (m *mover) run(ctx context.Context, result *Moved) error {
	if err := m.connect(ctx, &m.from); err != nil {
		return err
	}
	if err := m.own(ctx); err != nil {
		return err
	}
	if err := m.begin(ctx); err != nil {
		return err
	}
	if m.r.Closed() && m.owner.name == nodeOwner { // writers need not wait while the copy is compared again
		if err := m.reopen(ctx); err != nil {
			return err
		}
	}
	for attempt := 1; m.r.Move.Phase != site.Cleaning; attempt++ {
		err := m.transfer(ctx, result)
		if err != nil && m.r.Closed() && !errors.Is(err, fault.ErrKilled) {
			m.tryToReopen(ctx)
		}
		if again := errors.Is(err, errChanged) || errors.Is(err, reconcile.ErrRewritten); again && attempt < attempts {
			slog.Info("comparing the range again", "reason", err)
		} else if err != nil {
			return err
		}
	}
	return m.clean(ctx)
}

// begin records the move in the map, after which the new shard may hold rows that it does not own.
func (m *mover) begin(ctx context.Context) error {
	for _, e := range []end{m.from, m.to} {
		if err := pg.Migrate(ctx, e.conn, Component); err != nil {
			return err
		}
	}
	if m.r.Move == nil {
		if _, err := m.outwardKeys(ctx, m.from); err != nil {
			return err
		}
		if err := m.furnish(ctx); err != nil {
			return err
		}
		if err := m.requireRoom(ctx); err != nil {
			return err
		}
	}
	if err := m.separateIDs(ctx); err != nil {
		return err
	}
	err := m.edit(ctx, func(e *site.Editor) error {
		if m.r.Move != nil {
			return e.Publish(ctx)
		}
		if err := e.Fence(ctx); err != nil {
			return err
		}
		if err := m.commit(ctx, e, m.to.Name, m.in(site.Copying), nil); err != nil {
			return err
		}
		return e.Publish(ctx)
	})
	if err != nil {
		return err
	}
	return fault.At(ctx, begun)
}

// requireRoom refuses a new shard that has rows in the range, since the move would destroy them.
func (m *mover) requireRoom(ctx context.Context) error {
	tables, err := m.survey(ctx)
	if err != nil {
		return err
	}
	for _, t := range tables.leaves {
		var taken bool
		if err := m.to.conn.QueryRow(ctx, "SELECT count(*) > 0 FROM ONLY "+t.Name.SQL()+" WHERE "+m.where(t.Root, "")).Scan(&taken); err != nil {
			return fmt.Errorf("read %s on %s: %w", t.Name, m.to.Name, err)
		}
		if taken {
			return &pg.UserError{
				What:  fmt.Sprintf("cannot move %s to %s", m, m.to.Name),
				Cause: fmt.Sprintf("table %s there has rows in that range, which it does not own", t.Name),
				Next:  "save and delete them: they are the rows WHERE " + m.where(t.Root, ""),
			}
		}
	}
	return nil
}

// transfer takes the move from wherever it is to the new shard's open.
func (m *mover) transfer(ctx context.Context, result *Moved) error {
	tables, err := m.survey(ctx)
	if err != nil {
		return err
	}
	f := &follower{mover: m, tables: tables}
	if err := f.start(ctx); err != nil {
		return err
	}
	if err := fault.At(ctx, following); err != nil {
		return err
	}
	rows, err := f.copy(ctx)
	if result.RowsCopied += rows; err != nil {
		return err
	}
	if err := fault.At(ctx, copied); err != nil {
		return err
	}
	if result.RowsVerified, err = f.verify(ctx); err != nil {
		return err
	}
	if err := f.refreshReference(ctx); err != nil {
		return err
	}
	if err := f.requireAllParents(ctx); err != nil {
		return err
	}
	if err := fault.At(ctx, verified); err != nil {
		return err
	}
	var pause time.Duration
	pause, err = f.handOver(ctx)
	result.PauseSeconds = pause.Seconds()
	return err
}

// clean removes what the old owner no longer needs, and ends the move.
func (m *mover) clean(ctx context.Context) error {
	if err := m.edit(ctx, func(e *site.Editor) error { return e.Fence(ctx) }); err != nil {
		return err
	}
	if err := m.log().stop(ctx); err != nil {
		return err
	}
	if err := site.AwaitAsserts(ctx, m.from.conn); err != nil {
		return err
	}
	if err := m.deleteRange(ctx, m.from, "deleting leftovers on "+m.from.Name); err != nil {
		return err
	}
	if err := fault.At(ctx, cleaned); err != nil {
		return err
	}
	for _, conn := range []*pgx.Conn{m.from.conn, m.to.conn} {
		if err := site.PruneBarriers(ctx, conn); err != nil {
			return err
		}
	}
	return m.end(ctx)
}
