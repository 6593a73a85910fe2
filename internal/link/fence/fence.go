// Package fence stops applications from writing to a database that has handed
// over to another, including through connections that are already open.
//
// Invariant: once Raise has returned, no application's write to a fenced table
// can commit until Lower is called. Waybill's own transactions pass.
//
// A fence is a statement trigger on every table, and one function behind them
// all. Replacing that function raises or lowers the fence at once and takes no
// table's lock, so the slow parts, Install and Remove, pause nobody for long.
// A flag in a table would not do: an old snapshot would read it as lowered.
package fence

import (
	"context"
	_ "embed" // the SQL
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/site"
)

// tablesPerTrip is how many tables one statement fences, each in a transaction of its own.
const tablesPerTrip = 100

// Code is the SQLSTATE of a fenced write: read_only_sql_transaction, as on a standby.
const Code = "25006"

var (
	//go:embed unfenced.sql
	unfencedSQL string
	//go:embed install.sql
	installSQL string
	//go:embed raise.sql
	raiseSQL string
	//go:embed witness.sql
	witnessSQL string
)

// Fence is one link's fence in one database, which must have the waybill schema.
type Fence struct {
	ID string // tells it from other links' fences

	// Covers reports whether a table, given with the root of its partition tree,
	// is to be fenced. If it is nil, all are, and so is DDL where the role may do that.
	Covers func(name, root pg.Name) bool
}

func (f Fence) trigger() string { return "waybill_fence_" + f.ID }
func (f Fence) onWrite() string { return "waybill." + pg.Ident("fence_"+f.ID) + "()" }
func (f Fence) onDDL() string   { return "waybill." + pg.Ident("fence_ddl_"+f.ID) + "()" }

// These two undo what is not a trigger: the rights on large objects, and the database's default for new sessions.
func (f Fence) regrant() string { return "waybill." + pg.Ident("regrant_"+f.ID) + "()" }
func (f Fence) readmit() string { return "waybill." + pg.Ident(pg.ReadmitPrefix+f.ID) + "()" }

const (
	lowered = "BEGIN RETURN NULL; END"

	// Only Waybill's role can write the marker. Replica mode passes by itself.
	marked = "EXISTS (SELECT FROM waybill.marker WHERE pid = pg_backend_pid() AND xmin = pg_current_xact_id_if_assigned()::xid)"
	// Waybill's DDL, such as publishing for another link, is not always in a marked transaction.
	ownSession = "current_setting('waybill.session', true) = 'on' AND has_table_privilege(session_user, 'waybill.marker', 'INSERT')"
)

func define(function, returns, body string) string {
	return fmt.Sprintf(`CREATE OR REPLACE FUNCTION %s RETURNS %s LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %s;
		REVOKE ALL ON FUNCTION %[1]s FROM PUBLIC;`, function, returns, pg.Literal(body))
}

func refuseUnless(condition, successor string) string {
	return fmt.Sprintf("IF (%s) IS NOT TRUE THEN RAISE EXCEPTION USING ERRCODE = '%s', MESSAGE = %s, HINT = %s; END IF;", condition, Code,
		pg.Literal("this database is read-only: Waybill has handed its writes to "+successor), pg.Literal("Connect to "+successor+"."))
}

// Raised reports whether the fence is up. A Raise that was cut short counts, so
// call Raise again before relying on it.
func (f Fence) Raised(ctx context.Context, q pg.Querier) (bool, error) {
	_, raised, err := f.state(ctx, q)
	return raised, err
}

