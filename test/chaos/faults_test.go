//go:build linux

package chaos

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"waybill/internal/link/health"
	"waybill/internal/localpg"
	"waybill/internal/pgtest"
	"waybill/test/harness"
	"waybill/test/proxy"
)

// fault is one planned blow. heal and finish may be nil.
type fault struct {
	kind   string
	victim string // no two faults of a round have the same
	inject func()
	heal   func()
	finish func() // runs when the whole round has healed
}

type kind struct {
	name string
	plan func(*world) fault
}

var kinds = []kind{
	{"kill a node", (*world).killNode},
	{"freeze a node", (*world).freezeNode},
	{"fill the disk", (*world).fillDisk},
	{"crash a server", func(w *world) fault { return w.stopServer((*localpg.Server).Crash) }},
	{"restart a server", func(w *world) fault { return w.stopServer((*localpg.Server).Stop) }},
	{"promote a standby", (*world).promote},
	{"lose a slot", (*world).loseSlot},
	{"cut a route", (*world).cutRoute},
	{"silence a route", (*world).silenceRoute},
	{"silence the receiver", func(w *world) fault { return w.silence("the receiver", w.mail.route) }},
	{"slow a route", (*world).slowRoute},
	{"move a source range", (*world).moveSourceRange},
	{"move a target range", (*world).moveTargetRange},
	{"change the schema", (*world).changeSchema},
	{"lose a node's disk", (*world).loseDisk},
	{"switch two links over", (*world).switchLinks},
	{"fail the topic over", (*world).failTopicOver},
	{"damage a row", (*world).damageRow},
	{"damage a definition", (*world).damageDefinition},
	{"erase a reading", (*world).eraseReading},
	{"undo a mistake", (*world).undoMistake},
}

// These are the victims of the faults that are a person's commands. Each runs one at a time.
const (
	bankOperator    = "the bank's operator"
	pairsOperator   = "the operator of the plain links"
	archiveOperator = "the archive's operator"
)

func (w *world) anyHost() *host { return w.hosts[w.random.IntN(len(w.hosts))] }

func (w *world) killNode() fault {
	i := w.random.IntN(len(w.nodes))
	return fault{
		victim: fmt.Sprint("node ", i+1),
		inject: func() { w.nodes[i].Kill() },
		heal:   func() { w.nodes[i] = w.waybill.Start("run") },
	}
}

// freezeNode also ends its sessions, as a timeout would, so that it wakes as a stale owner.
func (w *world) freezeNode() fault {
	i, h := w.random.IntN(len(w.nodes)), w.anyHost()
	return fault{
		victim: fmt.Sprint("node ", i+1),
		inject: func() {
			w.nodes[i].Signal(syscall.SIGSTOP)
			// The server may be down.
			_ = pgtest.Open(w.t, h.Server, "postgres").Try("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'waybill%'")
		},
		heal: func() { w.nodes[i].Signal(syscall.SIGCONT) },
	}
}

// fillDisk makes both nodes' writes to files fail, and sends a transaction that needs the spool.
func (w *world) fillDisk() fault {
	db := w.east[w.random.IntN(len(w.east))]
	limit := func(bytes uint64) {
		for _, node := range w.nodes {
			pgtest.Must(w.t, node.LimitFiles(bytes))
		}
	}
	return fault{
		victim: "the disk",
		inject: func() { limit(0); w.bank.printStatements(db) },
		heal:   func() { limit(harness.Unlimited) },
	}
}

func (w *world) stopServer(stop func(*localpg.Server) error) fault {
	h := w.anyHost()
	return fault{
		victim: h.name,
		inject: func() {
			// A clean shutdown waits for the readers of its slots, and one of them may be frozen.
			crash := time.AfterFunc(5*time.Second, func() { _ = h.Run(w.t.Context(), "pg_ctl", "stop", "-m", "immediate", "-W", "-D", h.Data()) })
			defer crash.Stop()
			pgtest.Must(w.t, stop(h.Server))
		},
		heal: func() { pgtest.Must(w.t, h.Start(w.t.Context())) },
	}
}

