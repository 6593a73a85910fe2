package schema

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema/plan"
	"waybill/internal/task"
)

// smallTable is the size up to which a table's indexes take less time to build than to ask for.
const smallTable = 1 << 20

// builder runs the statements that follow a first copy's rows, on several connections. It passes
// over one that is refused: its index exists already, or the planner will name the trouble.
type builder struct {
	target pg.Endpoint

	mu    sync.Mutex
	built map[string]bool // the statements that have succeeded
}

func (b *builder) run(ctx context.Context, conn *pgx.Conn, jobs []plan.Job) error {
	workers := max(2, min(runtime.GOMAXPROCS(0), 4))
	lots, err := allot(ctx, conn, jobs, workers)
	if err != nil {
		return fmt.Errorf("measure the target's tables: %w", err)
	}
	queue := make(chan []string, len(lots))
	for _, lot := range lots {
		queue <- lot
	}
	close(queue)
	group, ctx := task.WithContext(ctx)
	for range min(len(lots), workers) {
		group.Go(func() error {
			return b.target.With(ctx, func(conn *pgx.Conn) error {
				for lot := range queue {
					if err := b.build(ctx, conn, lot); err != nil {
						return fmt.Errorf("build the target's indexes: %w", err)
					}
				}
				return nil
			})
		})
	}
	return group.Wait()
}

// allot gives each large table a lot of its own, largest first, and deals the small ones out to one lot for each worker.
func allot(ctx context.Context, conn *pgx.Conn, jobs []plan.Job, workers int) (lots [][]string, err error) {
	if len(jobs) == 0 {
		return nil, nil
	}
	var names []string
	for _, j := range jobs {
		names = append(names, j.Table)
	}
	var sizes map[string]int64
	err = conn.QueryRow(ctx, "SELECT json_object_agg(name, coalesce(pg_relation_size(to_regclass(name)), 0)) FROM unnest($1::text[]) name",
		pg.Once, names).Scan(&sizes)
	slices.SortStableFunc(jobs, func(a, b plan.Job) int { return cmp.Compare(sizes[b.Table], sizes[a.Table]) })
	small := make([][]string, workers)
	for i, j := range jobs {
		if sizes[j.Table] > smallTable {
			lots = append(lots, j.Statements)
		} else {
			small[i%workers] = append(small[i%workers], j.Statements...)
		}
	}
	return append(lots, slices.DeleteFunc(small, func(lot []string) bool { return lot == nil })...), err
}

// buildSettings need no durable commit: Finish's own comes later.
const buildSettings = `SET synchronous_commit = off;
	SELECT set_config(name, '256MB', false) FROM pg_settings WHERE name = 'maintenance_work_mem' AND setting::int8 < 262144`

// build sends a whole lot at once. Each statement is a transaction.
func (b *builder) build(ctx context.Context, conn *pgx.Conn, lot []string) error {
	return pg.RetryLocked(ctx, "build an index", func() error {
		messages := []string{buildSettings}
		for _, sql := range lot {
			messages = append(messages, pg.ShortLocksSQL+"; "+sql)
		}
		replies, err := pg.Exchange(ctx, conn.PgConn(), messages...)
		if err != nil {
			return err
		}
		if replies[0].Err != nil {
			return replies[0].Err
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		var waiting []string
		for i, reply := range replies[1:] {
			switch {
			case reply.Err == nil:
				b.built[lot[i]] = true
			case pg.Locked(reply.Err):
				waiting, err = append(waiting, lot[i]), reply.Err
			case !refusal(reply.Err):
				return reply.Err
			}
		}
		lot = waiting
		return err
	})
}
