//go:build linux

package chaos

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"waybill/internal/pgtest"
	"waybill/test/harness"
	"waybill/test/proxy"
)

// The campaign's link has been copied and never turns, so its silences cannot strike these steps.
func TestSilenceAtEachStepOfAnUpgrade(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(`CREATE TABLE sale (id serial PRIMARY KEY, amount int); CREATE INDEX sale_amount ON sale (amount);
		INSERT INTO sale (amount) SELECT generate_series(1, 1000);` + pgtest.NeedsDump)
	toSource, toTarget := routeTo(t, source.Server.Port), routeTo(t, target.Server.Port)
	toSource.SilenceAt("pg_create_logical_replication_slot", proxy.ToClient)
	toSource.SilenceAt("LOCK TABLE public.sale", proxy.ToServer) // pg_dump
	toSource.SilenceAt("TO STDOUT", proxy.ToClient)
	toTarget.SilenceAt("FROM STDIN", proxy.ToClient)
	toTarget.SilenceAt(`CREATE INDEX "sale_amount"`, proxy.ToServer)
	unheard := func() []string { return slices.Concat(toSource.Unheard(), toTarget.Unheard()) }

	w := harness.Link(t, toSource.Via(source.URL())+briefSilence, toTarget.Via(target.URL())+briefSilence)
	node := w.Start("sync")
	for left := len(unheard()); left > 0; left-- { // each silence has a patience of its own
		pgtest.Eventually(t, func() error {
			if texts := unheard(); len(texts) >= left {
				return fmt.Errorf("nobody sent %q", texts)
			}
			return nil
		})
	}
	node.AwaitOutput("first copy done")

	toSource.SilenceAt("has handed its writes", proxy.ToClient)        // the fence
	toTarget.SilenceAt("INSERT INTO waybill.handover", proxy.ToClient) // the decision
	pgtest.Eventually(t, func() error {                                // as its error says, the same command finishes the work
		if result := w.Run("switchover"); result.Status != 0 {
			time.Sleep(300 * time.Millisecond)
			return errors.New(result.Output())
		}
		return nil
	})
	if texts := unheard(); len(texts) > 0 {
		t.Errorf("nobody sent %q", texts)
	}
	if !node.Running() {
		t.Fatalf("the node gave up:\n%s", node.Output())
	}
	if source.Try("DELETE FROM sale") == nil {
		t.Error("the old source takes writes")
	}
	target.Exec("INSERT INTO sale (amount) VALUES (0)")
	source.Await("SELECT count(*) FROM sale", "1001")
	pgtest.Equal(t, source, target)
}
