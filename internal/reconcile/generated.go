package reconcile

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// No statement can give a generated column a value. If the source's is older than the function
// that computes it, the target has another, and writing the row again changes nothing.

// explainGenerated names the generated columns of the rows that differ in nothing else.
func (p *pair) explainGenerated(report TableReport) (findings []pg.Finding) {
	written := func(name string) bool { return !p.target.Column(name).Generated }
	for _, row := range report.Rows {
		if slices.ContainsFunc(row.Columns, written) {
			continue
		}
		for _, name := range row.Columns {
			findings = append(findings, pg.Finding{
				Kind: pg.KindColumn, Name: p.Table.String(), Shard: report.To,
				Detail: fmt.Sprintf("column %s is generated, so a repair can only compute it again, and %s may hold values of an older function",
					pg.Ident(name), report.From),
				Fix: p.recomputeSQL() + " on " + report.From,
			})
		}
	}
	return pg.SortFindings(findings)
}

// recomputeSQL assigns every column, since an update computes only what depends on those that it assigns.
func (p *pair) recomputeSQL() string {
	var assignments []string
	for _, c := range p.written() {
		if !c.IdentityAlways {
			assignments = append(assignments, pg.Ident(c.Name)+" = "+pg.Ident(c.Name))
		}
	}
	return "UPDATE " + p.Table.SQL() + " SET " + strings.Join(assignments, ", ")
}

// watchGenerated returns a function that reports whether carrying out a plan has left the target as it was.
func (w *worker) watchGenerated(ctx context.Context, p *pair, todo *plan) (unchanged func() (bool, error), err error) {
	generated := slices.ContainsFunc(p.columns, func(c pg.Column) bool { return c.Generated })
	if !generated || todo.missing.length+todo.extra.length > 0 {
		return func() (bool, error) { return false, nil }, nil
	}
	digest := func() (d Digest, err error) {
		err = w.target.scan(ctx, "SELECT "+w.target.digest(p.columns)+p.from(w.target), func(values [][]byte) error {
			d = parseDigest(values[0], values[1])
			return nil
		})
		return d, err
	}
	before, err := digest()
	return func() (bool, error) {
		after, err := digest()
		return after == before, err
	}, err
}
