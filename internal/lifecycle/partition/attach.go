package partition

import (
	"context"
	_ "embed" // the catalog query
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// Origin marks the lifecycle's writes. No link comes from it, so every link ships them.
const Origin pg.Origin = "lifecycle"

const maxNameBytes = 63

// Cover makes partitions for whatever part of a window has none.
func (t *Table) Cover(ctx context.Context, conn *pgx.Conn, window segment.Window) error {
	taken := make([]segment.Window, len(t.Partitions))
	for i, p := range t.Partitions {
		taken[i] = p.Window
	}
	for _, free := range window.Without(taken) {
		p := Partition{Clause: t.Axis.Clause(free), Window: free}
		if p.Clause == "" {
			continue
		}
		err := pg.WithShortLocks(ctx, conn, "add a partition to "+t.Name.String(), func(tx pgx.Tx) error { return t.create(ctx, tx, &p) })
		if err != nil {
			return fmt.Errorf("add a partition to %s: %w", t.Name, err)
		}
		t.Partitions = append(t.Partitions, p)
	}
	return nil
}

// create attaches a new table, where CREATE TABLE ... PARTITION OF would lock readers out of the parent.
func (t *Table) create(ctx context.Context, tx pgx.Tx, p *Partition) error {
	err := t.refuseManaged(ctx, tx)
	if err != nil {
		return err
	}
	if p.Name, err = t.freeName(ctx, tx, "_p"+t.Axis.Name(p.Window)); err != nil {
		return err
	}
	var owner string
	if err := tx.QueryRow(ctx, "SELECT relowner::regrole::text FROM pg_class WHERE oid = $1", t.OID).Scan(&owner); err != nil {
		return err
	}
	_, err = tx.Exec(ctx, Origin.MarkSQL()+fmt.Sprintf(`;
		CREATE TABLE %s (LIKE %s INCLUDING DEFAULTS INCLUDING CONSTRAINTS INCLUDING GENERATED INCLUDING STORAGE INCLUDING COMPRESSION);
		ALTER TABLE %[1]s OWNER TO %[3]s`, p.Name.SQL(), t.Name.SQL(), owner))
	if err != nil {
		return err
	}
	if err := tx.QueryRow(ctx, "SELECT $1::regclass::oid", p.Name.SQL()).Scan(&p.OID); err != nil {
		return err
	}
	if err := t.Attach(ctx, tx, *p); err != nil {
		return err
	}
	var newest Partition
	for _, other := range t.Partitions {
		if newest.OID == 0 || other.Window.From.After(newest.Window.From) {
			newest = other
		}
	}
	return t.inherit(ctx, tx, p.Name, newest)
}

//go:embed inherit.sql
var inheritSQL string

func (t *Table) inherit(ctx context.Context, tx pgx.Tx, name pg.Name, neighbour Partition) error {
	lent, err := lentIdentity(ctx, tx, neighbour)
	if err != nil {
		return err
	}
	var sql string
	if err := tx.QueryRow(ctx, inheritSQL, t.OID, neighbour.OID, name.SQL(), lent).Scan(&sql); err != nil || sql == "" {
		return err
	}
	_, err = tx.Exec(ctx, sql)
	return err
}

// lentIdentity reports a replica identity that a link has set. The link sees to new tables, and takes back only what it gave.
func lentIdentity(ctx context.Context, tx pgx.Tx, p Partition) (lent bool, err error) {
	err = tx.QueryRow(ctx, "SELECT has_table_privilege(to_regclass('waybill.full_identity'), 'SELECT') IS TRUE").Scan(&lent)
	if err == nil && lent {
		err = tx.QueryRow(ctx, "SELECT EXISTS (SELECT FROM waybill.full_identity WHERE relation::oid = $1)", p.OID).Scan(&lent)
	}
	return lent, err
}

func (t *Table) freeName(ctx context.Context, tx pgx.Tx, suffix string) (pg.Name, error) {
	for attempt, end := 2, suffix; ; attempt++ {
		name := pg.Name{Schema: t.Name.Schema, Name: withSuffix(t.Name.Name, end)}
		var free bool
		if err := tx.QueryRow(ctx, "SELECT to_regclass($1) IS NULL", name.SQL()).Scan(&free); err != nil || free {
			return name, err
		}
		end = fmt.Sprintf("%s_%d", suffix, attempt)
	}
}

// withSuffix shortens a name where the server would cut the suffix off.
func withSuffix(name, suffix string) string {
	return strings.ToValidUTF8(name[:min(len(name), maxNameBytes-len(suffix))], "") + suffix
}

// Attach makes a table a partition. It first takes over the default
// partition's rows for its window, which would otherwise forbid that. The
// transaction must have been marked.
func (t *Table) Attach(ctx context.Context, tx pgx.Tx, p Partition) error {
	if t.Default != nil {
		if err := t.adopt(ctx, tx, p); err != nil {
			return err
		}
	}
	via := t.AlterConfinement()
	if via.Needed() {
		joining, err := pg.LoadTable(ctx, tx, p.Name)
		if err != nil {
			return err
		}
		if joining.AlterConfinement() != via {
			via = pg.Confinement{} // no ordinary role may alter both
		}
	}
	_, err := via.Exec(ctx, tx.Conn().PgConn(), "ALTER TABLE "+t.Name.SQL()+" ATTACH PARTITION "+p.Name.SQL()+" "+p.Clause)
	return err
}

func (t *Table) adopt(ctx context.Context, tx pgx.Tx, p Partition) error {
	// A writer that had already chosen the default partition would fail once the
	// new one exists, so writers are held at the parent.
	if _, err := tx.Exec(ctx, "LOCK ONLY "+t.Name.SQL()+" IN SHARE ROW EXCLUSIVE MODE; LOCK "+t.Default.Name.SQL()); err != nil {
		return err
	}
	rows := t.Default.Name.SQL() + " WHERE " + t.Axis.Where(p.Window)
	var some bool
	if err := tx.QueryRow(ctx, "SELECT EXISTS (SELECT FROM "+rows+")").Scan(&some); err != nil || !some {
		return err
	}
	if err := t.requireAdoptable(ctx, tx, rows); err != nil {
		return err
	}
	write := Write{Events: Insert | Delete, Partitions: []Partition{*t.Default, p}, Catalog: tx}
	return write.Quietly(ctx, tx, func() error { return t.moveRows(ctx, tx, rows, p.Name) })
}

// moveRows deletes rows, which is what follows FROM, and inserts them into a table.
func (t *Table) moveRows(ctx context.Context, tx pgx.Tx, rows string, into pg.Name) error {
	target, err := pg.LoadTable(ctx, tx, into)
	if err != nil {
		return err
	}
	via, columns := target.Confinement(pg.AllColumns), pg.Idents(t.Stored())
	moved := "WITH moved AS (DELETE FROM " + rows + " RETURNING " + columns + ") "
	insert := "INSERT INTO " + via.Table().SQL() + " (" + columns + ") OVERRIDING SYSTEM VALUE SELECT * FROM "
	sql := moved + insert + "moved"
	if via.Needed() { // the confined role may have no right to the rows where they are
		const stage = "pg_temp.waybill_moved"
		sql = fmt.Sprintf("CREATE TABLE %s AS %s TABLE moved; GRANT SELECT ON %[1]s TO PUBLIC; %[3]s; DROP TABLE %[1]s",
			stage, moved, via.SQL(insert+stage, pg.RowCount))
	}
	_, err = tx.Exec(ctx, sql)
	return err
}
