package schema

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
	"waybill/internal/task"
)

// Comparison says whose definitions to compare.
type Comparison struct {
	Source, Target pg.Endpoint
	Selection      Selection
	Sharded        bool
	RowsOnly       bool // leave out the definitions that do not decide which rows a table shows

	// Link and Shard name the mirror that follows Source. They are "" if none does.
	Link, Shard string
}

// Findings is how a target's definitions differ from its source's.
type Findings struct {
	Differences []pg.Finding // what the target lacks, or has in another way
	Remarks     []pg.Finding // what is often meant, such as an index that only the target has
	Unchecked   []pg.Finding // the Views whose rows could not be compared

	Views     []View                       // whose rows are the caller's to compare
	Grantors  []string                     // the roles in whose name the target must grant
	Prospects map[pg.Finding]plan.Prospect // what a first copy would make of each
	inRows    map[pg.Finding]bool
}

// OfRows returns the findings that a query of the rows would show.
func (f Findings) OfRows() Findings {
	other := func(found pg.Finding) bool { return !f.inRows[found] && found.Ignore.Kind != pg.KindContents }
	f.Differences = slices.DeleteFunc(slices.Clone(f.Differences), other)
	f.Remarks = slices.DeleteFunc(slices.Clone(f.Remarks), other)
	return f
}

// The prospects that a check tells apart.
const (
	Goes    = plan.Goes
	Hinders = plan.Hinders
	Bars    = plan.Bars
)

// Compare reads both sides' catalogs, in their connections' transactions if they have any.
// DDL that runs meanwhile can show as a difference, or as ErrChanged.
func (c Comparison) Compare(ctx context.Context, source, target *pgx.Conn) (found Findings, err error) {
	var wanted, actual *Catalog
	describing := task.Go(func() (err error) {
		wanted, err = Describe(ctx, source, c.Selection)
		return err
	})
	actual, err = Describe(ctx, target, c.Selection.Whole())
	if err = errors.Join(describing.Wait(), err); err != nil {
		return found, err
	}
	own, peers, err := c.readMirrors(ctx, target, wanted.objects.HasFilledViews())
	if err != nil {
		return found, err
	}
	state := plan.Wanting(wanted.objects, c.Selection, own)
	state.Released = state.Released || own == nil
	differences, err := c.differences(ctx, target, state, actual.objects, peers, pg.Major(source.PgConn()))
	found.Views, found.Grantors = plan.Views(state, own, actual.objects), plan.Grantors(state)
	found.Prospects, found.inRows = map[pg.Finding]plan.Prospect{}, map[pg.Finding]bool{}
	for _, d := range differences {
		found.Prospects[d.Finding], found.inRows[d.Finding] = d.Prospect, d.InRows
		if d.Meant {
			found.Remarks = append(found.Remarks, d.Finding)
		} else {
			found.Differences = append(found.Differences, d.Finding)
		}
	}
	return found, err
}

// CompareNow is Compare for connections that have no transaction open.
func (c Comparison) CompareNow(ctx context.Context, source, target *pgx.Conn) (found Findings, err error) {
	const looks = 5
	snapshot := pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}
	for range looks {
		err = pgx.BeginTxFunc(ctx, source, snapshot, func(pgx.Tx) error {
			return pgx.BeginTxFunc(ctx, target, snapshot, func(pgx.Tx) (err error) {
				found, err = c.Compare(ctx, source, target)
				return err
			})
		})
		if !errors.Is(err, ErrChanged) {
			break
		}
	}
	return found, err
}

// readMirrors finds what the link holds back, why it could not follow something, and what its other sources have.
// whole asks for its own objects in any case.
func (c Comparison) readMirrors(ctx context.Context, target *pgx.Conn, whole bool) (own *plan.State, peers []*plan.State, err error) {
	if c.Link == "" {
		return nil, nil, nil
	}
	err = pg.IfInstalled(ctx, target, MirrorComponent, func() error {
		heads, err := loadHeads(ctx, target, c.Link)
		if err != nil {
			return err
		}
		problems, err := listProblems(ctx, target, c.Link, nil)
		own, peers = nil, nil
		for _, s := range heads {
			if s.Source == c.Shard {
				own = s
			} else {
				peers = append(peers, s)
			}
			if err == nil && (s != own || whole || len(problems.Lines) > 0) {
				err = loadObjects(ctx, target, c.Link, s)
			}
		}
		return err
	})
	return own, peers, err
}

