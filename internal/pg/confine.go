package pg

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
)

// Confinement runs a superuser's statements with an ordinary role's rights, and anybody's
// under the search_path that users' functions expect. The zero value leaves every statement as it is.
//
// SET ROLE would not do, since a function can reset it. Nor would SECURITY
// DEFINER: a function could leave settings, prepared statements, held cursors and
// deferred triggers behind for the superuser. PostgreSQL forbids or undoes all of
// that in a security-restricted operation, and SQL has a way into one: ANALYZE
// evaluates an index's predicate like that, as the table's owner. So the role gets
// a cell, a table of one row whose index's predicate runs the statement.
type Confinement struct {
	Role change.OID // 0 keeps the session's
	Path SearchPath // "" keeps the session's

	table       Name
	oid         change.OID
	partitioned bool
	barred      bool   // the role reaches the table through a view, which has Waybill's rights
	session     uint32 // see Preparable
}

// Confinement says how to write to t, with values for so many of its stored columns. The others take their defaults.
func (t *Table) Confinement(columns int) Confinement {
	if !t.code.always && columns >= len(t.Stored()) {
		return Confinement{table: t.Name}
	}
	c := t.code
	return Confinement{Role: c.role, Path: c.path, table: t.Name, oid: t.OID, partitioned: t.Partitioned, barred: c.barred}
}

// AlterConfinement says how to run an ALTER TABLE that checks t's rows. Only its owner can do that.
func (t *Table) AlterConfinement() Confinement {
	if !t.code.always || t.code.role != t.code.owner {
		return Confinement{}
	}
	return Confinement{Role: t.code.role, Path: t.code.path}
}

// Needed reports whether statements are confined at all.
func (c Confinement) Needed() bool { return c.Role != 0 || c.Path != "" }

// Preparable is c for a transaction that may end in PREPARE TRANSACTION, which
// rules out temporary objects. Its objects then last only until LeaveSQL.
func (c Confinement) Preparable(conn *pgconn.PgConn) Confinement {
	c.session = conn.PID()
	return c
}

// Table is the name that statements must use for the table. It has ctid, tableoid and xmin.
func (c Confinement) Table() Name {
	if c.barred {
		return c.object("view", c.oid)
	}
	return c.table
}

func (c Confinement) object(kind string, id change.OID) Name {
	if c.session == 0 {
		return Name{"pg_temp", fmt.Sprintf("waybill_%s_%d", kind, id)}
	}
	return Name{"waybill", fmt.Sprintf("%s_%d_%d", kind, id, c.session)}
}

// ResultCode is the SQLSTATE of the notice that carries a confined statement's
// first value as its message, and its count of rows as its detail. No setting
// could, as the server undoes them all on the way out.
const ResultCode = "WB100"

// runBlock runs the submitted statement. Nothing else is read under the path that it is lent.
const runBlock = `DECLARE
  submitted text := current_setting('waybill.statement'); counts boolean := current_setting('waybill.result') = 'count';
  result text; affected int8;
BEGIN
  PERFORM set_config('search_path', current_setting('waybill.path'), true);
  IF counts THEN EXECUTE submitted; ELSE EXECUTE submitted INTO result; END IF;
  GET DIAGNOSTICS affected = ROW_COUNT;
  SET LOCAL search_path = ` + string(pinnedPath) + `;
  RAISE INFO USING ERRCODE = '` + ResultCode + `', MESSAGE = coalesce(result, ''), DETAIL = affected;
END;`

// runnerBody is the predicate.
const runnerBody = `BEGIN
  IF (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) THEN RETURN false; END IF; -- while the cell is made
  ` + runBlock + `
  RETURN false;
END`

