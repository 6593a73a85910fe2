package history

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// Table is a relation of the stream as a Recorder keeps it. It is immutable.
type Table struct {
	id         int64 // of its shape
	name, root pg.Name
	nameTerm   term
	rootTerm   term
	oid        change.OID
	columns    []string
	numbers    []int16
	labels     string // as labelsSQL lists them
	key        []int  // positions; none unless the target can find a row by what the stream sends
	whole      bool   // the stream sends each old row itself

	lookUpSQL string // finds rows by an array for each of the key's columns
	where     string // what a TRUNCATE removes
}

// Named is a table whose changes can only be counted, as missed.
func Named(name, root pg.Name) *Table {
	t := &Table{name: name, root: root}
	t.identify()
	return t
}

// labelsSQL lists the enum labels that the columns $2 of table $1 can hold, even within other types. History has only their text.
const labelsSQL = `WITH RECURSIVE used(at, type) AS (
		SELECT array_position($2::name[], attname) - 1, atttypid FROM pg_attribute WHERE attrelid = $1 AND attname = ANY ($2::name[]) AND atttypid >= 16384
		UNION SELECT at, part FROM used JOIN pg_type y ON y.oid = type, unnest(ARRAY[typelem, typbasetype]
			|| ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid)
			|| ARRAY(SELECT rngsubtype FROM pg_range WHERE y.oid IN (rngtypid, rngmultitypid))) part WHERE part >= 16384)
	SELECT coalesce(jsonb_agg(jsonb_build_object('at', at, 'id', e.oid, 'label', enumlabel) ORDER BY at, e.oid)::text, '')
	FROM used JOIN pg_enum e ON enumtypid = type`

// Bind prepares to record a relation whose columns the target has. where, unless empty, limits what a TRUNCATE removes.
func (r *Recorder) Bind(ctx context.Context, rel *change.Relation, target *pg.Table, where string) (*Table, error) {
	if err := pg.RequireSafeReads(ctx, r.conn, target); err != nil {
		return nil, err
	}
	t := &Table{name: target.Name, root: target.Root, oid: target.OID, whole: rel.FullIdentity, where: where}
	for _, column := range rel.Columns {
		t.columns = append(t.columns, column.Name)
	}
	for _, part := range target.Key {
		t.key = append(t.key, rel.Index(part.Column))
	}
	if slices.ContainsFunc(t.key, func(at int) bool {
		return at < 0 || !t.whole && (!rel.Columns[at].Key || target.Column(t.columns[at]).CheckedInput)
	}) {
		t.key = nil
	}
	if t.key != nil {
		t.lookUpSQL = t.lookUp(target)
	}
	err := r.conn.QueryRow(ctx, `SELECT ARRAY(SELECT attnum FROM unnest($2::name[]) WITH ORDINALITY c(name, n)
		JOIN pg_attribute ON attrelid = $1 AND attname = c.name ORDER BY n), (`+labelsSQL+`)`, t.oid, t.columns).Scan(&t.numbers, &t.labels)
	if err != nil {
		return nil, fmt.Errorf("describe %s for the history: %w", t.name, err)
	}
	t.identify()
	return t, nil
}

func (t *Table) identify() {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %d %q %v %v %v %s", t.name, t.root, t.oid, t.columns, t.numbers, t.key, t.whole, t.labels))
	t.id = int64(binary.BigEndian.Uint64(sum[:]))
	t.nameTerm, t.rootTerm = tableTerm(t.name), tableTerm(t.root)
}

// lookUp numbers the keys from 1. Its lateral join leaves one plan, whatever the statistics say: an index look-up for each.
func (t *Table) lookUp(target *pg.Table) string {
	var arrays, names, conditions []string
	for i, part := range target.Key {
		base := target.Column(part.Column).BaseType
		arrays, names = append(arrays, fmt.Sprintf("$%d::text[]", i+1)), append(names, "k"+strconv.Itoa(i))
		conditions = append(conditions, fmt.Sprintf("t.%s::%s %s u.k%d::%[2]s", pg.Ident(part.Column), base, part.Equals, i))
	}
	return fmt.Sprintf("SELECT u.n, found.* FROM unnest(%s) WITH ORDINALITY u(%s, n), LATERAL (SELECT %s FROM ONLY %s t WHERE %s OFFSET 0) found",
		strings.Join(arrays, ", "), strings.Join(names, ", "), t.selectList(), t.name.SQL(), strings.Join(conditions, " AND "))
}

func (t *Table) selectList() string {
	list := make([]string, len(t.columns))
	for i, name := range t.columns {
		list[i] = "t." + pg.Ident(name)
	}
	return strings.Join(list, ", ")
}

// mention enters the table's shape in a part.
func (t *Table) mention(part string) Statement {
	var columns, numbers, key textArray
	for i, name := range t.columns {
		columns.add([]byte(name))
		numbers.add(strconv.AppendInt(nil, int64(t.numbers[i]), 10))
	}
	for _, at := range t.key {
		key.add([]byte(t.columns[at]))
	}
	return Statement{"SELECT waybill.history_mention($1, $2, $3, $4, $5, $6, $7, $8, nullif($9, '')::jsonb)", []string{
		part, strconv.FormatInt(t.id, 10), t.name.SQL(), t.name.String(), t.root.String(), columns.String(), numbers.String(), key.String(), t.labels,
	}}
}

// textArray is the elements of an array literal, each after a comma.
type textArray []byte

func (a *textArray) add(value []byte) {
	out := append(*a, ',', '"')
	for _, c := range value {
		if c == '"' || c == '\\' {
			out = append(out, '\\')
		}
		out = append(out, c)
	}
	*a = append(out, '"')
}

func (a *textArray) String() string { return "{" + strings.TrimPrefix(string(*a), ",") + "}" }

// textValues describes a row of a query's result, in buffer's storage.
func textValues(buffer []change.Value, row [][]byte) []change.Value {
	values := nonNil(buffer)[:0]
	for _, data := range row {
		kind := change.Text
		if data == nil {
			kind = change.Null
		}
		values = append(values, change.Value{Kind: kind, Data: data})
	}
	return values
}
