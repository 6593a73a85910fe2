package schema

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// ErrChanged reports that DDL which committed after a snapshot has made that
// snapshot's schema unreadable. The caller takes a new snapshot.
var ErrChanged = errors.New("the schema changed while it was being read")

// family is a group of kinds that one query describes.
type family string

const (
	relations  family = "relations"
	types      family = "types"
	routines   family = "routines"
	containers family = "containers"
	rest       family = "rest"
)

var families = []family{relations, types, routines, containers, rest}

// query describes those of the family's objects, among the OIDs in $1, that pass the filter.
func (f family) query(filter string) string {
	objects := loadSQL("describe_"+string(f), "{{type_key}}", loadSQL("type_key"), "{{others}}", othersSQL)
	return loadSQL("describe", "{{objects}}", objects, "{{filter}}", filter)
}

var (
	othersSQL      = loadSQL("others")
	inventorySQL   = loadSQL("inventory", "{{others}}", othersSQL)
	fingerprintSQL = loadSQL("fingerprint", "{{others}}", othersSQL)
	renamedSQL     = loadSQL("renamed")
	describeSQL    = func() map[family]string {
		queries := map[family]string{}
		for _, f := range families {
			queries[f] = f.query("true")
		}
		return queries
	}()
)

// Catalog is the structure of one database at one instant. It is immutable, so
// several mirrors can share it.
type Catalog struct {
	objects   *objects
	selection Selection
}

// Fingerprint is a short text that changes whenever Describe's result or a
// publication could have. It costs a small part of what Describe does.
func Fingerprint(ctx context.Context, q pg.Querier) (string, error) {
	var fingerprint string
	if err := q.QueryRow(ctx, fingerprintSQL).Scan(&fingerprint); err != nil {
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
	var all *objects
	var renamed bool
	err := pg.ReadAndUnlock(ctx, conn, func() (err error) { // the deparsing functions lock tables
		if all, err = describeAll(ctx, conn); err != nil {
			return err
		}
		return conn.QueryRow(ctx, renamedSQL).Scan(&renamed)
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
	return &Catalog{objects: all, selection: sel}, nil
}

// Leaves lists the selected tables that hold rows, by their names in the catalog.
func (c *Catalog) Leaves() []Leaf {
	return sortedLeaves(findLeaves(c.objects, c.objects, c.selection))
}

func describeAll(ctx context.Context, q pg.Querier) (*objects, error) {
	oids := make([][]change.OID, len(families))
	if err := q.QueryRow(ctx, inventorySQL).Scan(&oids[0], &oids[1], &oids[2], &oids[3], &oids[4]); err != nil {
		return nil, err
	}
	all := newObjects()
	for i, f := range families {
		if err := f.describe(ctx, q, oids[i], all); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func (f family) describe(ctx context.Context, q pg.Querier, oids []change.OID, into *objects) error {
	if len(oids) == 0 {
		return nil
	}
	rows, _ := q.Query(ctx, describeSQL[f], oids) // ForEachRow reports the error
	var text string
	_, err := pgx.ForEachRow(rows, []any{&text}, func() error {
		o, err := parseObject(text)
		if err == nil {
			into.put(o)
		}
		return err
	})
	return err
}
