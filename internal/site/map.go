package site

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

// Map is one version of a site's shard map. It is immutable.
type Map struct {
	version    int64
	placements []*Placed // with those that the file no longer lists, which have no Tables
}

// Placed is one placement in a Map.
type Placed struct {
	Name   string       `json:"name"`
	Key    keyspace.Key `json:"key"`
	Ranges []Range      `json:"ranges"` // in order, covering every key

	Tables []pg.Name `json:"-"` // as they are called now

	listed  []pg.Name            // from the file, so a table can join at any time
	keys    map[pg.Name][]string // by listed name
	members []member
	stored  keyspace.Key // Key, before it followed its columns' new names
	shards  []string
}

func (p *Placed) storedKey() keyspace.Key {
	if len(p.stored.Parts) == 0 {
		return p.Key
	}
	return p.stored
}

// Range is an interval of keys and the shard that owns it.
type Range struct {
	keyspace.Interval
	ID      int64   `json:"id"`
	Parents []int64 `json:"parents,omitempty"` // the ranges that it was split or merged from
	Shard   string  `json:"shard"`

	// Epoch grows with each change of owner. A merge takes the greater of two,
	// so no key's epoch ever falls.
	Epoch int64 `json:"epoch"`
	Move  *Move `json:"move,omitempty"`
}

// Move is a change of owner that is under way.
type Move struct {
	From  string `json:"from"`
	To    string `json:"to"`
	Phase Phase  `json:"phase"`
}

// Phase is how far a Move has come.
type Phase string

// The phases of a move, in order.
const (
	Copying  Phase = "copying"  // From owns the range, and To holds a copy that it does not own
	Fenced   Phase = "fenced"   // From has closed its epoch, and no shard owns the range
	Cleaning Phase = "cleaning" // To owns the range, and From holds leftovers
)

// Closed reports that the range is between two owners.
func (r Range) Closed() bool { return r.Move != nil && r.Move.Phase == Fenced }

// OwnedBy reports whether the shard may write to the range.
func (r Range) OwnedBy(shard string) bool { return r.Shard == shard && !r.Closed() }

// Version grows with every change. It is 0 for a site with no placements.
func (m *Map) Version() int64 { return m.version }

// Contradicts reports two maps of one version that give some key to different shards.
func (m *Map) Contradicts(other *Map) bool {
	alike := func(a, b Range) bool { return a.Interval == b.Interval && a.Shard == b.Shard }
	return m.version == other.version && !slices.EqualFunc(m.placements, other.placements, func(p, q *Placed) bool {
		return slices.EqualFunc(p.Ranges, q.Ranges, alike)
	})
}

// Placements lists the placements that the site's file names.
func (m *Map) Placements() []*Placed {
	return slices.DeleteFunc(slices.Clone(m.placements), func(p *Placed) bool { return len(p.listed) == 0 })
}

// Named returns a placement, or nil.
func (m *Map) Named(name string) *Placed {
	for _, p := range m.placements {
		if p.Name == name {
			return p
		}
	}
	return nil
}

// Placed returns the placement of a table or partition tree, as For does, or nil if it is on every shard.
func (m *Map) Placed(root pg.Name) *Placed {
	for _, p := range m.placements {
		if slices.Contains(p.Tables, root) {
			return p.For(root)
		}
	}
	return nil
}

// With returns the next version of the map, in which p replaces its namesake.
func (m *Map) With(p *Placed) *Map {
	others := slices.DeleteFunc(slices.Clone(m.placements), func(old *Placed) bool { return old.Name == p.Name })
	at := slices.Index(m.placements, m.Named(p.Name))
	if at < 0 {
		at = len(others)
	}
	return &Map{version: m.version + 1, placements: slices.Insert(others, at, p)}
}

// For is the placement with its key's columns called as one of its tables calls them.
func (p *Placed) For(root pg.Name) *Placed {
	if at := slices.IndexFunc(p.members, func(m member) bool { return m.Table == root }); at >= 0 {
		return p.forMember(p.members[at])
	}
	return p.calling(p.keys[root])
}

func (p *Placed) forMember(m member) *Placed {
	if p.keys[m.Listed] == nil {
		return p
	}
	return p.calling(m.Columns)
}