// promote replaces a source server with its synchronous standby. The slot is lost, and the
// target may hold commits that the standby never got; but no acknowledged commit is lost.
func (w *world) promote() fault {
	i := w.random.IntN(len(w.east))
	h, db := w.hosts[i], w.east[i]
	var standby *localpg.Server
	return fault{
		victim: h.name,
		inject: func() {
			var err error
			standby, err = h.Standby(w.t.Context())
			pgtest.Must(w.t, err)
			pgtest.Own(w.t, standby)
			db.Exec("ALTER SYSTEM SET synchronous_standby_names = walreceiver")
			db.Exec("SELECT pg_reload_conf()")
			db.Await("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'", "1")
			time.Sleep(200 * time.Millisecond) // the checkpointer tells backends to wait, and shows no sign of having done so
			written := db.Value("SELECT pg_current_wal_flush_lsn()")
			db.Await("SELECT flush_lsn >= '"+written+"' FROM pg_stat_replication WHERE sync_state = 'sync'", "t")
			w.bank.forked.Store(true)
			pgtest.Must(w.t, h.Crash())
		},
		heal: func() {
			pgtest.Must(w.t, standby.Promote(w.t.Context()))
			// The standby takes over the old primary's place, and so its address.
			pgtest.Must(w.t, errors.Join(standby.Stop(), os.RemoveAll(h.Data()), os.Rename(standby.Data(), h.Data()), h.Start(w.t.Context())))
		},
	}
}

func (w *world) loseSlot() fault {
	i := w.random.IntN(len(w.east))
	return fault{victim: w.hosts[i].name, inject: func() {
		pgtest.Eventually(w.t, func() error { // a reader may take the slot again before it is dropped
			return w.east[i].Try(`SELECT pg_terminate_backend(active_pid, 100) FROM pg_replication_slots WHERE NOT temporary;
				SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT temporary`)
		})
	}}
}

func (w *world) cutRoute() fault {
	h := w.anyHost()
	return fault{victim: "the route to " + h.name, inject: h.route.Cut, heal: h.route.Mend}
}

func (w *world) silenceRoute() fault {
	h := w.anyHost()
	return w.silence(h.name, h.route)
}

// silence leaves the connections to one peer open and mute for good, in one direction or both.
// Or the peer seems to vanish, and new connections are mute too until it returns.
func (w *world) silence(peer string, route *proxy.Proxy) fault {
	inject := []func(){
		func() { route.Silence(proxy.ToServer) },
		func() { route.Silence(proxy.ToClient) },
		func() { route.Silence(proxy.BothWays) },
		route.Vanish,
	}[w.random.IntN(4)]
	return fault{victim: "the route to " + peer, inject: inject, heal: route.Mend}
}

func (w *world) slowRoute() fault {
	h, delay := w.anyHost(), time.Duration(50+w.random.IntN(500))*time.Millisecond
	return fault{
		victim: "the route to " + h.name,
		inject: func() { h.route.SetRoundTrip(delay) },
		heal:   func() { h.route.SetRoundTrip(h.far) },
	}
}

func (w *world) moveSourceRange() fault {
	return w.move("east", "branches", 1+w.random.IntN(branches-1), "e1", "e2")
}

func (w *world) moveTargetRange() fault {
	return w.move("west", "accounts", w.random.IntN(branches*accountsPerBranch), "w1", "w2", "w3")
}

// move sends the range that holds a key to another shard. Half of the moves are killed, and all are run again.
func (w *world) move(site, placement string, key int, names ...string) fault {
	at := []string{site, placement, "--at", fmt.Sprintf("[%d]", key)}
	step, kill := 1+w.random.IntN(len(names)-1), w.random.IntN(2) == 0
	var command []string
	var mover *harness.Process
	return fault{
		victim: bankOperator,
		inject: func() {
			owner := 0
			for i, db := range map[string][]*pgtest.DB{"east": w.east, "west": w.west}[site] {
				if db.Try(fmt.Sprintf("SELECT waybill.assert_owner('%s', '%s')", placement, at[3])) == nil {
					owner = i
				}
			}
			command = append(append([]string{"range", "move"}, at...), "--to", names[(owner+step)%len(names)])
			mover = w.waybill.Start(command...)
		},
		heal: func() {
			if kill {
				mover.Kill()
			}
		},
		finish: func() {
			mover.Wait()
			w.insist(command...)
			w.waybill.Run(append([]string{"range", "split"}, at...)...) // for later moves; it may be a boundary already
		},
	}
}

