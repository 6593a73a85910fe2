//go:build linux

package chaos

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"waybill/internal/config"
	"waybill/internal/pgtest"
	"waybill/test/harness"
)

// loseDisk replaces a node as a container is replaced. The two share their data directory, so both lose it.
func (w *world) loseDisk() fault {
	f := w.killNode()
	kill := f.inject
	f.inject = func() {
		kill()
		pgtest.Eventually(w.t, func() error { return os.RemoveAll(filepath.Join(w.waybill.Dir, config.DefaultDataDir)) })
	}
	return f
}

// switchLinks hands the topic's link over to its other side, and the shop's link with it.
func (w *world) switchLinks() fault {
	return w.handOver("switchover")
}

// failTopicOver does not wait for the link, nor for the old side to stop sending.
func (w *world) failTopicOver() fault {
	return w.handOver("failover", "post")
}

// handOver starts a command amid the round's other faults, and runs it again if those defeat it.
func (w *world) handOver(words ...string) fault {
	var command []string
	var first *harness.Process
	return fault{
		victim: pairsOperator,
		inject: func() {
			command = append(slices.Clone(words), fmt.Sprintf("--back=%t", w.mail.writer == 1))
			first = w.pairs.Start(command...)
		},
		finish: func() {
			if first.Wait().Status != 0 {
				w.insistWith(w.pairs, command...)
			}
			w.insistWith(w.pairs, "wait", "--timeout", "30s")
			w.mail.writer = 1 - w.mail.writer
			w.mail.sides[w.mail.writer].Await("SELECT standby_for IS NULL FROM waybill.topic", "t")
			w.mail.sides[1-w.mail.writer].Await("SELECT standby_for IS NULL FROM waybill.topic", "f")
		},
	}
}
