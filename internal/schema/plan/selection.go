package plan

import (
	"path"
	"slices"
	"strings"

	"waybill/internal/pg"
	"waybill/internal/rows"
)

// Selection chooses tables by glob patterns on schema.table. A pattern with no
// dot matches in any schema. As in SQL, unquoted letters fold to lower case,
// and between double quotes every character stands for itself.
type Selection struct {
	Tables  []string // none means all
	Exclude []string
	Ignore  pg.IgnoreList // which may leave out tables too
	Rules   rows.Rules    // which decide how a source is described, and are not stored with a State
}

// Equal reports whether two selections are written alike.
func (s Selection) Equal(other Selection) bool {
	return slices.Equal(s.Tables, other.Tables) && slices.Equal(s.Exclude, other.Exclude) && slices.Equal(s.Ignore, other.Ignore)
}

// Validate reports the first pattern that cannot be read.
func (s Selection) Validate() error {
	for _, text := range slices.Concat(s.Tables, s.Exclude) {
		if _, _, ok := splitPattern(text); !ok {
			return &pg.UserError{
				What: pg.Literal(text) + " is not a table pattern",
				Next: `write it as schema.table with * and ? as wildcards, such as public.order_*, and put capitals and dots in double quotes`,
			}
		}
	}
	return nil
}

// Includes reports whether a table is selected. root is the top of its
// partition tree, or the table itself: a pattern that matches either counts.
func (s Selection) Includes(name, root pg.Name) bool {
	return (len(s.Tables) == 0 || matchesAny(s.Tables, name, root)) && !s.Excludes(name, root)
}

// Whole is the selection without its rules.
func (s Selection) Whole() Selection {
	s.Rules = nil
	return s
}

// All reports whether everything is selected.
func (s Selection) All() bool { return len(s.Tables)+len(s.Exclude)+len(s.Ignore) == 0 }

func matchesAny(patterns []string, name, root pg.Name) bool {
	return slices.ContainsFunc(patterns, func(text string) bool {
		schema, table, ok := splitPattern(text)
		return ok && (glob(schema, name.Schema) && glob(table, name.Name) || glob(schema, root.Schema) && glob(table, root.Name))
	})
}

// glob is path.Match for names, in which a slash is an ordinary character.
func glob(pattern, name string) bool {
	matched, err := path.Match(strings.ReplaceAll(pattern, "/", "\x00"), strings.ReplaceAll(name, "/", "\x00"))
	return matched && err == nil
}

// splitPattern turns a pattern into one glob for the schema and one for the table.
func splitPattern(text string) (schema, table string, ok bool) {
	var parts []string
	var part []byte
	quoted := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"' && quoted && strings.HasPrefix(text[i:], `""`):
			part = append(part, c)
			i++
		case c == '"':
			quoted = !quoted
		case c == '\\' || quoted && strings.IndexByte("*?[]", c) >= 0:
			part = append(part, '\\', c)
		case c == '.' && !quoted:
			parts, part = append(parts, string(part)), nil
		case !quoted && 'A' <= c && c <= 'Z':
			part = append(part, c-'A'+'a')
		default:
			part = append(part, c)
		}
	}
	if parts = append(parts, string(part)); len(parts) == 1 {
		parts = []string{"*", parts[0]}
	}
	malformed := func(glob string) bool {
		_, err := path.Match(glob, "")
		return glob == "" || err != nil
	}
	if quoted || len(parts) != 2 || strings.ContainsRune(text, 0) || slices.ContainsFunc(parts, malformed) {
		return "", "", false
	}
	return parts[0], parts[1], true
}

// Excludes reports whether a table is left out by name.
func (s Selection) Excludes(name, root pg.Name) bool {
	ignored := func(table pg.Name) bool {
		return s.Ignore.Covers(pg.Ignore{Kind: pg.KindTable, Pattern: table.String()})
	}
	return matchesAny(s.Exclude, name, root) || len(s.Ignore) > 0 && (ignored(name) || ignored(root))
}

// HasPatterns reports whether all of these are among the selection's Tables.
func (s Selection) HasPatterns(patterns []string) bool {
	return !slices.ContainsFunc(patterns, func(pattern string) bool { return !slices.Contains(s.Tables, pattern) })
}
