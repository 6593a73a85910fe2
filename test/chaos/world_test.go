//go:build linux

package chaos

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"waybill/internal/link/health"
	"waybill/internal/localpg"
	"waybill/internal/pgtest"
	"waybill/test/harness"
	"waybill/test/proxy"
)

// host is a server, and the route by which Waybill reaches it. The workloads and the audits go direct.
type host struct {
	name string
	*localpg.Server
	route *proxy.Proxy
	far   time.Duration // the route's round trip, when no fault slows it
}

type world struct {
	t      *testing.T
	random *rand.Rand

	hosts      []*host // the first two hold one source shard each
	east, west []*pgtest.DB
	waybill    *harness.Waybill
	pairs      *harness.Waybill // reads pairs.yaml
	nodes      [2]*harness.Process

	writing sync.RWMutex // an audit holds it to pause the workloads
	bank    *bank
	archive *archive
	mail    *mail
	shop    *shop
}

func routeTo(t *testing.T, port int) *proxy.Proxy {
	route, err := proxy.New(port)
	pgtest.Must(t, err)
	t.Cleanup(route.Close)
	return route
}

// briefSilence is added to an address. A shorter connect_timeout also shortens the silence that Waybill sits out.
const briefSilence = "&connect_timeout=3"

func newWorld(t *testing.T, random *rand.Rand) *world {
	w := &world{t: t, random: random}
	for i, install := range []localpg.Install{pgtest.SourceInstall(t), pgtest.SourceInstall(t), pgtest.TargetInstall(t), pgtest.TargetInstall(t)} {
		// Large transactions stream, and so reach the spool, at a size that a test can afford.
		h := &host{name: fmt.Sprint("server ", i+1), Server: pgtest.NewServer(t, install, "logical_decoding_work_mem=64kB")}
		h.route = routeTo(t, h.Port)
		h.route.CutSilentAfter = 25 * time.Second // nobody else ends the sessions of a process that was killed
		w.hosts = append(w.hosts, h)
	}
	distant := w.hosts[len(w.hosts)-1] // so that lanes into it send their batches ahead
	distant.far = 4 * time.Millisecond
	distant.route.SetRoundTrip(distant.far)
	var env []string
	database := func(variable string, h *host) *pgtest.DB {
		db := pgtest.NewDB(t, h.Server)
		env = append(env, variable+"="+h.route.Via(db.URL())+briefSilence)
		return db
	}
	w.east = []*pgtest.DB{database("E1", w.hosts[0]), database("E2", w.hosts[1])}
	w.west = []*pgtest.DB{database("W1", w.hosts[2]), database("W2", w.hosts[2]), database("W3", w.hosts[3])}
	office, attic := database("OFFICE", w.hosts[2]), database("ATTIC", w.hosts[3])
	w.bank, w.archive = newBank(w), newArchive(office, attic)
	w.mail = newMail(t, database("FRONT", w.hosts[2]), database("BACK", w.hosts[3]))
	w.shop = newShop(database("TILL", w.hosts[2]), database("SAFE", w.hosts[3]))

	config, err := os.ReadFile("testdata/waybill.yaml")
	pgtest.Must(t, err)
	w.waybill = harness.Config(t, string(config))
	history := []string{"off", "10m"}[*seed%2] // a lane that keeps history sends no batch ahead
	w.waybill.Env = append(env, "HOOK="+w.mail.route.Via(w.mail.receiver.URL+"/"), "CONSISTENCY="+*consistency, "HISTORY="+history)
	pairs, err := os.ReadFile("testdata/pairs.yaml")
	pgtest.Must(t, err)
	w.pairs = harness.Config(t, string(pairs))
	w.pairs.Env = w.waybill.Env
	w.waybill.Must("topic", "setup")
	w.waybill.Must("range", "setup", "east")
	w.waybill.Must("sync", "--once")
	for i := range w.nodes {
		w.nodes[i] = w.waybill.Start("run")
	}
	w.repeat(20*time.Millisecond, w.bank.teller())
	w.repeat(20*time.Millisecond, w.bank.teller())
	w.repeat(2*time.Second, w.bank.clerk())
	w.repeat(200*time.Millisecond, w.bank.watchOrder())
	w.repeat(50*time.Millisecond, w.bank.claims.watchStatus())
	w.repeat(50*time.Millisecond, w.mail.sender())
	w.repeat(50*time.Millisecond, w.shop.seller())
	return w
}

// repeat runs a step of a workload until the test ends, but not during an audit.
func (w *world) repeat(pause time.Duration, step func()) {
	var loop sync.WaitGroup
	loop.Go(func() {
		for w.t.Context().Err() == nil {
			w.writing.RLock()
			step()
			w.writing.RUnlock()
			time.Sleep(pause)
		}
	})
	w.t.Cleanup(loop.Wait)
}

// insist runs a command until it succeeds, as an operator would while the system mends itself.
func (w *world) insist(args ...string) {
	w.t.Helper()
	w.insistWith(w.waybill, args...)
}

func (w *world) insistWith(waybill *harness.Waybill, args ...string) {
	w.t.Helper()
	pgtest.Eventually(w.t, func() error {
		if result := waybill.Run(args...); result.Status != 0 {
			time.Sleep(300 * time.Millisecond)
			return fmt.Errorf("waybill %q exited %d:\n%s", args, result.Status, result.Output())
		}
		return nil
	})
}

// audit first wants the link to catch up under load, and then compares at rest. It repairs nothing.
func (w *world) audit() {
	w.bank.claims.wait()
	w.writing.Lock()
	defer w.writing.Unlock()
	w.insist("wait", "--timeout", "30s")
	w.bank.audit()
	w.archive.audit()
	w.mail.audit(w.t)
	w.shop.audit(w.t)
	if w.t.Failed() {
		w.t.FailNow()
	}
}

func (w *world) finalAudit() {
	w.waybill.Must("verify")
	status := w.waybill.AwaitStatus(func(s health.Status) bool { return s.Health == health.Healthy })
	w.t.Logf("%d transfers, %d readings and %d messages; %d recoveries wrote %d rows",
		w.bank.transfers.Load(), w.archive.days*readingsPerDay, w.mail.sent.Load(), status.Recoveries, status.RowsRecovered)
	claims := &w.bank.claims
	if w.t.Logf("%d safe times were checked, %d of them healthy", claims.safeTimes.Load(), claims.healthy.Load()); claims.safeTimes.Load() == 0 {
		w.t.Error("no status was checked")
	}
}

// explain logs what a person needs in order to look into a failure.
func (w *world) explain() {
	w.t.Logf("the file is in %s, with %q\n%s", w.waybill.Dir, w.waybill.Env, w.waybill.Run("status").Output())
	for i, node := range w.nodes {
		pgtest.Must(w.t, os.WriteFile(filepath.Join(w.waybill.Dir, fmt.Sprintf("node-%d.log", i+1)), []byte(node.Output()), 0o600))
	}
}

// gather is a query's rows from every shard.
func gather(shards []*pgtest.DB, sql string) (rows []string) {
	for _, db := range shards {
		rows = slices.Concat(rows, db.Query(sql))
	}
	return rows
}
