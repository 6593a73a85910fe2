package schema

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// MirrorOptions says whose schema a Mirror follows.
type MirrorOptions struct {
	Link, Source string
	Sources      []string // all of the link's source shards, home first
	Selection    Selection

	// Hold is for a role without replica mode. It keeps the target's triggers
	// and rules disabled, and its foreign keys uncreated, until Release.
	Hold bool

	// Adopts lets Create find rows in the target's tables.
	Adopts bool

	// Head, if set, is SQL that starts each transaction of the Mirror's own,
	// such as the origin's marker and a check of ownership.
	Head string
}

// Effects is what a change of schema asks of its lane.
type Effects struct {
	Changed bool         // the target's tables may differ from their cached descriptions
	Stale   []change.OID // source leaves whose rows must be reconciled by digest

	// Converted lists the tables whose values may have another meaning, after DDL that no event told of. Only BeforeCommit hears of them.
	Converted []change.OID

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

// Loss is values that DDL is about to destroy.
type Loss = plan.Loss

// Mirror keeps one target shard's schema equal to one source shard's. After an
// error, or a rollback of a transaction that it worked in, open a new one.
// Table, Leaves, RuledColumns and Owes may be called from any goroutine.
type Mirror struct {
	// BeforeCommit, if set, runs last in each transaction of Converge and Rebase,
	// and in any other of the Mirror's own that makes a table stale.
	BeforeCommit func(context.Context, Effects) error

	// BeforeLoss, if set, runs in the open transaction before DDL that converts or
	// removes a table's values. It may hear of one loss several times.
	BeforeLoss func(context.Context, Loss) error

	conn    *pgx.Conn
	options MirrorOptions
	holding plan.Holding
	own     *plan.State
	peers   []*plan.State // the link's other source shards
	queue   []Event
	budget  int  // statements in each transaction of its own
	waiting bool // some DDL may be waiting for the peers
	leaves  atomic.Pointer[map[change.OID]Leaf]
	ruled   atomic.Pointer[map[change.OID][]plan.Column]
	owes    atomic.Bool
}

// OpenMirror loads a mirror's state, from a database that has MirrorComponent. The Mirror
// goes on using conn, which must have no transaction open.
func OpenMirror(ctx context.Context, conn *pgx.Conn, options MirrorOptions) (*Mirror, error) {
	m := &Mirror{conn: conn, options: options, own: plan.NewState(options.Source), budget: stepsPerTransaction, waiting: len(options.Sources) > 1}
	m.holding.All = options.Hold
	err := pg.Transact(ctx, conn, []pg.Step{pg.Do(ctx, "BEGIN ISOLATION LEVEL REPEATABLE READ"), func(q pg.Querier) error {
		return q.QueryRow(ctx, "SELECT NOT (rolsuper OR rolbypassrls) FROM pg_roles WHERE rolname = current_user").Scan(&m.holding.ForcedSecurity)
	}, func(q pg.Querier) error {
		_, err := m.reload(ctx, q)
		return err
	}, func(q pg.Querier) (err error) {
		m.queue, err = loadQueue(ctx, q, options.Link, options.Source)
		return err
	}}, nil)
	if err != nil {
		return nil, fmt.Errorf("load the mirrored schema: %w", err)
	}
	m.leaves.Store(new(m.own.Leaves()))
	m.ruled.Store(new(m.own.RuledColumns(*m.leaves.Load())))
	m.owes.Store(m.own.Owes())
	return m, nil
}

// reload reads whichever of the link's states another mirror has changed, and reports whether its own was one.
func (m *Mirror) reload(ctx context.Context, q pg.Querier) (changed bool, err error) {
	heads, err := loadHeads(ctx, q, m.options.Link)
	if err != nil {
		return false, err
	}
	early := slices.ContainsFunc(heads, func(s *plan.State) bool { return s.Phase == Created })
	known := append(slices.Clone(m.peers), m.own)
	m.peers = nil
	for _, s := range heads {
		if s.Source != m.options.Source && (s.Phase == Empty || !slices.Contains(m.options.Sources, s.Source)) {
			continue
		}
		if at := slices.IndexFunc(known, func(k *plan.State) bool { return k.Source == s.Source && k.Revision == s.Revision }); at >= 0 {
			s = known[at]
		} else if err := loadObjects(ctx, q, m.options.Link, s); err != nil {
			return false, err
		}
		if s.Source != m.options.Source {
			m.peers = append(m.peers, s)
		} else if s != m.own {
			m.own, changed = s, true
		}
	}
	m.own.Resume(m.options.Selection, m.holding, early, changed)
	return changed, nil
}

// Phase is how far the first copy of the schema has come.
func (m *Mirror) Phase() Phase { return m.own.Phase }

// Table finds a selected table that holds rows, by its OID on the source.
func (m *Mirror) Table(oid change.OID) (Leaf, bool) {
	leaf, ok := (*m.leaves.Load())[oid]
	return leaf, ok
}

// Leaves lists the selected tables that hold rows, by their present names on the target.
func (m *Mirror) Leaves() []Leaf { return plan.SortedLeaves(*m.leaves.Load()) }

// CountLeaves is the length of Leaves.
func (m *Mirror) CountLeaves() int { return len(*m.leaves.Load()) }

// RuledColumns lists the source's columns as the mirror last heard of them. It is nil unless the table has a rule.
func (m *Mirror) RuledColumns(table change.OID) []plan.Column { return (*m.ruled.Load())[table] }

// Owes reports that something was refused or is newly selected, so that a Converge may get further than the last.
func (m *Mirror) Owes() bool { return m.owes.Load() }

// Apply follows events in stream order, inside the transaction that is open on
// the mirror's connection.
func (m *Mirror) Apply(ctx context.Context, events []Event) (Effects, error) {
	r := m.newRun(ctx)
	for _, e := range events {
		r.stale[e.Rewritten] = true
		r.effects.Doubt = r.effects.Doubt || e.Doubt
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
		for i, e := range m.queue {
			m.queue[i] = m.own.Conceal(e)
		}
		if err := saveQueue(ctx, m.conn, m.options.Link, m.options.Source, m.queue); err != nil {
			return Effects{}, err
		}
	}
	saves, err := r.conclude(locked)
	if err == nil {
		err = pg.Together(ctx, m.conn, saves...)
	}
	return r.effects, err
}

// Converge follows a whole catalog, in transactions of its own. The lane must
// not be ahead of the catalog's snapshot.
func (m *Mirror) Converge(ctx context.Context, catalog *Catalog) (Effects, error) {
	return m.converge(ctx, catalog, func(s *plan.State) []change.OID {
		stale := s.Disturbed(catalog.objects)
		s.AbsorbCatalog(catalog.objects)
		return stale
	})
}

// Rebase is Converge for a source whose OIDs may have changed their meaning, as
// after a fork, a restore or an upgrade. It matches objects by name. A table or
// column that the source lacks stays on the target, and NotFollowed names it.
func (m *Mirror) Rebase(ctx context.Context, catalog *Catalog) (Effects, error) {
	return m.converge(ctx, catalog, func(s *plan.State) []change.OID { return s.Rebase(catalog.objects) })
}

// Withdraw is Converge for a mirror that waits in vain, with DDL that its source has since taken back. A lane that is behind the catalog must then recover.
func (m *Mirror) Withdraw(ctx context.Context, catalog *Catalog) (Effects, error) {
	return m.converge(ctx, catalog, func(s *plan.State) []change.OID { return s.Withdraw(catalog.objects) })
}

// WouldWait reports whether the mirror would still wait for other source shards after a Withdraw.
func (m *Mirror) WouldWait(catalog *Catalog) bool {
	return plan.WouldWait(m.own, catalog.objects, plan.Options{Major: pg.Major(m.conn.PgConn()), Peers: m.peers})
}

// Waits reports that the last change left DDL which other source shards have yet to send.
func (m *Mirror) Waits() bool { return m.waiting }

// HasUnsharedDrops reports a column that the source has dropped, and that no other source shard has had.
func (m *Mirror) HasUnsharedDrops() bool { return m.own.HasUnsharedDrops(m.peers) }

// Knows reports that the mirror has taken in every change that a catalog shows.
func (m *Mirror) Knows(catalog *Catalog) bool { return m.own.Knows(catalog.objects) }

func (m *Mirror) converge(ctx context.Context, catalog *Catalog, absorb func(*plan.State) (stale []change.OID)) (Effects, error) {
	return m.rounds(ctx, func(r *run) error {
		r.alwaysReport, r.effects.Converted = true, m.own.Disturbed(catalog.objects)
		for _, oid := range absorb(m.own) {
			r.stale[oid] = true
		}
		if len(m.queue) == 0 {
			return nil
		}
		m.queue = nil
		return saveQueue(ctx, m.conn, m.options.Link, m.options.Source, nil)
	})
}

// Plan is what Converge would do about a catalog, if the target refused nothing. It changes nothing.
func (m *Mirror) Plan(catalog *Catalog) plan.Plan {
	return plan.Preview(m.own, catalog.objects, plan.Options{Major: pg.Major(m.conn.PgConn()), Peers: m.peers, Settling: true})
}

// WouldDrop names the tables, views, functions and the like that Converge
// would drop from the target, or Rebase if rebased is set.
func (m *Mirror) WouldDrop(catalog *Catalog, rebased bool) []string {
	return plan.WouldDrop(m.own, catalog.objects, rebased)
}

// Settle applies the DDL that had to wait for rows, and refreshes the
// materialized views that need it. Call it when no table is stale.
func (m *Mirror) Settle(ctx context.Context) error {
	if len(m.options.Sources) <= 1 && !m.own.Owes() {
		return nil
	}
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
		total.merge(effects)
		if !last.more {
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
	r := m.newRun(ctx)
	r.ownTransaction, r.preparable = true, false
	err = pg.Transact(ctx, m.conn, r.opening(), func() ([]pg.Step, error) {
		if err := work(r); err != nil {
			return nil, err
		}
		saves, err := r.conclude(true)
		if err != nil || m.BeforeCommit == nil || !r.alwaysReport && len(r.effects.Stale) == 0 {
			return saves, err
		}
		return saves, m.BeforeCommit(ctx, r.effects)
	})
	return r.effects, err
}

// Release enables the triggers and creates the foreign keys that a link held
// back. One that the target refuses is logged, and stays in NotFollowed.
func Release(ctx context.Context, conn *pgx.Conn, link string) error {
	return pg.IfInstalled(ctx, conn, MirrorComponent, func() error { return release(ctx, conn, link) })
}

func release(ctx context.Context, conn *pgx.Conn, link string) error {
	var owes bool // loading a large mirror takes long, and a switchover's clients are waiting
	err := conn.QueryRow(ctx, `WITH released AS (
			UPDATE waybill.mirror SET released = true, revision = revision + 1 WHERE link = $1 AND NOT released)
		SELECT EXISTS (SELECT FROM waybill.mirror_object WHERE link = $1 AND applied IS DISTINCT FROM '')`, link).Scan(&owes)
	var heads []*plan.State
	if err == nil && owes {
		heads, err = loadHeads(ctx, conn, link)
	}
	if err != nil {
		return fmt.Errorf("restore held triggers and foreign keys: %w", err)
	}
	var sources []string
	for _, s := range heads {
		sources = append(sources, s.Source)
	}
	for _, s := range heads {
		if s.Phase == Empty {
			continue // it has held nothing back
		}
		if err := pg.Migrate(ctx, conn, MirrorComponent); err != nil {
			return err
		}
		m, err := OpenMirror(ctx, conn, MirrorOptions{Link: link, Source: s.Source, Sources: sources, Selection: s.Selection})
		if err != nil {
			return err
		}
		if s.Phase != Complete {
			slog.Warn("the first copy had not ended, so the target lacks indexes, foreign keys and triggers")
		} else if err := m.Settle(ctx); err != nil {
			return err
		}
	}
	return nil
}
