package timers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/blob"
	"waybill/internal/job"
	"waybill/internal/ledger"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// commitEvery bounds the acknowledgements that a kill can lose.
const commitEvery = 100 * time.Millisecond

// errReload ends a session so that the next starts from what is stored.
var errReload = errors.New("reloading the topic")

// Run sets a topic up and delivers its messages until ctx ends. It reconnects,
// and stands by while another node owns the topic. It returns early only if the
// spec is invalid, or after a panic.
func Run(ctx context.Context, spec Spec) error {
	if err := spec.Validate(); err != nil {
		return err
	}
	for spec = spec.withDefaults(); ; {
		spec = spec.AtWriter(ctx)
		if err := runAtSite(ctx, spec); !errors.Is(err, errMoved) {
			return err
		}
		slog.Info("a handover has moved the topic to another site", "topic", spec.Name, "from", spec.Site.Name)
	}
}

func runAtSite(ctx context.Context, spec Spec) error {
	group, ctx := task.WithContext(ctx)
	for _, shard := range spec.Site.Shards {
		group.Go(func() error { return budget(spec, shard).Run(ctx) })
		group.Go(func() error { return strayBudget(spec, shard).Run(ctx) })
	}
	group.Go(func() error {
		return job.Run(ctx, job.Promptly, func(ctx context.Context) error { return serve(ctx, spec) }, func(f job.Failure) error {
			if spec.hasMoved(ctx) {
				return errMoved
			}
			if f.New && !errors.Is(f.Err, errReload) {
				slog.Warn("topic interrupted; trying again", "topic", spec.Name, "cause", f.Err)
			}
			return task.OnlyPanic(f.Err)
		})
	})
	group.Go(func() error {
		return every(ctx, lookEvery, func() error {
			if spec.hasMoved(ctx) {
				return errMoved
			}
			return nil
		})
	})
	return group.Wait()
}

// serve sets the topic up, waits for it to be free, and then owns it.
func serve(ctx context.Context, spec Spec) error {
	var home outbox
	err := spec.Site.Home().Briefly(ctx, func(conn *pgx.Conn) (err error) {
		home, err = install(ctx, conn, spec, spec.Site.Home(), nil)
		return err
	})
	if err != nil {
		return err
	}
	return own(ctx, spec, home, "")
}

// job names the topic to package job. o must be the home.
func (o outbox) job(name string) job.Job {
	return job.Job{Name: "topic " + name, Table: "waybill.topic_state", Where: fmt.Sprint("topic = ", o.number)}
}

// Other shards' outboxes are emptied on the strength of the owner's commits.
const durableSQL = "SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'"

// own waits for a topic to be free, and runs it until ctx ends or the lease does.
func own(ctx context.Context, spec Spec, home outbox, errand action) error {
	ctx, lost := context.WithCancelCause(ctx)
	defer lost(nil)
	conn, err := spec.Site.Home().Connect(ctx)
	if err != nil {
		return err
	}
	defer pg.Close(conn)
	if _, err := conn.Exec(ctx, durableSQL); err != nil {
		return err
	}
	claim := job.Claim{Job: home.job(spec.Name), Shard: spec.Site.Home(), Owner: spec.Node, Lost: lost}
	lease, err := claim.Await(ctx, conn, func(first bool) error {
		if first && errand == "" {
			slog.Info("standing by while another node has the topic", "topic", spec.Name)
		}
		return nil
	})
	if err != nil {
		return err
	}
	defer lease.Release(job.Stopped, "")
	if errand == "" {
		slog.Info("delivering", "topic", spec.Name)
	}
	s := &session{spec: spec, errand: errand, home: home, lease: lease}
	s.stored = &catalogStore{topic: home.number, lease: lease, conn: conn}
	return s.run(ctx)
}

// session is one period of owning a topic. Nothing in it outlives the lease.
type session struct {
	spec    Spec
	errand  action // set if a command stands in for a node; then nothing is delivered
	home    outbox
	lease   *job.Lease
	stored  *catalogStore
	catalog *catalog
	clock   clock
	pool    *pg.Pool // for objects in the home database
	place   place
	store   blob.Store
	shelf   *ledger.Shelf

	journal    *journal
	intakes    []*intake
	cancels    *cancels
	deliverers []*deliverer

	// moving keeps compaction from moving a message between a tracker's yielding it and its loan.
	moving sync.RWMutex
	// collecting keeps an older roll from overwriting a newer one.
	collecting sync.Mutex
}

