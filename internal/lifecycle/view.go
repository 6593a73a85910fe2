package lifecycle

import (
	"context"
	"fmt"
	"hash/fnv"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
)

// view reads one table in all PostgreSQL stages, through postgres_fdw. Its
// objects are in schema waybill or named waybill_*, so no link copies them.
type view struct {
	session *session
	table   *partition.Table
	family  string // starts the names of this view's servers, past and present
	version string // changes with the columns and the addresses
}

func (mg *migration) keepViews(ctx context.Context) error {
	for _, name := range mg.Tables {
		if table := mg.home().tables[name]; table != nil {
			v := mg.newView(table)
			err := pg.WithShortLocks(ctx, mg.home().work, "update "+v.name().String(), func(tx pgx.Tx) error { return v.keep(ctx, tx) })
			if err != nil {
				return &pg.UserError{
					What: "cannot keep the view " + v.name().String(),
					Next: "install postgres_fdw on " + mg.home().Name + " and grant this role USAGE on it, or set view: false",
					Err:  err,
				}
			}
		}
	}
	return nil
}

func (mg *migration) newView(table *partition.Table) *view {
	v := &view{session: mg.session, table: table, family: "waybill_" + shortHash(table.Name.Name) + "_"}
	shape := []string{table.Name.SQL(), v.columnDefinitions(), v.guard(), arrivingSQL}
	for _, st := range mg.stages {
		for _, sh := range st.shards {
			shape = append(shape, sh.Name, serverOptions(sh), fmt.Sprint(st.mirrors(sh, table.Name)))
		}
	}
	v.version = v.family + shortHash(strings.Join(shape, "\x00")) + "_"
	return v
}

func shortHash(text string) string {
	h := fnv.New32a()
	h.Write([]byte(text))
	return fmt.Sprintf("%08x", h.Sum32())
}

func (v *view) name() pg.Name { return pg.Name{Schema: "waybill", Name: v.table.Name.Name + "_all"} }

// remote names a shard's server, and its foreign table too.
func (v *view) remote(st *stage, sh *shard) string {
	return fmt.Sprintf("%s%d_%d", v.version, st.index, sh.index)
}

func (v *view) columnDefinitions() string {
	definitions := make([]string, len(v.table.Columns))
	for i, c := range v.table.Columns {
		definitions[i] = pg.Ident(c.Name) + " " + c.Type
	}
	return strings.Join(definitions, ", ")
}

func serverOptions(sh *shard) string {
	return sh.ForeignServer() + ", fetch_size '10000', updatable 'false'"
}

func (v *view) keep(ctx context.Context, tx pgx.Tx) error {
	var current bool
	var servers []string
	err := tx.QueryRow(ctx, `SELECT obj_description(to_regclass($1), 'pg_class') IS NOT DISTINCT FROM $2,
		ARRAY(SELECT srvname::text FROM pg_foreign_server WHERE starts_with(srvname, $3))`, v.name().SQL(), v.version, v.family).Scan(&current, &servers)
	if err == nil && !current {
		err = v.rebuild(ctx, tx, servers)
	}
	for _, st := range v.session.stages {
		for _, sh := range st.shards {
			if err == nil && sh != v.session.home() {
				err = mapUser(ctx, tx, v.remote(st, sh), sh)
			}
		}
	}
	return err
}

// rebuild replaces the view in place where it can, which keeps its grants and dependants.
func (v *view) rebuild(ctx context.Context, tx pgx.Tx, servers []string) error {
	statements := []string{"CREATE EXTENSION IF NOT EXISTS postgres_fdw SCHEMA " + pg.Ident(v.table.Name.Schema)}
	var obsolete []string
	for _, server := range servers {
		if drop := "DROP SERVER " + pg.Ident(server) + " CASCADE"; strings.HasPrefix(server, v.version) {
			statements = append(statements, drop)
		} else {
			obsolete = append(obsolete, drop)
		}
	}
	if _, err := tx.Exec(ctx, strings.Join(append(statements, v.foreignTables()...), ";")); err != nil {
		return err
	}
	create := "CREATE OR REPLACE VIEW " + v.name().SQL() + " AS " + v.query()
	err := pgx.BeginFunc(ctx, tx, func(attempt pgx.Tx) error {
		if err := v.renameColumns(ctx, attempt); err != nil {
			return err
		}
		_, err := attempt.Exec(ctx, create)
		return err
	})
	const invalidTableDefinition = "42P16" // another table has taken the name
	if pg.Code(err) == invalidTableDefinition {
		_, err = tx.Exec(ctx, "DROP VIEW "+v.name().SQL()+";"+create)
	}
	if err != nil {
		return err
	}
	_, err = tx.Exec(ctx, strings.Join(append(obsolete, "COMMENT ON VIEW "+v.name().SQL()+" IS "+pg.Literal(v.version)), ";"))
	return err
}

// renameColumns goes by position: the view keeps its table's columns from being dropped, so they are in the same order.
func (v *view) renameColumns(ctx context.Context, tx pgx.Tx) error {
	var shown []string
	err := tx.QueryRow(ctx, "SELECT ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass($1) ORDER BY attnum)",
		v.name().SQL()).Scan(&shown)
	if err != nil || len(shown) > len(v.table.Columns) {
		return err
	}
	names := map[string]string{}
	for i, name := range shown {
		if now := v.table.Columns[i].Name; now != name {
			names[name] = now
		}
	}
	_, err = tx.Exec(ctx, partition.RenameColumnsSQL(v.name(), names))
	return err
}

