package lane

import (
	"context"
	"time"

	"waybill/internal/pg"
)

// watchLinger spares a stream that is full of DDL a new session for each transaction.
const watchLinger = 5 * time.Second

// lockWatch is on while a lane's transaction may lock the target's readers out,
// as DDL and TRUNCATE do, so that a frozen node cannot keep them out.
type lockWatch struct {
	ctx      context.Context // the watch ends with it
	stop     func()          // nil while it is off
	neededAt time.Time
}

// need must come before the locks are taken.
func (w *lockWatch) need(ctx context.Context, target pg.Endpoint) {
	if w.stop == nil || w.ctx.Err() != nil {
		w.ctx, w.stop = ctx, target.WatchLocks(ctx)
	}
	w.neededAt = time.Now()
}

// rest is for when no transaction is open.
func (w *lockWatch) rest() {
	if w.stop != nil && time.Since(w.neededAt) > watchLinger {
		w.end()
	}
}

func (w *lockWatch) end() {
	if w.stop != nil {
		w.stop()
		w.stop = nil
	}
}