// calling is the placement with other names for its key's columns. nil keeps them.
func (p *Placed) calling(columns []string) *Placed {
	if columns == nil {
		return p
	}
	next := *p
	next.stored, next.Key.Parts = p.storedKey(), slices.Clone(p.Key.Parts)
	for i, column := range columns {
		next.Key.Parts[i].Column = column
	}
	return &next
}

// Columns names the key's columns.
func (p *Placed) Columns() []string { return p.Key.Columns() }

// Find returns the index of the range that holds a position.
func (p *Placed) Find(position keyspace.Position) int {
	at, exact := slices.BinarySearchFunc(p.Ranges, position, func(r Range, position keyspace.Position) int {
		return cmp.Compare(r.Start, position)
	})
	if exact {
		return at
	}
	return at - 1
}

// Keys is the set of keys in the ranges that pass a test.
func (p *Placed) Keys(test func(Range) bool) keyspace.Set {
	var set keyspace.Set
	inside := false
	for _, r := range p.Ranges {
		if test(r) != inside {
			inside = !inside
			set = append(set, keyspace.Step[bool]{Start: r.Start, Value: inside})
		}
	}
	return set
}

// Owned is the set of keys that the shard owns.
func (p *Placed) Owned(shard string) keyspace.Set {
	return p.Keys(func(r Range) bool { return r.OwnedBy(shard) })
}

// Predicate is SQL over bare column names that holds for the rows that the
// shard owns. It is never NULL, and is "true" or "false" if it owns all or none.
func (p *Placed) Predicate(shard string) string { return p.Rows(p.Owned(shard)).Where() }

// Rows is the rows that have some keys.
func (p *Placed) Rows(keys keyspace.Set) rows.View { return rows.Keys{Key: p.Key, Set: keys} }

// Misplaced is the rows that the shard must not hold. Those
// of a range that is moving to or from it are neither owned nor misplaced.
func (p *Placed) Misplaced(shard string) rows.View {
	return p.Rows(p.Keys(func(r Range) bool {
		return r.Shard != shard && (r.Move == nil || r.Move.From != shard && r.Move.To != shard)
	}))
}

// mapFormat is the version of the stored document.
const mapFormat = 1

type document struct {
	Format     int       `json:"format"`
	Version    int64     `json:"version"`
	Placements []*Placed `json:"placements"`
}

// MarshalJSON writes the map as shards store it.
func (m *Map) MarshalJSON() ([]byte, error) {
	d := document{Format: mapFormat, Version: m.version}
	for _, p := range m.placements {
		d.Placements = append(d.Placements, &Placed{Name: p.Name, Key: p.storedKey(), Ranges: p.Ranges})
	}
	return json.Marshal(d)
}

// ParseMap reads a stored map. Its placements have no Tables, and make no Routers.
func ParseMap(data []byte) (*Map, error) {
	var d document
	if err := json.Unmarshal(data, &d); err != nil {
		return nil, fmt.Errorf("read the shard map: %w", err)
	}
	if d.Format != mapFormat {
		return nil, &pg.UserError{What: fmt.Sprintf("the shard map has format %d, and this program knows %d", d.Format, mapFormat), Next: "upgrade Waybill"}
	}
	for _, p := range d.Placements {
		if err := p.check(); err != nil {
			return nil, fmt.Errorf("version %d of the shard map is damaged: %w", d.Version, err)
		}
	}
	return &Map{version: d.Version, placements: d.Placements}, nil
}

// check requires that every key is in exactly one range.
func (p *Placed) check() error {
	if p == nil || len(p.Ranges) == 0 || len(p.Key.Parts) == 0 || p.Key.Hashed && len(p.Key.Parts) > keyspace.MaxHashedParts {
		return errors.New("a placement has no ranges, or no usable key")
	}
	for _, part := range p.Key.Parts {
		if !part.Type.Known() {
			return fmt.Errorf("placement %s has a key of type %q", p.Name, part.Type)
		}
	}
	var next keyspace.Position
	for i, r := range p.Ranges {
		last := i == len(p.Ranges)-1
		if r.Start != next || last != (r.End == "") || !last && r.End <= r.Start || p.Key.Check(r.Start) != nil {
			return fmt.Errorf("placement %s has a gap, an overlap or a malformed bound at range %d", p.Name, r.ID)
		}
		next = r.End
	}
	return nil
}