// The predicate has to be immutable when its index is made, and volatile in order to write.
// Replica mode keeps the cell from users' event triggers.
const makeCell = `IF NOT EXISTS (SELECT FROM pg_class WHERE oid = to_regclass('%[1]s') AND relowner = %[2]d) THEN
DECLARE usual text := current_setting('session_replication_role'); BEGIN
  SET LOCAL session_replication_role = replica;
  DROP TABLE IF EXISTS %[1]s;
  DROP FUNCTION IF EXISTS %[1]s;
  CREATE FUNCTION %[1]s(cell boolean) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS %[3]s;
  GRANT EXECUTE ON FUNCTION %[1]s TO PUBLIC;
  CREATE TABLE %[1]s (cell boolean);
  ALTER TABLE %[1]s ALTER cell SET STATISTICS 0;
  CREATE INDEX ON %[1]s (cell) WHERE %[1]s(cell);
  ALTER FUNCTION %[1]s VOLATILE;
  INSERT INTO %[1]s VALUES (true);
  EXECUTE format('ALTER TABLE %[1]s OWNER TO %%s', %[2]d::regrole);
  PERFORM set_config('session_replication_role', usual, true);
END; END IF;`

const makeView = `IF to_regclass('%[1]s') IS NULL THEN
  CREATE VIEW %[1]s AS SELECT ctid, tableoid, xmin, * FROM %[3]s;
  EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON %[1]s TO %%s', %[2]d::regrole);
  IF NOT has_schema_privilege(%[2]d, (SELECT relnamespace FROM pg_class WHERE oid = to_regclass('%[1]s')), 'USAGE') THEN
    EXECUTE format('GRANT USAGE ON SCHEMA waybill TO %%s', %[2]d::regrole);
  END IF;
END IF;`

// AllColumns is Table.Confinement's argument for a statement that uses no default.
const AllColumns = math.MaxInt

// Result is what a confined statement answers with.
type Result string

// The kinds of Result.
const (
	RowCount   Result = "count"
	FirstValue Result = "value" // or "" for NULL and for no row
)

// SubmitSQL names the statement for the next RunSQL, as an expression of type text. It returns no column.
func SubmitSQL(statement string, result Result) string {
	return fmt.Sprintf("SELECT FROM set_config('waybill.statement', %s, true) s, set_config('waybill.result', '%s', true) r", statement, result)
}

// RunSQL runs the statement that this transaction submitted last. Deferred
// triggers fire at once, since at the commit they would have the superuser's rights.
func (c Confinement) RunSQL() string {
	body := "PERFORM set_config('waybill.path', " + Literal(string(cmp.Or(c.Path, pinnedPath))) + ", true);"
	if c.Role == 0 {
		return "DO " + Literal("BEGIN "+body+runBlock+" END")
	}
	cell := c.object("cell", c.Role).SQL()
	body += fmt.Sprintf(makeCell, cell, c.Role, Literal(runnerBody))
	if c.barred {
		rows := c.table.SQL()
		if !c.partitioned {
			rows = "ONLY " + rows
		}
		body += fmt.Sprintf(makeView, c.Table().SQL(), c.Role, rows)
	}
	return "DO " + Literal("BEGIN "+body+" SET CONSTRAINTS ALL IMMEDIATE; ANALYZE "+cell+"; END")
}

// LeaveSQL must follow the last RunSQL, in the same transaction. It is "" if nothing is left to remove.
func (c Confinement) LeaveSQL() string {
	var body string
	if c.barred {
		body = "DROP VIEW IF EXISTS " + c.Table().SQL() + ";"
	}
	if c.Role != 0 && c.session != 0 {
		body += fmt.Sprintf("DROP TABLE IF EXISTS %[1]s; DROP FUNCTION IF EXISTS %[1]s;", c.object("cell", c.Role).SQL())
	}
	if body == "" {
		return ""
	}
	return "DO " + Literal("BEGIN "+body+" END")
}

// SQL is all that it takes to run statements confined, as one transaction or within one.
func (c Confinement) SQL(statements string, result Result) string {
	if !c.Needed() {
		return statements
	}
	return SubmitSQL(Literal(statements), result) + ";" + c.RunSQL() + ";" + c.LeaveSQL()
}

