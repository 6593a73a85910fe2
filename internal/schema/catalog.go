package schema

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// ErrChanged reports that DDL which committed after a snapshot has made that
// snapshot's schema unreadable. The caller takes a new snapshot.
var ErrChanged = errors.New("the schema changed while it was being read")

var families = []plan.Family{
	plan.Relations, plan.Types, plan.Routines, plan.Containers, plan.Others, plan.Rest, plan.Statements,
}

// familySQL describes those of the family's objects, among the OIDs in $1, that pass the filter.
func familySQL(f plan.Family, filter string) string {
	objects := loadSQL("describe_"+string(f), "{{type_key}}", loadSQL("type_key"), "{{varies}}", loadSQL("varies"), "{{others}}", plan.OthersSQL,
		"{{unfollowed}}", loadSQL("unfollowed"), "{{unshared}}", unsharedSQL, "{{contents_mark}}", contentsMark)
	grantors := plan.GrantorsSQL("d.acl", "coalesce(d.owner, (SELECT relowner FROM pg_class WHERE oid = d.id))") // a column's is its table's
	return loadSQL("describe", "{{grantors}}", grantors, "{{objects}}", objects, "{{filter}}", filter)
}

var (
	inventorySQL = loadSQL("inventory", "{{others}}", plan.OthersSQL)
	unsharedSQL  = loadSQL("unshared")
	renamedSQL   = loadSQL("renamed")
	describeSQL  = func() map[plan.Family]string {
		queries := map[plan.Family]string{}
		for _, f := range families {
			queries[f] = familySQL(f, "true")
		}
		return queries
	}()
)

// FingerprintSQL is the query of Fingerprint.
var FingerprintSQL = loadSQL("fingerprint", "{{unshared}}", unsharedSQL, "{{others}}", plan.OthersSQL)

// Catalog is the structure of one database at one instant. It is immutable, so
// several mirrors can share it.
type Catalog struct {
	objects   *plan.Objects
	selection Selection
}

// Fingerprint is a short text that changes whenever Describe's result or a
// publication could have. It costs a small part of what Describe does.
func Fingerprint(ctx context.Context, q pg.Querier) (string, error) {
	var fingerprint string
	if err := q.QueryRow(ctx, FingerprintSQL, pg.Once).Scan(&fingerprint); err != nil {
		return "", fmt.Errorf("fingerprint the schema: %w", err)
	}
	return fingerprint, nil
}

// Describe reads the structure of a database. It needs no rights and no
// Install, keeps no lock, and is consistent if conn is in a REPEATABLE READ
// transaction. An error may be ErrChanged.
//
// Unselected tables are described too, since a rename can select them.
func Describe(ctx context.Context, conn *pgx.Conn, sel Selection) (catalog *Catalog, err error) {
	err = pg.RetryLocked(ctx, "describe the schema", func() (err error) {
		catalog, err = TryDescribe(ctx, conn, sel)
		return err
	})
	return catalog, err
}

// TryDescribe is Describe for a caller that cannot wait for DDL to end. Its error may be pg.Locked.
func TryDescribe(ctx context.Context, conn *pgx.Conn, sel Selection) (*Catalog, error) {
	var all *plan.Objects
	var renamed bool
	err := pg.ReadAndUnlock(ctx, conn, func() (err error) { // the deparsing functions lock tables
		if all, err = describeAll(ctx, conn); err != nil {
			return err
		}
		return conn.QueryRow(ctx, renamedSQL, pg.Once).Scan(&renamed)
	})
	// They raise these for an object that has been dropped since the snapshot.
	if code := pg.Code(err); code == "XX000" || code == pg.UndefinedTable {
		return nil, fmt.Errorf("%w: %w", ErrChanged, err)
	}
	if err != nil {
		return nil, fmt.Errorf("describe the schema: %w", err)
	}
	if renamed {
		return nil, ErrChanged
	}
	all.Veil(sel.Rules)
	return &Catalog{objects: all, selection: sel}, nil
}

// Leaves lists the selected tables that hold rows, by their names in the catalog.
func (c *Catalog) Leaves() []Leaf {
	return plan.SortedLeaves(c.objects.Leaves(c.selection))
}

// Lacks reports that the catalog has no table of this OID, selected or not.
func (c *Catalog) Lacks(table change.OID) bool { return !c.objects.HasTable(table) }

// inventory lists objects by family.
type inventory map[plan.Family][]change.OID

func describeAll(ctx context.Context, conn *pgx.Conn) (*plan.Objects, error) {
	oids := make([][]change.OID, len(families))
	err := conn.QueryRow(ctx, inventorySQL, pg.Once).Scan(&oids[0], &oids[1], &oids[2], &oids[3], &oids[4], &oids[5], &oids[6])
	if err != nil {
		return nil, err
	}
	all, wanted := plan.NewObjects(), inventory{}
	for i, f := range families {
		wanted[f] = oids[i]
	}
	return all, describe(ctx, conn.PgConn(), wanted, all)
}

// describe asks for all families in one round trip.
func describe(ctx context.Context, conn *pgconn.PgConn, wanted inventory, into *plan.Objects) (err error) {
	var batch pgconn.Batch
	for _, f := range families {
		if len(wanted[f]) > 0 {
			list := "{" + strings.ReplaceAll(strings.Trim(fmt.Sprint(wanted[f]), "[]"), " ", ",") + "}"
			batch.ExecParams(describeSQL[f], [][]byte{[]byte(list)}, []uint32{pgtype.OIDArrayOID}, nil, nil)
		}
	}
	results := conn.ExecBatch(ctx, &batch)
	for results.NextResult() {
		rows := results.ResultReader()
		for err == nil && rows.NextRow() {
			err = into.Add(string(rows.Values()[0]))
		}
		_, _ = rows.Close() // results has its error too
	}
	return cmp.Or(results.Close(), err)
}
