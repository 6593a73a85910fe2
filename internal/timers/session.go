package timers

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"sync"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"waybill/internal/blob"
	"waybill/internal/ledger"
	"waybill/internal/pg"
)

const (
	// commitEvery bounds the acknowledgements that a kill can lose.
	commitEvery  = 100 * time.Millisecond
	standbyEvery = 250 * time.Millisecond
)

// errReload ends a session so that the next starts from what is stored.
var errReload = errors.New("reloading the topic")

// Run sets a topic up and delivers its messages until ctx ends. It reconnects,
// and stands by while another node owns the topic. It returns early only if the
// spec is invalid.
func Run(ctx context.Context, spec Spec) error {
	if err := spec.Validate(); err != nil {
		return err
	}
	spec = spec.withDefaults()
	var guards sync.WaitGroup
	defer guards.Wait()
	for _, shard := range spec.Site.Shards {
		guards.Go(func() { guardWAL(ctx, spec, shard) })
	}
	for attempt := 0; ; attempt++ {
		began := time.Now()
		err := spec.Site.Home().With(ctx, func(conn *pgx.Conn) error { return serve(ctx, conn, spec) })
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if time.Since(began) > time.Minute || errors.Is(err, errReload) {
			attempt = 0
		}
		if !errors.Is(err, errReload) {
			slog.Warn("topic interrupted; trying again", "topic", spec.Name, "cause", err)
		}
		if err := pg.Sleep(ctx, retryPause(attempt)); err != nil {
			return err
		}
	}
}

func retryPause(attempt int) time.Duration {
	return pg.Backoff(attempt, 100*time.Millisecond, 5*time.Second)
}

// serve sets the topic up, waits for it to be free, and then owns it.
func serve(ctx context.Context, conn *pgx.Conn, spec Spec) error {
	home, err := install(ctx, conn, spec, spec.Site.Home(), nil)
	if err != nil {
		return err
	}
	l, err := awaitLease(ctx, conn, spec, home, func() { slog.Info("standing by while another node has the topic", "topic", spec.Name) })
	if err != nil {
		return err
	}
	slog.Info("delivering", "topic", spec.Name)
	return own(ctx, spec, home, l, "")
}

// awaitLease calls waiting once if the topic is not free at first.
func awaitLease(ctx context.Context, conn *pgx.Conn, spec Spec, home outbox, waiting func()) (*lease, error) {
	for waiting = sync.OnceFunc(waiting); ; waiting() {
		if l, err := acquire(ctx, conn, home.number, spec.Node); err != nil || l != nil {
			return l, err
		}
		if err := pg.Sleep(ctx, standbyEvery); err != nil {
			return nil, err
		}
	}
}

// session is one period of owning a topic. Nothing in it outlives the lease.
type session struct {
	spec    Spec
	errand  action // set if a command stands in for a node; then nothing is delivered
	home    outbox
	lease   *lease
	catalog *catalog
	clock   clock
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
	requested  chan struct{}
}

// own runs a topic until ctx ends or the lease does.
func own(ctx context.Context, spec Spec, home outbox, l *lease, errand action) error {
	s := &session{spec: spec, errand: errand, home: home, lease: l, requested: make(chan struct{}, 1)}
	s.cancels = newCancels(spec, s.requireLineage)
	defer s.cancels.close()
	var err error
	if s.store, err = blob.Open(ctx, spec.Store); err != nil {
		return err
	}
	err = l.use(func(ctx context.Context, conn *pgx.Conn) (err error) {
		s.catalog, err = loadCatalog(ctx, conn, l.topic)
		return err
	})
	if err = errors.Join(err, s.poll()); err != nil {
		return err
	}

	group, running := errgroup.WithContext(ctx)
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
		slog.Warn("some acknowledgements were not stored, so their messages will be delivered again", "topic", spec.Name, "cause", last)
	}
	return err
}

func (s *session) start(ctx context.Context, group *errgroup.Group) {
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
		services = append(services, s.keepCollecting, s.keepCompacting, s.keepScrubbing)
	}
	for _, service := range services {
		group.Go(func() error { return service(ctx) })
	}
}

func (s *session) commit() error { return s.lease.commit(s.catalog) }

// checkIn stores what has changed, and shows the server that the owner is alive.
func (s *session) checkIn() error {
	if err := s.commit(); err != nil {
		return err
	}
	return s.poll()
}

func (s *session) poll() error {
	return s.lease.use(func(ctx context.Context, conn *pgx.Conn) error {
		var now time.Time
		var requested bool
		asked := time.Now()
		err := conn.QueryRow(ctx, "SELECT clock_timestamp(), EXISTS (SELECT FROM "+openRequests+")", s.lease.topic).Scan(&now, &requested)
		if err != nil {
			return err
		}
		if s.clock.observe(asked, now, time.Now()); requested {
			signal(s.requested)
		}
		return nil
	})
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
	for attempt := 0; ; attempt++ {
		err := step()
		if s.report(ctx, part, err); err == nil {
			return nil
		}
		if err := pg.Sleep(ctx, retryPause(attempt)); err != nil {
			return err
		}
	}
}

// noteDamage records a failed read of a ledger if the ledger is to blame, and reports whether it is.
func (s *session) noteDamage(id ledger.ID, err error) bool {
	if !errors.Is(err, ledger.ErrDamaged) && !errors.Is(err, fs.ErrPermission) && !errors.Is(err, syscall.EIO) {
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

func signal(wanted chan<- struct{}) {
	select {
	case wanted <- struct{}{}:
	default:
	}
}
