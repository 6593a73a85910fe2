package undo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/link/fence"
	"waybill/internal/pg"
)

const (
	exclusionViolation = "23P01"
	dataException      = "22" // a class
)

var errCascade = errors.New("a foreign key's action would change rows that the undo must leave alone, so nothing was changed; " +
	"undo fewer transactions at once, or on a source of one shard use a role that may set session_replication_role")

// write does all but commit. Its transaction has no marker, so links ship it like an application's.
func (s *shard) write(ctx context.Context, txns []*transaction) error {
	for _, group := range s.groups() {
		err := s.attempt(ctx, func() error { return s.writeGroup(ctx, group, false) })
		if code := pg.Code(err); code == pg.UniqueViolation || code == exclusionViolation {
			err = s.writeGroup(ctx, group, true) // updates may have to pass a value from row to row
		}
		if err != nil {
			return err
		}
	}
	// A table with checks still pending cannot be altered.
	if err := s.exec(ctx, strings.Join(slices.Concat([]string{"SET CONSTRAINTS ALL IMMEDIATE"}, s.silenced), ";")); err != nil {
		return err
	}
	for _, st := range s.ordered {
		if err := st.advanceSequences(ctx); err != nil {
			return err
		}
	}
	// A fence lets Waybill's sessions through. One that is raised from here on waits for this transaction.
	if raised, err := fence.ListRaised(ctx, s.tx); err != nil || len(raised) > 0 {
		return cmp.Or[error](err, &pg.UserError{What: "a switchover has fenced it, so nothing was changed", Next: "let that end, and try again"})
	}
	return s.noteUndone(ctx, txns)
}

// groups says which tables share a statement. Foreign keys are checked at its end, so within one no order
// matters, not even for a cycle. A table whose code must run with its owner's rights needs its own.
func (s *shard) groups() (groups [][]*stage) {
	byRole := map[uint32]int{}
	for _, st := range s.ordered {
		role := st.via().Role
		at, known := byRole[role]
		switch {
		case !st.takes() && !st.puts():
		case known && !s.replica && st.via().Table() == st.Name:
			groups[at] = append(groups[at], st)
		default:
			byRole[role], groups = len(groups), append(groups, []*stage{st})
		}
	}
	return groups
}

func (st *stage) via() pg.Confinement {
	for _, layout := range st.layouts {
		if slices.Contains(layout, false) {
			return st.Confinement(0) // some columns take their defaults
		}
	}
	return st.Confinement(pg.AllColumns)
}

// writeGroup writes some tables in one statement. With anew, each row to update is deleted and inserted again.
func (s *shard) writeGroup(ctx context.Context, group []*stage, anew bool) error {
	var steps []string
	var taken int64
	via := group[0].via()
	for i, st := range group {
		steps = append(steps, st.writeSQL("t"+strconv.Itoa(i), anew)...)
		taken += st.updates + st.deletes
		if !via.Needed() {
			via = st.via()
		}
	}
	before, err := s.rowsTaken(ctx)
	if err != nil {
		return err
	}
	if _, err := via.Exec(ctx, s.conn.PgConn(), "WITH "+strings.Join(steps, ",\n")+" SELECT"); err != nil {
		return err
	}
	after, err := s.rowsTaken(ctx)
	if err == nil && !s.replica && after-before != taken {
		return errCascade
	}
	return err
}

// rowsTaken counts the updates and deletes of the transaction so far, which include those of any cascade.
func (s *shard) rowsTaken(ctx context.Context) (rows int64, err error) {
	if !s.replica {
		err = s.tx.QueryRow(ctx, `SELECT coalesce(sum(pg_stat_get_xact_tuples_updated(c.oid) + pg_stat_get_xact_tuples_deleted(c.oid)), 0)::int8
			FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.relkind = 'r' AND `+pg.UserSchemas).Scan(&rows)
	}
	return rows, err
}

