package apply

import (
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// firstUserOID is FirstGenbkiObjectId: types below it have one OID everywhere.
const firstUserOID = 10000

// identity is how an update or a delete finds its row.
type identity int

const (
	noIdentity identity = iota // the source cannot update or delete such a table
	byKey                      // through the target's key
	byRow                      // by every column; equal rows are interchangeable
	byColumns                  // by the source's key, which is not the target's
)

// Table is a stream relation bound to a table of the target. It is immutable.
type Table struct {
	relation *change.Relation
	target   *pg.Table
	where    string

	// The lists of ints are positions in the relation's tuples.
	columns  []*pg.Column // the target's column for each position
	written  []int        // all but the generated columns
	match    []int        // what finds a row; for byKey, in the order of the target's key
	identity identity

	// ownColumns is set if the target stores columns that the stream lacks.
	// Their values would be lost if an update became a delete and an insert.
	ownColumns bool

	confinement pg.Confinement
}

// Bind pairs a stream relation with the target's table. Columns match by name,
// and those that only the target has keep their defaults. where, unless empty,
// limits what a Truncate removes. The error is a *MismatchError.
func Bind(relation *change.Relation, target *pg.Table, where string) (*Table, error) {
	t := &Table{relation: relation, target: target, where: where}
	for i, sent := range relation.Columns {
		column := target.Column(sent.Name)
		if column == nil {
			return nil, t.mismatch("it has no column " + pg.Ident(sent.Name))
		}
		if !sameType(sent.Type, column) {
			return nil, t.mismatch(fmt.Sprintf("its column %s is %s, which is not the source's type", pg.Ident(sent.Name), column.Type))
		}
		t.columns = append(t.columns, column)
		if !column.Generated {
			t.written = append(t.written, i)
		}
	}
	t.ownColumns = len(t.written) < len(target.Stored())
	t.confinement = target.Confinement(len(t.written))
	if err := t.chooseIdentity(); err != nil {
		return nil, err
	}
	return t, nil
}

// Name is the table's name on the target.
func (t *Table) Name() pg.Name { return t.target.Name }

// sameType guards binary values, which another type of the same width would
// accept with another meaning. Users' types have no OID to compare.
func sameType(sent change.OID, column *pg.Column) bool {
	if sent >= firstUserOID {
		return column.TypeOID >= firstUserOID
	}
	isText := func(oid change.OID) bool { return oid == pgtype.TextOID || oid == pgtype.VarcharOID }
	return sent == column.BaseOID || isText(sent) && isText(column.BaseOID)
}

func (t *Table) chooseIdentity() error {
	if key, ok := t.targetKey(); ok {
		t.identity, t.match = byKey, key
		return nil
	}
	if t.relation.FullIdentity {
		t.identity, t.match = byRow, t.written
		return nil
	}
	for i, sent := range t.relation.Columns {
		if sent.Key {
			t.identity, t.match = byColumns, append(t.match, i)
		}
	}
	// A generated column is left out of the stream even when it is part of the
	// key, and the rest of that key would match the wrong row.
	for _, part := range t.target.Key {
		if t.relation.Index(part.Column) < 0 && t.target.Column(part.Column).Generated {
			return t.mismatch(fmt.Sprintf("the source does not send its generated key column %s, and so needs REPLICA IDENTITY FULL", pg.Ident(part.Column)))
		}
	}
	return nil
}

// targetKey locates the target's key, if the stream identifies rows by all of it.
func (t *Table) targetKey() (key []int, ok bool) {
	for _, part := range t.target.Key {
		at := t.relation.Index(part.Column)
		if at < 0 || !t.identifies(at) {
			return nil, false
		}
		key = append(key, at)
	}
	return key, len(key) > 0
}

// identifies reports whether an old tuple holds the column's value.
func (t *Table) identifies(column int) bool {
	return t.relation.FullIdentity || t.relation.Columns[column].Key
}

func (t *Table) inKey(column int) bool {
	return t.identity == byKey && slices.Contains(t.match, column)
}

func (t *Table) mismatch(detail string) *MismatchError {
	return &MismatchError{Table: t.target.Name, Source: t.relation.OID, Detail: detail}
}
