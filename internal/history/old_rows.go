package history

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// How large the old rows are shows only once they are read, so the number that is asked for follows their size.
const (
	firstWindow = 1 << 10
	maxWindow   = 1 << 15
	windowBytes = 16 << 20
)

// ReadError reports that the target would not give up a table's old rows.
type ReadError struct {
	Table pg.Name
	Err   error
}

func (e *ReadError) Error() string {
	return fmt.Sprintf("read the old rows of %s for the history: %v", e.Table, e.Err)
}

func (e *ReadError) Unwrap() error { return e.Err }

// lookUp is the keys that some steps need from one table.
type lookUp struct {
	table *Table
	keys  []textArray // for each of the key's columns
	steps []int
}

// readOld returns, for one or more of the first steps, the row that the target has under its origin.
func (r *Recorder) readOld(ctx context.Context, steps []step) ([]change.Tuple, error) {
	for {
		lookUps, covered, keys := r.gather(steps)
		found := make([]change.Tuple, covered)
		size, err := r.find(ctx, lookUps, found, keys > 1)
		if err != nil {
			return nil, err
		}
		if keys == r.window || size > windowBytes {
			r.resize(keys, size)
		}
		if size <= windowBytes || keys == 1 {
			return found, nil
		}
	}
}

// resize aims the next read at a quarter of what it may hold.
func (r *Recorder) resize(rows, size int) {
	r.window = max(1, min(maxWindow, 4*rows, rows*(windowBytes/4)/max(1, size)))
}

func (r *Recorder) gather(steps []step) (lookUps []*lookUp, covered, keys int) {
	byShape := map[int64]*lookUp{}
	for ; covered < len(steps) && keys < r.window; covered++ {
		s := &steps[covered]
		if s.old.origin == nil {
			continue
		}
		l := byShape[s.table.id]
		if l == nil {
			l = &lookUp{table: s.table, keys: make([]textArray, len(s.table.key))}
			byShape[s.table.id], lookUps = l, append(lookUps, l)
		}
		r.spare = s.old.origin.Values(r.spare)
		for i, at := range s.table.key {
			l.keys[i].add(r.spare[at].Data)
		}
		l.steps = append(l.steps, covered)
		keys++
	}
	return lookUps, covered, keys
}

// find takes one round trip, and returns the size of all the rows. If bounded, it keeps no more than windowBytes.
func (r *Recorder) find(ctx context.Context, lookUps []*lookUp, found []change.Tuple, bounded bool) (size int, err error) {
	if len(lookUps) == 0 {
		return 0, nil
	}
	var batch pgconn.Batch
	for _, l := range lookUps {
		arguments := make([][]byte, len(l.keys))
		for i := range l.keys {
			arguments[i] = []byte(l.keys[i].String())
		}
		batch.ExecParams(l.table.lookUpSQL, arguments, nil, nil, nil)
	}
	results, done := r.conn.PgConn().ExecBatch(ctx, &batch), 0
	for ; results.NextResult(); done++ {
		rows, steps := results.ResultReader(), lookUps[done].steps
		for rows.NextRow() {
			r.spare = textValues(r.spare, rows.Values()[1:])
			row := change.NewTuple(r.spare...)
			n, _ := strconv.Atoi(string(rows.Values()[0])) // the server has counted the keys
			if size += len(row); size <= windowBytes || !bounded {
				found[steps[n-1]] = row
			}
		}
		if _, err := rows.Close(); err != nil {
			break
		}
	}
	if err := results.Close(); err != nil {
		return 0, &ReadError{lookUps[min(done, len(lookUps)-1)].table.name, err}
	}
	return size, nil
}

// Truncate records every row that a TRUNCATE is about to remove, as deleted. All
// earlier changes must have been written, in a transaction that is still open.
func (r *Recorder) Truncate(ctx context.Context, t *Table) error {
	r.current().tally(t).Truncated = true
	sql := fmt.Sprintf("DECLARE waybill_truncated NO SCROLL CURSOR FOR SELECT %s FROM ONLY %s t", t.selectList(), t.name.SQL())
	if t.where != "" {
		sql += " WHERE " + t.where
	}
	if _, err := r.conn.Exec(ctx, sql); err != nil {
		return &ReadError{t.name, err}
	}
	const firstFetch = 64 // what has been fetched cannot be asked for again in smaller pieces
	for r.window = firstFetch; ; {
		var count, size int
		rows := r.conn.PgConn().ExecParams(ctx, fmt.Sprintf("FETCH %d FROM waybill_truncated", r.window), nil, nil, nil, nil)
		for ; rows.NextRow(); count++ {
			r.spare = textValues(r.spare, rows.Values())
			row := change.NewTuple(r.spare...)
			r.record(step{entry: r.entry, table: t, op: change.Delete, old: rowState{row: row}}, nil)
			size += len(row)
		}
		if _, err := rows.Close(); err != nil {
			return &ReadError{t.name, err}
		}
		if count < r.window {
			_, err := r.conn.Exec(ctx, "CLOSE waybill_truncated")
			return err
		}
		r.resize(count, size)
		if err := r.spill(ctx); err != nil {
			return err
		}
	}
}

