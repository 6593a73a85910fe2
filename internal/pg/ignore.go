package pg

import (
	"fmt"
	"path"
	"slices"
	"strings"
)

// Ignore is one entry of an ignore list. As text it is KIND:PATTERN.
type Ignore struct {
	Kind    Kind
	Pattern string // with * and ? as wildcards
}

// ParseIgnore reads an entry as a user writes it.
func ParseIgnore(text string) (Ignore, error) {
	kind, pattern, _ := strings.Cut(text, ":")
	if pattern == "" || !slices.Contains(ignorable, Kind(kind)) {
		return Ignore{}, &UserError{
			What: "cannot ignore " + Literal(text),
			Next: fmt.Sprintf("write KIND:PATTERN, such as index:public.*; the kinds are %v", ignorable),
		}
	}
	return Ignore{Kind(kind), pattern}, nil
}

func (i Ignore) String() string { return string(i.Kind) + ":" + i.Pattern }

// Hint ends a message that the entry would silence.
func (i Ignore) Hint() string { return " (ignore: " + i.String() + ")" }

// MarshalText implements encoding.TextMarshaler.
func (i Ignore) MarshalText() ([]byte, error) { return []byte(i.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (i *Ignore) UnmarshalText(text []byte) (err error) {
	*i, err = ParseIgnore(string(text))
	return err
}

// IgnoreList is what a user has told Waybill to overlook.
type IgnoreList []Ignore

// plainGlob leaves path.Match only * and ?, since names hold brackets and slashes.
var plainGlob = strings.NewReplacer(`\`, `\\`, `[`, `\[`, `/`, "\x00")

// Has reports whether an entry covers the named thing.
func (l IgnoreList) Has(kind Kind, name string) bool {
	return slices.ContainsFunc(l, func(i Ignore) bool {
		if i.Kind != kind {
			return false
		}
		matched, _ := path.Match(plainGlob.Replace(i.Pattern), strings.ReplaceAll(name, "/", "\x00")) // it is well formed
		return matched
	})
}

// outsideSchemas are the kinds whose names may have a dot that follows no schema.
var outsideSchemas = []Kind{
	KindSchema, KindExtension, KindObject, KindLargeObject, KindTablespace, KindPublication, KindSubscription,
	KindSlot, KindRole, KindDatabase, KindSetting, KindLabel,
}

// Covers reports whether the list has a finding's own entry, or one for the schema or the table that it is in.
func (l IgnoreList) Covers(entry Ignore) bool {
	if l.Has(entry.Kind, entry.Pattern) {
		return true
	}
	return !slices.Contains(outsideSchemas, entry.Kind) && slices.ContainsFunc(l, func(i Ignore) bool {
		within := IgnoreList{{entry.Kind, i.Pattern + ".*"}, {entry.Kind, Ident(i.Pattern) + ".*"}}
		return (i.Kind == KindSchema || i.Kind == KindTable) && within.Has(entry.Kind, entry.Pattern)
	})
}

// Without returns the findings that no entry covers.
func (l IgnoreList) Without(findings []Finding) []Finding {
	return slices.DeleteFunc(slices.Clone(findings), func(f Finding) bool { return l.Covers(f.Ignore) })
}
