package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"waybill/internal/config"
	"waybill/internal/timers"
	"waybill/internal/timers/sink"
)

func init() {
	register(
		workload{name: "pending", family: "timers", about: "5 million pending messages, 1,000 due a second, against River's table", run: timersPending},
		workload{name: "tracker", family: "timers", about: "the bucket tracker alone with 100 million entries", run: timersTracker},
		workload{name: "deliver", family: "timers", about: "take in and deliver 1 million scheduled messages, against River", run: timersDeliver},
		workload{name: "steady", family: "timers", about: "an hour at 1,000 messages a second, for bloat", byName: true, run: timersSteady},
	)
}

// sendsPerTransaction is the same on River's side.
const sendsPerTransaction = 5000

// timersRig is a server for both contenders. A job table relies on autovacuum, so here it is on.
type timersRig struct {
	*env
	ctx    context.Context
	server *server
	river  string
}

func (e *env) withTimersRig(ctx context.Context, use func(*timersRig) error) (err error) {
	r := &timersRig{env: e, ctx: ctx, river: filepath.Join(e.dir, "river")}
	root, err := output(exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}"))
	if err != nil {
		return err
	}
	if _, err := output(exec.CommandContext(ctx, "go", "build", "-C", filepath.Join(strings.TrimSpace(root), "bench", "river"), "-o", r.river)); err != nil {
		return err
	}
	if r.server, err = e.newServer(ctx, "autovacuum=on", "max_wal_size=4GB"); err != nil {
		return err
	}
	return errors.Join(use(r), r.server.Remove())
}

// runRiver returns the time that River took and the bytes by which its database grew.
func (r *timersRig) runRiver(jobs int, state string, flags ...string) (s sample, bytes int64, err error) {
	d, err := r.newDB(r.ctx, r.server)
	if err != nil {
		return s, 0, err
	}
	text, err := output(exec.CommandContext(r.ctx, r.river, append(flags, "-url", d.url(), "-jobs", strconv.Itoa(jobs))...))
	if err != nil {
		return s, 0, err
	}
	if s.elapsed, err = time.ParseDuration(text + "ns"); err != nil {
		return s, 0, err
	}
	var found int
	if err := d.scan(r.ctx, "SELECT count(*), "+grownBytes+" FROM river_job WHERE state = '"+state+"'", &found, &bytes); err != nil {
		return s, 0, err
	}
	if found != jobs {
		return s, 0, fmt.Errorf("%d of %d jobs are %s", found, jobs, state)
	}
	return s, bytes, errors.Join(d.drop(r.ctx), r.server.admin().exec(r.ctx, "CHECKPOINT"))
}

const grownBytes = "pg_database_size(current_database()) - pg_database_size('template0')"

// withTopic sets up a topic on a new database, with a webhook that calls receive.
func (r *timersRig) withTopic(receive func(*http.Request), use func(*db, timers.Spec) error) error {
	hook := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) { receive(request) }))
	defer hook.Close()
	d, err := r.newDB(r.ctx, r.server)
	if err != nil {
		return err
	}
	path := filepath.Join(r.dir, config.DefaultPath)
	err = os.WriteFile(path, fmt.Appendf(nil, `{listen: "127.0.0.1:0", sites: {db: %q},
topics: {reminders: {site: db, subscriptions: {hook: {webhook: %q, secret: whsec_YmVuY2g=}}}}}`, d.url(), hook.URL), 0o600)
	if err != nil {
		return err
	}
	file, err := config.Load(path)
	if err == nil {
		_, err = r.waybill(r.ctx, "topic", "setup")
	}
	if err == nil {
		err = use(d, file.Topics[0])
	}
	if err != nil {
		return err
	}
	return errors.Join(d.await(r.ctx, "SELECT NOT bool_or(active) IS TRUE FROM pg_replication_slots"), d.drop(r.ctx), r.server.admin().exec(r.ctx, "CHECKPOINT"))
}

// send sends messages with keys. due is SQL over their number, n.
func (r *timersRig) send(d *db, messages int, due string) error {
	var statements []string
	for first := 0; first < messages; first += sendsPerTransaction {
		statements = append(statements, fmt.Sprintf(`SELECT count(waybill.send('reminders', jsonb_build_object('order', n), %s, 'order-' || n))
			FROM generate_series(%d::int8, %d) n`, due, first, min(first+sendsPerTransaction, messages)-1))
	}
	return d.exec(r.ctx, statements...)
}

func timersDeliver(ctx context.Context, e *env) error {
	messages := e.scaled(1_000_000)
	return e.withTimersRig(ctx, func(r *timersRig) error {
		figures, err := e.hold(contest{contenders: []contender{
			{"waybill", func() (sample, error) { return r.deliver(messages, r.inProcess) }},
			{"waybill over HTTP", func() (sample, error) { return r.deliver(messages, r.asNode) }},
			{"River", func() (sample, error) {
				s, _, err := r.runRiver(messages, "completed", "-work", "-after", "1s")
				return s, err
			}},
		}})
		if err != nil {
			return err
		}
		e.faster(figures[0], figures[2], 3)
		e.faster(figures[1], figures[2], 2.5)
		return nil
	})
}

// inProcess delivers to a function, as River does to its worker.
func (r *timersRig) inProcess(spec timers.Spec, receive func()) (stop func() (sample, error), err error) {
	spec.Subscriptions[0].Target = sink.Func(func(context.Context, sink.Message) error { receive(); return nil })
	ctx, cancel := context.WithCancel(r.ctx)
	ended := make(chan error, 1)
	go func() { ended <- timers.Run(ctx, spec) }()
	return func() (sample, error) {
		cancel()
		if err := <-ended; !errors.Is(err, context.Canceled) {
			return sample{}, err
		}
		return sample{}, nil
	}, nil
}

// asNode delivers signed webhooks from the binary.
func (r *timersRig) asNode(timers.Spec, func()) (stop func() (sample, error), err error) {
	node, err := r.start(r.ctx, "run")
	return node.stop, err
}

// deliver times from the first send until the last acknowledgement is stored.
func (r *timersRig) deliver(messages int, start func(timers.Spec, func()) (func() (sample, error), error)) (s sample, err error) {
	var received atomic.Int64
	receive := func() { received.Add(1) }
	err = r.withTopic(func(*http.Request) { receive() }, func(d *db, spec timers.Spec) error {
		stop, err := start(spec, receive)
		if err != nil {
			return err
		}
		work, err := timed(func() error {
			if err := r.send(d, messages, "now() + interval '1 s'"); err != nil {
				return err
			}
			return d.await(r.ctx, fmt.Sprintf("SELECT EXISTS (SELECT FROM waybill.topic_subscription WHERE (totals->>'delivered')::int8 >= %d)", messages))
		})
		var stopErr error
		s, stopErr = stop()
		s.elapsed = work.elapsed
		return errors.Join(err, stopErr)
	})
	if err == nil && received.Load() != int64(messages) {
		err = fmt.Errorf("%d of %d messages arrived", received.Load(), messages)
	}
	return s, err
}
