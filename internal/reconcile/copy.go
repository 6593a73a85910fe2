package reconcile

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/rows"
)

// Component is the target's record of the chunks that unfinished copies have committed.
var Component = pg.Component{Name: "copy", Steps: []string{`
CREATE TABLE waybill.copied (
  copy text,
  table_schema text,
  table_name text,
  first_page bigint,
  end_page bigint NOT NULL,
  layout text NOT NULL,    -- what the page numbers refer to
  horizon bigint NOT NULL, -- the chunk has every change below this transaction id
  PRIMARY KEY (copy, table_schema, table_name, first_page))`,
}, Drop: "DROP TABLE waybill.copied"}

const (
	chunkPages = 8192 // 64 MiB
	endOfTable = math.MaxUint32
)

// Copied is the result of a Copy.
type Copied struct {
	Rows int64 // written by this call

	// Resumed means that earlier attempts copied some of the rows, as of their own
	// snapshots. The caller must then Recover from Horizon.
	Resumed bool
	Horizon change.XID
}

// chunk is a range of a table's pages.
type chunk struct {
	*pair
	first, end int64
	filter     string // of rows, or ""
}

// copier is one attempt at a copy.
type copier struct {
	id         string
	chunkPages int64
	history    string // the source's cluster and timeline
	snapshot   change.Snapshot
	horizon    change.XID
	resumed    bool
	rows       atomic.Int64
}

// Copy fills empty scopes from the source's snapshot, in parallel chunks. Each
// commits together with its record under id, so a later call with a newer
// snapshot copies only the rest. The target needs Component.
func (j Job) Copy(ctx context.Context, id string, scopes []Scope) (Copied, error) {
	return j.copy(ctx, &copier{id: id, chunkPages: chunkPages}, scopes)
}

func (j Job) copy(ctx context.Context, c *copier, scopes []Scope) (Copied, error) {
	if j.Source.Snapshot.ID == "" {
		holder, err := j.Source.Endpoint.Connect(ctx)
		if err != nil {
			return Copied{}, err
		}
		defer pg.Close(holder)
		if j.Source.Snapshot, err = pg.ExportSnapshot(ctx, holder); err != nil {
			return Copied{}, err
		}
	}
	c.snapshot, c.horizon = j.Source.Snapshot.Snapshot, j.Source.Snapshot.Xmin
	first, pairs, err := j.start(ctx, scopes, true)
	if err != nil {
		return Copied{}, err
	}
	defer first.close()
	tasks, rows, err := c.plan(ctx, first, pairs)
	if err != nil {
		return Copied{}, fmt.Errorf("plan the copy (%s): %w", j.lane(), err)
	}
	task := j.Gauge.Start(ctx, progress.Copying, j.lane(), len(pairs), rows)
	defer task.Done()
	left := chunksLeft(tasks)
	task.Finish(len(pairs)-len(left), 0)
	err = share(ctx, first, tasks, func(ctx context.Context, w *worker, chunks []chunk) error {
		if err := c.commit(ctx, w, chunks, task); err != nil {
			return err
		}
		for _, done := range chunks {
			if left[done.pair].Add(-1) == 0 {
				task.Finish(1, 0)
			}
		}
		return nil
	})
	return Copied{Rows: c.rows.Load(), Resumed: c.resumed, Horizon: c.horizon}, err
}

// chunksLeft counts the chunks of each table that has any.
func chunksLeft(tasks [][]chunk) map[*pair]*atomic.Int64 {
	left := map[*pair]*atomic.Int64{}
	for _, next := range slices.Concat(tasks...) {
		if left[next.pair] == nil {
			left[next.pair] = new(atomic.Int64)
		}
		left[next.pair].Add(1)
	}
	return left
}

// ForgetCopy removes the record of a copy that is finished or abandoned.
func ForgetCopy(ctx context.Context, q pg.Querier, id string) error {
	return pg.IfInstalled(ctx, q, Component, func() error {
		_, err := q.Exec(ctx, "DELETE FROM waybill.copied WHERE copy = $1", pg.Once, id)
		return err
	})
}

// historySQL names what transaction ids and page numbers belong to. A standby has
// no timeline of its own to name.
const historySQL = `SELECT system_identifier || '/' ||
	CASE WHEN pg_is_in_recovery() THEN '' ELSE left(pg_walfile_name(pg_current_wal_lsn()), 8) END FROM pg_control_system()`

// layout changes whenever a table's pages, or the rows wanted from them, may be others.
func (c *copier) layout(p *pair) string {
	types := make([]string, len(p.source.Columns))
	for i, column := range p.source.Columns {
		types[i] = fmt.Sprintf("%d:%d", p.source.attnums[i], column.TypeOID)
	}
	return fmt.Sprintf("%s %d %d %s %s", c.history, p.source.OID, p.source.filenode, strings.Join(types, ","), rows.Filter(p.view())+p.Rule.String())
}

// committed is what earlier attempts recorded for one table.
type committed struct {
	ends    map[int64]int64 // by first page
	layout  string
	horizon change.XID
}

func (c *copier) readCommitted(ctx context.Context, q pg.Querier) (map[pg.Name]*committed, error) {
	tables := map[pg.Name]*committed{}
	var name pg.Name
	var first, end int64
	var found committed
	rows, _ := q.Query(ctx, `SELECT table_schema, table_name, first_page, end_page, layout, horizon
		FROM waybill.copied WHERE copy = $1`, pg.Once, c.id) // ForEachRow reports the error
	_, err := pgx.ForEachRow(rows, []any{&name.Schema, &name.Name, &first, &end, &found.layout, &found.horizon}, func() error {
		if tables[name] == nil {
			tables[name] = &committed{map[int64]int64{}, found.layout, found.horizon}
		}
		tables[name].ends[first], tables[name].horizon = end, min(tables[name].horizon, found.horizon)
		return nil
	})
	return tables, err
}

