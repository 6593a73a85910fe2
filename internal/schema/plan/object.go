package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unique"

	"waybill/internal/change"
)

// key identifies an object in one database as pg_depend does: its catalog, its
// OID and, for a column, its number. So it survives every rename.
type key struct {
	catalog, oid change.OID
	column       int16
}

const pgClass = 1259

func relationKey(oid change.OID) key { return key{catalog: pgClass, oid: oid} }

func (k key) String() string { return fmt.Sprintf("%d.%d.%d", k.catalog, k.oid, k.column) }

func (k key) compare(other key) int {
	return cmp.Or(cmp.Compare(k.oid, other.oid), cmp.Compare(k.column, other.column), cmp.Compare(k.catalog, other.catalog))
}

// parseKey returns the zero key, which names nothing, for text that is not a key.
func parseKey(text string) key {
	first, rest, _ := strings.Cut(text, ".")
	second, third, _ := strings.Cut(rest, ".")
	catalog, errCatalog := strconv.ParseUint(first, 10, 32)
	oid, errOID := strconv.ParseUint(second, 10, 32)
	column, errColumn := strconv.ParseInt(third, 10, 16)
	if errCatalog != nil || errOID != nil || errColumn != nil {
		return key{}
	}
	return key{change.OID(catalog), change.OID(oid), int16(column)}
}

// kind is what an object is. The values are those in sql/describe_*.sql.
type kind string

const (
	kindSchema        kind = "schema"
	kindExtension     kind = "extension"
	kindCollation     kind = "collation"
	kindEnum          kind = "enum"
	kindLabel         kind = "enum label"
	kindDomain        kind = "domain"
	kindRange         kind = "range type"
	kindComposite     kind = "composite type"
	kindSequence      kind = "sequence"
	kindIdentity      kind = "identity sequence"
	kindRoutine       kind = "function"
	kindTable         kind = "table"
	kindForeignTable  kind = "foreign table"
	kindColumn        kind = "column"
	kindView          kind = "view"
	kindMatview       kind = "materialized view"
	kindIndex         kind = "index" // also the key or exclusion constraint that it backs
	kindCheck         kind = "check constraint"
	kindForeignKey    kind = "foreign key"
	kindTrigger       kind = "trigger"
	kindRule          kind = "rule"
	kindPolicy        kind = "policy"
	kindStatistics    kind = "statistics object"
	kindEventTrigger  kind = "event trigger"
	kindDefaultGrants kind = "default privileges"
	kindOther         kind = "object"    // see others.go
	kindStatement     kind = "statement" // see statements.go
	kindOmitted       kind = "omitted"   // see omitted.go
)

// object is one description. It is immutable, so sets can share it.
type object struct {
	key    key
	parent key // its schema, or the table, type or column that it is part of
	kind   kind
	name   string
	attrs  []attr // by name; none is empty
}

type attr struct {
	name  attribute
	value string
}

func (o *object) find(name attribute) (int, bool) {
	return slices.BinarySearchFunc(o.attrs, name, func(a attr, name attribute) int { return cmp.Compare(a.name, name) })
}

// get returns an attribute, or "". A nil object has none.
func (o *object) get(name attribute) string {
	if o == nil {
		return ""
	}
	if at, found := o.find(name); found {
		return o.attrs[at].value
	}
	return ""
}

func (o *object) has(name attribute) bool { return o.get(name) != "" }

func (o *object) is(kinds ...kind) bool { return o != nil && slices.Contains(kinds, o.kind) }

// text returns a stamped attribute without its stamp. SQL text holds the names
// of other objects, so it changes when they are renamed and may stay the same
// when they are replaced. The stamp before it changes only with its meaning.
func (o *object) text(name attribute) string {
	_, text, _ := strings.Cut(o.get(name), " ")
	return text
}

func (o *object) stamp(name attribute) string {
	stamp, _, _ := strings.Cut(o.get(name), " ")
	return stamp
}

// ref returns an attribute that names another object.
func (o *object) ref(name attribute) key { return parseKey(o.get(name)) }

// refs returns an attribute that names several, with spaces between them.
func (o *object) refs(name attribute) []key {
	var keys []key
	for field := range strings.FieldsSeq(o.get(name)) {
		keys = append(keys, parseKey(field))
	}
	return keys
}

// with returns a copy in which an attribute has the value; "" removes it.
func (o *object) with(name attribute, value string) *object {
	if o.get(name) == value {
		return o
	}
	changed := *o
	changed.attrs = slices.Clone(o.attrs)
	changed.put(name, value)
	return &changed
}

func (o *object) put(name attribute, value string) {
	switch at, found := o.find(name); {
	case found && value == "":
		o.attrs = slices.Delete(o.attrs, at, at+1)
	case found:
		o.attrs[at].value = value
	case value != "":
		o.attrs = slices.Insert(o.attrs, at, attr{name, value})
	}
}

// at returns a copy with another parent and name.
func (o *object) at(parent key, name string) *object {
	moved := *o
	moved.parent, moved.name = parent, name
	return &moved
}

func (o *object) equal(other *object) bool {
	if o == nil || other == nil || o == other {
		return o == other
	}
	return o.key == other.key && o.parent == other.parent && o.kind == other.kind && o.name == other.name &&
		slices.Equal(o.attrs, other.attrs)
}

// parseObject reads a list of alternating names and values.
func parseObject(text string) (*object, error) {
	fields, err := parseList(text)
	if err != nil || len(fields)%2 != 0 {
		return nil, fmt.Errorf("description %.80q: %w", text, errMalformedList)
	}
	var o object
	for pair := range slices.Chunk(fields, 2) {
		// Interning keeps a large catalog small, and lets go of the text.
		switch name, value := pair[0], pair[1]; {
		case value == "":
		case name == "key":
			o.key = parseKey(value)
		case name == "parent":
			o.parent = parseKey(value)
		case name == "kind":
			o.kind = kind(unique.Make(value).Value())
		case name == "name":
			o.name = unique.Make(value).Value()
		default:
			o.put(attribute(unique.Make(name).Value()), unique.Make(value).Value())
		}
	}
	if _, known := kinds[o.kind]; !known || o.key == (key{}) {
		return nil, fmt.Errorf("description %.80q has no key, or an unknown kind", text)
	}
	return &o, nil
}

// encode writes what parseObject reads.
func (o *object) encode() []byte {
	fields := []string{"key", o.key.String(), "parent", o.parent.String(), "kind", string(o.kind), "name", o.name}
	for _, a := range o.attrs {
		fields = append(fields, string(a.name), a.value)
	}
	return []byte(formatList(fields))
}

func joinKeys(keys []key) string {
	texts := make([]string, len(keys))
	for i, k := range keys {
		texts[i] = k.String()
	}
	return strings.Join(texts, " ")
}
