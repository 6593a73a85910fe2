package console

import (
	"context"
	"crypto/tls"
	"io"
	"net/http"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"waybill/internal/config"
	"waybill/internal/lifecycle"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/undo"
	"waybill/internal/node"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/progress"
	"waybill/internal/reshard"
	"waybill/internal/site"
	"waybill/internal/timers"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// markup is a name that a database's user may give to anything.
const markup = `<img src=x onerror="document.title='run'">`

func fixed[T any](values ...T) (all []source[T]) {
	for _, value := range values {
		all = append(all, source[T]{value, func(context.Context) T { return value }})
	}
	return all
}

func linkSource(read func(context.Context) health.Status) source[health.Status] {
	return source[health.Status]{health.Status{Name: "dr", From: "east", To: "west"}, read}
}

func quietNode() node.Status {
	return node.Status{Name: "alpha", StartedAt: time.Now(), Coordination: node.Locks,
		Jobs: []node.JobStatus{{ID: "reader/dr/e1", State: node.Running}}}
}

func healthyLink() health.Status {
	now := time.Now()
	l := health.Status{Name: "dr", From: "east", To: "west", State: health.Streaming, Health: health.Healthy,
		LagSeconds: new(0.02), SafeTime: &now, VerifiedAt: &now, ReadAt: now,
		RetainedWALBytes: 81920, RetainedWALLimit: new(int64(8 << 30)), FullestSlot: new(int64(0)),
		Totals: health.Totals{Recoveries: 1, RowsRecovered: 2012, RowsApplied: 1_204_311}}
	for _, from := range []string{"e1", "e2"} {
		for _, to := range []string{"w1", "w2", "w3"} {
			l.Lanes = append(l.Lanes, health.Lane{From: from, To: to, State: health.Streaming, Available: true,
				Owner: "alpha", Cursor: 0x1A2B3C8, LastShipTime: &now, VerifiedAt: &now, Verified: true})
		}
	}
	return l
}

// troubled has something wrong, or under way, in every part.
func troubled() sources {
	now := time.Now()
	diverged := healthyLink()
	diverged.Health, diverged.Reason, diverged.NotFollowed = health.Diverged, "3 rows differ in "+markup, []string{markup}
	diverged.Lanes[1].Differences = []state.Difference{{Table: markup, Missing: 1, Changed: 2, Keys: []string{"(id)=(7)", "(id)=(" + markup + ")"}},
		{Table: "public.orders", Detail: "column: column note is extra", Advice: "to mend it, run ALTER TABLE public.orders DROP COLUMN note on the target"}}
	diverged.Progress = &progress.Figures{Activity: progress.Verifying, TablesDone: 3, TablesTotal: 12, RowsDone: 1234, RowsTotal: 5000, SecondsLeft: new(90.0)}
	diverged.KnownAt = new(now.Add(-5 * time.Hour))
	diverged.HistorySeconds, diverged.HistoryBytes = 7*86400, 5<<20
	diverged.SwitchoverObstacles, diverged.Lanes[5].Verified = []string{"the link is diverged"}, false
	diverged.Lanes[5].State, diverged.Lanes[5].VerifiedAt, diverged.Lanes[5].Reason = health.Waiting, nil, "waits for e1 to close epoch 3"
	away := health.Status{Name: "away", From: "west", To: "attic", State: health.Stopped, Health: health.Unavailable, Reason: "cannot connect to attic",
		TargetUnread: true, SourceUnread: true, SwitchoverObstacles: []string{"the link is unavailable"},
		Lanes: []health.Lane{
			{From: "w1", To: "attic-frankfurt-a", State: health.Stopped, TargetUnread: true},
			{From: "w1", To: "attic-frankfurt-b", State: health.Stopped, TargetUnread: true}}}

	west := Site{Name: "west", MapVersion: 4, Shards: []Shard{{Name: "w1"}, {Name: "w2"}, {Name: "w3"}},
		Placements: []Placement{{Name: "readings", Key: "range (k1 asc)", Ranges: []Range{
			{ID: 1, Start: "min", End: "[100]", Shard: "w1", Move: &site.Move{From: "w1", To: "w3", Phase: site.Copying},
				Progress: &progress.Figures{Activity: progress.Copying, TablesTotal: 2, RowsDone: 40, RowsTotal: 100}},
			{ID: 2, Start: "[100]", End: "[200]", Shard: "w2"}, {ID: 3, Start: "[200]", End: "max", Shard: "w3"}}}}}

	metrics := lifecycle.Status{Name: "metrics", Catalog: lifecycle.Measure, Schedule: "@daily", LastRun: &now, NextRun: new(now.Add(9 * time.Hour)),
		RowsMoved: 86400, OrphanRows: 1234, Orphans: map[string]int64{markup: 1234}, SegmentsRetained: 1, SeriesGapRows: 5,
		Stages: []lifecycle.StageStatus{
			{Name: "hot", Location: "east", TTL: "7d", Segments: []lifecycle.SegmentStatus{
				{Name: "seg-20260601", State: lifecycle.Gone, Orphans: 1234},
				{Name: "seg-20260602", State: lifecycle.Retained, Reason: "5 rows have no series", Parts: 2, Rows: 5, Bytes: 8192},
				{Name: "seg-20260603", State: lifecycle.Live, Parts: 2, Rows: 86400, Bytes: 9 << 20}}},
			{Name: "cold", Location: "./cold", Cold: true, Segments: []lifecycle.SegmentStatus{
				{Name: "seg-20260501", State: lifecycle.Live, Parts: 2, Rows: 900000, Bytes: 4 << 20}}}}}

	reminders := timers.Status{Name: "reminders", Site: "east", State: timers.Delivering, Owner: "alpha", Ledgers: 12, LedgerBytes: 80 << 20,
		Subscriptions: []timers.SubscriptionStatus{{Name: "mailer", DelayedMessages: 5_000_000, Retrying: 3, DeadLetters: 2, Failing: true,
			RetryCommand: "waybill topic retry reminders mailer",
			Counters:     timers.Counters{LoadedMessages: 61000, Delivered: 812, LastError: markup},
			Due:          []timers.DueSpan{{Within: "overdue", Messages: 12}, {Within: "1h", Messages: 999_988}, {Within: "later", Messages: 4_000_000}}}}}

	return sources{
		node: func() node.Status {
			n := quietNode()
			n.Coordination = node.EtcdAway
			n.Jobs = append(n.Jobs, node.JobStatus{ID: "reader/away/w1", State: node.Retrying, Restarts: 3, Error: "cannot connect to attic"})
			return n
		},
		links:  fixed(diverged, away),
		sites:  fixed(west),
		groups: fixed(metrics, lifecycle.Status{Name: "logs", Error: "cannot connect to attic"}),
		topics: fixed(reminders),
		sizes: readers[Sizes]{"west": func(context.Context) Sizes {
			return Sizes{MeasuredAt: now, Listing: reshard.Listing{Placements: []reshard.PlacementStatus{{Ranges: []reshard.RangeStatus{
				{Shard: "w1", Rows: new(int64(3000)), Bytes: new(int64(3 << 20))}, {Shard: "w2", Rows: new(int64(900)), Bytes: new(int64(1 << 20))},
				{Shard: "w3"}}}}}}
		}},
		large: readers[Large]{"dr": func(context.Context) Large {
			return Large{More: true, Transactions: []undo.Transaction{
				{ID: "e1/7731", Time: now, Tables: []undo.Effect{{Table: pg.Name{Schema: "public", Name: "payment"}, Deleted: 16049}}}}}
		}},
		deadLetters: readers[DeadLetters]{"reminders": func(context.Context) DeadLetters {
			return DeadLetters{More: true, Messages: []timers.Message{
				{ID: 1<<54 + 1, Key: new("order-7"), Subscription: "mailer", Due: now, Attempts: 8, Error: new("503 Service Unavailable")}}}
		}},
	}
}

// serve runs a console on loopback, and returns its URL and a way to stop it early.
func serve(t *testing.T, settings config.Console, s sources) (url string, stop func()) {
	t.Helper()
	settings.Listen = "127.0.0.1:0"
	c, err := listen(settings, s)
	pgtest.Must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		if err := c.Run(ctx); ctx.Err() == nil {
			t.Errorf("the console ended: %v", err)
		}
	})
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return c.URL(), stop
}

type request struct {
	method, url, host, authorization string
	tls                              *tls.Config
}

func (r request) send(t *testing.T) (status int, body string) {
	t.Helper()
	out, err := http.NewRequestWithContext(t.Context(), r.method, r.url, nil)
	pgtest.Must(t, err)
	out.Host = r.host
	out.Header.Set("Authorization", r.authorization)
	response, err := (&http.Transport{TLSClientConfig: r.tls, DisableKeepAlives: true}).RoundTrip(out)
	pgtest.Must(t, err)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	pgtest.Must(t, err)
	return response.StatusCode, string(data)
}
