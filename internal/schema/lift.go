package schema

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

const checkViolation = "23514"

// functionErrors are the classes of error that a check's function can raise about a row, or about what it reads.
var functionErrors = []string{"P0", "21", "22", "2F", "38", "39", "42"}

// rejection reports false for an error that no check can have caused.
func rejection(table change.OID, err error) (plan.Rejection, bool) {
	refused, ok := errors.AsType[*pgconn.PgError](err)
	if !ok {
		return plan.Rejection{}, false
	}
	byCheck := refused.Code == checkViolation || pg.FromCode(err) && slices.Contains(functionErrors, refused.Code[:2])
	return plan.Rejection{Table: table, Check: refused.ConstraintName}, byCheck
}

// Excuses reports whether the target may have rejected a table's rows by
// a check that the source has too, and that the source's own rows need not pass.
func (m *Mirror) Excuses(table change.OID, cause error) bool {
	rejected, ok := rejection(table, cause)
	return ok && m.own.Excuses(rejected)
}

// Lift drops such checks until the next Settle, and reports whether it could.
func (m *Mirror) Lift(ctx context.Context, table change.OID, cause error) (lifted bool, err error) {
	rejected, ok := rejection(table, cause)
	if !ok {
		return false, nil
	}
	_, err = m.transact(ctx, func(r *run) error {
		planner := plan.NewPlanner(m.own, plan.Options{Lift: &rejected, Budget: m.budget})
		err := r.execute(planner, nil)
		lifted = planner.Result().Executed > 0
		return err
	})
	return lifted, err
}