func (v *view) foreignTables() []string {
	var statements []string
	for _, st := range v.session.stages {
		for _, sh := range st.shards {
			if sh == v.session.home() {
				continue
			}
			statements = append(statements, fmt.Sprintf(`
				CREATE SERVER %s FOREIGN DATA WRAPPER postgres_fdw OPTIONS (%s);
				CREATE FOREIGN TABLE waybill.%[1]s (%[3]s, waybill_xmin xid OPTIONS (column_name 'xmin'))
				  SERVER %[1]s OPTIONS (schema_name %[4]s, table_name %[5]s);
				CREATE FOREIGN TABLE waybill.%[1]s_parts (id int8, group_name text, detached boolean)
				  SERVER %[1]s OPTIONS (schema_name 'waybill', table_name 'lifecycle_parts');
				CREATE FOREIGN TABLE waybill.%[1]s_open_parts (id int8, group_name text, detached boolean)
				  SERVER %[1]s OPTIONS (schema_name 'waybill', table_name 'lifecycle_open_parts');
				CREATE FOREIGN TABLE waybill.%[1]s_receipts (group_name text, load text, xid xid8)
				  SERVER %[1]s OPTIONS (schema_name 'waybill', table_name 'lifecycle_receipts')`,
				v.remote(st, sh), serverOptions(sh), v.columnDefinitions(), pg.Literal(v.table.Name.Schema), pg.Literal(v.table.Name.Name)))
		}
	}
	return statements
}

// arrivingSQL lists the loads of one shard (%[1]s) whose rows the query also sees in the stage before. Each
// database is read in a snapshot of its own, and a receipt in the same as its rows. So a load is hidden if
// its part is open and attached there (%[3]s), or began after those snapshots: then they do not have it (%[4]s).
const arrivingSQL = `SELECT xid::xid::text
	FROM (SELECT xid, ('x' || right(load, 16))::bit(64)::int8 AS part FROM %[1]s_receipts WHERE group_name = %[2]s AND load LIKE 'part %%' OFFSET 0) r
	WHERE part IN (%[3]s) OR CASE WHEN part >= (SELECT last_id FROM waybill.lifecycle_groups WHERE name = %[2]s)
	  AND part > extract(epoch FROM now() - interval '1 minute') * 1000000 THEN part NOT IN (%[4]s) END`

// query shows each row once, from the stage that it has yet to leave.
func (v *view) query() string {
	names := make([]string, len(v.table.Columns))
	for i, c := range v.table.Columns {
		names[i] = c.Name
	}
	group := pg.Literal(v.session.Name)
	var branches, attachedBefore, begunBefore []string
	for _, st := range v.session.stages {
		var attached, begun []string
		for _, sh := range st.shards {
			if st.mirrors(sh, v.table.Name) {
				continue
			}
			rows, state := "waybill."+v.remote(st, sh), "waybill."+v.remote(st, sh)
			if sh == v.session.home() {
				rows, state = v.table.Name.SQL(), "waybill.lifecycle"
			}
			if st.index > 0 {
				arriving := fmt.Sprintf(arrivingSQL, state, group, strings.Join(attachedBefore, " UNION ALL "), strings.Join(begunBefore, " UNION ALL "))
				rows += " WHERE waybill_xmin::text <> ALL (ARRAY(" + arriving + "))"
			}
			branches = append(branches, "SELECT "+pg.Idents(names)+" FROM "+rows)
			attached = append(attached, "SELECT id FROM "+state+"_open_parts WHERE NOT detached AND group_name = "+group)
			begun = append(begun, "SELECT id FROM "+state+"_parts WHERE group_name = "+group)
		}
		attachedBefore, begunBefore = attached, begun
	}
	return "SELECT * FROM (" + strings.Join(branches, " UNION ALL ") + ") stages WHERE " + v.guard()
}

// guard turns away a reader whom the table's row security limits. No policy could reach the foreign tables.
func (v *view) guard() string {
	return "waybill.lifecycle_may_read_all(" + pg.Literal(v.table.Name.SQL()) + ")"
}

// The password travels as a parameter, so it is in no statement that the server shows or logs as DDL.
const mapUserSQL = `DO $$
DECLARE
  server text := current_setting('waybill.server');
  role text := current_setting('waybill.role');
  secret text := current_setting('waybill.secret');
  passphrase text := nullif(current_setting('waybill.passphrase'), '');
BEGIN
  IF NOT EXISTS (SELECT FROM pg_user_mappings WHERE srvname = server AND usename = current_user
                 AND umoptions = array_remove(ARRAY['user=' || role, 'password=' || secret, 'sslpassword=' || passphrase], NULL)) THEN
    EXECUTE format('DROP USER MAPPING IF EXISTS FOR CURRENT_USER SERVER %I', server);
    EXECUTE format('CREATE USER MAPPING FOR CURRENT_USER SERVER %I OPTIONS (user %L, password %L%s)', server, role, secret,
                   ', sslpassword ' || quote_literal(passphrase));
  END IF;
EXCEPTION WHEN OTHERS THEN
  RAISE USING ERRCODE = SQLSTATE, MESSAGE = SQLERRM; -- without the context, which quotes the statement
END $$`

func mapUser(ctx context.Context, tx pgx.Tx, server string, sh *shard) error {
	_, err := tx.Exec(ctx, `SELECT set_config('waybill.server', $1, true), set_config('waybill.role', $2, true),
		set_config('waybill.secret', $3, true) IS NULL, set_config('waybill.passphrase', $4, true) IS NULL`,
		server, sh.User(), sh.control.Config().Password, sh.KeyPassphrase())
	if err == nil {
		_, err = tx.Exec(ctx, mapUserSQL)
	}
	return err
}
