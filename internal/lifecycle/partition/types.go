package partition

import (
	"context"
	_ "embed" // the catalog query
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

//go:embed types.sql
var typesSQL string

type userType struct {
	Schema, Name string
	Create       string // "" if only its author knows how
	Labels       []string
}

// followTypes gives a database the types and enum labels that a table's columns use.
func (t *Table) followTypes(ctx context.Context, from pg.Querier, to *pgx.Conn) error {
	rows, _ := from.Query(ctx, typesSQL, t.OID) // CollectRows reports the error
	types, err := pgx.CollectRows(rows, pgx.RowToStructByPos[userType])
	if err != nil {
		return err
	}
	for _, u := range types {
		err := u.follow(ctx, to)
		if _, explained := errors.AsType[*pg.UserError](err); explained {
			return err
		}
		if err != nil {
			return &pg.UserError{What: "cannot create type " + u.Name, Next: "create it there yourself", Err: err}
		}
	}
	return nil
}

func (u userType) follow(ctx context.Context, to *pgx.Conn) error {
	if err := ensureSchema(ctx, to, u.Schema); err != nil {
		return err
	}
	var exists bool
	var labels []string
	err := to.QueryRow(ctx, `SELECT to_regtype($1) IS NOT NULL, ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = to_regtype($1))`,
		u.Name).Scan(&exists, &labels)
	if err == nil && !exists {
		_, err = to.Exec(ctx, u.Create+"; SELECT "+pg.Literal(u.Name)+"::regtype")
	}
	if lost, fresh := without(labels, u.Labels), without(u.Labels, labels); len(lost) > 0 && len(fresh) > 0 {
		from, to := pg.Literal(lost[0]), pg.Literal(fresh[0])
		return &pg.UserError{
			What: fmt.Sprintf("type %s has the label %s only there, and %s only in the stage before", u.Name, from, to),
			Next: fmt.Sprintf("if it was renamed, run ALTER TYPE %s RENAME VALUE %s TO %s there; otherwise add the value there", u.Name, from, to),
		}
	}
	// Backwards, so that the label which each goes before is there already.
	for i, position := len(u.Labels)-1, ""; i >= 0 && err == nil; i-- {
		label := pg.Literal(u.Labels[i])
		if !slices.Contains(labels, u.Labels[i]) {
			_, err = to.Exec(ctx, fmt.Sprintf("ALTER TYPE %s ADD VALUE IF NOT EXISTS %s%s", u.Name, label, position))
		}
		position = " BEFORE " + label
	}
	return err
}

func without(all, some []string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(label string) bool { return slices.Contains(some, label) })
}

// ensureSchema looks first, because CREATE SCHEMA IF NOT EXISTS needs the right to create one.
func ensureSchema(ctx context.Context, conn *pgx.Conn, name string) error {
	var exists bool
	if err := conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)", name).Scan(&exists); err != nil || exists {
		return err
	}
	_, err := conn.Exec(ctx, "CREATE SCHEMA "+pg.Ident(name))
	return err
}
