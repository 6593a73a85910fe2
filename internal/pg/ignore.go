package pg

import (
	"fmt"
	"path"
	"slices"
	"strings"
)

// IgnoreKind is a kind of thing that a user can tell Waybill to overlook.
type IgnoreKind string

// The kinds that an Ignore can name.
const (
	IgnorePublication IgnoreKind = "publication" // one FOR ALL TABLES, whose consumers do not mind Waybill's tables
	IgnoreCollation   IgnoreKind = "collation"   // one that the target lacks; "default" stands for the database's encoding
)

var ignoreKinds = []IgnoreKind{IgnorePublication, IgnoreCollation}

// Ignore is one entry of an ignore list. As text it is KIND:PATTERN.
type Ignore struct {
	Kind    IgnoreKind
	Pattern string // with * and ? as wildcards
}

// ParseIgnore reads an entry as a user writes it.
func ParseIgnore(text string) (Ignore, error) {
	kind, pattern, _ := strings.Cut(text, ":")
	if _, err := path.Match(pattern, ""); err != nil || pattern == "" || !slices.Contains(ignoreKinds, IgnoreKind(kind)) {
		return Ignore{}, &UserError{
			What: "cannot ignore " + Literal(text),
			Next: fmt.Sprintf("write KIND:PATTERN, such as publication:feed_*; the kinds are %v", ignoreKinds),
		}
	}
	return Ignore{IgnoreKind(kind), pattern}, nil
}

func (i Ignore) String() string { return string(i.Kind) + ":" + i.Pattern }

// MarshalText implements encoding.TextMarshaler.
func (i Ignore) MarshalText() ([]byte, error) { return []byte(i.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (i *Ignore) UnmarshalText(text []byte) (err error) {
	*i, err = ParseIgnore(string(text))
	return err
}

// IgnoreList is what a user has told Waybill to overlook.
type IgnoreList []Ignore

// Has reports whether an entry covers the named thing.
func (l IgnoreList) Has(kind IgnoreKind, name string) bool {
	return slices.ContainsFunc(l, func(i Ignore) bool {
		matched, _ := path.Match(i.Pattern, name) // ParseIgnore has checked the pattern
		return i.Kind == kind && (matched || i.Pattern == name)
	})
}
