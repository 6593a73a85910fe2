package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/blob"
	"waybill/internal/fault"
	"waybill/internal/lifecycle/archive"
	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// Erased is the result of Erase.
type Erased struct {
	Group    string        `json:"group"`
	Applied  bool          `json:"applied"`
	Complete bool          `json:"complete"` // every place was searched
	Rows     int64         `json:"rows"`     // that matched
	Places   []ErasedPlace `json:"places"`
	Skipped  []string      `json:"skipped,omitempty"` // the tables that lack a column of the condition
	Copies   []string      `json:"copies"`            // where the rows may still be
}

// ErasedPlace is one table in one stage, or in the archive.
type ErasedPlace struct {
	Stage  string `json:"stage"`
	Table  string `json:"table"`
	Rows   int64  `json:"rows"`
	Others int64  `json:"others"` // the rows that stay
	Files  int    `json:"files"`  // that had matching rows
}

type eraser struct {
	*session
	Erased
	where    condition
	fitting  map[*partition.Table]bool
	failures []error // each keeps one place from being done
}

// Erase counts the rows that match a condition in every stage and in the archive, and with apply deletes
// them. Each place changes all at once, so after a kill or an error the same command finishes the work.
func Erase(ctx context.Context, spec Spec, where string, apply bool) (Erased, error) {
	e := &eraser{session: newSession(spec, false), where: condition(where), fitting: map[*partition.Table]bool{}}
	defer e.close(ctx)
	e.Erased = Erased{Group: spec.Name, Applied: apply, Places: []ErasedPlace{}}
	if strings.TrimSpace(where) == "" {
		return e.Erased, &pg.UserError{What: "no rows were named", Next: `give a condition, as in --where "customer_id = 7"`}
	}
	if err := e.open(ctx); err != nil {
		return e.Erased, err
	}
	// The first stage comes last, in case the condition looks something up there.
	err := e.eachFile(ctx, func(on shelf, f file) error { return e.note(ctx, e.eraseFile(ctx, on, f)) })
	for _, st := range slices.Backward(e.stages) {
		for i := 0; i < len(st.shards) && err == nil; i++ {
			err = e.eraseShard(ctx, st, st.shards[i])
		}
	}
	err = errors.Join(append(e.failures, err)...)
	e.Complete, e.Copies = err == nil, e.copies()
	return e.Erased, err
}

// note goes on after a failure that concerns one place, since every row that can go should.
func (e *eraser) note(ctx context.Context, err error) error {
	if _, explained := errors.AsType[*pg.UserError](err); ctx.Err() == nil && (explained || errors.Is(err, blob.ErrArchived)) {
		e.failures = append(e.failures, err)
		return nil
	}
	return err
}

func (e *eraser) open(ctx context.Context) error {
	if err := e.connectAll(ctx); err != nil {
		return err
	}
	if err := e.requireSettled(ctx, segment.Always); err != nil {
		return err
	}
	for _, st := range e.stages {
		for _, sh := range st.shards {
			if err := e.checkCondition(ctx, st, sh); err != nil {
				return err
			}
		}
	}
	if len(e.fitting) == 0 {
		return e.where.fitsNone(e.Tables)
	}
	return nil
}

func (e *eraser) checkCondition(ctx context.Context, st *stage, sh *shard) error {
	for _, name := range e.Tables {
		table := sh.tables[name]
		if table == nil {
			continue
		}
		if moving(st.shardMap, name) {
			return &pg.UserError{What: fmt.Sprintf("a range of %s is moving between shards", name), Next: "let the move end, and erase again"}
		}
		fits, err := e.where.fits(ctx, sh, table)
		if err != nil {
			return err
		}
		if fits {
			e.fitting[table] = true
			if err := e.requireSameEquality(ctx, sh, table); err != nil {
				return err
			}
		} else if sh == st.holder(name) {
			e.Skipped = append(e.Skipped, fmt.Sprintf("%s in stage %s", name, st.Name))
		}
	}
	return nil
}

// requireSameEquality refuses a table in which the condition's texts would compare otherwise than in the first stage.
func (e *eraser) requireSameEquality(ctx context.Context, sh *shard, table *partition.Table) error {
	holder := e.stages[0].holder(table.Name)
	if holder == nil {
		return nil
	}
	first := holder.tables[table.Name]
	for _, c := range first.Columns {
		want, have := first.Collations[c.Name], table.Collations[c.Name]
		if want == have || !want.Loose && !have.Loose {
			continue
		}
		read, err := e.where.reads(ctx, sh, table, c.Name)
		if err != nil {
			return err
		}
		if read {
			return &pg.UserError{
				What: fmt.Sprintf("column %s of %s has another collation on %s than on %s, so other rows would match", pg.Ident(c.Name), table.Name, sh.Name, holder.Name),
				Next: fmt.Sprintf("run ALTER TABLE %s ALTER COLUMN %s TYPE %s%s on %s, and erase again", table.Name, pg.Ident(c.Name), c.Type, want.Clause(), sh.Name),
			}
		}
	}
	return nil
}