// ListRaised returns the IDs of a database's fences that are up.
func ListRaised(ctx context.Context, q pg.Querier) ([]string, error) {
	rows, _ := q.Query(ctx, `SELECT substr(p.proname, 7) FROM pg_depend d JOIN pg_proc p ON p.oid = d.objid AND d.classid = 'pg_proc'::regclass
		WHERE d.refclassid = 'pg_namespace'::regclass AND d.refobjid = to_regnamespace('waybill')
			AND starts_with(p.proname, 'fence_') AND p.prorettype = 'trigger'::regtype AND p.prosrc <> $1`, pg.Once, lowered) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

func (f Fence) state(ctx context.Context, q pg.Querier) (installed, raised bool, err error) {
	err = q.QueryRow(ctx, `SELECT count(*) > 0, count(*) FILTER (WHERE prosrc <> $2) > 0 FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
		WHERE n.nspname = 'waybill' AND p.proname = $1`, "fence_"+f.ID, lowered).Scan(&installed, &raised)
	if err != nil {
		err = fmt.Errorf("read the fence: %w", err)
	}
	return installed, raised, err
}

// Install puts the trigger on each table that lacks it, one short lock at a
// time. It leaves the fence up or down as it was; a new one is down.
func (f Fence) Install(ctx context.Context, conn *pgx.Conn) error {
	installed, _, err := f.state(ctx, conn)
	if err == nil && !installed {
		err = change(ctx, conn, "prepare the fence", define(f.onWrite(), "trigger", lowered))
	}
	if err != nil {
		return err
	}
	return f.extend(ctx, conn)
}

func (f Fence) extend(ctx context.Context, conn *pgx.Conn) error {
	tables, err := f.unfenced(ctx, conn)
	if err != nil || len(tables) == 0 {
		return err
	}
	fencing := progress.Start(ctx, "put an idle trigger on each table", int64(len(tables)), progress.Steps)
	defer fencing.Done()
	for chunk := range slices.Chunk(tables, tablesPerTrip) {
		var statements []string
		for _, table := range chunk {
			statements = append(statements, pg.Literal(f.createTrigger(table)))
		}
		if _, err := conn.Exec(ctx, do(installSQL, "{{statements}}", strings.Join(statements, ", "))); err != nil {
			return fmt.Errorf("prepare the fence: %w", err)
		}
		fencing.Add(int64(len(chunk)))
	}
	busy, err := f.unfenced(ctx, conn)
	if err != nil {
		return err
	}
	for _, table := range busy {
		if err := alter(ctx, conn, "fence "+table.String(), table, f.createTrigger(table)); err != nil {
			return err
		}
	}
	return nil
}

func (f Fence) createTrigger(table pg.Name) string {
	return fmt.Sprintf(`CREATE OR REPLACE TRIGGER %s BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %s
		FOR EACH STATEMENT EXECUTE FUNCTION %s`, pg.Ident(f.trigger()), table.SQL(), f.onWrite())
}

// do makes a statement of a block of PL/pgSQL, with each {{name}} replaced as the pairs say.
func do(block string, pairs ...string) string {
	return "DO " + pg.Literal(strings.NewReplacer(pairs...).Replace(block)) + ";"
}

// unfenced includes the ancestors of covered tables, because a statement fires
// only the triggers of the table that it names.
func (f Fence) unfenced(ctx context.Context, q pg.Querier) ([]pg.Name, error) {
	var tables []pg.Name
	var name, root, entrance pg.Name
	listed := map[pg.Name]bool{}
	rows, _ := q.Query(ctx, fmt.Sprintf(unfencedSQL, pg.UserSchemas), f.trigger()) // ForEachRow reports the error
	_, err := pgx.ForEachRow(rows, []any{&name.Schema, &name.Name, &root.Schema, &root.Name, &entrance.Schema, &entrance.Name}, func() error {
		if !listed[entrance] && (f.Covers == nil || f.Covers(name, root)) {
			listed[entrance], tables = true, append(tables, entrance)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list the tables to fence: %w", err)
	}
	return tables, nil
}

// Raise refuses all further writes, and waits for the transactions that had
// begun to write. successor is named in the error that applications get. After
// an error, such as a *BusyError, the fence may be up but cannot be relied on.
func (f Fence) Raise(ctx context.Context, conn *pgx.Conn, successor string, patience time.Duration) error {
	sql := define(f.onWrite(), "trigger", "BEGIN "+refuseUnless(marked, successor)+" RETURN NULL; END")
	if f.Covers == nil {
		onDDL := define(f.onDDL(), "event_trigger", "BEGIN "+refuseUnless(ownSession, successor)+" END")
		sql += do(raiseSQL, "{{define}}", onDDL, "{{trigger}}", pg.Ident(f.trigger()), "{{on_ddl}}", f.onDDL(),
			"{{regrant}}", pg.Literal(f.regrant()), "{{functions}}", pg.FencedFunctionsSQL)
	}
	if err := change(ctx, conn, "raise the fence", sql); err != nil {
		return err
	}
	// A session reads the new function when it next takes a lock, so only those that hold one can still write.
	if err := f.AwaitWriters(ctx, conn, patience); err != nil {
		return err
	}
	return f.extend(ctx, conn) // to tables made meanwhile
}

// Witness changes if someone gets round the fence: by a new table, a disabled trigger or a large object
// that is made or removed. LargeObjects is "" if the fence covers none.
type Witness struct{ Tables, LargeObjects string }

// Witness reads one, to compare with another.
func (f Fence) Witness(ctx context.Context, q pg.Querier) (w Witness, err error) {
	err = q.QueryRow(ctx, fmt.Sprintf(witnessSQL, pg.UserSchemas), f.trigger(), f.Covers == nil).
		Scan(&w.Tables, &w.LargeObjects)
	if err != nil {
		return w, fmt.Errorf("inspect the fence: %w", err)
	}
	return w, nil
}

// Lower lets writes through, and lets new sessions write. It waits for no reader or writer.
func (f Fence) Lower(ctx context.Context, conn *pgx.Conn) error {
	if _, raised, err := f.state(ctx, conn); err != nil || !raised {
		return err
	}
	turnedAway, err := f.turnedAwaySince(ctx, conn)
	if err != nil {
		return err
	}
	sql := "DROP FUNCTION IF EXISTS " + f.onDDL() + " CASCADE;" + define(f.onWrite(), "trigger", lowered) +
		runAndDrop(f.regrant()) + runAndDrop(f.readmit())
	if err := change(ctx, conn, "lower the fence", sql); err != nil || turnedAway == nil {
		return err
	}
	return endReadOnlySessions(ctx, conn, *turnedAway)
}

func runAndDrop(function string) string {
	return do(fmt.Sprintf("BEGIN IF to_regprocedure(%s) IS NOT NULL THEN PERFORM %s; DROP FUNCTION %[2]s; END IF; END",
		pg.Literal(function), function))
}

// Remove lowers the fence and takes its triggers away, one short lock at a time.
func (f Fence) Remove(ctx context.Context, conn *pgx.Conn) error {
	if installed, _, err := f.state(ctx, conn); err != nil || !installed {
		return err
	}
	if err := f.Lower(ctx, conn); err != nil {
		return err
	}
	rows, _ := conn.Query(ctx, `SELECT n.nspname, c.relname FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
		JOIN pg_namespace n ON n.oid = c.relnamespace WHERE t.tgname = $1`, f.trigger()) // CollectRows reports the error
	tables, err := pgx.CollectRows(rows, pgx.RowToStructByPos[pg.Name])
	if err != nil {
		return fmt.Errorf("list the fenced tables: %w", err)
	}
	for _, table := range tables {
		if err := alter(ctx, conn, "unfence "+table.String(), table, "DROP TRIGGER IF EXISTS "+pg.Ident(f.trigger())+" ON "+table.SQL()); err != nil {
			return err
		}
	}
	return change(ctx, conn, "remove the fence", "DROP FUNCTION IF EXISTS "+f.onWrite()+" CASCADE")
}

// change commits durably: a fence that a crash took down would open two databases at once.
func change(ctx context.Context, conn *pgx.Conn, what, sql string) error {
	const durably = `; SELECT set_config('synchronous_commit', 'local', true)
		WHERE current_setting('synchronous_commit') = 'off';`
	err := pg.RetryLocked(ctx, what, func() error {
		_, err := conn.Exec(ctx, pg.ShortLocksSQL+durably+sql) // one transaction, in one round trip
		return err
	})
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}

// alter runs DDL on a table, unless that has been dropped meanwhile.
func alter(ctx context.Context, conn *pgx.Conn, what string, table pg.Name, sql string) error {
	err := site.AlterTable(ctx, conn, what, table, sql)
	if err != nil && pg.Code(err) != pg.UndefinedTable {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}
