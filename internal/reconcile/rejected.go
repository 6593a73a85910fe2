package reconcile

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pg"
)

// copyLine finds the row's number in an error's context, such as `COPY item, line 7`.
var copyLine = regexp.MustCompile(`(?m)^COPY [^,]*, \D*(\d+)`)

// copyFailure names the row at which the target ended a chunk's COPY, if that can be found.
func (j Job) copyFailure(ctx context.Context, c chunk, err error) error {
	if key := j.rejectedKey(ctx, c, err); key != "" {
		err = fmt.Errorf("at %s: %w", key, err)
	}
	return &TableError{c.Table, err, "copy", j.lane()}
}

// rejectedKey reads the chunk again in the same order, since the server gives only the row's number.
func (j Job) rejectedKey(ctx context.Context, c chunk, failure error) string {
	refusal, byServer := errors.AsType[*pgconn.PgError](failure)
	if !byServer || len(c.key) == 0 {
		return ""
	}
	line := copyLine.FindStringSubmatch(refusal.Where)
	if line == nil {
		return ""
	}
	s, err := connect(ctx, j.Source, false, true)
	if err != nil {
		return "" // the failure itself is worth more than this one
	}
	defer s.close()
	s.isSource = true
	if s.hold(ctx, c.source) != nil || s.exec(ctx, "SET LOCAL enable_seqscan = off") != nil {
		return ""
	}
	names := columnNames(c.key)
	results, err := s.results(ctx, []string{fmt.Sprintf("SELECT concat_ws(', ', %s)%s AND %s OFFSET %s - 1 LIMIT 1",
		pg.Idents(names), c.from(s), c.condition(), line[1])})
	if err != nil || len(results[0].Rows) == 0 {
		return ""
	}
	return fmt.Sprintf("(%s)=(%s)", strings.Join(names, ", "), results[0].Rows[0][0])
}