func (s *session) run(ctx context.Context) (err error) {
	// A subscription that writes a snapshot keeps one connection, and meanwhile reads with another.
	s.pool, err = s.spec.Site.Home().Pool(int32(3+2*len(s.spec.Subscriptions)), func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, lazyCommitSQL+"; "+byIndexSQL)
		return err
	})
	if err != nil {
		return err
	}
	defer s.pool.Close()
	if s.cancels, err = openCancels(s.spec, s.requireLineage); err != nil {
		return err
	}
	defer s.cancels.close()
	err = s.stored.use(func(ctx context.Context, conn *pgx.Conn) (err error) {
		if s.catalog, err = loadCatalog(ctx, conn, s.stored.topic); err != nil {
			return err
		}
		return s.catalog.loadCauses(ctx, conn, s.stored.topic)
	})
	if err = cmp.Or(err, s.readClock()); err != nil {
		return err
	}

	group, running := task.WithContext(ctx)
	group.Go(func() error { return every(running, commitEvery, s.checkIn) })
	group.Go(func() error {
		err := s.restore(running)
		if err == nil {
			s.start(running, group)
		} else if running.Err() == nil {
			s.catalog.with(func() { s.catalog.setProblem("starting", err) })
		}
		return err
	})
	err = group.Wait()
	for _, sub := range s.catalog.subscriptions {
		sub.restUntil = time.Time{}
	}
	if last := s.commit(); last != nil && !errors.Is(err, last) {
		slog.Warn("some acknowledgements were not stored, so their messages will be delivered again", "topic", s.spec.Name, "cause", last)
	}
	return err
}

func (s *session) start(ctx context.Context, group *task.Group) {
	deliver := s.errand == ""
	for i, shard := range s.spec.Site.Shards {
		s.intakes = append(s.intakes, newIntake(s, shard, i == 0))
	}
	services := []func(context.Context) error{s.journal.run, s.answerRequests}
	for _, in := range s.intakes {
		services = append(services, in.run)
	}
	for _, d := range s.deliverers {
		if services = append(services, d.keepSealing, d.keepTidying); deliver {
			services = append(services, d.run)
		}
	}
	if deliver {
		services = append(services, s.keepCollecting, compactor{s}.run, s.keepScrubbing)
	}
	for _, service := range services {
		group.Go(func() error { return service(ctx) })
	}
}

func (s *session) commit() error { return s.stored.commit(s.catalog) }

// checkIn stores what has changed, and keeps the clock in step.
func (s *session) checkIn() error { return cmp.Or(s.commit(), s.readClock()) }

// readClock fails once the session that has the owner's lock is gone, or a handover has closed this side.
func (s *session) readClock() error {
	var standby, fenced bool
	err := s.stored.use(func(ctx context.Context, conn *pgx.Conn) error {
		var now time.Time
		asked := time.Now()
		if err := conn.QueryRow(ctx, "SELECT clock_timestamp(), "+writesSQL, s.stored.topic).Scan(&now, &standby, &fenced); err != nil {
			return err
		}
		s.clock.observe(asked, now, time.Now())
		return nil
	})
	if err != nil {
		return err
	}
	return refuseUnlessWriter(standby, fenced) // outside use, so that the last acknowledgements can still be stored
}

// report shows in status and the log why a part is not working, until it is called with nil.
func (s *session) report(ctx context.Context, part string, err error) {
	if ctx.Err() != nil {
		return
	}
	var news bool
	if s.catalog.with(func() { news = s.catalog.setProblem(part, err) }); news && err != nil {
		slog.Warn(part+" is held up; trying again", "topic", s.spec.Name, "cause", err)
	}
}

// persist calls step until it succeeds or ctx ends.
func (s *session) persist(ctx context.Context, part string, step func() error) error {
	return job.Run(ctx, job.Promptly, func(context.Context) error {
		err := step()
		s.report(ctx, part, err)
		return err
	}, func(f job.Failure) error { return task.OnlyPanic(f.Err) })
}

// isDamage reports a failed read for which one ledger is to blame, and not the whole store.
func isDamage(err error) bool {
	return errors.Is(err, ledger.ErrDamaged) || errors.Is(err, blob.ErrArchived) ||
		errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EIO) || pg.Code(err) == dataCorrupted
}

const dataCorrupted = "XX001"

// noteDamage records a failed read of a ledger if the ledger is to blame, and reports whether it is.
func (s *session) noteDamage(id ledger.ID, err error) bool {
	if !isDamage(err) {
		return false
	}
	var news bool
	if s.catalog.with(func() { news = s.catalog.setDamage(id, storable(err.Error())) }); news {
		slog.Error("a ledger is damaged; its messages wait until it is restored", "topic", s.spec.Name, "cause", err)
	}
	return true
}

// every calls step after each pause, until it fails or ctx ends.
func every(ctx context.Context, pause time.Duration, step func() error) error {
	for {
		if err := pg.Sleep(ctx, pause); err != nil {
			return err
		}
		if err := step(); err != nil {
			return err
		}
	}
}

// whenever calls step after each signal, until it fails or ctx ends.
func whenever(ctx context.Context, wanted <-chan struct{}, step func() error) error {
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-wanted:
		}
		if err := step(); err != nil {
			return err
		}
	}
}