func (e *eraser) count(stage string, table pg.Name, matching, others int64) *ErasedPlace {
	at := slices.IndexFunc(e.Places, func(p ErasedPlace) bool { return p.Stage == stage && p.Table == table.String() })
	if at < 0 {
		at, e.Places = len(e.Places), append(e.Places, ErasedPlace{Stage: stage, Table: table.String()})
	}
	e.Rows += matching
	e.Places[at].Rows += matching
	e.Places[at].Others += others
	return &e.Places[at]
}

func (e *eraser) eraseShard(ctx context.Context, st *stage, sh *shard) error {
	for _, name := range e.Tables {
		table := sh.tables[name]
		if !e.fitting[table] {
			continue
		}
		for _, p := range table.All() {
			matching, others, err := e.erasePartition(ctx, sh, table, p)
			if err == nil && !st.mirrors(sh, name) {
				e.count(st.Name, name, matching, others)
			} else if err != nil && e.note(ctx, fmt.Errorf("%s on %s: %w", p.Name, sh.Name, err)) != nil {
				return fmt.Errorf("%s on %s: %w", p.Name, sh.Name, err)
			}
		}
		if !e.Applied {
			continue
		}
		left, _, err := e.tally(ctx, sh.work, table.Name, name)
		if err != nil {
			return err
		}
		if left > 0 {
			e.failures = append(e.failures, &pg.UserError{
				What: fmt.Sprintf("%d matching rows are still in %s on %s", left, name, sh.Name),
				Next: "if the application writes such rows, stop that; then erase again",
			})
		}
	}
	return nil
}

// from gives a partition the name of its table, which the condition may use.
func from(relation, table pg.Name) string { return relation.SQL() + " AS " + pg.Ident(table.Name) }

func (e *eraser) tallySQL(relation, table pg.Name) string {
	return fmt.Sprintf("SELECT count(*) FILTER (WHERE %s), count(*) FILTER (WHERE NOT %[1]s) FROM %s", e.where.SQL(), from(relation, table))
}

func (e *eraser) tally(ctx context.Context, conn *pgx.Conn, relation, table pg.Name) (matching, others int64, err error) {
	err = e.where.within(ctx, conn, func(tx pgx.Tx) error {
		return tx.QueryRow(ctx, e.tallySQL(relation, table)).Scan(&matching, &others)
	})
	return matching, others, err
}

func (e *eraser) erasePartition(ctx context.Context, sh *shard, table *partition.Table, p partition.Partition) (matching, others int64, err error) {
	if matching, others, err = e.tally(ctx, sh.work, p.Name, table.Name); err != nil || !e.Applied || matching == 0 {
		return matching, others, err
	}
	// In one snapshot, so that the counts before and after differ by nothing but the deletion.
	begin := pgx.TxOptions{BeginQuery: "BEGIN ISOLATION LEVEL REPEATABLE READ; " + pg.ShortLocksSQL + "; " + partition.Origin.MarkSQL()}
	remove := func(tx pgx.Tx) error {
		if err := e.where.lendPath(ctx, tx); err != nil {
			return err
		}
		if err := tx.QueryRow(ctx, e.tallySQL(p.Name, table.Name)).Scan(&matching, &others); err != nil {
			return err
		}
		write := partition.Write{Events: partition.Delete, Partitions: []partition.Partition{p}, Catalog: sh.control}
		removed, err := table.Remove(ctx, tx, write, from(p.Name, table.Name)+" WHERE "+e.where.SQL())
		if err != nil {
			return err
		}
		var left, staying int64
		if err := tx.QueryRow(ctx, e.tallySQL(p.Name, table.Name)).Scan(&left, &staying); err != nil {
			return err
		}
		if removed != matching || left != 0 || staying != others {
			return errUnsteady
		}
		return nil
	}
	for range attempts {
		err = pg.RetryLocked(ctx, "erase from "+p.Name.String(), func() error { return pgx.BeginTxFunc(ctx, sh.work, begin, remove) })
		if pg.Code(err) != serializationFailure {
			break
		}
	}
	if err != nil {
		return 0, 0, err
	}
	return matching, others, fault.At(ctx, "erased")
}

