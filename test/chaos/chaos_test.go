//go:build linux

// Package chaos runs a seeded campaign of faults against two nodes that serve a
// link from two shards to three, a lifecycle group and a topic. Plain SQL then
// checks that nothing was lost, doubled or reordered.
//
// The seed fixes the faults and their order. Their timing against the workload
// is the machine's.
package chaos

import (
	"flag"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"testing"
	"time"

	"waybill/test/harness"
)

var (
	faultCount  = flag.Int("faults", len(kinds), "inject this many faults")
	seed        = flag.Uint64("seed", 2, "choose the faults by this seed; 0 picks one")
	only        = flag.String("only", "", "inject only the kinds of fault that match this regular expression")
	consistency = flag.String("consistency", "shard", "the link's: shard or atomic")
	linger      = flag.Duration("linger", 0, "after a failure, leave the servers and nodes running for this long")
)

const (
	faultsPerRound = 4 // in force together
	roundsPerAudit = 4 // between audits, a round begins while the nodes still mend the last
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestCampaign(t *testing.T) {
	t.Parallel()
	if *seed == 0 {
		*seed = rand.Uint64N(1e9) + 1
	}
	t.Logf("to repeat: make chaos SEED=%d FAULTS=%d CONSISTENCY=%s", *seed, *faultCount, *consistency)
	w := newWorld(t, rand.New(rand.NewPCG(*seed, 0)))
	defer func() {
		if t.Failed() {
			w.explain()
			time.Sleep(*linger)
		}
	}()
	queue := w.deal(*faultCount)
	injected := map[string]int{}
	for round := 1; len(queue) > 0; round++ {
		var faults []fault
		faults, queue = nextRound(queue)
		w.endure(round, faults)
		for _, f := range faults {
			injected[f.kind]++
		}
		if round%roundsPerAudit == 0 || len(queue) == 0 {
			w.audit()
			t.Logf("all is accounted for after %d faults", *faultCount-len(queue))
		}
	}
	w.finalAudit()
	for _, kind := range slices.Sorted(maps.Keys(injected)) {
		t.Logf("%4d %s", injected[kind], kind)
	}
}

// deal goes through the kinds in shuffled decks, so that even a short campaign meets each.
func (w *world) deal(n int) (faults []fault) {
	deck := slices.DeleteFunc(slices.Clone(kinds), func(k kind) bool { return !regexp.MustCompile(*only).MatchString(k.name) })
	if len(deck) == 0 {
		w.t.Fatalf("no kind of fault matches %q", *only)
	}
	for len(faults) < n {
		for _, i := range w.random.Perm(len(deck)) {
			f := deck[i].plan(w)
			f.kind = deck[i].name
			faults = append(faults, f)
		}
	}
	return faults[:n]
}

// nextRound takes the first faults that have different victims.
func nextRound(queue []fault) (round, rest []fault) {
	for _, f := range queue {
		if len(round) < faultsPerRound && !slices.ContainsFunc(round, func(other fault) bool { return other.victim == f.victim }) {
			round = append(round, f)
		} else {
			rest = append(rest, f)
		}
	}
	return round, rest
}

func (w *world) endure(round int, faults []fault) {
	w.archive.addDay()
	for _, f := range faults {
		w.dawdle()
		w.t.Logf("%s round %d: %s (%s)", time.Now().Format(time.TimeOnly), round, f.kind, f.victim)
		f.inject()
	}
	for _, f := range faults {
		if w.dawdle(); f.heal != nil {
			f.heal()
		}
	}
	for _, f := range faults {
		if f.finish != nil {
			f.finish()
		}
	}
	for _, node := range w.nodes {
		if !node.Running() {
			w.t.Fatalf("a node gave up:\n%s", node.Output())
		}
	}
}

// dawdle lets the next fault strike at a random instant.
func (w *world) dawdle() { time.Sleep(time.Duration(w.random.IntN(600)) * time.Millisecond) }
