package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

const (
	requestPoll = 100 * time.Millisecond
	reportEvery = time.Second
)

// attendant is a lane's second connection. However long the lane is busy, it
// shows that the owner is alive, fetches requests, and notices a new epoch.
type attendant struct {
	target pg.Endpoint
	key    laneKey
	epoch  int64
	owner  string

	queue   atomic.Pointer[queue]
	cancel  context.CancelFunc
	stopped chan struct{}

	connMu sync.Mutex
	conn   *pgx.Conn

	mu       sync.Mutex
	state    State
	reason   string
	changed  bool
	requests []request
	fetched  []string // the ids of requests not yet answered
	notify   func()
}

func attend(ctx context.Context, l *lane) (*attendant, error) {
	host, _ := os.Hostname() // only a label
	a := &attendant{
		target: l.target, key: l.key, epoch: l.cursor.epoch, stopped: make(chan struct{}),
		owner: cmp.Or(l.spec.Node, fmt.Sprintf("%s:%d", host, os.Getpid())), fetched: []string{}, notify: func() {},
	}
	a.set(Stopped, "starting")
	if err := errors.Join(a.report(ctx), a.poll(ctx)); err != nil {
		pg.Close(a.conn)
		return nil, err
	}
	ctx, a.cancel = context.WithCancel(ctx)
	go a.run(ctx, l.restart)
	return a, nil
}

func (a *attendant) run(ctx context.Context, restart func(error)) {
	defer close(a.stopped)
	reported := time.Now()
	for pg.Sleep(ctx, requestPoll) == nil {
		// Other errors mean that the target is away, which the lane itself reports.
		if errors.Is(a.poll(ctx), errRestart) {
			restart(errRestart)
			return
		}
		a.mu.Lock()
		due := a.changed || time.Since(reported) >= reportEvery
		a.mu.Unlock()
		if due && a.report(ctx) == nil {
			reported = time.Now()
		}
	}
}

// stop leaves the reason behind, if the target can still be told.
func (a *attendant) stop(reason error) {
	a.cancel()
	<-a.stopped
	text := ""
	if reason != nil && !errors.Is(reason, context.Canceled) && !errors.Is(reason, errAnswered) && !passing(reason) {
		text = reason.Error()
	}
	state := Stopped
	if _, blocked := errors.AsType[*blockedError](reason); blocked {
		state = Blocked
	}
	a.set(state, text)
	a.queue.Store(nil)
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = a.report(ctx) // status falls back on "no node is running"
	a.connMu.Lock()
	defer a.connMu.Unlock()
	pg.Close(a.conn)
	a.conn, a.target = nil, pg.Endpoint{}
}

// with lends the connection, reconnecting if it was lost.
func (a *attendant) with(ctx context.Context, use func(*pgx.Conn) error) (err error) {
	a.connMu.Lock()
	defer a.connMu.Unlock()
	if a.target.Address() == "" {
		return errRestart
	}
	if a.conn == nil || a.conn.IsClosed() {
		if a.conn, err = a.target.Connect(ctx); err != nil {
			return err
		}
	}
	return use(a.conn)
}

func (a *attendant) set(state State, reason string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.changed = a.changed || state != a.state || reason != a.reason || state == Blocked
	a.state, a.reason = state, reason
}

func (a *attendant) report(ctx context.Context) error {
	a.mu.Lock()
	state, reason, changed := a.state, a.reason, a.changed
	a.changed = false
	a.mu.Unlock()
	var inQueue int
	if q := a.queue.Load(); q != nil {
		_, inQueue, _ = q.load()
	}
	return a.with(ctx, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, `INSERT INTO waybill.lane_status AS s
			SELECT link, source, $4, $5, $6, $7, clock_timestamp(), clock_timestamp() FROM waybill.cursor
			WHERE link = $1 AND source = $2 AND epoch = $3
			ON CONFLICT (link, source) DO UPDATE SET owner = $4, state = $5, reason = $6, in_queue = $7,
				since = CASE WHEN $8 THEN excluded.since ELSE s.since END, seen_at = excluded.seen_at`,
			a.key.link, a.key.source, a.epoch, a.owner, state, pg.Storable(conn.PgConn(), reason), inQueue, changed)
		return err
	})
}

func (a *attendant) poll(ctx context.Context) error {
	return a.with(ctx, func(conn *pgx.Conn) error {
		a.mu.Lock()
		known := slices.Clone(a.fetched)
		a.mu.Unlock()
		var fresh []request
		err := conn.QueryRow(ctx, `SELECT (
				SELECT json_agg(json_build_object('id', r.id, 'question', r.question) ORDER BY r.asked_at) FROM waybill.request r
				WHERE r.link = c.link AND r.source = c.source AND r.answer IS NULL AND r.id::text <> ALL ($4)
					AND EXISTS (SELECT FROM pg_stat_get_activity(r.asker)))
			FROM waybill.cursor c WHERE link = $1 AND source = $2 AND epoch = $3`, a.key.link, a.key.source, a.epoch, known).Scan(&fresh)
		if errors.Is(err, pgx.ErrNoRows) || pg.Missing(err) {
			return errRestart
		}
		a.mu.Lock()
		defer a.mu.Unlock()
		for _, r := range fresh {
			a.requests, a.fetched = append(a.requests, r), append(a.fetched, r.ID)
			a.notify()
		}
		return err
	})
}

func (a *attendant) watch(q *queue) { a.queue.Store(q) }

func (a *attendant) onRequest(notify func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.notify = notify
}

// pending lists the requests of some kinds. Each stays pending until it is answered.
func (a *attendant) pending(kinds ...requestKind) []request {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(a.requests), func(r request) bool { return !slices.Contains(kinds, r.Question.Kind) })
}

func (a *attendant) answer(ctx context.Context, r request, reply answer) error {
	return a.with(ctx, func(conn *pgx.Conn) error {
		if _, err := conn.Exec(ctx, "UPDATE waybill.request SET answer = $2 WHERE id = $1", r.ID, asASCII(asJSON(reply))); err != nil {
			return fmt.Errorf("answer a request: %w", err)
		}
		a.mu.Lock()
		defer a.mu.Unlock()
		a.requests = slices.DeleteFunc(a.requests, func(other request) bool { return other.ID == r.ID })
		a.fetched = slices.DeleteFunc(a.fetched, func(id string) bool { return id == r.ID })
		return nil
	})
}