var errUnsteady = &pg.UserError{
	What: "the condition matched other rows when it was asked again",
	Next: "write one that depends only on each row's own values",
}

// matches asks the last PostgreSQL stage which of a file's rows match.
func (e *eraser) matches(ctx context.Context, on shelf, f file) (matching rowSet, err error) {
	sh := e.lastSite().shards[0]
	err = e.unpack(ctx, sh, on, f, nil, func(u unpacked) error {
		for column, doubt := range u.doubts {
			if read, err := e.where.reads(ctx, sh, u.table, column); err != nil || read {
				return cmp.Or(err, doubt)
			}
		}
		return e.where.within(ctx, u.conn, func(tx pgx.Tx) error {
			matching, err = selectRows(ctx, tx, "SELECT "+rowNumber+" FROM "+u.rows.SQL()+" AND "+e.where.SQL())
			return err
		})
	})
	return matching, err
}

func (e *eraser) eraseFile(ctx context.Context, on shelf, f file) error {
	name := e.tableOf(f)
	if table := e.lastSite().shards[0].tables[name]; table != nil && !e.fitting[table] {
		return nil
	}
	if err := e.requireIntact(ctx, on, f); err != nil {
		return err
	}
	matching, err := e.matches(ctx, on, f)
	if err != nil {
		return err
	}
	stage, change := "archive", e.eraseArchived
	if !on.archived() {
		stage, change = on.stage.Name, e.eraseCold
	}
	if e.Applied {
		if err := change(ctx, on, f, matching); err != nil {
			return err
		}
	}
	if place := e.count(stage, name, matching.count(), f.Rows-matching.count()); matching != nil {
		place.Files++
	}
	return nil
}

func (e *eraser) eraseCold(ctx context.Context, on shelf, f file, matching rowSet) error {
	if matching == nil {
		return blob.Tidy(on.store, f.Key) // what a killed run left half written may have the rows
	}
	replacement, err := e.rewrite(ctx, on, []file{f}, matching)
	if err != nil {
		return err
	}
	return e.requireNone(ctx, on, replacement)
}

func (e *eraser) requireNone(ctx context.Context, on shelf, f file) error {
	left, err := e.matches(ctx, on, f)
	if err == nil && left != nil {
		return fmt.Errorf("%s: %w", on.path(f.Key), errUnsteady)
	}
	return err
}

func (e *eraser) eraseArchived(ctx context.Context, on shelf, f file, matching rowSet) error {
	part, _ := archive.PartOf(f.Key)
	if err := on.archive.DropDraft(ctx, part); err != nil {
		return err
	}
	if matching != nil {
		if err := e.rewriteArchived(ctx, on, f, matching); err != nil {
			return err
		}
	}
	return on.archive.EnsureManifest(ctx, part.Segment, e.now)
}

func (e *eraser) rewriteArchived(ctx context.Context, on shelf, f file, matching rowSet) error {
	part, _ := archive.PartOf(f.Key)
	if err := on.archive.DropManifest(ctx, part.Segment); err != nil {
		return err
	}
	staying := f.Rows - matching.count()
	if staying == 0 {
		return e.deleteFile(ctx, on, f.Key)
	}
	if err := e.forget(ctx, on, f.Key); err != nil {
		return err
	}
	if err := on.archive.Rewrite(ctx, part, matching.has); err != nil {
		return err
	}
	if err := fault.At(ctx, "rewritten"); err != nil {
		return err
	}
	if err := on.describe(ctx, &f); err != nil {
		return err
	}
	if f.Rows != staying {
		return fmt.Errorf("%s has %d rows, and should have %d", on.path(f.Key), f.Rows, staying)
	}
	if err := e.record(ctx, on, f); err != nil {
		return err
	}
	return e.requireNone(ctx, on, f)
}

func (e *eraser) copies() []string {
	copies := []string{
		"backups, WAL archives and standbys of the databases, and their deleted row versions until VACUUM has reused the space; " +
			"erase again if one takes a database's place",
		"backups of the cold stage and the archive, and older object versions in a bucket that keeps them; erase again if you put a file back",
		"saved rows and the history for undo, if a link reads these tables; to list them, run waybill saved list",
	}
	for _, st := range e.stages {
		for _, other := range st.writer.Others {
			copies = append(copies, fmt.Sprintf("site %s, until its link has applied the deletions; after a failover to it, erase again", other.Name))
		}
	}
	if e.Subject != nil {
		copies = append(copies, "the names of orphaned subjects, in "+e.Options.ReportDir+" and in waybill.lifecycle_parts")
	}
	return copies
}
