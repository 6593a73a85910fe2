package schema

import (
	"cmp"
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// executor carries out planned steps in the target's open transaction. It makes no choice that a step does not spell out.
type executor struct {
	session
	db         *pgx.Conn
	beforeLoss func(context.Context, Loss) error
	preparable bool            // the transaction may end in PREPARE TRANSACTION
	roles      map[string]bool // whether the target has each role asked about
}

func newExecutor(ctx context.Context, conn *pgx.Conn) executor {
	return executor{session: session{ctx: ctx, conn: conn.PgConn(), futile: map[string]error{}}, db: conn, roles: map[string]bool{}}
}

// execute runs every step that the planner gives. Those among foreseen share round trips.
func (x *executor) execute(planner *plan.Planner, foreseen plan.Plan) error {
	clear(x.futile)
	ahead := x.foresee(foreseen)
	for step := range planner.Steps() {
		outcome := ahead.execute(step)
		if x.fatal != nil {
			return x.fatal
		}
		planner.Report(outcome)
	}
	ahead.settle()
	return x.fatal
}

// recognise shows a state the target's statements, if it has any to settle.
func (x *executor) recognise(s *plan.State) {
	if s.AwaitsStatements() {
		actual := plan.NewObjects()
		var here change.OID
		var name string
		x.abort(x.db.QueryRow(x.ctx, "SELECT oid, datname FROM pg_database WHERE datname = current_database()", pg.Once).Scan(&here, &name))
		x.abort(describe(x.ctx, x.conn, inventory{plan.Statements: {here}}, actual))
		s.Recognise(actual, name)
	}
}

// choose takes the first way that applies, and its alternatives if it is refused.
func (x *executor) choose(step plan.Step, ways []plan.Way) plan.Outcome {
	at := slices.IndexFunc(ways, x.applies)
	if at < 0 {
		return plan.Outcome{}
	}
	way := ways[at]
	outcome := x.take(step, way)
	if outcome.Sent && way.On.Covers(outcome.Err) {
		return x.choose(step, way.Else)
	}
	if outcome.Err == nil && way.Read.SQL != "" {
		outcome.Actual, outcome.OID = plan.NewObjects(), x.oid(way.Read.SQL)
		if outcome.OID != 0 {
			x.abort(describe(x.ctx, x.conn, inventory{way.Read.Family: {outcome.OID}}, outcome.Actual))
		}
	}
	return outcome
}

func (x *executor) applies(way plan.Way) bool {
	return (way.Unless == "" || x.find(way.Unless) == "") && (way.If == "" || x.find(way.If) != "") &&
		(way.NoRole == "" || !x.hasRole(way.NoRole))
}

func (x *executor) take(step plan.Step, way plan.Way) plan.Outcome {
	var err error
	if way.First != "" {
		_, err = x.value(way.First)
	}
	sql := way.SQL
	if err == nil && way.Writer != "" {
		sql, err = x.value(way.Writer)
	}
	outcome := plan.Outcome{Way: way, Err: cmp.Or(err, way.Obstacle)}
	if outcome.Err != nil || sql == "" {
		return outcome
	}
	x.announce(way.Loses)
	outcome.Sent = true
	if way.Cascade != nil {
		outcome.Losses, outcome.Err = x.cascade(sql, way.Cascade)
	} else {
		outcome.Err = x.defineWithRights(step, sql)
	}
	return outcome
}

// announce tells Mirror.BeforeLoss of the tables whose values a statement is about to replace.
func (x *executor) announce(tables []plan.Table) {
	for _, table := range tables {
		clear(x.futile)
		if x.beforeLoss != nil && x.find(table.Lookup) != "" {
			x.abort(x.beforeLoss(x.ctx, table.Loss))
		}
	}
}

// cascade runs a drop, and undoes it if it took too much. Dropping runs no code, so it is not confined.
func (x *executor) cascade(sql string, allowed *plan.Cascade) (plan.Losses, error) {
	before := x.survey()
	x.control("SAVEPOINT waybill_sweep")
	defer x.control("RELEASE waybill_sweep")
	if err := x.exec(sql); err != nil {
		return plan.Losses{}, err
	}
	clear(x.futile)
	losses, err := allowed.Losses(before, x.survey())
	if err != nil {
		x.control("ROLLBACK TO waybill_sweep")
	}
	return losses, err
}

// find returns a lookup's value, or "". One is refused only if a function's argument type is missing, and then so is the function.
func (x *executor) find(lookup string) string {
	found, _ := x.value(lookup)
	return found
}

// oid is 0 for an object that is not there.
func (x *executor) oid(lookup string) change.OID {
	oid, _ := plan.ParseOID(x.find(lookup))
	return oid
}

func (x *executor) hasRole(role string) bool {
	if _, asked := x.roles[role]; !asked {
		x.roles[role] = role == "public" || x.find("SELECT true FROM pg_roles WHERE rolname = "+pg.Literal(role)) != ""
	}
	return x.roles[role]
}

// survey describes the target as it is in this transaction.
func (x *executor) survey() *plan.Objects {
	if x.fatal == nil {
		all, err := describeAll(x.ctx, x.db)
		if err == nil {
			return all
		}
		x.abort(err)
	}
	return plan.NewObjects()
}