// writeSQL is the stage's part of a WITH: deletes, updates and inserts, each of which reads the one before in order to follow it.
func (st *stage) writeSQL(prefix string, anew bool) (steps []string) {
	table, after := st.via().Table().SQL(), "true"
	add := func(sql string) {
		name, returning := prefix+"_"+strconv.Itoa(len(steps)), " RETURNING 1"
		if strings.HasPrefix(sql, "INSERT") { // which nothing need follow
			returning = ""
		}
		steps = append(steps, fmt.Sprintf("%s AS (%s AND %s%s)", name, sql, after, returning))
		if returning != "" {
			after += fmt.Sprintf(" AND (SELECT count(*) FROM %s) >= 0", name)
		}
	}
	inPlace, assignments := st.updateSQL()
	if anew || assignments == "" {
		inPlace = "false"
	}
	replaces := st.updates > 0 && inPlace != plainUpdate
	if st.deletes > 0 || replaces {
		add(fmt.Sprintf("DELETE FROM ONLY %s t USING %s s WHERE t.ctid = s.place AND NOT (%s)", table, st.name, inPlace))
	}
	if st.updates > 0 && inPlace != "false" {
		add(fmt.Sprintf("UPDATE ONLY %s t SET %s FROM %s s WHERE t.ctid = s.place AND %s", table, assignments, st.name, inPlace))
	}
	if replaces {
		add(st.insertSQL(table, nil) + "s.takes AND s.puts AND NOT (" + inPlace + ")")
	}
	for n, layout := range st.layouts {
		if st.inserts > 0 {
			add(st.insertSQL(table, layout) + "NOT s.takes AND s.layout = " + strconv.Itoa(n))
		}
	}
	return steps
}

const plainUpdate = "s.takes AND s.puts"

// updateSQL says which lines an UPDATE can write, and how. It cannot set a column that is GENERATED ALWAYS AS IDENTITY.
func (st *stage) updateSQL() (lines, assignments string) {
	lines = plainUpdate
	var list []string
	for i, c := range st.columns {
		if c.IdentityAlways {
			lines += fmt.Sprintf(" AND s.b%d IS NOT DISTINCT FROM s.a%[1]d", i)
			continue
		}
		// A value that stays is neither stored anew, if it is out of line, nor checked again.
		list = append(list, fmt.Sprintf("%s = CASE WHEN record_image_eq(ROW(s.b%d), ROW(s.a%[2]d)) THEN t.%[1]s ELSE %[3]s::%[4]s END",
			pg.Ident(c.Name), i, oldValue(i, c), c.BareType))
	}
	return lines, strings.Join(list, ", ")
}

// insertSQL ends in WHERE.
func (st *stage) insertSQL(table string, layout []bool) string {
	names := st.list(layout, true, func(_ int, c *pg.Column) string { return pg.Ident(c.Name) })
	if names != "" {
		names = "(" + names + ") OVERRIDING SYSTEM VALUE"
	}
	return fmt.Sprintf("INSERT INTO %s %s SELECT %s FROM %s s WHERE ", table, names, st.list(layout, true, oldValue), st.name)
}

func oldValue(i int, c *pg.Column) string {
	if c.CheckedInput {
		return c.FromText("s.b" + strconv.Itoa(i))
	}
	return "s.b" + strconv.Itoa(i)
}

// advanceSequences keeps a sequence that was restarted from handing out the ids of the rows that are back. It keeps its step.
func (st *stage) advanceSequences(ctx context.Context) error {
	for i, c := range st.columns {
		if !st.emptied || !slices.Contains([]uint32{pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID}, c.BaseOID) {
			continue
		}
		_, err := st.shard.tx.Exec(ctx, fmt.Sprintf(`SELECT setval(seqrelid, least(seqmax, at + ceil((top - at) / seqincrement::numeric)::int8 * seqincrement))
			FROM pg_sequence, coalesce(pg_sequence_last_value(seqrelid), seqstart) at, LATERAL (SELECT max(b%d) FROM %s WHERE seqincrement > 0) m(top)
			WHERE seqrelid = (SELECT pg_get_serial_sequence($1, $2)::regclass) AND top >= at`, i, st.name), pg.Once, st.Root.SQL(), c.Name)
		if err != nil {
			return fmt.Errorf("move the sequence of %s past its old rows: %w", st.Root, err)
		}
	}
	return nil
}

// refusal describes a constraint or a type that only the write could find broken. Its rows cannot be left out, so nothing is written.
func refusal(err error) (Conflict, bool) {
	failure, ok := errors.AsType[*pgconn.PgError](err)
	if !ok || !strings.HasPrefix(failure.Code, "23") && !strings.HasPrefix(failure.Code, dataException) {
		return Conflict{}, false
	}
	c := Conflict{Reason: strings.TrimSpace("the source refuses the undo as a whole: " + failure.Message + ". " + failure.Detail)}
	if failure.TableName != "" {
		c.Table = pg.Name{Schema: failure.SchemaName, Name: failure.TableName}
	}
	return c, true
}