func (c *copier) lockKey() string {
	return fmt.Sprintf("%d, hashtext(%s)", pg.LockCopy, pg.Literal(c.id))
}

// plan lists the transactions that remain, and estimates their rows.
func (c *copier) plan(ctx context.Context, w *worker, pairs []*pair) (tasks [][]chunk, rows int64, err error) {
	var done map[pg.Name]*committed
	err = together(ctx, func(ctx context.Context) error {
		return w.source.conn.QueryRow(ctx, historySQL, pg.Once).Scan(&c.history)
	}, func(ctx context.Context) error {
		// A process that was killed may have left a commit under way.
		awaitCommits := pg.Do(ctx, "SELECT pg_advisory_xact_lock("+c.lockKey()+")")
		return pg.Together(ctx, w.target.conn, awaitCommits, pg.Into(ctx, &done, c.readCommitted))
	})
	if err != nil {
		return nil, 0, err
	}
	for _, p := range pairs {
		switch earlier := done[p.Table]; {
		case earlier == nil:
		case earlier.layout == c.layout(p) && sinceSQL(earlier.horizon, c.snapshot) != "":
			c.resumed, c.horizon = true, min(c.horizon, earlier.horizon)
		default:
			delete(done, p.Table)
			if err := c.startOver(ctx, w, p); err != nil {
				return nil, 0, err
			}
		}
	}
	for _, batch := range batches(pairs) {
		var shared []chunk
		for _, p := range batch {
			for _, next := range c.remaining(p, done[p.Table]) {
				rows += p.source.rows * max(min(next.end, p.source.pages)-next.first, 0) / max(p.source.pages, 1)
				if p.batched() && p.source.pages <= c.chunkPages {
					shared = append(shared, next)
				} else {
					tasks = append(tasks, []chunk{next})
				}
			}
		}
		if shared != nil {
			tasks = append(tasks, shared)
		}
	}
	return tasks, rows, nil
}

func (c *copier) startOver(ctx context.Context, w *worker, p *pair) error {
	return pg.WithShortLocks(ctx, w.target.conn, "empty table "+p.Table.String(), func(tx pgx.Tx) error {
		if err := w.job.claim(ctx, w.target); err != nil {
			return err
		}
		if _, err := w.target.deleteWhere(ctx, p, "true"); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, "DELETE FROM waybill.copied WHERE (copy, table_schema, table_name) = ($1, $2, $3)", c.id, p.Table.Schema, p.Table.Name)
		return err
	})
}

// remaining lists a table's chunks that have not been committed. A row that was
// updated since an earlier attempt may have moved from a copied page into one of
// them, so they leave out rows past the horizon, and no key arrives twice.
func (c *copier) remaining(p *pair, earlier *committed) []chunk {
	var filter string
	var ends map[int64]int64
	if earlier != nil {
		filter, ends = "NOT "+sinceSQL(c.horizon, c.snapshot), earlier.ends
	}
	var lastCommitted int64
	for first := range ends {
		lastCommitted = max(lastCommitted, first)
	}
	var chunks []chunk
	for first := int64(0); first != endOfTable; {
		end, committed := ends[first]
		if !committed {
			if end = first + c.chunkPages; end >= p.source.pages && end > lastCommitted {
				end = endOfTable
			}
			chunks = append(chunks, chunk{p, first, end, filter})
		}
		first = end
	}
	return chunks
}

func (c chunk) condition() string {
	conditions := []string{fmt.Sprintf("ctid >= '(%d,0)'", c.first)}
	if c.end != endOfTable {
		conditions = append(conditions, fmt.Sprintf("ctid < '(%d,0)'", c.end))
	}
	if c.filter != "" {
		conditions = append(conditions, c.filter)
	}
	return strings.Join(conditions, " AND ")
}

// commit copies chunks and records them, in one target transaction.
func (c *copier) commit(ctx context.Context, w *worker, chunks []chunk, task progress.Task) error {
	pairs, records := make([]*pair, len(chunks)), make([]string, len(chunks))
	for i, next := range chunks {
		pairs[i] = next.pair
		records[i] = fmt.Sprintf("(%s, %s, %s, %d, %d, %s, %d)", pg.Literal(c.id), pg.Literal(next.Table.Schema),
			pg.Literal(next.Table.Name), next.first, next.end, pg.Literal(c.layout(next.pair)), c.horizon)
	}
	var copied int64
	err := w.holding(ctx, pairs, func() error {
		err := together(ctx, func(ctx context.Context) error {
			return w.target.exec(ctx, w.job.claimSQL()+";"+useIndexes) // a constraint's function may run queries of its own
		}, func(ctx context.Context) error {
			// Left to itself, the planner reads the whole table for a range that is much of it.
			return w.source.exec(ctx, "SET LOCAL enable_seqscan = off; SET LOCAL max_parallel_workers_per_gather = 0")
		})
		if err != nil {
			return err
		}
		if copied, err = w.copyChunks(ctx, chunks, task); err != nil {
			return err
		}
		return w.target.exec(ctx, "SELECT pg_advisory_xact_lock_shared("+c.lockKey()+"); INSERT INTO waybill.copied VALUES "+strings.Join(records, ", "))
	})
	if err == nil {
		c.rows.Add(copied)
	}
	return err
}
