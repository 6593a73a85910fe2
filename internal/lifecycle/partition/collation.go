package partition

import (
	"context"
	"log/slog"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// Collation is a column's, where that is not the database's.
type Collation struct {
	Name  string // as SQL
	Loose bool   // texts that differ can be equal, as when case is ignored
}

// Clause follows a type. It is "" for the zero Collation.
func (c Collation) Clause() string {
	if c.Name == "" {
		return ""
	}
	return " COLLATE " + c.Name
}

// The catalog's columns differ between versions, hence the JSON.
const collationSQL = `SELECT nspname::text, format('CREATE COLLATION %s (%s)', c.oid::regcollation, concat_ws(', ',
	  CASE collprovider WHEN 'c' THEN format('lc_collate = %L, lc_ctype = %L', collcollate, collctype)
	    ELSE format('provider = %s, locale = %L', CASE collprovider WHEN 'i' THEN 'icu' ELSE 'builtin' END,
	      coalesce(j ->> 'colllocale', j ->> 'colliculocale', collcollate)) END,
	  'deterministic = ' || collisdeterministic, 'rules = ' || quote_literal(j ->> 'collicurules')))
	FROM pg_collation c JOIN pg_namespace n ON n.oid = collnamespace, to_jsonb(c) j WHERE c.oid = $1::regcollation`

// follow gives a database the collation, and reports false if its server cannot have it.
func (c Collation) follow(ctx context.Context, from pg.Querier, to *pgx.Conn) (exists bool, err error) {
	if c.Name == "" {
		return true, nil
	}
	if err := to.QueryRow(ctx, "SELECT to_regcollation($1) IS NOT NULL", c.Name).Scan(&exists); err != nil || exists {
		return exists, err
	}
	var schema, create string
	if err := from.QueryRow(ctx, collationSQL, c.Name).Scan(&schema, &create); err != nil || schema == "pg_catalog" {
		return false, err
	}
	if err = ensureSchema(ctx, to, schema); err == nil {
		_, err = to.Exec(ctx, create)
	}
	if pg.Code(err) != "" && !pg.Unavailable(err) {
		slog.Warn("the next stage goes without a collation", "collation", c.Name, "cause", err)
		return false, nil
	}
	return err == nil, err
}
