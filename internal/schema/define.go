package schema

import (
	"regexp"

	"waybill/internal/pg"
)

// impliesOperator finds SQL that compares values by an operator which it cannot qualify. Without
// that operator's schema on the path it may well succeed, as citext does, by a cast and with another meaning.
var impliesOperator = regexp.MustCompile(`IS DISTINCT FROM|NULLIF\(`)

// define runs DDL. It lends a search_path to the operators and functions that cannot do without.
func (x *executor) define(sql string, via pg.Confinement) error {
	if impliesOperator.MatchString(sql) {
		via.Path = x.operatorPath(sql)
	}
	err := x.lending(sql, via)
	if pg.Code(err) == pg.UndefinedFunction && via.Path == "" { // as for CASE x WHEN, and JOIN USING
		via.Path = x.operatorPath(sql)
		return x.lending(sql, via)
	}
	return err
}

func (x *executor) lending(sql string, via pg.Confinement) error {
	var refused error
	err := pg.LendPaths(x.ctx, x.db, via.SQL(sql, pg.RowCount), func(sql string) error {
		refused = x.exec(sql)
		return refused
	})
	if err != refused { //nolint:errorlint // any other is the failure of a query, which has ended the transaction
		x.abort(err)
	}
	return err
}

func (x *executor) operatorPath(sql string) pg.SearchPath {
	if x.fatal != nil {
		return ""
	}
	path, err := pg.OperatorPath(x.ctx, x.db, sql)
	x.abort(err)
	return path
}
