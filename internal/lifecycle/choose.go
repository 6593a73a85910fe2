package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

const chosenTable = "pg_temp.waybill_chosen"

// choose gives those of a file's rows that a hold is to load: the ones that it asks for,
// that no earlier restore has brought back, and whose parents exist.
func (r *restorer) choose(ctx context.Context, h hold, f file, u unpacked) (rows.Query, error) {
	during := func(h hold) string { return u.table.Axis.Where(u.table.Axis.Points(h.asked())) }
	asked := u.rows.And(rows.Condition(during(h)))
	wanted := []string{h.Condition.SQL()}
	for _, other := range slices.Concat(r.session.holds, r.kept) {
		earlier := other.Kept >= f.origin() || other.Kept == 0 && other.ID < h.ID
		if !earlier || !sameSubject(other.Subject, h.Subject) || !other.asked().Overlaps(h.asked()) {
			continue
		}
		fits, err := other.Condition.fits(ctx, r.into.shards[0], u.table)
		if err != nil {
			return asked, err
		}
		if fits {
			wanted = append(wanted, "NOT ("+during(other)+" AND "+other.Condition.SQL()+")")
		} else if other.Kept == 0 && len(r.Tables) == 1 {
			return asked, &pg.UserError{
				What: fmt.Sprintf("the condition of hold %d names a column that is gone", other.ID),
				Next: "first run " + r.Command("release", "--hold", fmt.Sprint(other.ID)),
			}
		}
	}
	parented, err := r.parented(ctx, u)
	where := condition(strings.Join(wanted, " AND "))
	if err != nil || where == "true" && parented == "true" {
		return asked, err
	}
	err = where.within(ctx, u.conn, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, fmt.Sprintf("DROP TABLE IF EXISTS %s; CREATE TABLE %[1]s AS SELECT %s AS n, %s AS parented FROM %s AND %s; ANALYZE %[1]s",
			chosenTable, rowNumber, parented, asked.SQL(), where))
		if err != nil {
			return err
		}
		var parentless int64
		err = tx.QueryRow(ctx, "SELECT count(*) FROM "+chosenTable+" WHERE NOT parented").Scan(&parentless)
		r.parentless += parentless
		return err
	})
	return asked.And(rows.Condition(rowNumber + " IN (SELECT n FROM " + chosenTable + " WHERE parented)")), err
}

// parented is the condition that a row passes the table's foreign keys.
func (r *restorer) parented(ctx context.Context, u unpacked) (string, error) {
	parents, err := u.table.Parents(ctx, u.conn)
	if err != nil {
		return "", err
	}
	conditions := []string{"true"}
	for i, p := range parents {
		keys := "SELECT " + p.Keys + " FROM " + p.Table
		if len(r.into.shards) > 1 {
			if keys, err = r.gatherKeys(ctx, u, keys, i); err != nil {
				return "", err
			}
		}
		if p.Self {
			keys += " UNION ALL SELECT " + p.Keys + " FROM " + u.rows.SQL()
		}
		conditions = append(conditions, p.Satisfied(keys))
	}
	return strings.Join(conditions, " AND "), nil
}

// gatherKeys brings every shard's parents to the one on which files are unpacked.
func (r *restorer) gatherKeys(ctx context.Context, u unpacked, keys string, i int) (string, error) {
	all := pg.Name{Schema: "pg_temp", Name: fmt.Sprintf("waybill_parents_%d_%d", u.table.OID, i)}
	tag, err := u.conn.Exec(ctx, "CREATE TABLE IF NOT EXISTS "+all.SQL()+" AS "+keys)
	for _, sh := range r.into.shards[1:] {
		if err == nil && tag.Select() { // it is new
			err = pipe(ctx, sh.control, keys, u.conn, all)
		}
	}
	return "TABLE " + all.SQL(), err
}

// depth is the length of the longest chain of foreign keys from a table to others of the group, up to a limit.
func (r *restorer) depth(ctx context.Context, table *partition.Table, limit int) (depth int, err error) {
	if table == nil || limit == 0 {
		return 0, nil
	}
	home := r.into.shards[0]
	parents, err := table.Parents(ctx, home.control)
	for _, p := range parents {
		if name, _ := pg.ParseName(p.Table); err == nil && !p.Self && home.tables[name] != nil { // the server's names parse
			var above int
			above, err = r.depth(ctx, home.tables[name], limit-1)
			depth = max(depth, above+1)
		}
	}
	return depth, err
}
