package lifecycle

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/archive"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

// survey is a part's rows in one snapshot, sorted into those that move, orphans and gaps.
type survey struct {
	relation    *pg.Table
	fingerprint fingerprint
	first, last time.Time // in the first and the last of the next stage's segments that rows move to; no row is before first

	moving, orphaned, gaps int64
	orphans                map[string]int64 // by subject, as reports spell it
	missingSeries          []string

	// SQL conditions that are never NULL. An orphan is never a gap.
	isOrphan, isGap string
}

// movingRows is the rows of the surveyed part that go to the next stage.
func (v *survey) movingRows(p *part) rows.Query {
	return p.rows().And(rows.Condition("NOT (" + v.isOrphan + " OR " + v.isGap + ")"))
}

// leavingRows is all of its rows but the gaps.
func (v *survey) leavingRows(p *part) rows.Query {
	return p.rows().And(rows.Condition("NOT " + v.isGap))
}

// fingerprint changes with any write to a part. It covers which row versions
// exist, not their values, and so costs a fraction of a digest.
type fingerprint struct {
	rows    int64
	sum     int64
	columns int // ever added, so it sees a column whose values no row stores
}

// versionSum cuts the versions' hashes to 32 bits, so that their sum is a bigint.
func versionSum(tx pgx.Tx) string {
	xmin := "hashxid(xmin)"
	if pg.Major(tx.Conn().PgConn()) < 18 { // where only a record can hash an xid
		xmin = "hash_record_extended(ROW(xmin), 0)"
	}
	return "coalesce(sum((hashtidextended(ctid, " + xmin + ") >> 32)::int4), 0)"
}

const columnCountSQL = "SELECT relnatts FROM pg_class WHERE oid = $1"

func (p *part) fingerprint(ctx context.Context, tx pgx.Tx) (f fingerprint, err error) {
	err = tx.QueryRow(ctx, "SELECT count(*), "+versionSum(tx)+", ("+columnCountSQL+") FROM "+p.rows().SQL(), p.OID).Scan(&f.rows, &f.sum, &f.columns)
	return f, err
}

func (p *part) rows() rows.Query {
	return rows.Query{From: p.Name.SQL(), View: rows.Condition(p.where())}
}

// snapshot opens a transaction on the part. The lock comes first, because a
// table that is rewritten after a snapshot reads as empty in it.
func (p *part) snapshot(ctx context.Context) (pgx.Tx, error) {
	p.shard.watchLocks(ctx)
	return p.shard.work.BeginTx(ctx, pgx.TxOptions{BeginQuery: "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL enable_sort = off; LOCK " +
		p.Name.SQL() + " IN ACCESS SHARE MODE"})
}

// subjectTally is one subject's share of a part.
type subjectTally struct {
	rows, gaps    int64
	first, last   time.Time
	missingSeries []string
}

// census gathers a survey's tallies. Rows without a subject are under nameless, and are never orphans.
type census struct {
	judge    *judge
	subjects map[string]*subjectTally
	nameless *subjectTally
	pending  []seriesTally // not yet looked up
	oneCell  bool          // the part lies within one segment of the next stage, so its rows' times need no reading
}

type seriesTally struct {
	subject *subjectTally
	series  string
	rows    int64
}

const seriesBatch = 10_000

// survey judges a part's rows. A mirror's need no judging, nor do those that are leaving the last stage.
func (j *judge) survey(ctx context.Context, tx pgx.Tx, st *stage, p *part) (*survey, error) {
	v := &survey{isOrphan: "false", isGap: "false", orphans: map[string]int64{}, first: segment.Max, last: segment.Min}
	var err error
	if v.relation, err = pg.LoadTable(ctx, tx, p.Name); err != nil {
		return nil, err
	}
	if v.relation.OID != p.OID {
		return nil, fmt.Errorf("%s was replaced by another table just now; run again", p)
	}
	if j.session.next(st) == nil || p.mirror {
		v.fingerprint, err = p.fingerprint(ctx, tx)
		v.moving = v.fingerprint.rows
		if err == nil && j.session.next(st) != nil && v.moving > 0 {
			err = p.requireMirrored(ctx, tx, st.holder(p.table.Name), v.relation)
		}
		return v, err
	}
	subject, series, err := j.identities(p, v.relation)
	if err != nil {
		return nil, err
	}
	c := &census{judge: j, subjects: map[string]*subjectTally{}, nameless: newTally()}
	c.oneCell = !p.table.Axis.Grid(j.session.next(st).Segment).Cell(p.Window.From).To.Before(p.Window.To)
	if v.fingerprint, err = c.take(ctx, tx, p, subject, series); err != nil {
		return nil, err
	}
	names := slices.Sorted(maps.Keys(c.subjects))
	gone, err := j.missingSubjects(ctx, tx, p, subject, names)
	if err == nil {
		err = j.requireFewVanished(ctx, names, gone)
	}
	if err != nil {
		return nil, err
	}
	v.sum(c, gone)
	if c.oneCell {
		v.first, v.last = p.Window.From, p.Window.From
	}
	v.isOrphan = among(subject, gone)
	if v.gaps > 0 {
		v.isGap = "(" + among(series, v.missingSeries) + " AND NOT " + v.isOrphan + ")"
	}
	return v, nil
}