// Loss is values that DDL is about to destroy.
type Loss struct {
	Table   pg.Name
	Column  string // "" for all of them
	Dropped bool   // the table goes too
}

// Keep copies those values to a table of their own, in the open transaction. Users' types become
// text there, or the copy would keep them from being dropped. Outside a source transaction it leaves a gap.
// behind says that the table lacks some of the source's changes.
func (r *Recorder) Keep(ctx context.Context, loss Loss, behind bool) error {
	target, err := pg.LoadTable(ctx, r.conn, loss.Table)
	if err == nil {
		err = pg.RequireSafeReads(ctx, r.conn, target)
	}
	if err != nil {
		return err
	}
	if c := target.Column(loss.Column); loss.Column != "" && (c == nil || c.Generated) {
		return nil
	}
	rel, list := keptColumns(target, loss.Column)
	t, err := r.Bind(ctx, rel, target, "")
	if err != nil {
		return err
	}
	name := newPartName("kept")
	tag, err := r.conn.Exec(ctx, fmt.Sprintf("CREATE TABLE %s AS SELECT %s FROM ONLY %s", partTable(name).SQL(), list, t.name.SQL()))
	if err == nil {
		err = r.register(ctx, name, false)
	}
	if err != nil {
		return fmt.Errorf("keep the rows of %s for the history: %w", t.name, err)
	}
	r.newTables = true
	statements := []Statement{t.mention(name), t.mention(r.part)}
	tally := Tally{Kept: name, Column: loss.Column, Dropped: loss.Dropped, Missed: bit(behind)}
	if loss.Dropped {
		tally.Deleted = tag.RowsAffected()
		// From here on they mean whichever table gets the name.
		statements = append(statements, Statement{`UPDATE waybill.history_shape SET rel = NULL, name = $4
			WHERE rel = $1::oid AND part IN (SELECT name FROM waybill.history_part WHERE link = $2 AND lane = $3)`,
			[]string{strconv.FormatUint(uint64(t.oid), 10), r.lane.Link, r.lane.Key, t.name.String()}})
	}
	if r.txn.LSN != 0 {
		r.current().add(t, tally)
	} else {
		now := time.Now()
		statements = append(statements, r.gapStatement(Gap{
			Since: &now, Until: now, Reason: "a comparison of the schemas found that " + tally.Loss(t.name),
			Tables: []string{t.name.String()}, Kept: tally.KeptIn(),
		}))
	}
	return r.execute(ctx, statements...)
}

// keptColumns chooses the one column and the key, or else all columns. It describes them, and gives their select list.
func keptColumns(table *pg.Table, lost string) (*change.Relation, string) {
	const firstUserOID = 16384
	rel := &change.Relation{FullIdentity: true}
	var list []string
	for _, c := range table.Columns {
		inKey := slices.ContainsFunc(table.Key, func(part pg.KeyPart) bool { return part.Column == c.Name })
		if c.Virtual || lost != "" && len(table.Key) > 0 && c.Name != lost && !inKey {
			continue
		}
		value := pg.Ident(c.Name)
		switch {
		case c.BaseOID >= firstUserOID: // format calls the output function, where a cast might call a user's
			value = fmt.Sprintf("CASE WHEN num_nulls(%s) = 0 THEN format('%%s', %[1]s) END COLLATE \"default\"", value)
		case c.BaseOID == pgtype.TextOID || c.BaseOID == pgtype.VarcharOID || c.BaseOID == pgtype.BPCharOID:
			value += "::" + c.BaseType + ` COLLATE "default"`
		case c.TypeOID != c.BaseOID:
			value += "::" + c.BaseType
		}
		rel.Columns, list = append(rel.Columns, change.Column{Name: c.Name}), append(list, value+" AS "+pg.Ident(c.Name))
	}
	return rel, strings.Join(list, ", ")
}

// KeptIn is the quoted name of the table that has the values which DDL destroyed, or "".
func (t Tally) KeptIn() string {
	if t.Kept == "" {
		return ""
	}
	return partTable(t.Kept).SQL()
}

// Loss words what that DDL did.
func (t Tally) Loss(table pg.Name) string {
	switch {
	case t.Dropped:
		return fmt.Sprintf("table %s was dropped", table)
	case t.Column != "":
		return fmt.Sprintf("column %s was dropped or converted", pg.Qualified(table.String(), t.Column))
	}
	return fmt.Sprintf("table %s was rewritten", table)
}
