package site

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// guardStep is the function behind a reference table's guard. Its argument is the home shard's name.
// A transaction that has Waybill's marker passes, for a link whose role cannot enter replica mode.
const guardStep = `
CREATE FUNCTION waybill.reject_reference() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM waybill.marker WHERE pid = pg_backend_pid() AND xmin = pg_current_xact_id_if_assigned()::xid) THEN
    RAISE read_only_sql_transaction USING SCHEMA = TG_TABLE_SCHEMA, TABLE = TG_TABLE_NAME,
      MESSAGE = format('%I.%I is a reference table, and this shard has only a copy', TG_TABLE_SCHEMA, TG_TABLE_NAME),
      HINT = format('Write it on shard %s.', TG_ARGV[0]);
  END IF;
  RETURN NULL;
END $$;
REVOKE ALL ON FUNCTION waybill.reject_reference FROM PUBLIC`

// guardsSQL lists the tables that should have a guard and do not, and the other way round. A statement fires only
// the triggers of the table that it names, so each partition needs one. While a listed name has no table, a guarded
// table may be that one renamed, and keeps its guard.
const guardsSQL = `
WITH listed AS (SELECT to_regclass(name) AS root FROM unnest($1::text[]) name),
wanted AS (SELECT root::oid FROM listed WHERE root IS NOT NULL UNION SELECT relid FROM listed, pg_partition_tree(root)),
guarded AS (SELECT tgrelid AS root, tgenabled FROM pg_trigger WHERE tgname = 'waybill_reference')
SELECT n.nspname, c.relname, w.root IS NOT NULL
FROM wanted w FULL JOIN guarded g USING (root) JOIN pg_class c ON c.oid = root JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE CASE WHEN w.root IS NULL THEN NOT EXISTS (SELECT FROM listed WHERE listed.root IS NULL)
  ELSE g.tgenabled IS DISTINCT FROM 'O' END`

// CopiesOn lists the reference tables that a shard other than the home has, by their present names.
func (s Site) CopiesOn(ctx context.Context, q pg.Querier) ([]pg.Name, error) {
	rows, _ := q.Query(ctx, `WITH listed AS (SELECT to_regclass(name) AS root FROM unnest($1::text[]) name)
		SELECT n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE c.oid IN (TABLE listed) OR NOT c.relispartition AND EXISTS (SELECT FROM listed WHERE root IS NULL)
			AND c.oid IN (SELECT tgrelid FROM pg_trigger WHERE tgname = 'waybill_reference')
		ORDER BY 1, 2`, pg.Once, s.referenceSQL()) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowToStructByPos[pg.Name])
}

func (s Site) referenceSQL() (names []string) {
	for _, table := range s.Reference {
		names = append(names, table.SQL())
	}
	return names
}

// guards lists the shard's tables that lack a guard, and those that should lose theirs.
func (s Site) guards(ctx context.Context, q pg.Querier, shard string) (missing, needless []pg.Name, err error) {
	var listed []string
	if shard != s.Home().Name {
		listed = s.referenceSQL()
	}
	var table pg.Name
	var wanted bool
	rows, _ := q.Query(ctx, guardsSQL, pg.Once, listed) // ForEachRow reports the error
	_, err = pgx.ForEachRow(rows, []any{&table.Schema, &table.Name, &wanted}, func() error {
		if wanted {
			missing = append(missing, table)
		} else {
			needless = append(needless, table)
		}
		return nil
	})
	if err != nil {
		return nil, nil, fmt.Errorf("read the guards of the reference tables on %s: %w", shard, err)
	}
	return missing, needless, nil
}

// guardReference makes every shard but the home refuse writes to the reference tables, and to no others.
func (s Site) guardReference(ctx context.Context, conn *pgx.Conn, shard string) error {
	missing, needless, err := s.guards(ctx, conn, shard)
	if err != nil || len(missing)+len(needless) == 0 {
		return err
	}
	if err := pg.Migrate(ctx, conn, Component); err != nil {
		return err
	}
	statements := map[pg.Name]string{}
	for _, table := range missing {
		statements[table] = fmt.Sprintf(`CREATE OR REPLACE TRIGGER waybill_reference BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE
			ON %s FOR EACH STATEMENT EXECUTE FUNCTION waybill.reject_reference(%s)`, table.SQL(), pg.Literal(s.Home().Name))
	}
	for _, table := range needless {
		statements[table] = "DROP TRIGGER IF EXISTS waybill_reference ON " + table.SQL()
	}
	// A new partition inherits only the triggers for each row, and one of those guards it until it has its own.
	tables, err := pg.LoadTables(ctx, conn, slices.Concat(missing, needless)...)
	if err != nil {
		return err
	}
	for name, table := range tables {
		switch {
		case !table.Partitioned || table.Root != name:
		case slices.Contains(needless, name):
			statements[name] += "; DROP TRIGGER IF EXISTS waybill_reference_rows ON " + name.SQL()
		default:
			statements[name] += fmt.Sprintf(`; CREATE OR REPLACE TRIGGER waybill_reference_rows AFTER INSERT
				ON %s FOR EACH ROW EXECUTE FUNCTION waybill.reject_reference(%s)`, name.SQL(), pg.Literal(s.Home().Name))
		}
	}
	for table, sql := range statements {
		if err := AlterTable(ctx, conn, "guard "+table.String(), table, sql); err != nil {
			return fmt.Errorf("guard %s on %s: %w", table, shard, err)
		}
	}
	return nil
}

// AlterTable runs DDL on one table, under short locks.
func AlterTable(ctx context.Context, conn *pgx.Conn, what string, table pg.Name, sql string) error {
	return pg.WithShortLocks(ctx, conn, what, func(tx pgx.Tx) error {
		if err := OutlastVacuum(ctx, tx, table); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, sql)
		return err
	})
}
