package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/task"
)

// Scope says which of a source's roles a link is concerned with.
type Scope struct {
	Selection schema.Selection
	Ignore    pg.IgnoreList
	Create    bool     // the link keeps the target's roles in step
	Kept      []string // those that it has kept so far
}

// Roles is how a target's roles stand to its source's.
type Roles struct {
	comparison
	found []difference
}

// CompareRoles reads both sides, and changes nothing.
//
// The roles that count are those that the source database names or that are connected to it, their members, and
// the groups of all these. With Create, and a target that has no database of its own, so does any that may connect.
func CompareRoles(ctx context.Context, source, target *pgx.Conn, scope Scope) (*Roles, error) {
	return compare(ctx, source, target, scope, func(q pg.Querier) ([]string, error) { return readUsers(ctx, q, scope.Selection) })
}

func compare(ctx context.Context, source, target *pgx.Conn, scope Scope, listUsers func(source pg.Querier) ([]string, error)) (*Roles, error) {
	r := &Roles{comparison: comparison{ignore: scope.Ignore, exact: scope.Create}}
	var users []string
	reading := task.Go(func() error { return pg.Together(ctx, target, pg.Into(ctx, &r.target, readRoster)) })
	err := pg.Together(ctx, source, pg.Into(ctx, &r.source, readRoster), func(q pg.Querier) (err error) {
		users, err = listUsers(q)
		return err
	})
	if err := cmp.Or(err, reading.Wait()); err != nil {
		return nil, err
	}
	if scope.Create && r.target.replaces(r.source) {
		users = append(users, r.source.visitors()...)
	}
	ignored := func(name string) bool { return scope.Ignore.Has(pg.KindRole, name) }
	// A role that loses its last grant has not lost its right to be kept in step.
	r.names = slices.DeleteFunc(r.source.withKin(slices.Concat(users, scope.Kept)), ignored)
	r.gone = slices.DeleteFunc(slices.Clone(scope.Kept), func(name string) bool {
		return r.source.Roles[name] != nil || ignored(name)
	})
	r.found = r.differences()
	return r, nil
}

// Findings has one for each role that differs on the target, whose name is shard.
func (r *Roles) Findings(shard string) []pg.Finding { return summarize(r.found, shard) }

// Lacks reports a role that counts, and that the target does not have.
func (r *Roles) Lacks(name string) bool {
	return slices.ContainsFunc(r.found, func(d difference) bool { return d.role == name && d.sql == createRole(name) })
}

// Recipe is SQL that creates the missing roles as the source has them, but for their secrets.
func (r *Roles) Recipe() string {
	var lines []string
	var secretive bool
	for _, d := range r.found {
		switch {
		case !d.isNew:
		case d.advice != "":
			secretive = true
		default:
			lines = append(lines, d.sql+";")
		}
	}
	logsIn := func(d difference) bool { return d.isNew && r.source.Roles[d.role].logsIn() }
	if secretive || !r.source.hasPasswords && slices.ContainsFunc(r.found, logsIn) {
		lines = append(lines, "-- This sets no password. To copy those too, use pg_dumpall --roles-only, or sync with --create.")
	}
	return strings.Join(lines, "\n")
}

// Doubts says what no comparison can settle.
func (r *Roles) Doubts(shard string) (doubts []string) {
	strangers := slices.DeleteFunc(r.source.visitors(), func(name string) bool {
		return r.target.Roles[name] != nil || slices.Contains(r.names, name) || r.ignore.Has(pg.KindRole, name)
	})
	if len(strangers) > 0 {
		doubts = append(doubts, fmt.Sprintf("These roles may connect, have no grant of their own, and are missing on %s: %s.",
			shard, strings.Join(strangers, ", ")))
	}
	unread := slices.DeleteFunc(slices.Clone(r.names), func(name string) bool {
		have := r.target.Roles[name]
		return !r.source.Roles[name].logsIn() || have != nil && (have.spared() || r.target.hasPasswords && have.Password != "")
	})
	if r.exact && !r.source.hasPasswords && len(unread) > 0 {
		doubts = append(doubts, fmt.Sprintf("Waybill may not read the source's passwords, so set these roles' own on %s: %s.",
			shard, strings.Join(unread, ", ")))
	}
	return doubts
}

// Kept lists the roles that the next comparison's Scope should have.
func (r *Roles) Kept() []string {
	kept := slices.Clone(r.names)
	for _, d := range r.found {
		if slices.Contains(r.gone, d.role) {
			kept = append(kept, d.role)
		}
	}
	return kept
}

// Mend makes the target's roles as the source's, in a transaction there. What the target refuses stays in Findings.
func (r *Roles) Mend(ctx context.Context, target pgx.Tx) error {
	// Roles of a server that still feeds a link are the originals, and that link may be copying them the other way.
	return r.mend(ctx, target, r.target.HalfSwitched)
}

func (r *Roles) mend(ctx context.Context, target pgx.Tx, onlyNew bool) error {
	var left []difference
	for _, d := range r.found {
		if d.byHand || onlyNew && !d.isNew {
			left = append(left, d)
			continue
		}
		err := pgx.BeginFunc(ctx, target, func(step pgx.Tx) error {
			_, err := step.Exec(ctx, d.sql)
			return err
		})
		if err != nil && (pg.Code(err) == "" || pg.Unavailable(err)) {
			return fmt.Errorf("keep role %s in step: %w", d.role, err)
		}
		if err != nil {
			left = append(left, d)
		}
	}
	r.found = left
	return nil
}

// Rehearse leaves in Findings only what Mend would leave, and changes nothing.
func (r *Roles) Rehearse(ctx context.Context, target *pgx.Conn) error {
	if len(r.found) == 0 {
		return nil
	}
	tx, err := target.Begin(ctx)
	if err != nil {
		return err
	}
	if err := r.Mend(ctx, tx); err != nil {
		return err
	}
	return tx.Rollback(ctx)
}