func (c Comparison) differences(
	ctx context.Context, target *pgx.Conn, s *plan.State, actual *plan.Objects, peers []*plan.State, sourceMajor int,
) ([]plan.Difference, error) {
	asker := &asker{ctx: ctx, target: c.Target}
	defer func() { pg.Close(asker.conn) }()
	sides := plan.Sides{
		Source: c.Source.Name, Target: c.Target.Name, SourceMajor: sourceMajor, TargetMajor: pg.Major(target.PgConn()),
		SourceRole: c.Source.User(), Sharded: c.Sharded, Unlinked: c.Link == "", Peers: peers, RowsOnly: c.RowsOnly, Ask: asker.ask,
	}
	if err := target.QueryRow(ctx, "SELECT current_database(), current_user", pg.Once).Scan(&sides.Database, &sides.Role); err != nil {
		return nil, fmt.Errorf("compare definitions: %w", err)
	}
	differences := plan.Compare(s, actual, sides)
	if asker.err != nil {
		return nil, fmt.Errorf("compare definitions: %w", asker.err)
	}
	return differences, nil
}

// asker has a target try statements, each in a transaction that is rolled back.
type asker struct {
	ctx    context.Context
	target pg.Endpoint
	conn   *pgx.Conn // opened when it is first needed
	err    error
}

func (a *asker) ask(sql string) *bool {
	if a.conn == nil && a.err == nil {
		a.err = a.connect()
	}
	if a.err != nil {
		return nil
	}
	answer, err := a.try(sql)
	if pg.Code(err) == pg.UndefinedFunction { // as for an operator that SQL has no way to qualify
		var path pg.SearchPath
		if path, err = pg.OperatorPath(a.ctx, a.conn, sql); err == nil && path != "" {
			answer, err = a.try(path.SetSQL() + ";" + sql)
		}
	}
	switch code := pg.Code(err); {
	case code == readOnlyTransaction:
		a.err = &pg.UserError{
			What: "cannot tell whether two texts of a definition mean the same", Err: err,
			Next: "compare with a primary, where temporary views can be made, or with --rows-only",
		}
	case !refusal(err) || pg.Locked(err):
		a.err = err
	}
	return answer
}

func (a *asker) try(sql string) (answer *bool, err error) {
	begin := fmt.Sprintf("BEGIN; SET LOCAL lock_timeout = %d;\n", pg.LockTimeout.Milliseconds())
	err = pg.RetryLocked(a.ctx, "have a definition printed", func() error {
		results, err := a.conn.PgConn().Exec(a.ctx, begin+sql+"\n; ROLLBACK").ReadAll()
		if err != nil {
			return cmp.Or(a.conn.PgConn().Exec(a.ctx, "ROLLBACK").Close(), err)
		}
		answer = new(string(results[len(results)-2].Rows[0][0]) == "t")
		return nil
	})
	return answer, err
}

func (a *asker) connect() (err error) {
	if a.conn, err = a.target.Connect(a.ctx); err != nil {
		return err
	}
	_, err = pg.EnterReplicaMode(a.ctx, a.conn) // which silences event triggers, if the role may
	return err
}

// Mend removes the differences that accept takes, where DDL can. The mirror must have followed all that its source has.
func (m *Mirror) Mend(ctx context.Context, c Comparison, accept func(pg.Finding) bool) (Effects, error) {
	var sourceMajor int
	err := c.Source.Briefly(ctx, func(conn *pgx.Conn) error {
		sourceMajor = pg.Major(conn.PgConn())
		return nil
	})
	if err != nil {
		return Effects{}, err
	}
	return m.rounds(ctx, func(r *run) error {
		r.alwaysReport, r.settling = true, true
		differences, err := c.differences(ctx, m.conn, m.own, r.survey(), m.peers, sourceMajor)
		if err != nil || r.fatal != nil {
			return cmp.Or(r.fatal, err)
		}
		m.own.Admit(slices.DeleteFunc(differences, func(d plan.Difference) bool { return !accept(d.Finding) }))
		return nil
	})
}

// Mend is Mirror.Mend for a target that no link follows. It changes no column's type, since it could not save the values.
func (c Comparison) Mend(ctx context.Context, source, target *pgx.Conn) error {
	wanted, err := Describe(ctx, source, c.Selection)
	if err != nil {
		return err
	}
	actual, err := Describe(ctx, target, c.Selection.Whole())
	if err != nil {
		return err
	}
	state := plan.Presume(wanted.objects, c.Selection)
	differences, err := c.differences(ctx, target, state, actual.objects, nil, pg.Major(source.PgConn()))
	if err != nil {
		return err
	}
	state.Admit(slices.DeleteFunc(differences, func(d plan.Difference) bool { return d.Meant || d.ConvertsRows() }))
	defer c.Target.WatchLocks(ctx)()
	for more := true; more && err == nil; {
		planner := plan.NewPlanner(state, plan.Options{
			Major: pg.Major(target.PgConn()), Settling: true, OwnTransaction: true, Budget: stepsPerTransaction, Stale: map[change.OID]bool{},
		})
		err = pgx.BeginFunc(ctx, target, func(pgx.Tx) error {
			x := newExecutor(ctx, target)
			x.recognise(state)
			return x.execute(planner, nil)
		})
		more = planner.Result().More
	}
	return err
}
