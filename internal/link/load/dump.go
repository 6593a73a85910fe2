package load

import (
	"context"

	"waybill/internal/link/source"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/task"
)

// dump is pg_dump at work in a snapshot. It makes many round trips, so the rest of a load goes on beside it.
type dump struct {
	running *task.Task
	cancel  context.CancelFunc
	script  *schema.Script
}

func startDump(ctx context.Context, s *source.Shard, snapshot pg.Export) *dump {
	ctx, cancel := context.WithCancel(ctx)
	d := &dump{cancel: cancel}
	d.running = task.Go(func() (err error) {
		d.script, err = schema.Dump(ctx, s.Endpoint, snapshot.ID, s.Link.Selection())
		return err
	})
	return d
}

func (d *dump) wait() (*schema.Script, error) {
	err := d.running.Wait()
	return d.script, err
}

// stop ignores a nil dump.
func (d *dump) stop() {
	if d != nil {
		d.cancel()
		_ = d.running.Wait() // whoever needed the script has had the error
	}
}
