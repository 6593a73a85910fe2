package partition

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// ErrReferenced is the cause of RequireUnreferenced's refusal.
var ErrReferenced = errors.New("a foreign key refers to the rows")

// reference is a foreign key to the table, or to one of its partitions.
type reference struct {
	Referrer string
	Matches  string // SQL that compares a referrer with a leaving row
	ToParent bool
}

const referencesSQL = `SELECT conrelid::regclass::text,
	  (SELECT string_agg(format('leaving.%I OPERATOR(%s.%s) referrer.%I', k.attname, oprnamespace::regnamespace, oprname, f.attname), ' AND ')
	   FROM unnest(confkey, conkey, conpfeqop) pair(key, foreign_key, equals)
	   JOIN pg_attribute k ON (k.attrelid, k.attnum) = (confrelid, key)
	   JOIN pg_attribute f ON (f.attrelid, f.attnum) = (conrelid, foreign_key)
	   JOIN pg_operator o ON o.oid = equals),
	  confrelid = $1::oid
	FROM pg_constraint WHERE contype = 'f' AND conparentid = 0 AND confrelid IN (SELECT relid FROM pg_partition_tree($1::oid)) ORDER BY 1`

func (t *Table) references(ctx context.Context, q pg.Querier) ([]reference, error) {
	rows, _ := q.Query(ctx, referencesSQL, t.OID) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowToStructByPos[reference])
}

// RequireUnreferenced refuses rows that others refer to: deleting them would set
// off the foreign key's action, or leave it broken. rows is what follows FROM.
func (t *Table) RequireUnreferenced(ctx context.Context, q pg.Querier, rows string) error {
	references, err := t.references(ctx, q)
	if err != nil {
		return err
	}
	return t.refuseReferrers(ctx, q, references, rows)
}

func (t *Table) refuseReferrers(ctx context.Context, q pg.Querier, references []reference, rows string) error {
	for _, r := range references {
		var found bool
		err := q.QueryRow(ctx, fmt.Sprintf("SELECT EXISTS (SELECT FROM (SELECT * FROM %s) leaving JOIN %s referrer ON %s)",
			rows, r.Referrer, r.Matches)).Scan(&found)
		if err != nil {
			return fmt.Errorf("look for rows of %s that refer to %s: %w", r.Referrer, t.Name, err)
		}
		if found {
			return &pg.UserError{
				What:  "cannot move single rows out of " + t.Name.String(),
				Cause: "a foreign key of " + r.Referrer + " refers to some of them",
				Next:  "delete the rows that refer to them, or drop that foreign key",
				Err:   ErrReferenced,
			}
		}
	}
	return nil
}

// Remove deletes rows that live on elsewhere, unnoticed by the application, and counts them.
func (t *Table) Remove(ctx context.Context, tx pgx.Tx, w Write, rows string) (removed int64, err error) {
	references, err := t.references(ctx, w.Catalog)
	if err == nil && len(references) > 0 {
		_, err = tx.Exec(ctx, "SELECT count(*) FROM (SELECT FROM "+rows+" FOR UPDATE) locked") // no new referrer comes now
	}
	if err == nil {
		err = t.refuseReferrers(ctx, w.Catalog, references, rows)
	}
	if err != nil {
		return 0, err
	}
	err = w.Quietly(ctx, tx, func() error {
		tag, err := tx.Exec(ctx, "DELETE FROM "+rows)
		removed = tag.RowsAffected()
		return err
	})
	return removed, err
}

// requireAdoptable checks rows that will be back in the table when the transaction commits.
// Foreign keys to the parent hold again by then, and in replica mode they do not act meanwhile.
func (t *Table) requireAdoptable(ctx context.Context, tx pgx.Tx, rows string) error {
	references, err := t.references(ctx, tx)
	if err != nil || len(references) == 0 {
		return err
	}
	// A key's check that had listed the partitions already would miss its row.
	if _, err := tx.Exec(ctx, "LOCK ONLY "+t.Name.SQL()); err != nil {
		return err
	}
	replica, err := enterReplicaMode(ctx, tx)
	if err != nil {
		return err
	}
	return t.refuseReferrers(ctx, tx, slices.DeleteFunc(references, func(r reference) bool { return replica && r.ToParent }), rows)
}

// Parent is a foreign key of the table.
type Parent struct {
	Table, Keys string // as SQL
	Self        bool

	AnyNull, Matches string // SQL over the table, under its bare name, and waybill_parent
}

const parentsSQL = `SELECT confrelid::regclass::text, string_agg(quote_ident(k.attname), ', '), confrelid = $1,
	  string_agg(format('%I.%I IS NULL', $2::text, f.attname), ' OR '),
	  string_agg(format('waybill_parent.%I OPERATOR(%s.%s) %I.%I', k.attname, oprnamespace::regnamespace, oprname, $2::text, f.attname), ' AND ')
	FROM pg_constraint c, unnest(confkey, conkey, conpfeqop) pair(key, foreign_key, equals), pg_attribute k, pg_attribute f, pg_operator o
	WHERE contype = 'f' AND conparentid = 0 AND conrelid = $1
	  AND (k.attrelid, k.attnum) = (confrelid, key) AND (f.attrelid, f.attnum) = (conrelid, foreign_key) AND o.oid = equals
	GROUP BY c.oid, confrelid ORDER BY c.oid`

// Parents lists the table's foreign keys.
func (t *Table) Parents(ctx context.Context, q pg.Querier) ([]Parent, error) {
	rows, _ := q.Query(ctx, parentsSQL, t.OID, t.Name.Name) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowToStructByPos[Parent])
}

// Satisfied is the condition that a row needs no parent, or has one among the result of a query for Keys.
func (p Parent) Satisfied(keys string) string {
	return "(" + p.AnyNull + " OR EXISTS (SELECT FROM (" + keys + ") waybill_parent WHERE " + p.Matches + "))"
}
