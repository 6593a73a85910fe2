package rows

import (
	"errors"
	"fmt"
	"slices"

	"waybill/internal/change"
	"waybill/internal/keyspace"
)

// Keys is the rows whose key is in a set.
type Keys struct {
	Key keyspace.Key
	Set keyspace.Set
}

// Where implements View.
func (k Keys) Where() string { return k.Key.Predicate(k.Set, "") }

// Sieve implements View.
func (k Keys) Sieve(rel *change.Relation) Sieve {
	locator, err := NewLocator(k.Key, rel)
	if err != nil || !Identifies(k.Key, rel) {
		return nil
	}
	var values []change.Value
	return func(c change.Change) Side {
		var inside, outside bool
		for _, row := range [...]change.Tuple{c.Old, c.New} {
			if row == nil {
				continue
			}
			values = row.Values(values)
			position, err := locator.Position(values)
			switch {
			case errors.Is(err, ErrKeyUnchanged): // the old row has decided
			case err != nil:
				return Unknown
			case k.Set.At(position):
				inside = true
			default:
				outside = true
			}
		}
		switch {
		case inside == outside:
			return Unknown
		case inside:
			return Inside
		}
		return Outside
	}
}

// Identifies reports whether rel's replica identity holds the whole key. A delete carries nothing else.
func Identifies(key keyspace.Key, rel *change.Relation) bool {
	return !slices.ContainsFunc(key.Columns(), func(name string) bool {
		at := rel.Index(name)
		return at < 0 || !rel.Columns[at].Key
	})
}

// ErrKeyUnchanged reports a row whose key column was not sent. The change's old tuple has it.
var ErrKeyUnchanged = errors.New("the row does not carry its whole key")

// firstUserOID is where the types that users create begin.
const firstUserOID = 16384

// Locator finds the keys of one relation's rows. It is not for concurrent use.
type Locator struct {
	encoder *keyspace.Encoder
	columns []int // of the relation, in key order
	key     []keyspace.Value
}

// NewLocator prepares to read a key from rows of rel.
func NewLocator(key keyspace.Key, rel *change.Relation) (*Locator, error) {
	l := &Locator{encoder: key.Encoder(), key: make([]keyspace.Value, len(key.Parts))}
	for _, part := range key.Parts {
		at := rel.Index(part.Column)
		if at < 0 {
			return nil, fmt.Errorf("the key needs column %s, which table %s.%s does not send", part.Column, rel.Schema, rel.Name)
		}
		oid := rel.Columns[at].Type
		if t, _ := keyspace.TypeOf(oid); t != part.Type && oid < firstUserOID {
			return nil, fmt.Errorf("the key needs column %s of table %s.%s to be like %s, and its type has changed",
				part.Column, rel.Schema, rel.Name, part.Type)
		}
		l.columns = append(l.columns, at)
	}
	return l, nil
}

// Position returns the position of a row's key, valid until the next call.
func (l *Locator) Position(values []change.Value) ([]byte, error) {
	for i, column := range l.columns {
		if column >= len(values) {
			return nil, change.ErrMalformed
		}
		switch value := values[column]; value.Kind {
		case change.Null:
			l.key[i] = keyspace.Value{}
		case change.Text:
			l.key[i] = keyspace.Value{Format: keyspace.Text, Data: value.Data}
		case change.Binary:
			l.key[i] = keyspace.Value{Format: keyspace.Binary, Data: value.Data}
		default:
			return nil, ErrKeyUnchanged
		}
	}
	return l.encoder.Encode(l.key)
}
