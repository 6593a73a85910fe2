package pg

import (
	"context"
	_ "embed" // the catalog query
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
)

// firstUserOID is FirstNormalObjectId: what lies below it is built in.
const firstUserOID = 16384

// code is what a table reaches that Waybill's session cannot run as it is: functions that may rely on
// search_path, and for a superuser those of an ordinary role, or such as that role could steer.
type code struct {
	role   change.OID // that runs it instead; 0 if the session's own will do
	always bool       // and not only through defaults
	owner  change.OID // of the table
	inputs []string   // the columns with CheckedInput
	barred bool       // the role cannot reach every row by itself

	homes []change.OID // the schemas of the functions that rely on a path, and the table's
	path  SearchPath   // that they are lent
}

//go:embed code.sql
var codeTemplate string

var codeSQL = strings.ReplaceAll(codeTemplate, "{{relies_on_path}}", reliesOnPath)

func findCode(ctx context.Context, q Querier, tables []change.OID, newType string) (map[change.OID]code, error) {
	found := map[change.OID]code{}
	var table change.OID
	var c code
	rows, _ := q.Query(ctx, codeSQL, Once, tables, newType) // ForEachRow reports the error
	_, err := pgx.ForEachRow(rows, []any{&table, &c.role, &c.always, &c.inputs, &c.owner, &c.homes, &c.barred}, func() error {
		found[table] = c
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("look for the functions that tables call: %w", err)
	}
	return found, nil
}

func describeCode(ctx context.Context, q Querier, tables []*Table) error {
	var oids []change.OID
	for _, t := range tables {
		if t.mayReachCode {
			oids = append(oids, t.OID)
		}
	}
	if len(oids) == 0 {
		return nil
	}
	found, err := findCode(ctx, q, oids, "")
	if err == nil {
		err = findPaths(ctx, q, found)
	}
	for _, t := range tables {
		t.code = found[t.OID]
		for _, name := range t.code.inputs {
			if c := t.Column(name); c != nil {
				c.CheckedInput, c.Binary = true, false
			}
		}
	}
	return err
}

// findPaths gives a path to the code that needs one. A superuser's code is then confined to any role that could capture its names.
func findPaths(ctx context.Context, q Querier, found map[change.OID]code) error {
	known := map[string]foundPath{}
	for table, c := range found {
		if c.homes == nil {
			continue
		}
		wish := pathWish{owner: c.owner, schemas: c.homes, asSuperuser: c.role == 0}
		key := fmt.Sprint(wish)
		if _, asked := known[key]; !asked {
			path, err := findPath(ctx, q, wish)
			if err != nil {
				return err
			}
			known[key] = path
		}
		c.path = known[key].whole
		if intruder := known[key].intruder; intruder != 0 {
			c.role, c.barred = intruder, true
		}
		found[table] = c
	}
	return nil
}

// CodeRole is the role that must run the code which a table, or a type, reaches in
// this session's stead. It is 0 if there is none. table may be 0, and typeName "".
func CodeRole(ctx context.Context, q Querier, table change.OID, typeName string) (change.OID, error) {
	found, err := findCode(ctx, q, []change.OID{table}, typeName)
	return found[table].role, err
}

// FromText is SQL that reads a value of the base type from an expression of type
// text. It calls the type's input function, where a cast could call its owner's.
func (c *Column) FromText(text string) string {
	if c.BaseOID < firstUserOID {
		return "(" + text + ")::" + c.BaseType
	}
	return "(SELECT value FROM json_to_record(json_build_object('value', " + text + ")) parsed(value " + c.BaseType + "))"
}

// Matches is the condition that stored, a value of the column, equals a text by
// the given operator. It runs no check of a domain, so any reader may use it.
func (c *Column) Matches(stored, equals, text string) string {
	if c.CheckedInput {
		return "format('%s', " + stored + ") = " + text
	}
	if c.BaseOID != c.TypeOID {
		stored += "::" + c.BaseType
	}
	return stored + " " + equals + " " + c.FromText(text)
}
