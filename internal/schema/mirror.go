package schema

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// Phase is how far the first copy of the schema has come.
type Phase int16

// The phases, in order. Their values are stored.
const (
	Empty    Phase = iota
	Created        // the tables exist; indexes, foreign keys and triggers may not
	Complete       // everything is followed
)

// MirrorOptions says whose schema a Mirror follows.
type MirrorOptions struct {
	Link, Source string
	Sources      []string // all of the link's source shards, home first
	Selection    Selection

	// Hold is for a role without replica mode. It keeps the target's triggers
	// and rules disabled, and its foreign keys uncreated, until Release.
	Hold bool

	// Head, if set, is SQL that starts each transaction of the Mirror's own,
	// such as the origin's marker and a check of ownership.
	Head string
}

// Effects is what a change of schema asks of its lane.
type Effects struct {
	Changed bool         // the target's tables may differ from their cached descriptions
	Stale   []change.OID // source leaves whose rows must be reconciled by digest

	// EndBatch asks for a commit before further rows: a new enum label cannot be used until then.
	EndBatch bool

	// Waiting says which DDL other source shards have yet to send. The lane
	// commits, and calls Apply with no events until this is empty.
	Waiting string

	// Doubt asks for a Converge soon: the events did not tell everything.
	Doubt bool

	// Unsettled asks for a Settle once no table is stale.
	Unsettled bool
}

func (e *Effects) merge(later Effects) {
	e.Stale = slices.Compact(slices.Sorted(slices.Values(append(e.Stale, later.Stale...))))
	e.Changed, e.Doubt, e.Waiting, e.Unsettled = e.Changed || later.Changed, e.Doubt || later.Doubt, later.Waiting, later.Unsettled
}

// Mirror keeps one target shard's schema equal to one source shard's. After an
// error, or a rollback of a transaction that it worked in, open a new one.
// Table and Leaves may be called from any goroutine.
type Mirror struct {
	// BeforeCommit, if set, runs last in each transaction of Converge and Rebase,
	// and in any other of the Mirror's own that makes a table stale.
	BeforeCommit func(context.Context, Effects) error

	// BeforeLoss, if set, runs in the open transaction before DDL that converts or
	// empties the rows of a table. It may hear of one table several times.
	BeforeLoss func(context.Context, pg.Name) error

	conn    *pgx.Conn
	options MirrorOptions
	holding holding
	own     *state
	peers   []*state // the link's other source shards
	queue   []Event
	budget  int  // statements in each transaction of its own
	waiting bool // some DDL may be waiting for the peers
	leaves  atomic.Pointer[map[change.OID]Leaf]
}

