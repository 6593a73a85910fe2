package cluster

import (
	"context"
	_ "embed" // the catalog queries
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

var (
	//go:embed roles.sql
	rolesSQL string
	//go:embed users.sql
	usersSQL string
)

// roster is the roles of one server, as seen from one of its databases.
type roster struct {
	Roles     map[string]*role `json:"roles"`
	Everyone  role             `json:"everyone"`  // what ALTER ROLE ALL has set, and what PUBLIC is granted
	Databases []string         `json:"databases"` // the others

	// HalfSwitched says that this database has handed over its writes, while another of the server still feeds a link.
	HalfSwitched bool `json:"half_switched"`

	major        int
	hasPasswords bool // the session may read them
}

type role struct {
	Own      bool `json:"own"`   // Waybill connects as it
	First    bool `json:"first"` // the superuser that the server was made with
	Connects bool `json:"connects"`

	Attributes []string              `json:"attributes"` // options of ALTER ROLE, in the order of newAttributes
	Password   string                `json:"password"`   // hashed
	Groups     map[string]membership `json:"groups"`
	Settings   map[string]string     `json:"settings"`
	Parameters map[string]bool       `json:"parameters"` // such as SET ON PARAMETER x, and whether it may be passed on
}

type membership struct{ Admin, Inherit, Set bool }

// newAttributes are those of a role that has just been created.
var newAttributes = []string{
	"NOLOGIN", "INHERIT", "CONNECTION LIMIT -1", "VALID UNTIL 'infinity'",
	"NOCREATEDB", "NOCREATEROLE", "NOREPLICATION", "NOBYPASSRLS", "NOSUPERUSER",
}

func (r *role) logsIn() bool { return r.Attributes[0] == "LOGIN" }

func predefined(name string) bool { return strings.HasPrefix(name, "pg_") }

func readRoster(ctx context.Context, q pg.Querier) (*roster, error) {
	r := roster{major: pg.Major(pg.ConnOf(q).PgConn())}
	err := q.QueryRow(ctx, "SELECT has_table_privilege('pg_authid', 'SELECT')").Scan(&r.hasPasswords)
	catalog := "pg_roles"
	if r.hasPasswords {
		catalog = "pg_authid"
	}
	parameters := "pg_parameter_acl"
	if r.major < 15 {
		parameters = "(SELECT '' AS parname, NULL::aclitem[] AS paracl)"
	}
	var described []byte
	if err == nil {
		sql := strings.NewReplacer("{{catalog}}", catalog, "{{parameters}}", parameters).Replace(rolesSQL)
		err = q.QueryRow(ctx, sql, linkSlots, pg.FenceSetting).Scan(&described)
	}
	if err == nil {
		err = json.Unmarshal(described, &r)
	}
	if err != nil {
		return nil, fmt.Errorf("read the roles: %w", err)
	}
	return &r, nil
}

// readUsers lists the roles that own or are granted something which a link carries, or are at work in its database.
func readUsers(ctx context.Context, q pg.Querier, selection schema.Selection) (users []string, err error) {
	var user string
	var table, root pg.Name
	sql := strings.ReplaceAll(usersSQL, "{{user_schemas}}", pg.UserSchemas)
	rows, _ := q.Query(ctx, sql, !selection.All()) // ForEachRow reports the error
	_, err = pgx.ForEachRow(rows, []any{&user, &table.Schema, &table.Name, &root.Schema, &root.Name}, func() error {
		if table.Name == "" || selection.Includes(table, root) {
			users = append(users, user)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list the database's roles: %w", err)
	}
	return users, nil
}

// withKin adds to some roles all that get rights from them, and then all from which those get theirs.
func (r *roster) withKin(names []string) []string {
	members := map[string][]string{}
	for name, role := range r.Roles {
		for group, m := range role.Groups {
			// Waybill's own role is a member only to do its work, which another may do on the other side.
			if (m.Inherit || m.Set) && !role.Own {
				members[group] = append(members[group], name)
			}
		}
	}
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return r.Roles[name] == nil })
	names = reach(names, func(name string) []string { return members[name] })
	names = reach(names, func(name string) []string { return slices.Collect(maps.Keys(r.Roles[name].Groups)) })
	return slices.DeleteFunc(names, predefined)
}

// reach lists, in order, all that next leads to from some names.
func reach(names []string, next func(string) []string) []string {
	seen := map[string]bool{}
	for queue := slices.Clone(names); len(queue) > 0; queue = queue[1:] {
		if !seen[queue[0]] {
			seen[queue[0]] = true
			queue = append(queue, next(queue[0])...)
		}
	}
	return slices.Sorted(maps.Keys(seen))
}

// visitors lists the roles that may connect to the database, whether or not it names them.
func (r *roster) visitors() (names []string) {
	for name, role := range r.Roles {
		if role.Connects && !role.Own && !role.First {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// replaces reports a server that has no database of its own, so that its roles serve nothing but the other's.
func (r *roster) replaces(other *roster) bool {
	return !slices.ContainsFunc(r.Databases, func(name string) bool {
		return name != maintenanceDatabase && !slices.Contains(other.Databases, name)
	})
}