func newTally() *subjectTally { return &subjectTally{first: segment.Max, last: segment.Min} }

// identities gives the SQL for a row's subject and series, as text.
func (j *judge) identities(p *part, relation *pg.Table) (subject, series string, err error) {
	column := func(l *Lookup, otherwise string) string {
		if l == nil {
			return otherwise + "::text"
		}
		if relation.Column(l.Column) == nil {
			err = &pg.UserError{What: fmt.Sprintf("table %s has no column %s", p.table.Name, pg.Ident(l.Column)), Next: "correct the group's subject or series"}
		}
		return pg.Ident(l.Column) + `::text COLLATE "C"`
	}
	subject, series = column(j.session.Subject, pg.Literal(p.table.Name.String())), column(j.session.Series, "NULL")
	return subject, series, err
}

func among(expression string, names []string) string {
	if len(names) == 0 {
		return "false"
	}
	literals := make([]string, len(names))
	for i, name := range names {
		literals[i] = pg.Literal(name)
	}
	return "(" + expression + " = ANY (ARRAY[" + strings.Join(literals, ", ") + "])) IS TRUE"
}

func (c *census) take(ctx context.Context, tx pgx.Tx, p *part, subjectSQL, seriesSQL string) (f fingerprint, err error) {
	if err := tx.QueryRow(ctx, columnCountSQL, p.OID).Scan(&f.columns); err != nil {
		return f, err
	}
	endsSQL := fmt.Sprintf("ARRAY[min(%s), max(%[1]s)]::text[]", p.table.Axis.Column)
	if c.oneCell {
		endsSQL = "'{}'::text[]"
	}
	rows, _ := tx.Query(ctx, fmt.Sprintf("SELECT %s, %s, count(*), %s, %s FROM %s GROUP BY 1, 2",
		subjectSQL, seriesSQL, versionSum(tx), endsSQL, p.rows().SQL())) // ForEachRow reports the error
	var subject, series *string
	var count, sum int64
	var ends []string
	_, err = pgx.ForEachRow(rows, []any{&subject, &series, &count, &sum, &ends}, func() error {
		f.rows, f.sum = f.rows+count, f.sum+sum
		tally := c.tally(subject)
		tally.rows += count
		for _, text := range ends {
			point, err := p.table.Axis.Parse(text)
			if err != nil {
				return err
			}
			tally.first, tally.last = earlier(tally.first, point), later(tally.last, point)
		}
		if series != nil {
			c.pending = append(c.pending, seriesTally{tally, *series, count})
		}
		if len(c.pending) < seriesBatch {
			return nil
		}
		return c.lookUpSeries(ctx)
	})
	if err != nil {
		return f, err
	}
	return f, c.lookUpSeries(ctx)
}

func (c *census) tally(subject *string) *subjectTally {
	if subject == nil {
		return c.nameless
	}
	if c.subjects[*subject] == nil {
		c.subjects[*subject] = newTally()
	}
	return c.subjects[*subject]
}

func (c *census) lookUpSeries(ctx context.Context) error {
	if len(c.pending) == 0 {
		return nil
	}
	names := make([]string, len(c.pending))
	for i, t := range c.pending {
		names[i] = t.series
	}
	missing, err := c.judge.series.Missing(ctx, names)
	slices.Sort(missing)
	for _, t := range c.pending {
		if _, found := slices.BinarySearch(missing, t.series); found {
			t.subject.gaps += t.rows
			t.subject.missingSeries = append(t.subject.missingSeries, t.series)
		}
	}
	c.pending = c.pending[:0]
	return err
}

func (v *survey) sum(c *census, gone []string) {
	for _, name := range gone {
		v.orphaned += c.subjects[name].rows
		v.orphans[archive.SubjectName(name)] += c.subjects[name].rows
		delete(c.subjects, name)
	}
	for _, t := range append(slices.Collect(maps.Values(c.subjects)), c.nameless) {
		v.moving += t.rows - t.gaps
		v.gaps += t.gaps
		v.first, v.last = earlier(v.first, t.first), later(v.last, t.last)
		v.missingSeries = append(v.missingSeries, t.missingSeries...)
	}
	slices.Sort(v.missingSeries)
	v.missingSeries = slices.Compact(v.missingSeries)
}

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
