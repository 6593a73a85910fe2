package undo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
)

const flushBytes = 4 << 20

// stage is a temporary table on one shard, with a line for each row of a table that the undo changes there:
//
//	n       numbers the lines
//	layout  the columns that history has values for
//	takes   the undo removes a row with the values a0, a1 ..., which is at place once it has been found
//	puts    it leaves one with the values b0, b1 ...
//	split   the other of those two rows belongs on another shard
//
// A line that conflicts is deleted.
type stage struct {
	*table
	shard *shard
	name  string

	// These have yet to be sent. A line that only puts a row back, which is the commonest, leaves out the rest.
	lines, shortLines []byte

	count   int64
	created bool

	inserts, updates, deletes int64
	conflicts                 int64 // since those were counted
}

// send stages a row on the shard that owns it now.
func (u *undoing) send(ctx context.Context, t *table, before, after []change.Value) error {
	if (before == nil) == (after == nil) && agree(before, after) {
		return nil
	}
	puts, err := u.owner(t, before)
	if err != nil {
		return err
	}
	takes, err := u.owner(t, after)
	if err != nil {
		return err
	}
	switch {
	case puts == nil:
		u.buffered += takes.stageOf(t).add(nil, after, false)
	case takes == nil || takes == puts:
		u.buffered += puts.stageOf(t).add(before, after, false)
	default:
		u.buffered += takes.stageOf(t).add(nil, after, true) + puts.stageOf(t).add(before, nil, true)
	}
	if u.buffered < flushBytes {
		return nil
	}
	return u.flush(ctx)
}

func (u *undoing) owner(t *table, row []change.Value) (*shard, error) {
	switch {
	case row == nil:
		return nil, nil
	case t.router == nil:
		return u.shards[0], nil
	}
	at, err := t.router.Route(row)
	if err != nil {
		return nil, fmt.Errorf("find the shard of %s in %s: %w", t.describeKey(row), t.Name, err)
	}
	return u.shards[at], nil
}

func (s *shard) stageOf(t *table) *stage {
	if s.stages[t] == nil {
		s.stages[t] = &stage{table: t, shard: s, name: "pg_temp.waybill_undo_" + strconv.Itoa(len(s.ordered))}
		s.ordered = append(s.ordered, s.stages[t])
	}
	return s.stages[t]
}

// add appends a line in COPY's text form, and returns its size.
func (st *stage) add(before, after []change.Value, split bool) int {
	switch st.count++; {
	case after == nil:
		st.inserts++
	case before == nil:
		st.deletes++
	default:
		st.updates++
	}
	short := after == nil && !split
	lines := &st.lines
	if short {
		lines = &st.shortLines
	}
	out := append(strconv.AppendInt(*lines, st.count, 10), '\t')
	out = strconv.AppendInt(out, int64(st.layout(before, after)), 10)
	out = st.appendRow(out, before)
	if !short {
		out = st.appendRow(out, after)
		for _, flag := range [...]bool{after != nil, before != nil, split} {
			out = append(out, '\t', strconv.FormatBool(flag)[0])
		}
	}
	size := len(out) + 1 - len(*lines)
	*lines = append(out, '\n')
	return size
}

func (st *stage) appendRow(out []byte, row []change.Value) []byte {
	for i := range st.columns {
		out = append(out, '\t')
		if row == nil || row[i].Kind != change.Text {
			out = append(out, `\N`...)
		} else {
			out = pg.AppendCopyText(out, row[i].Data)
		}
	}
	return out
}

func (u *undoing) flush(ctx context.Context) error {
	u.buffered = 0
	return u.eachShard(func(s *shard) error {
		for _, st := range s.ordered {
			if err := st.flush(ctx); err != nil {
				return fmt.Errorf("send the old rows of %s: %w", st.Name, err)
			}
		}
		return nil
	})
}

func (st *stage) flush(ctx context.Context) error {
	if len(st.lines)+len(st.shortLines) == 0 {
		return nil
	}
	if !st.created {
		if _, err := st.shard.tx.Exec(ctx, st.createSQL()); err != nil {
			return err
		}
		st.created = true
	}
	var before, after string
	for i := range st.columns {
		before, after = before+", b"+strconv.Itoa(i), after+", a"+strconv.Itoa(i)
	}
	if err := st.copyIn(ctx, &st.shortLines, before); err != nil {
		return err
	}
	return st.copyIn(ctx, &st.lines, before+after+", takes, puts, split")
}

func (st *stage) copyIn(ctx context.Context, lines *[]byte, columns string) error {
	text := *lines
	if *lines = nil; len(text) == 0 || st.unfit != "" {
		return nil
	}
	err := st.shard.attempt(ctx, func() error {
		_, err := st.shard.conn.PgConn().CopyFrom(ctx, bytes.NewReader(text), "COPY "+st.name+" (n, layout"+columns+") FROM STDIN")
		return err
	})
	if failure, ok := errors.AsType[*pgconn.PgError](err); ok && strings.HasPrefix(failure.Code, dataException) {
		st.unfit = failure.Message
		return nil
	}
	return err
}

