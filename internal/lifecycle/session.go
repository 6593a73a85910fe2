package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/blob"
	"waybill/internal/job"
	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// session is one command's work on one group.
type session struct {
	Spec
	now      time.Time
	readOnly bool // it takes no lock and writes nothing
	adopting bool // plain tables are no error
	admitted bool // every stage is the group's own, and has followed any handover
	stages   []*stage
	units    map[pg.Name]time.Duration // of epoch columns, once known
	renames  map[pg.Name]pg.Name       // the present names of tables, by their former ones

	histories map[pg.Name]partition.History
	began     int64 // an id from the start of the session

	pass    int64
	orphans map[int64]map[string]int64 // the pass's counts, by part and subject
	holds   []hold
	kept    []hold // have ended, with their rows from the archive left in place
	report  *Report
	warned  []string
}

// stage is a Stage that is connected.
type stage struct {
	Stage
	index    int
	shards   []*shard
	store    blob.Store
	shardMap *site.Map

	writer       site.Writer
	askAgain     time.Time // for the writer
	settledTurns int64
	turned       bool // another database has had its rows since this one last aged them
	drained      bool // and is known to have left none in two places
}

// shard is one database of a stage.
type shard struct {
	pg.Endpoint
	index     int
	installed bool       // it has the lifecycle's tables
	current   bool       // and they are up to date, which a session that only reads cannot see to
	work      *pgx.Conn  // runs the transactions, and has the owner's lock
	control   *pgx.Conn  // is never in a transaction
	lease     *job.Lease // nil in a session that only reads

	stopWatch func() // nil unless the server watches over the session's locks

	tables map[pg.Name]*partition.Table // those that exist
}

func newSession(spec Spec, readOnly bool) *session {
	s := &session{
		Spec: spec, now: time.Now(), readOnly: readOnly,
		units: map[pg.Name]time.Duration{}, renames: map[pg.Name]pg.Name{}, orphans: map[int64]map[string]int64{},
		histories: map[pg.Name]partition.History{},
	}
	for i, st := range spec.Stages {
		s.stages = append(s.stages, &stage{Stage: st, index: i, shardMap: &site.Map{}})
	}
	return s
}

func (s *session) home() *shard { return s.stages[0].shards[0] }

// next is nil for the last stage.
func (s *session) next(st *stage) *stage {
	if st.index+1 == len(s.stages) {
		return nil
	}
	return s.stages[st.index+1]
}

// lastSite is the last stage in PostgreSQL.
func (s *session) lastSite() *stage {
	last := s.stages[len(s.stages)-1]
	if last.Cold() {
		return s.stages[last.index-1]
	}
	return last
}

func (s *session) close(ctx context.Context) {
	if s.admitted && !s.readOnly {
		s.bequeath(ctx)
	}
	for _, st := range slices.Backward(s.stages) {
		for _, sh := range slices.Backward(st.shards) {
			if sh.lease != nil {
				sh.lease.Release(job.Stopped, "")
			}
			pg.Close(sh.control)
			pg.Close(sh.work)
			sh.unwatch()
		}
		st.shards = nil
	}
	s.admitted = false
}

func (s *session) connect(ctx context.Context, st *stage) (err error) {
	if st.Cold() {
		st.store, err = s.openStore(ctx, st.Store)
		return err
	}
	if err := s.findWriter(ctx, st); err != nil {
		return err
	}
	for i, endpoint := range st.Site.Shards {
		sh := &shard{Endpoint: endpoint, index: i}
		st.shards = append(st.shards, sh)
		if err := s.connectShard(ctx, st, sh); err != nil {
			return err
		}
	}
	if err := st.loadMap(ctx); err != nil {
		return err
	}
	return s.readTables(ctx, st)
}

// connectHome is for a session that needs only the group's own tables.
func (s *session) connectHome(ctx context.Context) error {
	first := s.stages[0]
	if err := s.findWriter(ctx, first); err != nil {
		return err
	}
	first.shards = []*shard{{Endpoint: first.Site.Home()}}
	return s.connectShard(ctx, first, s.home())
}

// openStore returns a store whose files the session can change only while it owns the group.
func (s *session) openStore(ctx context.Context, location string) (blob.Store, error) {
	store, err := blob.Open(ctx, location)
	if err != nil || s.readOnly {
		return store, err
	}
	return blob.Guarded(store, func() error { return s.home().lease.Check(ctx) }), nil
}

// A commit that a later deletion relies on must be durable, and a killed run's
// statements must end and free its lock. A wait on one of a run's connections
// for an application that waits for another is a deadlock that no server sees,
// so every wait has a limit.
const sessionSettings = `SET client_connection_check_interval = '1s'; SET lock_timeout = '30s';
	SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'`

func dial(ctx context.Context, endpoint pg.Endpoint) (*pgx.Conn, error) {
	// Few statements repeat, and tables change under them.
	conn, err := endpoint.ConnectWith(ctx, func(d pg.Driver) { d.DefaultQueryExecMode = pgx.QueryExecModeDescribeExec })
	if err == nil {
		_, err = conn.Exec(ctx, sessionSettings)
	}
	return conn, err
}

