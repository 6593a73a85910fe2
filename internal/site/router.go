package site

import (
	"errors"
	"fmt"
	"slices"

	"waybill/internal/change"
	"waybill/internal/keyspace"
)

// ErrMoving reports a key whose range is between two owners. Load the map again.
var ErrMoving = errors.New("the key's range is changing owner")

// ErrKeyUnchanged reports a row whose key column was not sent. The change's old tuple has it.
var ErrKeyUnchanged = errors.New("the row does not carry its whole key")

// firstUserOID is where the types that users create begin.
const firstUserOID = 16384

// Router finds the shards of one relation's rows. It is not for concurrent use.
type Router struct {
	encoder *keyspace.Encoder
	columns []int // of the relation, in key order
	key     []keyspace.Value
	owners  keyspace.Steps[int] // 1 + the shard's index; 0 for a closed range
}

// Router prepares to route rows of rel.
func (p *Placed) Router(rel *change.Relation) (*Router, error) {
	r := &Router{encoder: p.Key.Encoder(), key: make([]keyspace.Value, len(p.Key.Parts))}
	for _, part := range p.Key.Parts {
		at := rel.Index(part.Column)
		if at < 0 {
			return nil, fmt.Errorf("placement %s needs column %s, which table %s.%s does not send", p.Name, part.Column, rel.Schema, rel.Name)
		}
		oid := rel.Columns[at].Type
		if t, _ := keyspace.TypeOf(oid); t != part.Type && oid < firstUserOID {
			return nil, fmt.Errorf("placement %s needs column %s of table %s.%s to be like %s, and its type has changed",
				p.Name, part.Column, rel.Schema, rel.Name, part.Type)
		}
		r.columns = append(r.columns, at)
	}
	for _, each := range p.Ranges {
		owner := 0
		if !each.Closed() {
			owner = 1 + slices.Index(p.shards, each.Shard)
		}
		if n := len(r.owners); n == 0 || r.owners[n-1].Value != owner {
			r.owners = append(r.owners, keyspace.Step[int]{Start: each.Start, Value: owner})
		}
	}
	return r, nil
}

// Identifies reports whether rel's replica identity holds the whole key. A delete carries nothing else.
func (p *Placed) Identifies(rel *change.Relation) bool {
	return !slices.ContainsFunc(p.Columns(), func(name string) bool {
		at := rel.Index(name)
		return at < 0 || !rel.Columns[at].Key
	})
}

// Route returns the index in Site.Shards of the shard that owns a row.
func (r *Router) Route(values []change.Value) (shard int, err error) {
	position, err := r.Position(values)
	if err != nil {
		return 0, err
	}
	if owner := r.owners.At(position); owner > 0 {
		return owner - 1, nil
	}
	return 0, ErrMoving
}

// Position returns the position of a row's key, valid until the next call.
func (r *Router) Position(values []change.Value) ([]byte, error) {
	for i, column := range r.columns {
		if column >= len(values) {
			return nil, change.ErrMalformed
		}
		switch value := values[column]; value.Kind {
		case change.Null:
			r.key[i] = keyspace.Value{}
		case change.Text:
			r.key[i] = keyspace.Value{Format: keyspace.Text, Data: value.Data}
		case change.Binary:
			r.key[i] = keyspace.Value{Format: keyspace.Binary, Data: value.Data}
		default:
			return nil, ErrKeyUnchanged
		}
	}
	return r.encoder.Encode(r.key)
}
