package unstreamed

import (
	"cmp"
	"context"
	_ "embed" // the catalog query
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// pieceBytes is how much of a large object is read or written at once.
const pieceBytes = 1 << 20

//go:embed object.sql
var objectTemplate string

var objectsSQL = strings.ReplaceAll(objectTemplate, "{{piece}}", strconv.Itoa(pieceBytes))

// object is a large object on one side.
type object struct {
	ID       change.OID
	Readable bool
	Owned    bool  // the role may alter it
	Digest   int64 // of its contents; 0 unless they were read
	Owner    string
	Grants   []grant
	Comment  string
	Grantors string // see plan.GrantorsSQL
}

// grant is one privilege of one role.
type grant struct {
	Role      string `json:"role"` // "" for the owner, or "public"
	Privilege string `json:"privilege"`
	Grantable bool   `json:"grantable"`
}

// describe returns those of some objects that a side has. It digests the contents of those in digested.
func describe(ctx context.Context, q pg.Querier, ids, digested []change.OID) (map[change.OID]*object, error) {
	found, _ := q.Query(ctx, `SELECT id, readable, pg_has_role(lomowner, 'USAGE'), CASE WHEN id = ANY ($2) THEN digest ELSE 0 END,
			pg_get_userbyid(lomowner)::text,
			CASE WHEN lomacl IS NULL THEN '[{"privilege": "SELECT"}, {"privilege": "UPDATE"}]' ELSE (
				SELECT json_agg(g ORDER BY role COLLATE "C", privilege) FROM (
					SELECT CASE grantee WHEN lomowner THEN '' WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END,
						privilege_type, bool_or(is_grantable AND grantee <> lomowner)
					FROM aclexplode(lomacl) GROUP BY 1, 2) g(role, privilege, grantable)) END,
			coalesce((SELECT description FROM pg_description WHERE objoid = id AND classoid = 'pg_largeobject'::regclass), ''),
			coalesce(`+plan.GrantorsSQL("lomacl", "lomowner")+`, '')
		FROM (`+objectsSQL+`) o WHERE id = ANY ($1)`, pgx.QueryExecModeDescribeExec, ids, digested) // CollectRows reports the error
	list, err := pgx.CollectRows(found, pgx.RowToAddrOfStructByPos[object])
	objects := make(map[change.OID]*object, len(list))
	for _, o := range list {
		objects[o.ID] = o
	}
	return objects, err
}

// readPieces visits the contents of some objects. Each starts with a piece at offset 0, which may be empty.
func readPieces(ctx context.Context, q pg.Querier, ids []change.OID, visit func(id change.OID, offset int64, data []byte) error) error {
	for offset := int64(0); len(ids) > 0; offset += pieceBytes {
		var longer []change.OID
		var id change.OID
		var data []byte
		pieces, _ := q.Query(ctx, "SELECT id, lo_get(id, $2, $3) FROM unnest($1::oid[]) id", ids, offset, pieceBytes)
		_, err := pgx.ForEachRow(pieces, []any{&id, &data}, func() error { // it reports Query's error too
			if len(data) == pieceBytes {
				longer = append(longer, id)
			}
			return visit(id, offset, data)
		})
		if err != nil {
			return err
		}
		ids = longer
	}
	return nil
}

func nameOf(id change.OID) string { return strconv.FormatUint(uint64(id), 10) }

// goal is what the target should have of the source's object, given what it has and what is ignored.
func goal(source, target *object, ignore pg.IgnoreList) *object {
	wanted, name := *source, nameOf(source.ID)
	if ignore.Has(pg.KindOwner, name) {
		wanted.Owner = target.Owner
	}
	if ignore.Has(pg.KindGrant, name) {
		wanted.Grants = target.Grants
	}
	if ignore.Has(pg.KindGrant, name) || ignore.Has(pg.KindGrantor, name) {
		wanted.Grantors = target.Grantors
	}
	if ignore.Has(pg.KindComment, name) {
		wanted.Comment = target.Comment
	}
	return &wanted
}

// difference says how the two sides' objects differ, either of which may be nil. It is nil if they do not.
func (j Job) difference(id change.OID, source, target *object) *pg.Finding {
	found := func(ignoredAs pg.Kind, format string, arguments ...any) *pg.Finding {
		f := pg.NewFinding(pg.KindLargeObject, nameOf(id), j.Target.Endpoint.Name, fmt.Sprintf(format, arguments...))
		f.Ignore.Kind = ignoredAs
		return &f
	}
	unreadable := func(side pg.Endpoint) *pg.Finding {
		f := found(pg.KindLargeObject, "role %s may not read it on %s", pg.Ident(side.User()), side.Name)
		f.Fix = fmt.Sprintf("GRANT SELECT ON LARGE OBJECT %d TO %s on %s", id, pg.Ident(side.User()), side.Name)
		return f
	}
	from := j.Source.Endpoint.Name
	switch {
	case source == nil && target == nil, j.Ignore.Has(pg.KindLargeObject, nameOf(id)):
		return nil
	case source == nil:
		return found(pg.KindLargeObject, "is extra: %s has no such object", from)
	case !source.Readable:
		return unreadable(j.Source.Endpoint)
	case target == nil:
		return found(pg.KindLargeObject, "is missing")
	case !target.Readable:
		return unreadable(j.Target.Endpoint)
	}
	switch wanted := goal(source, target, j.Ignore); {
	case wanted.Digest != target.Digest:
		return found(pg.KindLargeObject, "has other contents than on %s", from)
	case wanted.Owner != target.Owner:
		return found(pg.KindOwner, "belongs to role %s, but to %s on %s", pg.Ident(target.Owner), pg.Ident(wanted.Owner), from)
	case !slices.Equal(wanted.Grants, target.Grants):
		return found(pg.KindGrant, "has other grants than on %s", from)
	case wanted.Grantors != target.Grantors:
		return found(pg.KindGrantor, "has its grants from other roles than on %s", from)
	case wanted.Comment != target.Comment:
		return found(pg.KindComment, "has another comment than on %s", from)
	}
	return nil
}

// roles are the target's, each with what Waybill's role may do with it.
type roles map[string]struct{ GiveTo, GrantAs bool }

func readRoles(ctx context.Context, q pg.Querier) (known roles, err error) {
	err = q.QueryRow(ctx, `SELECT json_object_agg(rolname, json_build_object('GiveTo', pg_has_role(oid, 'USAGE'), 'GrantAs', `+plan.MayGrantAsSQL+`))
		FROM pg_roles`).Scan(&known)
	return known, err
}

// alterSQL gives an object the owner, grants and comment of another, as far as the roles allow.
func alterSQL(have, wanted *object, known roles) (statements []string) {
	spec, owner := "LARGE OBJECT "+nameOf(have.ID), have.Owner
	if wanted.Owner != owner && known[wanted.Owner].GiveTo {
		owner = wanted.Owner
		statements = append(statements, "ALTER "+spec+" OWNER TO "+pg.Ident(owner))
	}
	if wanted.Comment != have.Comment {
		statements = append(statements, "COMMENT ON "+spec+" IS "+pg.Literal(wanted.Comment))
	}
	if slices.Equal(wanted.Grants, have.Grants) && wanted.Grantors == have.Grantors {
		return statements
	}
	holders := map[string]bool{owner: true}
	for _, g := range have.Grants {
		holders[cmp.Or(g.Role, owner)] = true
	}
	statements = append(statements, "REVOKE ALL ON "+spec+" FROM "+pg.Idents(slices.Sorted(maps.Keys(holders)))+" CASCADE")
	for _, g := range wanted.Grants {
		role := cmp.Or(g.Role, owner)
		if !known.has(role) {
			continue
		}
		sql := "GRANT " + g.Privilege + " ON " + spec + " TO " + pg.Ident(role)
		if g.Grantable {
			sql += " WITH GRANT OPTION"
		}
		statements = append(statements, sql)
	}
	grants := plan.ParseGrants(wanted.Grantors)
	impossible := func(g plan.Grant) bool { return !known.has(g.Grantee) || g.Grantor != "" && !known[g.Grantor].GrantAs }
	isAsWanted := owner == wanted.Owner && !slices.ContainsFunc(grants, impossible)
	if len(grants) > 0 && isAsWanted {
		statements = append(statements, grants.DelegateSQL(plan.Grantable{On: spec}))
	}
	return statements
}

func (known roles) has(role string) bool {
	_, exists := known[role]
	return exists || role == "public"
}