// changeSchema reaches the two source shards at different times, as a real migration does.
func (w *world) changeSchema() fault {
	n := w.random.IntN(2)
	sql := strings.ReplaceAll([]string{
		"ALTER TABLE account ADD IF NOT EXISTS extra_N int DEFAULT 7",
		"ALTER TABLE account ADD IF NOT EXISTS extra_N float8 DEFAULT random()",
		"ALTER TABLE account DROP IF EXISTS extra_N",
		"CREATE INDEX IF NOT EXISTS entry_N ON entry (amount)",
		"DROP INDEX IF EXISTS entry_N",
		"ALTER TABLE entry ALTER amount TYPE " + []string{"int", "bigint"}[n],
		"TRUNCATE statement",
	}[w.random.IntN(7)], "_N", fmt.Sprint("_", n))
	first := w.east[w.random.IntN(len(w.east))]
	return fault{
		victim: bankOperator,
		inject: func() {
			w.t.Log(sql)
			_ = first.Try("SET LOCAL lock_timeout = '1s'; " + sql) // finish tries again
		},
		finish: func() {
			for _, db := range w.east {
				pgtest.Eventually(w.t, func() error { return db.Try("SET LOCAL lock_timeout = '1s'; " + sql) })
			}
		},
	}
}

func (w *world) damageRow() fault {
	return w.damage("UPDATE currency SET name = 'spoiled' WHERE code = 'EUR'", "SELECT name = 'spoiled' FROM currency WHERE code = 'EUR'")
}

func (w *world) damageDefinition() fault {
	return w.damage("ALTER TABLE currency ALTER name SET DEFAULT 'spoiled'",
		"SELECT atthasdef FROM pg_attribute WHERE attrelid = 'currency'::regclass AND attname = 'name'")
}

// damage spoils something on the target that the source never changes. A recovery may happen to mend it, but
// while the damage stands no verification may pass, and after one has failed the link may not be healthy.
func (w *world) damage(spoil, isSpoiled string) fault {
	db := w.west[w.random.IntN(len(w.west))]
	stands := func() bool { return db.Value(isSpoiled) == "t" }
	return fault{
		victim: bankOperator,
		inject: func() { _ = db.Try(spoil) }, // its server may be down; finish tries again
		finish: func() {
			db.Exec(spoil)
			pgtest.Eventually(w.t, func() error {
				result := w.waybill.Run("verify", "bank")
				if result.Status == 0 && stands() {
					w.t.Fatal("verify passed a damaged target")
				}
				if result.Status == 2 {
					return errors.New(result.Output())
				}
				return nil
			})
			for range 3 {
				if w.dawdle(); w.waybill.Status().Health == health.Healthy && stands() {
					w.t.Fatal("the link is healthy after a verification found damage")
				}
			}
			w.insist("verify", "bank", "--repair")
			if stands() {
				w.t.Fatal("verify --repair passed, and left the damage")
			}
		},
	}
}

// eraseReading takes a reading of the newest day, which may be on its way to the warm stage.
func (w *world) eraseReading() fault {
	nth := w.random.IntN(readingsPerDay)
	var command []string
	var first *harness.Process
	return fault{
		victim: archiveOperator,
		inject: func() {
			n := w.archive.days*readingsPerDay - nth
			w.archive.erased = append(w.archive.erased, strconv.Itoa(n))
			command = []string{"lifecycle", "erase", "readings", "--where", fmt.Sprint("n = ", n), "--apply"}
			first = w.waybill.Start(command...)
		},
		finish: func() {
			if first.Wait().Status != 0 {
				w.insist(command...)
			}
		},
	}
}