// giveUpUnfitTables leaves out every row of a table that has refused an old value, on whichever shard.
func (s *shard) giveUpUnfitTables(ctx context.Context, r *Result) error {
	for _, st := range s.ordered {
		if st.unfit == "" {
			continue
		}
		r.conflict(Conflict{Table: st.Name, Reason: "an old value does not fit its column's present type, so none of its rows can be taken back: " + st.unfit})
		st.inserts, st.updates, st.deletes = 0, 0, 0
		if err := s.exec(ctx, "TRUNCATE "+st.name); err != nil {
			return err
		}
	}
	return nil
}

// createSQL uses no domain, whose checks are the table owner's code. That role may have to read the stage, and no other session can.
func (st *stage) createSQL() string {
	definitions := []string{"n int8, layout int2, takes bool DEFAULT false, puts bool DEFAULT true, split bool DEFAULT false, place tid"}
	for _, side := range []string{"b", "a"} {
		for i, c := range st.columns {
			definitions = append(definitions, fmt.Sprintf("%s%d %s", side, i, stagedType(c)))
		}
	}
	return fmt.Sprintf("CREATE TABLE %s (%s) ON COMMIT DROP; GRANT SELECT ON %[1]s TO PUBLIC", st.name, strings.Join(definitions, ", "))
}

func stagedType(c *pg.Column) string {
	switch {
	case c.CheckedInput:
		return "text"
	case c.TypeOID != c.BaseOID:
		return c.BaseType
	}
	return c.Type
}

// asStaged is a column of the table, under an alias, in its staged type. It calls no cast, which may be the owner's code.
func asStaged(alias string, c *pg.Column) string {
	if c.CheckedInput {
		return asText(alias + "." + pg.Ident(c.Name))
	}
	return stored(alias, c)
}

// asText is a value as its type's output function writes it, or NULL.
func asText(value string) string {
	return fmt.Sprintf("CASE WHEN num_nulls(%s) = 0 THEN format('%%s', %[1]s) END", value)
}

// stored is a column of the table, under an alias, in a type that its operators take.
func stored(alias string, c *pg.Column) string {
	if c.TypeOID == c.BaseOID {
		return alias + "." + pg.Ident(c.Name)
	}
	return alias + "." + pg.Ident(c.Name) + "::" + c.BaseType
}

// list joins an item for each of a layout's columns that is known, or that is not.
func (t *table) list(layout []bool, known bool, item func(i int, c *pg.Column) string) string {
	var items []string
	for i, c := range t.columns {
		if layout == nil || layout[i] == known {
			items = append(items, item(i, c))
		}
	}
	return strings.Join(items, ", ")
}

func (st *stage) recount(ctx context.Context) error {
	if st.conflicts == 0 {
		return nil
	}
	st.conflicts = 0
	return st.shard.tx.QueryRow(ctx, `SELECT count(*) FILTER (WHERE NOT takes), count(*) FILTER (WHERE takes AND puts),
		count(*) FILTER (WHERE NOT puts) FROM `+st.name, pg.Once).Scan(&st.inserts, &st.updates, &st.deletes)
}

func (st *stage) takes() bool { return st.updates+st.deletes > 0 }

func (st *stage) puts() bool { return st.updates+st.inserts > 0 }

// reject makes conflicts of the lines, s, that meet a condition, and reports whether there were any.
func (st *stage) reject(ctx context.Context, r *Result, condition, reason string) (bool, error) {
	key := []string{"NULL"}
	for _, at := range st.key {
		key = append(key, fmt.Sprintf("CASE WHEN num_nulls(%s) = 1 THEN 'null' ELSE left(format('%%s', %[1]s), %d) END",
			fmt.Sprintf("CASE WHEN takes THEN a%d ELSE b%[1]d END", at), keyValueLength))
	}
	var count int64
	var keys []string
	err := st.shard.tx.QueryRow(ctx, fmt.Sprintf(`WITH gone AS (DELETE FROM %s s WHERE %s RETURNING n, array_to_string(ARRAY[%s], ', ') AS key)
		SELECT (SELECT count(*) FROM gone), ARRAY(SELECT key FROM gone ORDER BY n LIMIT %d)`,
		st.name, condition, strings.Join(key, ", "), listedConflicts), pg.Once).Scan(&count, &keys)
	if err != nil {
		return false, fmt.Errorf("look for conflicts in %s: %w", st.Name, err)
	}
	for _, key := range keys {
		r.conflict(Conflict{st.Name, st.keyHeading() + "(" + key + ")", reason})
	}
	r.ConflictCount += count - int64(len(keys))
	st.conflicts += count
	return count > 0, nil
}
