package reader

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/link/lane"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

// The router applies a link's rules before it routes. So a lane sees a table that has only the carried rows and columns.

// ruling is how a rule applies to one description of a table.
type ruling struct {
	rule       *rows.Rule // nil if the table has none
	projection *rows.Projection
	verdicts   *rows.Verdicts // nil if the rule has no filter, or the table is opaque
	opaque     bool           // its changes do not say which of their rows, or of their values, the rule carries
	checked    bool           // by namesHold

	ask func(operands []change.Value) (bool, error)
}

func (r *router) rulingFor(ctx context.Context, rel *change.Relation) (*ruling, error) {
	if known := r.rulings[rel]; known != nil {
		return known, nil
	}
	leaf, found, err := r.rootOf(ctx, rel.OID)
	if err != nil {
		return nil, err
	}
	rule := r.source.Layout.Rule(leaf)
	u := &ruling{rule: rule, projection: rule.Project(rel), opaque: !found}
	if rule != nil && rule.Where != "" {
		u.verdicts, u.ask = rule.Verdicts(rel), r.asker(ctx, rule, rel)
		u.opaque = u.verdicts == nil
	}
	r.rulings[rel] = u
	return u, nil
}

// namesHold reports that the names by which a rule goes still mean, in a change, the columns that the lanes know by them.
// The stream has only names, and a rename need fire no event. But columns keep their order, and new ones come last.
// So a column is where it was, unless the source has since dropped it or one before it.
func (r *router) namesHold(ctx context.Context, txn change.Txn, rule *rows.Rule, rel *change.Relation) (bool, error) {
	if rule == nil || !rule.Omits() && len(rule.Reads) == 0 {
		return true, nil
	}
	var generated map[int16]bool // has each column that is left; a transaction can be decoded before its own DDL is visible
	err := r.conn.QueryRow(ctx, `SELECT json_object_agg(attnum, attgenerated <> '') FROM pg_attribute
		WHERE attrelid = $1 AND NOT attisdropped AND xmax::text::int8 <> $2`, rel.OID, int64(txn.XID)).Scan(&generated)
	if err != nil {
		return false, fmt.Errorf("read the columns of %s.%s: %w", rel.Schema, rel.Name, err)
	}
	eventsTell := generated == nil && r.source.LogsDDL // the table has been dropped since
	for _, l := range r.lanes {
		known, at, intact := l.RuledColumns(rel.OID), 0, true
		for _, c := range known {
			isGenerated, left := generated[c.Number]
			if !isGenerated {
				intact = intact && (left || eventsTell) && rel.Index(c.Name) == at
				at++
			}
			carried := rule.Carries(c.Name)
			read := slices.ContainsFunc(rule.Reads, func(o rows.Operand) bool { return o.Name == c.Name })
			if c.Omitted && carried || !intact && (read || !carried) {
				return false, nil
			}
		}
		if known == nil {
			return false, nil
		}
	}
	return true, nil
}

// asker has the source evaluate a rule's condition.
func (r *router) asker(ctx context.Context, rule *rows.Rule, rel *change.Relation) func([]change.Value) (bool, error) {
	var columns []string
	var types []uint32
	for i, operand := range rule.Reads {
		if at := rel.Index(operand.Name); at >= 0 {
			columns = append(columns, fmt.Sprintf("$%d %s AS %s", i+1, operand.Collate, pg.Ident(operand.Name)))
			types = append(types, rel.Columns[at].Type)
		}
	}
	sql := "SELECT FROM (SELECT " + strings.Join(columns, ", ") + ") t WHERE " + rule.View().Where()
	signature := fmt.Sprint(sql, types)
	return func(operands []change.Value) (bool, error) {
		name := r.prepared[signature]
		if name == "" {
			name = fmt.Sprint("rule_", len(r.prepared))
			if _, err := r.conn.PgConn().Prepare(ctx, name, sql, types); err != nil {
				return false, err
			}
			r.prepared[signature] = name
		}
		arguments, formats := make([][]byte, len(operands)), make([]int16, len(operands))
		for i, value := range operands {
			arguments[i] = value.Data
			if value.Kind == change.Binary {
				formats[i] = pgx.BinaryFormatCode
			}
		}
		tag, err := r.conn.PgConn().ExecPrepared(ctx, name, arguments, formats, nil).Close()
		return tag.RowsAffected() == 1, err
	}
}

// narrow is a change as its table's rule lets the target see it. Its Op is 0 if the target sees nothing of it.
func (r *router) narrow(ctx context.Context, txn change.Txn, c change.Change) (change.Change, error) {
	u, err := r.rulingFor(ctx, c.Relation)
	if err != nil {
		return c, err
	}
	if !u.opaque && (!u.checked || c.Anew) {
		if u.checked, err = r.namesHold(ctx, txn, u.rule, c.Relation); err != nil {
			return c, err
		}
		u.opaque = !u.checked
	}
	stale := change.Change{Op: lane.OpStale, Relation: u.projection.Relation}
	switch {
	case u.opaque:
		return stale, nil
	case u.verdicts == nil || c.Op == change.Truncate:
		return u.projection.Of(c), nil
	}
	was, is, err := r.sides(u, c)
	switch {
	case err != nil && (r.conn.IsClosed() || ctx.Err() != nil):
		return c, errors.Join(err, ctx.Err())
	case err != nil:
		return stale, nil // the reconcile reports it, if the condition fails for a row that is still there
	case !was && !is:
		return change.Change{}, nil
	case c.Op != change.Update || was && is:
		return u.projection.Of(c), nil
	case was:
		return u.projection.Of(change.Change{Op: change.Delete, Crosses: true, Relation: c.Relation, Old: c.Old}), nil
	}
	entering := u.projection.Of(change.Change{Op: change.Insert, Crosses: true, Relation: c.Relation, New: change.NewTuple(r.new...)})
	r.new = entering.New.Values(r.new)
	if !slices.ContainsFunc(r.new, func(v change.Value) bool { return v.Kind == change.Unchanged }) {
		return entering, nil
	}
	if whole, err := r.fetchUnchanged(ctx, txn, entering.Relation); err != nil || !whole {
		return stale, err
	}
	entering.New = change.NewTuple(r.new...)
	return entering, nil
}

// sides says whether a change's row was in the filter, and whether it is now.
func (r *router) sides(u *ruling, c change.Change) (was, is bool, err error) {
	r.decode(c)
	if c.New != nil {
		if is, err = u.verdicts.Holds(r.new, u.ask); err != nil {
			return false, false, err
		}
	}
	if c.Old == nil { // the identity, which has the operands, is as it was
		return is, is, nil
	}
	was, err = u.verdicts.Holds(r.old, u.ask)
	return was, is, err
}