// watchLocks comes before a transaction that lasts for as long as rows take to travel.
func (sh *shard) watchLocks(ctx context.Context) {
	if sh.stopWatch == nil {
		sh.stopWatch = sh.WatchLocks(ctx)
	}
}

func (sh *shard) unwatch() {
	if sh.stopWatch != nil {
		sh.stopWatch()
		sh.stopWatch = nil
	}
}

func (s *session) connectShard(ctx context.Context, st *stage, sh *shard) (err error) {
	if sh.control, err = dial(ctx, sh.Endpoint); err != nil {
		return err
	}
	version, err := pg.Version(ctx, sh.control, component)
	sh.installed, sh.current = version > 0, version == len(component.Steps)
	if err != nil || s.readOnly {
		return err
	}
	if !sh.installed {
		if err := pg.RefuseWidePublications(ctx, sh.control, st.Site.Ignore); err != nil {
			return fmt.Errorf("shard %s: %w", sh.Name, err)
		}
	}
	return s.own(ctx, sh)
}

func (s *session) own(ctx context.Context, sh *shard) (err error) {
	if sh.work, err = dial(ctx, sh.Endpoint); err != nil {
		return err
	}
	if err := pg.Migrate(ctx, sh.work, component); err != nil {
		return err
	}
	if err := s.acquire(ctx, sh); err != nil {
		return err
	}
	sh.installed, sh.current = true, true
	if sh == s.home() {
		err := sh.control.QueryRow(ctx, `INSERT INTO waybill.lifecycle_groups AS g (name, longest_cold_segment) VALUES ($1, $2)
			ON CONFLICT (name) DO UPDATE SET longest_cold_segment = greatest(g.longest_cold_segment, $2) RETURNING pass`,
			s.Name, s.coldSegmentSeconds()).Scan(&s.pass)
		if err != nil {
			return err
		}
	}
	if err := s.resumeCounts(ctx, sh); err != nil {
		return err
	}
	return s.claim(ctx, sh)
}

// ErrBusy reports that another process is at work on the group.
var ErrBusy = errors.New("another run of the group is under way")

const ownerPatience = time.Minute

func groupJob(name string) job.Job { return job.Job{Name: "group " + name} }

// acquire takes the group's lease on a shard, and puts both of its sessions under it.
// So a run starts only when every transaction of a killed or frozen one has ended.
func (s *session) acquire(ctx context.Context, sh *shard) (err error) {
	claim, began := job.Claim{Job: groupJob(s.Name), Shard: sh.Endpoint}, time.Now()
	sh.lease, err = claim.Await(ctx, sh.work, func(first bool) error {
		var holder uint32
		err := sh.work.QueryRow(ctx, "SELECT coalesce(min(pid), 0) "+pg.LockJobOwner.HoldersSQL(claim.Key())).Scan(&holder)
		switch twin := s.shardWith(holder); {
		case err != nil:
			return err
		case twin != nil && twin != sh:
			return &pg.UserError{What: fmt.Sprintf("shards %s and %s are one database", twin.Name, sh.Name), Next: "give each stage its own"}
		case time.Since(began) > ownerPatience:
			return &pg.UserError{What: "cannot start", Next: "let it finish; to see it, run " + s.Command("status"), Err: ErrBusy}
		case first:
			slog.Info("waiting for another run to finish", "group", s.Name)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return sh.lease.Enlist(ctx, sh.control)
}

func (s *session) shardWith(pid uint32) *shard {
	for _, st := range s.stages {
		for _, sh := range st.shards {
			if sh.work.PgConn().PID() == pid {
				return sh
			}
		}
	}
	return nil
}

func (s *session) readTables(ctx context.Context, st *stage) error {
	for _, sh := range st.shards {
		sh.tables = map[pg.Name]*partition.Table{}
		for _, name := range s.Tables {
			if err := s.readTable(ctx, sh, name); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *session) readTable(ctx context.Context, sh *shard, name pg.Name) error {
	reading := partition.Reading{Zone: s.zone(), Unit: s.Epoch}
	if reading.Unit == 0 {
		reading.Unit = s.units[name]
	}
	table, err := partition.Read(ctx, sh.control, name, reading)
	switch {
	case errors.Is(err, partition.ErrPlain) && !s.adopting:
		return s.refusePlain(ctx, sh, name)
	case err != nil && !errors.Is(err, partition.ErrPlain):
		return fmt.Errorf("%s: %w", sh.Name, err)
	case table == nil:
		delete(sh.tables, name)
		return nil
	case table.UnitKnown:
		s.units[name] = table.Axis.Unit
	}
	sh.tables[name] = table
	return nil
}

// holder is the first shard of a stage that has a table, or nil.
func (st *stage) holder(name pg.Name) *shard {
	for _, sh := range st.shards {
		if sh.tables[name] != nil {
			return sh
		}
	}
	return nil
}

// rollback ends a transaction even when its context is done. If that fails the
// connection is closed, which ends it too.
func rollback(ctx context.Context, tx pgx.Tx) {
	ctx, cancel := afterwards(ctx)
	defer cancel()
	_ = tx.Rollback(ctx)
}

// afterwards is a context for tidying up, which outlasts a cancellation briefly.
func afterwards(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
}