// OpenMirror loads a mirror's state, creating its tables if need be. The Mirror
// goes on using conn, which must have no transaction open.
func OpenMirror(ctx context.Context, conn *pgx.Conn, options MirrorOptions) (*Mirror, error) {
	if err := pg.Migrate(ctx, conn, mirrorComponent); err != nil {
		return nil, err
	}
	m := &Mirror{conn: conn, options: options, own: newState(options.Source), budget: stepsPerTransaction, waiting: len(options.Sources) > 1}
	m.holding.all = options.Hold
	err := pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(pgx.Tx) error {
		err := conn.QueryRow(ctx, "SELECT NOT (rolsuper OR rolbypassrls) FROM pg_roles WHERE rolname = current_user").Scan(&m.holding.forcedSecurity)
		if err == nil {
			_, err = m.reload(ctx)
		}
		if err == nil {
			m.queue, err = loadQueue(ctx, conn, options.Link, options.Source)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("load the mirrored schema: %w", err)
	}
	m.leaves.Store(new(findLeaves(m.own.wanted, m.own.applied, m.own.selection)))
	return m, nil
}

// reload reads whichever of the link's states another mirror has changed, and reports whether its own was one.
func (m *Mirror) reload(ctx context.Context) (changed bool, err error) {
	heads, err := loadHeads(ctx, m.conn, m.options.Link)
	if err != nil {
		return false, err
	}
	early := slices.ContainsFunc(heads, func(s *state) bool { return s.phase == Created })
	known := append(slices.Clone(m.peers), m.own)
	m.peers = nil
	for _, s := range heads {
		if s.source != m.options.Source && (s.phase == Empty || !slices.Contains(m.options.Sources, s.source)) {
			continue
		}
		if at := slices.IndexFunc(known, func(k *state) bool { return k.source == s.source && k.revision == s.revision }); at >= 0 {
			s = known[at]
		} else if err := s.loadObjects(ctx, m.conn, m.options.Link); err != nil {
			return false, err
		}
		if s.source != m.options.Source {
			m.peers = append(m.peers, s)
		} else if s != m.own {
			m.own, changed = s, true
		}
	}
	if changed || m.own.early != early || m.own.holding != m.holding {
		m.own.early, m.own.holding = early, m.holding
		m.own.review()
	}
	sel := m.options.Selection
	if !slices.Equal(sel.Tables, m.own.selection.Tables) || !slices.Equal(sel.Exclude, m.own.selection.Exclude) {
		m.own.reselect(sel)
	}
	return changed, nil
}

// Phase is how far the first copy of the schema has come.
func (m *Mirror) Phase() Phase { return m.own.phase }

// Table finds a selected table that holds rows, by its OID on the source.
func (m *Mirror) Table(oid change.OID) (Leaf, bool) {
	leaf, ok := (*m.leaves.Load())[oid]
	return leaf, ok
}

// Leaves lists the selected tables that hold rows, by their present names on the target.
func (m *Mirror) Leaves() []Leaf { return sortedLeaves(*m.leaves.Load()) }

// Apply follows events in stream order, inside the transaction that is open on
// the mirror's connection.
func (m *Mirror) Apply(ctx context.Context, events []Event) (Effects, error) {
	r := m.newRun(ctx)
	for _, e := range events {
		r.stale[e.rewritten] = true
		r.effects.Doubt = r.effects.Doubt || e.doubt
	}
	queued := len(m.queue)
	m.queue = append(m.queue, events...)
	// This transaction may hold locks on rows that the lock's holder needs for its DDL, so it must not wait.
	locked, err := r.lock(len(m.options.Sources) <= 1)
	if err != nil {
		return Effects{}, err
	}
	if !locked {
		r.effects.Waiting = "another source shard's lane is changing the schema"
	} else if err := r.followQueue(); err != nil {
		return Effects{}, err
	}
	if queued > 0 || len(m.queue) > 0 {
		if err := saveQueue(ctx, m.conn, m.options.Link, m.options.Source, m.queue); err != nil {
			return Effects{}, err
		}
	}
	return r.conclude(locked)
}

// followQueue takes one command at a time, while the names in its description are the target's.
func (r *run) followQueue() error {
	var err error
	var renamed bool
	if r.m.waiting {
		err = r.solve()
	}
	for err == nil && r.effects.Waiting == "" && len(r.m.queue) > 0 {
		renamed = renamed || r.renames(r.m.queue[0])
		understood := r.absorbEvent(r.m.queue[0])
		r.effects.Doubt = r.effects.Doubt || !understood
		r.m.queue = r.m.queue[1:]
		err = r.solve()
	}
	// The stored text of whatever is not applied yet may now use an old name.
	r.effects.Doubt = r.effects.Doubt || renamed && (len(r.unsettled) > 0 || r.holding.all || !r.selection.all())
	return err
}

// Converge follows a whole catalog, in transactions of its own. The lane must
// not be ahead of the catalog's snapshot.
func (m *Mirror) Converge(ctx context.Context, catalog *Catalog) (Effects, error) {
	return m.converge(ctx, func(s *state) []change.OID {
		stale := disturbed(s.wanted, catalog.objects)
		s.absorbCatalog(catalog.objects)
		return stale
	})
}

// Rebase is Converge for a source whose OIDs may have changed their meaning, as
// after a fork, a restore or an upgrade. It matches objects by name. A table or
// column that the source lacks stays on the target, and NotFollowed names it.
func (m *Mirror) Rebase(ctx context.Context, catalog *Catalog) (Effects, error) {
	return m.converge(ctx, func(s *state) []change.OID { return s.rebase(catalog.objects) })
}

func (m *Mirror) converge(ctx context.Context, absorb func(*state) (stale []change.OID)) (Effects, error) {
	return m.rounds(ctx, func(r *run) error {
		r.alwaysReport = true
		for _, oid := range absorb(r.state) {
			r.stale[oid] = true
		}
		if len(m.queue) == 0 {
			return nil
		}
		m.queue = nil
		return saveQueue(ctx, m.conn, m.options.Link, m.options.Source, nil)
	})
}

// Settle applies the DDL that had to wait for rows, and refreshes the
// materialized views that need it. Call it when no table is stale.
func (m *Mirror) Settle(ctx context.Context) error {
	_, err := m.rounds(ctx, func(r *run) error {
		r.settling = true
		return nil
	})
	return err
}

// rounds calls prepare, and then solves in as many transactions as that takes.
func (m *Mirror) rounds(ctx context.Context, prepare func(*run) error) (Effects, error) {
	var total Effects
	for {
		var last *run
		effects, err := m.transact(ctx, func(r *run) error {
			last = r
			if err := prepare(r); err != nil {
				return err
			}
			return r.solve()
		})
		if err != nil {
			return Effects{}, err
		}
		if total.merge(effects); !last.more {
			return total, nil
		}
		prepare = func(r *run) error {
			r.manner = last.manner
			return nil
		}
	}
}

// transact runs work in a transaction of the mirror's own, and stores the outcome with it.
func (m *Mirror) transact(ctx context.Context, work func(*run) error) (effects Effects, err error) {
	err = pgx.BeginFunc(ctx, m.conn, func(pgx.Tx) error {
		r := m.newRun(ctx)
		r.ownTransaction = true
		if _, err := r.lock(true); err != nil {
			return err
		}
		if err := work(r); err != nil {
			return err
		}
		if effects, err = r.conclude(true); err != nil {
			return err
		}
		if m.BeforeCommit != nil && (r.alwaysReport || len(effects.Stale) > 0) {
			return m.BeforeCommit(ctx, effects)
		}
		return nil
	})
	return effects, err
}

// lock takes the link's lock until the transaction ends, and brings the states in memory up to date.
func (r *run) lock(wait bool) (locked bool, err error) {
	sql := fmt.Sprintf("SELECT pg_try_advisory_xact_lock(%d, hashtext($1))", pg.LockLinks)
	if wait {
		sql = fmt.Sprintf("SELECT true FROM pg_advisory_xact_lock(%d, hashtext($1))", pg.LockLinks)
	}
	if r.ownTransaction && r.m.options.Head != "" {
		err = r.conn.Exec(r.ctx, r.m.options.Head).Close()
	}
	if err == nil {
		err = r.m.conn.QueryRow(r.ctx, sql, r.m.options.Link).Scan(&locked)
	}
	if err == nil && locked {
		r.effects.Changed, err = r.m.reload(r.ctx)
		r.state = r.m.own
	}
	if err != nil {
		return false, fmt.Errorf("lock the mirrored schema: %w", err)
	}
	return locked, nil
}

// conclude stores what the run changed, and works out its effects.
func (r *run) conclude(locked bool) (Effects, error) {
	if r.fatal != nil {
		return Effects{}, r.fatal
	}
	if locked {
		r.m.waiting = r.effects.Waiting != ""
		if r.effects.Changed || len(r.unsaved) > 0 {
			r.publishLeaves()
		}
		for _, s := range append([]*state{r.state}, r.m.peers...) {
			if len(s.unsaved) > 0 || s == r.state && r.headChanged {
				if err := s.save(r.ctx, r.m.conn, r.m.options.Link); err != nil {
					return Effects{}, err
				}
			}
		}
	}
	for _, oid := range slices.Sorted(maps.Keys(r.stale)) {
		if _, ok := r.m.Table(oid); ok && !r.firstCopy {
			r.effects.Stale = append(r.effects.Stale, oid)
		}
	}
	for k := range r.unsettled {
		p, refused := r.problems[k]
		r.effects.Unsettled = r.effects.Unsettled || p.needsRows || !refused && r.wanted.get(k).is(kindMatview, kindCheck)
	}
	return r.effects, nil
}

// publishLeaves makes the present tables visible. One that is new, or in another partition tree, is stale.
func (r *run) publishLeaves() {
	leaves := findLeaves(r.wanted, r.applied, r.selection)
	before := *r.m.leaves.Swap(&leaves)
	for oid, leaf := range leaves {
		if before[oid].RootOID != leaf.RootOID {
			r.stale[oid] = true
		}
	}
	r.effects.Changed = r.effects.Changed || !maps.Equal(before, leaves)
}

// Release enables the triggers and creates the foreign keys that a link held
// back. One that the target refuses is logged, and stays in NotFollowed.
func Release(ctx context.Context, conn *pgx.Conn, link string) error {
	return pg.IfInstalled(ctx, conn, mirrorComponent, func() error { return release(ctx, conn, link) })
}

func release(ctx context.Context, conn *pgx.Conn, link string) error {
	_, err := conn.Exec(ctx, "UPDATE waybill.mirror SET released = true, revision = revision + 1 WHERE link = $1 AND NOT released", link)
	var heads []*state
	if err == nil {
		heads, err = loadHeads(ctx, conn, link)
	}
	if err != nil {
		return fmt.Errorf("restore held triggers and foreign keys: %w", err)
	}
	var sources []string
	for _, s := range heads {
		sources = append(sources, s.source)
	}
	for _, s := range heads {
		m, err := OpenMirror(ctx, conn, MirrorOptions{Link: link, Source: s.source, Sources: sources, Selection: s.selection})
		if err != nil {
			return err
		}
		if s.phase != Complete {
			slog.Warn("the first copy had not ended, so the target lacks indexes, foreign keys and triggers")
		} else if err := m.Settle(ctx); err != nil {
			return err
		}
	}
	return nil
}
