// Package nodes_test runs several nodes as processes, on real PostgreSQL and etcd.
package nodes_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"waybill/internal/console"
	"waybill/internal/lease/leasetest"
	"waybill/internal/link/health"
	"waybill/internal/pgtest"
	"waybill/test/harness"
	"waybill/test/proxy"
)

func TestMain(m *testing.M) { harness.Main(m) }

// cluster is a file with two links, whose nodes a test starts.
type cluster struct {
	*harness.Waybill
	t                *testing.T
	sources, targets []*pgtest.DB
	file             string // without what newCluster added
}

func newCluster(t *testing.T, more string) *cluster {
	c := &cluster{t: t}
	sites, links := "sites:\n", "links:\n"
	for i := range 2 {
		source, target := pgtest.Source(t), pgtest.Target(t)
		// The log has no key, so a change that is applied twice shows.
		source.Exec("CREATE TABLE log (entry text); CREATE TABLE total (id int PRIMARY KEY, n int); INSERT INTO total VALUES (1, 0)")
		c.sources, c.targets = append(c.sources, source), append(c.targets, target)
		sites += fmt.Sprintf("  s%d: %s\n  t%[1]d: %[3]s\n", i, source.URL(), target.URL())
		links += fmt.Sprintf("  l%d: {from: s%[1]d, to: t%[1]d}\n", i)
	}
	c.file = sites + links
	c.Waybill = harness.Config(t, c.file+more)
	return c
}

func (c *cluster) node(name string) *harness.Process {
	return c.Start("run", "--node", name, "--listen", "off")
}

func (c *cluster) write(entry string) {
	for _, source := range c.sources {
		source.Exec(fmt.Sprintf("INSERT INTO log VALUES ('%s'); UPDATE total SET n = n + 1", entry))
	}
}

// ships writes to every source, and waits until every target equals it.
func (c *cluster) ships(entry string) {
	c.t.Helper()
	began := time.Now()
	c.write(entry)
	for i, target := range c.targets {
		target.Await("SELECT n FROM total", c.sources[i].Value("SELECT n FROM total"))
	}
	c.t.Logf("%s: shipped after %s", entry, time.Since(began).Round(time.Millisecond))
	for i, target := range c.targets {
		pgtest.Equal(c.t, c.sources[i], target)
	}
}

// awaitOwners waits until status shows these nodes streaming, in any order.
func (c *cluster) awaitOwners(want ...string) {
	c.t.Helper()
	pgtest.Eventually(c.t, func() error {
		var status struct{ Links []health.Status }
		pgtest.Must(c.t, json.Unmarshal([]byte(c.Must("status", "--json").Stdout), &status))
		var owners []string
		for _, l := range status.Links {
			if l.State == health.Streaming {
				owners = append(owners, l.Lanes[0].Owner)
			}
		}
		if slices.Sort(owners); !slices.Equal(owners, want) {
			return fmt.Errorf("the owners are %q, not %q: %+v", owners, want, status)
		}
		return nil
	})
}

func stopCleanly(t *testing.T, node *harness.Process) {
	t.Helper()
	if result := node.Stop(); result.Status != 0 {
		t.Errorf("after SIGTERM: exit status %d\n%s", result.Status, result.Output())
	}
}

func TestAStandbyTakesOverWithoutEtcd(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "")
	a := c.node("a")
	c.awaitOwners("a", "a")
	b := c.node("b")
	b.AwaitOutput("node started")
	c.ships("with a standby")
	c.awaitOwners("a", "a")

	c.write("in flight")
	a.Signal(syscall.SIGSTOP)
	c.ships("with a frozen")
	c.awaitOwners("b", "b")
	a.Signal(syscall.SIGCONT)
	c.ships("with a awake")

	b.Kill()
	c.ships("with b dead")
	c.awaitOwners("a", "a")
	stopCleanly(t, a)
}