// Exec runs one statement, and returns the number of rows that it wrote.
func (c Confinement) Exec(ctx context.Context, conn *pgconn.PgConn, sql string) (int64, error) {
	if !c.Needed() {
		tag, err := conn.ExecParams(ctx, sql, nil, nil, nil, nil).Close()
		return tag.RowsAffected(), err
	}
	result, err := c.run(ctx, conn, sql, RowCount)
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(result.Detail, 10, 64)
}

// Value runs one query, and returns its first value as text.
func (c Confinement) Value(ctx context.Context, conn *pgconn.PgConn, sql string) (string, error) {
	if c.Needed() {
		result, err := c.run(ctx, conn, sql, FirstValue)
		return result.Message, err
	}
	result := conn.ExecParams(ctx, sql, nil, nil, nil, nil).Read()
	if result.Err != nil || len(result.Rows) == 0 {
		return "", result.Err
	}
	return string(result.Rows[0][0]), nil
}

func (c Confinement) run(ctx context.Context, conn *pgconn.PgConn, sql string, kind Result) (pgconn.Notice, error) {
	delete(conn.CustomData(), ResultCode)
	err := conn.Exec(ctx, c.SQL(sql, kind)).Close()
	result, ran := conn.CustomData()[ResultCode].(pgconn.Notice)
	if err == nil && !ran {
		err = errors.New("a statement that was to run with an ordinary role's rights did not run")
	}
	return result, err
}

func keepResult(conn *pgconn.PgConn, notice *pgconn.Notice) {
	if notice.Code == ResultCode {
		conn.CustomData()[ResultCode] = *notice
	}
}

// CopyFrom loads columns of the table within a transaction, and returns the number
// of rows. feed runs the COPY FROM STDIN that it is given, which ends in options.
// A function cannot read a client's COPY, so confined rows pass through a temporary table.
func (c Confinement) CopyFrom(ctx context.Context, conn *pgconn.PgConn, columns []Column, options string,
	feed func(copyIn string) (int64, error),
) (int64, error) {
	var definitions, values []string
	for _, column := range columns {
		name := Ident(column.Name)
		definition, value := name+" "+column.BaseType, name
		if column.CheckedInput {
			definition, value = name+" text", column.FromText("staged."+name)
		}
		definitions, values = append(definitions, definition), append(values, value)
	}
	if c.Role == 0 {
		return c.copyUnderPath(ctx, conn, func() (int64, error) { return feed(CopyInSQL(c.table, columns, options)) })
	}
	// It lasts for the transaction, since each new table would hold its locks for as long.
	stage := Name{"pg_temp", fmt.Sprintf("waybill_stage_%d", c.oid)}.SQL()
	err := conn.Exec(ctx, fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (%s) ON COMMIT DROP; TRUNCATE %[1]s; GRANT SELECT ON %[1]s TO PUBLIC",
		stage, strings.Join(definitions, ", "))).Close()
	if err != nil {
		return 0, err
	}
	if _, err := feed("COPY " + stage + " FROM STDIN" + options); err != nil {
		return 0, err
	}
	return c.Exec(ctx, conn, fmt.Sprintf("INSERT INTO %s%s OVERRIDING SYSTEM VALUE SELECT %s FROM %s staged",
		c.Table().SQL(), columnList(columns), strings.Join(values, ", "), stage))
}

// CopyInSQL is the COPY of a table that needs no confinement.
func CopyInSQL(table Name, columns []Column, options string) string {
	return "COPY " + table.SQL() + columnList(columns) + " FROM STDIN" + options
}

func columnList(columns []Column) string {
	var names []string
	for _, column := range columns {
		names = append(names, column.Name)
	}
	if names == nil {
		return ""
	}
	return " (" + Idents(names) + ")"
}

func (c Confinement) copyUnderPath(ctx context.Context, conn *pgconn.PgConn, copyIn func() (int64, error)) (int64, error) {
	if c.Path == "" {
		return copyIn()
	}
	if err := conn.Exec(ctx, c.Path.SetSQL()).Close(); err != nil {
		return 0, err
	}
	rows, err := copyIn()
	if err != nil {
		return 0, err
	}
	return rows, conn.Exec(ctx, pinnedPath.SetSQL()).Close()
}
