package pg

import "strings"

// Ident quotes an identifier.
func Ident(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }

// Idents quotes identifiers and joins them with commas.
func Idents(names []string) string {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = Ident(name)
	}
	return strings.Join(quoted, ", ")
}

// Literal quotes a string, whatever standard_conforming_strings is.
func Literal(text string) string {
	quoted := "'" + strings.ReplaceAll(text, "'", "''") + "'"
	if strings.Contains(text, `\`) {
		return "E" + strings.ReplaceAll(quoted, `\`, `\\`)
	}
	return quoted
}

// Name is a schema-qualified name.
type Name struct{ Schema, Name string }

// SQL is the name as it must appear in a statement.
func (n Name) SQL() string { return Ident(n.Schema) + "." + Ident(n.Name) }

// String is the name for people: quoted only where that avoids doubt.
func (n Name) String() string { return display(n.Schema) + "." + display(n.Name) }

// Qualified names a part of something for people, such as a table's trigger.
func Qualified(whole, part string) string { return whole + "." + display(part) }

func display(name string) string {
	if name != "" && strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789_") == "" {
		return name
	}
	return Ident(name)
}

// ParseName reads a table name as SQL does: unquoted parts fold to lower case.
// A name without a schema is in public.
func ParseName(text string) (Name, error) {
	var parts []string
	var part strings.Builder
	quoted := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"' && quoted && strings.HasPrefix(text[i:], `""`):
			part.WriteByte(c)
			i++
		case c == '"':
			quoted = !quoted
		case c == '.' && !quoted:
			parts = append(parts, part.String())
			part.Reset()
		case !quoted && 'A' <= c && c <= 'Z':
			part.WriteByte(c - 'A' + 'a')
		default:
			part.WriteByte(c)
		}
	}
	if parts = append(parts, part.String()); len(parts) == 1 {
		parts = []string{"public", parts[0]}
	}
	if quoted || len(parts) != 2 || parts[0] == "" || parts[1] == "" || strings.ContainsRune(text, 0) {
		return Name{}, &UserError{What: Literal(text) + " is not a table name", Next: `write it as schema.table, or "Schema"."Table" to keep capitals`}
	}
	return Name{parts[0], parts[1]}, nil
}

// MarshalText writes the name as String does.
func (n Name) MarshalText() ([]byte, error) { return []byte(n.String()), nil }

// UnmarshalText reads the name as ParseName does.
func (n *Name) UnmarshalText(text []byte) (err error) {
	*n, err = ParseName(string(text))
	return err
}