func TestNodesShareReadersThroughEtcd(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "etcd: ["+leasetest.Start(t, nil).URL+"]\n")
	a := c.node("a")
	c.awaitOwners("a", "a")
	b := c.node("b")
	c.awaitOwners("a", "b")

	c.write("in flight")
	a.Signal(syscall.SIGSTOP)
	c.ships("with a frozen")
	c.awaitOwners("b", "b")
	a.Signal(syscall.SIGCONT)
	c.awaitOwners("a", "b")
	c.ships("with a awake")

	b.Kill()
	c.ships("with b dead")
	c.awaitOwners("a", "a")
	stopCleanly(t, a)
}

func TestAnEtcdOutageStopsNothing(t *testing.T) {
	t.Parallel()
	etcd := leasetest.Start(t, nil)
	c := newCluster(t, "etcd: ["+etcd.URL+"]\n")
	a, b := c.node("a"), c.node("b")
	c.awaitOwners("a", "b")

	etcd.Kill()
	c.ships("without etcd")
	a.Kill()
	c.ships("without etcd or a")
	c.awaitOwners("b", "b")

	etcd.Restart()
	c.node("c")
	c.awaitOwners("b", "c")
	stopCleanly(t, b)
	c.ships("with b stopped")
}

func TestOneNodeIsCutOffFromEtcd(t *testing.T) {
	t.Parallel()
	etcd := leasetest.Start(t, nil)
	route, err := proxy.New(etcd.Port())
	pgtest.Must(t, err)
	t.Cleanup(route.Close)
	c := newCluster(t, "etcd: ["+etcd.URL+"]\n")
	a := c.node("a")
	b := harness.Config(t, fmt.Sprintf("%setcd: [http://127.0.0.1:%d]", c.file, route.Port)).Start("run", "--node", "b", "--listen", "off")
	c.awaitOwners("a", "b")

	route.Cut()
	c.write("in flight")
	b.AwaitOutput("cannot use etcd")
	c.ships("with b cut off") // each node now tries every reader

	// Only a node that has joined again hands a reader to a newcomer.
	route.Mend()
	stopCleanly(t, a)
	c.awaitOwners("b", "b")
	c.node("c")
	c.awaitOwners("b", "c")
	c.ships("with b back")
}

func get(t *testing.T, url string) string {
	t.Helper()
	response, err := http.Get(url)
	pgtest.Must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	pgtest.Must(t, err)
	if response.StatusCode != http.StatusOK {
		t.Fatalf("%s: %s %s", url, response.Status, body)
	}
	return string(body)
}

func TestANodeReportsABrokenLinkAndRunsTheOther(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
	address := leasetest.FreeAddress(t)
	w := harness.Config(t, fmt.Sprintf(`
listen: %s
sites: {east: "%s", west: "%s", gone: "postgres://app:hunter2@%s/shop"}
links: {good: {from: east, to: west}, broken: {from: east, to: gone}}`, address, source.URL(), target.URL(), leasetest.FreeAddress(t)))
	node := w.Start("run", "--log-format", "json")
	node.AwaitOutput("serving the console")
	if second := w.Expect(2, "run"); !strings.Contains(second.Stderr, "already in use") {
		t.Errorf("a second node on the address: %s", second.Stderr)
	}

	w.Must("wait", "good")
	target.Exec("DELETE FROM t WHERE id = 2")
	w.Expect(1, "verify", "good")
	var body string
	pgtest.Eventually(t, func() error {
		var status console.Status
		body = get(t, "http://"+address+"/api/status")
		pgtest.Must(t, json.Unmarshal([]byte(body), &status))
		good, broken := status.Links[0], status.Links[1]
		if good.Health != health.Diverged || broken.Health != health.Unavailable || len(good.Lanes[0].Differences) != 1 || !status.Concerns[0].Critical {
			return fmt.Errorf("the status is %s", body)
		}
		return nil
	})
	metrics := get(t, "http://"+address+"/metrics")
	if want := `waybill_lane_differing_rows{from="east",link="good",to="west"} 1`; !strings.Contains(metrics, want) {
		t.Errorf("no %s in\n%s", want, metrics)
	}

	stopCleanly(t, node)
	if strings.Contains(body+metrics+node.Output(), "hunter2") {
		t.Error("the password was shown")
	}
	for line := range strings.Lines(node.Output()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("a log line is not JSON: %s", line)
		}
	}
}
