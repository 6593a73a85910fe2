package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"waybill/internal/pg"
	"waybill/internal/progress"
)

const (
	defaultMaxKeys = 100
	rowTextLength  = 200 // of a keyless row in a report
	nullText       = `\N`
)

// CompareOptions limit a comparison.
type CompareOptions struct {
	RowsOnly bool // leave out the index checks
	MaxKeys  int  // rows listed for each table; 0 means 100

	// Patience is how long CompareUnlinked lets a row stay different before it
	// calls that loss rather than lag. 0 means 5 seconds.
	Patience time.Duration
}

// findings gathers a Report from several goroutines.
type findings struct {
	mu     sync.Mutex
	report Report
}

func (f *findings) add(part Report) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.report.add(&part)
}

// Compare reports how the target's scopes differ from the source's, each side as
// of its snapshot, and which of the target's indexes disagree with their tables.
func (j Job) Compare(ctx context.Context, scopes []Scope, options CompareOptions) (*Report, error) {
	return j.compare(ctx, scopes, options, func(ctx context.Context, first *worker, pairs []*pair, found *findings) error {
		return first.eachUnequal(ctx, pairs, found, func(ctx context.Context, w *worker, p *pair, filters []filter) error {
			report, err := w.describe(ctx, p, filters, options.MaxKeys)
			if err == nil && report.Differences() == 0 {
				err = errors.New("its digests differ, but none of its rows does")
			}
			found.add(Report{Tables: []TableReport{report}, Objects: p.explainGenerated(report)})
			return err
		})
	})
}

// compare does what all comparisons share, and leaves the rows to compareRows.
func (j Job) compare(ctx context.Context, scopes []Scope, options CompareOptions,
	compareRows func(context.Context, *worker, []*pair, *findings) error,
) (*Report, error) {
	first, all, err := j.start(ctx, scopes, false)
	if err != nil {
		return nil, err
	}
	defer first.close()
	var found findings
	var pairs []*pair
	for _, p := range all {
		differences, ok := p.schemaDifferences(j)
		if found.add(Report{Objects: differences}); ok {
			pairs = append(pairs, p)
		}
	}
	rows := func(ctx context.Context) error { return compareRows(ctx, first, pairs, &found) }
	indexes := func(ctx context.Context) error { return j.checkIndexes(ctx, pairs, &found) }
	switch {
	case options.RowsOnly:
		err = rows(ctx)
	case j.Workers == 1:
		if err = rows(ctx); err == nil {
			first.close() // its snapshots hold back vacuum, and the index checks need none
			err = indexes(ctx)
		}
	default:
		err = together(ctx, rows, indexes)
	}
	if err != nil {
		return nil, err
	}
	found.report.sort()
	return &found.report, nil
}

// eachUnequal digests every pair, and calls visit, with the table still held, for each that differs.
func (w *worker) eachUnequal(ctx context.Context, pairs []*pair, found *findings, visit func(context.Context, *worker, *pair, []filter) error) error {
	task := w.job.show(ctx, progress.Verifying, pairs)
	defer task.Done()
	return share(ctx, w, batches(pairs), func(ctx context.Context, w *worker, batch []*pair) error {
		defer func() { task.Finish(len(batch), estimatedRows(batch)) }()
		return w.holding(ctx, batch, func() error {
			digests, err := w.digests(ctx, batch)
			if err != nil {
				return err
			}
			for i, p := range batch {
				source, target := digests.source[i], digests.target[i]
				if found.add(Report{TablesCompared: 1, RowsCompared: source.Rows}); source == target {
					continue
				}
				filters, err := w.narrowByDigest(ctx, p, max(source.Rows, target.Rows))
				if err == nil {
					err = visit(ctx, w, p, filters)
				}
				if err != nil {
					return fmt.Errorf("compare table %s (%s): %w", p.Table, w.job.lane(), err)
				}
			}
			return nil
		})
	})
}

func (t *TableReport) count(d difference) {
	switch d.kind() {
	case Missing:
		t.Missing++
	case Extra:
		t.Extra++
	default:
		t.Changed++
	}
}

// describe counts the differences among the filters' rows, and names the first of them.
func (w *worker) describe(ctx context.Context, p *pair, filters []filter, maxKeys int) (TableReport, error) {
	report := TableReport{Table: p.Table, From: w.source.shard, To: w.target.shard, KeyColumns: columnNames(p.key)}
	var listed []difference
	err := w.diff(ctx, p, filters, func(d difference) error {
		if report.count(d); len(listed) < cmp.Or(maxKeys, defaultMaxKeys) {
			listed = append(listed, d)
		}
		return nil
	})
	if err != nil {
		return report, err
	}
	tids := addresses(listed)
	details, err := onBoth(ctx, w, func(ctx context.Context, s *session) (map[string]detail, error) {
		if s == w.source {
			return s.details(ctx, p, tids.source)
		}
		return s.details(ctx, p, tids.target)
	})
	if err != nil {
		return report, err
	}
	for _, d := range listed {
		report.Rows = append(report.Rows, p.name(d, details.source[d.source.String()], details.target[d.target.String()]))
	}
	sortRows(report.Rows)
	return report, nil
}

// detail is what a report needs to know of one row.
type detail struct {
	RowDifference
	hashes []string // of pair.columns
}

// labelSQL is the select list that label reads.
func (p *pair) labelSQL() string {
	if len(p.key) == 0 {
		return fmt.Sprintf("left(ROW(%s)::text, %d)", pg.Idents(columnNames(p.shared())), rowTextLength)
	}
	return pg.Idents(columnNames(p.key))
}

// shared lists the target's columns that the source sends, in the target's order.
func (p *pair) shared() []pg.Column {
	return slices.DeleteFunc(slices.Clone(p.target.Columns), func(c pg.Column) bool { return !p.sends(c.Name) })
}

func (p *pair) label(values [][]byte) (row RowDifference) {
	if len(p.key) == 0 {
		return RowDifference{Row: string(values[0])}
	}
	for _, value := range values {
		row.Key = append(row.Key, *cmp.Or(textOf(value), new(nullText)))
	}
	return row
}

// details fetches rows by the text of their tids.
func (s *session) details(ctx context.Context, p *pair, tids []tid) (map[string]detail, error) {
	hashes := make([]string, len(p.columns))
	for i := range p.columns {
		hashes[i] = s.row(p.columns[i : i+1])
	}
	details := make(map[string]detail, len(tids))
	sql := "SELECT ctid, ARRAY[" + strings.Join(hashes, ", ") + "]::int8[], " + p.labelSQL() + p.from(s) + " AND " + atSQL(tids)
	return details, s.scan(ctx, sql, func(values [][]byte) error {
		details[string(values[0])] = detail{p.label(values[2:]), strings.Split(strings.Trim(string(values[1]), "{}"), ",")}
		return nil
	})
}

func (p *pair) name(d difference, source, target detail) RowDifference {
	row := source.RowDifference
	if d.source == 0 {
		row = target.RowDifference
	}
	if row.Kind = d.kind(); row.Kind == Changed {
		for i, c := range p.columns {
			if source.hashes[i] != target.hashes[i] {
				row.Columns = append(row.Columns, c.Name)
			}
		}
	}
	return row
}

// sortRows puts shorter keys first, which for numbers is their order.
func sortRows(rows []RowDifference) {
	slices.SortStableFunc(rows, func(a, b RowDifference) int {
		return cmp.Or(slices.CompareFunc(a.Key, b.Key, func(a, b string) int {
			return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b))
		}), cmp.Compare(a.Row, b.Row))
	})
}
