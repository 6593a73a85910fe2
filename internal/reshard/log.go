package reshard

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/site"
)

// Component is the log in which a range's old owner notes the keys that change
// during a move. Triggers fill it, and not a slot, so a move needs no logical
// WAL and retains none, and can read its last entries without decoding anything.
var Component = pg.Component{Name: "move", Steps: []string{`
CREATE TABLE waybill.move_log (move int NOT NULL, leaf oid NOT NULL, key text[]);
ALTER TABLE waybill.move_log REPLICA IDENTITY FULL; -- or a publication of all tables would forbid deletes
CREATE TABLE waybill.new_shard (only_row boolean PRIMARY KEY DEFAULT true); -- has its row while the shard is being set up
`}, Drop: "DROP TABLE waybill.move_log, waybill.new_shard"}

// changeLog is one move's share of the log, with the triggers that fill it.
type changeLog struct {
	move   int32
	shard  end // the old owner
	placed *site.Placed
	where  func(root pg.Name, row string) string
}

func (m *mover) log() changeLog { return changeLog{m.id, m.from, m.placed, m.where} }

// keyPart is one part of what the log names a row by.
type keyPart struct {
	value  func(row string) string
	column *pg.Column // that has its type
	equals string
}

// key is the table's own key. Without one it is a hash of the placement's
// key, and all rows that share it are copied again together.
func (l changeLog) key(t *pg.Table) []keyPart {
	var parts []keyPart
	for _, part := range t.Key {
		column := t.Column(part.Column)
		parts = append(parts, keyPart{func(row string) string { return row + pg.Ident(column.Name) }, column, part.Equals})
	}
	if len(parts) > 0 {
		return parts
	}
	return []keyPart{{func(row string) string {
		var columns []string
		for _, column := range l.placed.For(t.Root).Columns() {
			columns = append(columns, row+pg.Ident(column))
		}
		return "hash_record_extended(ROW(" + strings.Join(columns, ", ") + "), 0)"
	}, &pg.Column{BaseType: "int8"}, "="}}
}

// name starts the names of this move's triggers and their functions.
func (l changeLog) name() string { return fmt.Sprintf("waybill_move_%d", l.move) }

// logBody must never fail the application's statement. If a key column is
// renamed under it, it logs NULL, and the move compares the range again.
const logBody = `
DECLARE before text[]; after text[];
BEGIN
  BEGIN
    before := ARRAY[%s]; after := ARRAY[%s];
  EXCEPTION WHEN undefined_column OR datatype_mismatch THEN before := NULL;
  END;
  IF TG_OP <> 'INSERT' THEN INSERT INTO waybill.move_log VALUES (%[3]d, TG_RELID, before); END IF;
  IF TG_OP = 'INSERT' OR TG_OP = 'UPDATE' AND after <> before THEN INSERT INTO waybill.move_log VALUES (%[3]d, TG_RELID, after); END IF;
  RETURN NULL;
END`

// triggersSQL makes a table log its changes to the range. ALWAYS covers a link's lanes, which write in replica mode.
func (l changeLog) triggersSQL(t *pg.Table) string {
	var before, after []string
	for _, part := range l.key(t) {
		// format calls the type's output function, where a cast could call its owner's code.
		before, after = append(before, "format('%s', "+part.value("old.")+")"), append(after, "format('%s', "+part.value("new.")+")")
	}
	function := fmt.Sprintf("waybill.%s_%d", l.name(), t.OID)
	sql := fmt.Sprintf(`CREATE OR REPLACE FUNCTION %s() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
		SET search_path = pg_catalog, pg_temp SET DateStyle = 'ISO, MDY' SET IntervalStyle = postgres SET extra_float_digits = 3 SET lc_monetary = 'C'
		AS %s; REVOKE ALL ON FUNCTION %[1]s FROM PUBLIC;`,
		function, pg.Literal(fmt.Sprintf(logBody, strings.Join(before, ", "), strings.Join(after, ", "), l.move)))
	hasOld, hasNew := l.where(t.Root, "old."), l.where(t.Root, "new.")
	for _, on := range [][2]string{{"insert", hasNew}, {"update", hasOld + " OR " + hasNew}, {"delete", hasOld}} {
		sql += fmt.Sprintf(`CREATE OR REPLACE TRIGGER %s_%s AFTER %[2]s ON %s FOR EACH ROW WHEN (%s) EXECUTE FUNCTION %s();
			ALTER TABLE %[3]s ENABLE ALWAYS TRIGGER %[1]s_%[2]s;`, l.name(), on[0], t.Name.SQL(), on[1], function)
	}
	return sql
}

// start starts the log. Creating a trigger waits out running writers, so a later snapshot and the log miss nothing.
func (l changeLog) start(ctx context.Context, leaves []*pg.Table) error {
	for _, t := range leaves {
		if err := l.alter(ctx, t.Name, l.triggersSQL(t)); err != nil {
			return fmt.Errorf("follow the changes to %s on %s: %w", t.Name, l.shard.Name, err)
		}
	}
	return l.empty(ctx)
}

// stop stops the log, and leaves nothing of it.
func (l changeLog) stop(ctx context.Context) error {
	rows, _ := l.shard.conn.Query(ctx, `SELECT DISTINCT p.oid::regproc::text, coalesce(n.nspname, 'waybill'), coalesce(c.relname, 'move_log')
		FROM pg_proc p LEFT JOIN pg_trigger t ON t.tgfoid = p.oid LEFT JOIN pg_class c ON c.oid = t.tgrelid LEFT JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE p.pronamespace = 'waybill'::regnamespace AND starts_with(p.proname, $1)`, l.name()+"_") // CollectRows reports the error
	functions, err := pgx.CollectRows(rows, pgx.RowToStructByPos[struct{ Function, Schema, Table string }])
	for _, f := range functions {
		if err == nil {
			err = l.alter(ctx, pg.Name{Schema: f.Schema, Name: f.Table}, "DROP FUNCTION "+f.Function+" CASCADE")
		}
	}
	if err != nil {
		return fmt.Errorf("remove the move's triggers on %s: %w", l.shard.Name, err)
	}
	return l.empty(ctx)
}

func (l changeLog) alter(ctx context.Context, table pg.Name, sql string) error {
	return site.AlterTable(ctx, l.shard.conn, "change the triggers of "+table.String(), table, sql)
}

func (l changeLog) empty(ctx context.Context) error {
	if _, err := l.shard.conn.Exec(ctx, "DELETE FROM waybill.move_log WHERE move = $1", l.move); err != nil {
		return fmt.Errorf("empty the move's log on %s: %w", l.shard.Name, err)
	}
	return nil
}
