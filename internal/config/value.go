package config

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
)

type kind int

const (
	absent kind = iota
	scalar
	sequence
	mapping
)

// value is one part of the file. Its readers return no errors: they record the
// first fault in the document and go on with a zero, as they do for an absent
// value. So a section is read straight through and judged once, at the end.
type value struct {
	doc     *document
	key     string // under which its parent holds it
	line    int
	kind    kind
	raw     string // a scalar, with its variables not yet expanded
	members []value
}

func (v value) present() bool { return v.kind != absent }

// failed reports that the file has a fault already, so what was read may be incomplete.
func (v value) failed() bool { return v.doc.err != nil }

// fail records a fault at the value's line. Pass the user's text through show.
func (v value) fail(problem, fix string) { v.doc.fail(v.line, problem, fix) }

// check records err, if there is one, at the value's line.
func (v value) check(err error) {
	if err != nil {
		v.fail(v.label()+": "+err.Error(), "")
	}
}

func (v value) label() string {
	switch {
	case v.key == "":
		return "the file"
	case harmless(v.key):
		return v.key
	}
	return "this key"
}

func (v value) text() string {
	if v.kind == sequence || v.kind == mapping {
		v.fail(v.label()+" must be a single value", "check the indentation below it, and quote text that starts with [ or {")
	}
	if strings.ContainsAny(firstRune(v.raw), "“”‘’„«") {
		v.fail(v.label()+" starts with a typographic quotation mark", `use plain " marks`)
	}
	v.refuseBareVariable()
	return v.doc.expand(v.raw, v.line)
}

func firstRune(text string) string {
	for _, r := range text {
		return string(r)
	}
	return ""
}

// items reads a list. A single value counts as a list of one.
func (v value) items() []value {
	if v.kind != sequence {
		if v.present() {
			return []value{v}
		}
		return nil
	}
	items := slices.Clone(v.members)
	for i := range items {
		items[i].key = v.key
		if !items[i].present() {
			items[i].fail(v.label()+" has an empty item", "remove it, or put quotes around it")
		}
	}
	return items
}

func (v value) texts() []string {
	var texts []string
	for _, item := range v.items() {
		if v.kind == scalar && strings.Contains(item.raw, ",") && !strings.Contains(item.raw, `"`) {
			v.fail(v.label()+" holds a comma outside a list", "write a list as [first, second]")
		}
		texts = append(texts, item.text())
	}
	return texts
}

// entries reads a mapping whose keys are the user's own names.
func (v value) entries() []value {
	switch {
	case v.kind == scalar && unspacedKey.MatchString(v.raw):
		v.fail(v.label()+` must hold "key: value" lines`, "put a space after each colon")
	case v.kind == scalar:
		v.fail(v.label()+` must hold "key: value" lines`, "write them below it, indented")
	case v.kind == sequence:
		v.fail(v.label()+` must hold "key: value" lines, not a list`, `remove the "- " in front of them`)
	default:
		return v.members
	}
	return nil
}

// fields is a mapping whose keys are Waybill's.
type fields struct{ value }

// fields reads a mapping that may hold only the known keys.
func (v value) fields(known ...string) fields {
	for _, member := range v.entries() {
		if !slices.Contains(known, member.key) {
			fix := Suggest(member.key, known, "the keys here are")
			if unspacedKey.MatchString(member.key) {
				fix = "put a space after the colon"
			}
			// Where a colon is missing, the key runs on into its value, which may be a secret.
			word, _, _ := strings.Cut(member.key, " ")
			member.fail(fmt.Sprintf("unknown key %s in %s", show(word, "on this line"), v.label()), fix)
		}
	}
	return fields{v}
}

func (f fields) get(key string) value {
	for _, member := range f.members {
		if member.key == key {
			return member
		}
	}
	return value{doc: f.doc, key: key, line: f.line}
}

// has reports that the key is there, even with no value.
func (f fields) has(key string) bool {
	return slices.ContainsFunc(f.members, func(member value) bool { return member.key == key })
}

func (f fields) require(key string) value {
	v := f.get(key)
	if !v.present() && f.has(key) {
		v.fail(key+" has no value", "write one after the colon, or indented below it")
	} else if !v.present() {
		v.fail(f.label()+" has no "+key, fmt.Sprintf(`add "%s:" and its value, and check their indentation`, key))
	}
	return v
}

// oneOf reads one of the choices. The first is the default.
func (v value) oneOf(choices ...string) string {
	text := strings.ToLower(strings.TrimSpace(v.text()))
	if slices.Contains(choices, text) {
		return text
	}
	if v.present() {
		v.fail(fmt.Sprintf("%s cannot be %s", v.label(), show(v.text(), "this")), Suggest(text, choices, "the choices are"))
	}
	return choices[0]
}

func (v value) boolean() bool {
	switch strings.ToLower(strings.TrimSpace(v.text())) {
	case "true", "yes", "on", "1":
		return true
	case "false", "no", "off", "0":
	default:
		if v.present() {
			v.fail(fmt.Sprintf("%s cannot be %s", v.label(), show(v.text(), "this")), "write true or false")
		}
	}
	return false
}

// count reads a whole number that is not negative.
func (v value) count() int64 { return parsed(v, ParseCount) }

// size reads a positive number of bytes, such as 64MiB.
func (v value) size() int64 { return parsed(v, ParseSize) }

// duration reads a positive length of time, such as 90s or 7d.
func (v value) duration() time.Duration { return parsed(v, ParseDuration) }

func parsed[T any](v value, parse func(string) (T, error)) (result T) {
	if v.present() {
		var err error
		result, err = parse(v.text())
		v.check(err)
	}
	return result
}

// path reads a path that is relative to the file, or "" if there is none.
func (v value) path() string { return v.pathOr("") }

func (v value) pathOr(fallback string) string {
	if _, isURL := urlScheme(v.doc.expand(v.raw, v.line)); isURL {
		v.fail(v.label()+" must be a local path, not a URL", "")
	}
	path := cmp.Or(v.place(), fallback)
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		home, err := os.UserHomeDir()
		v.check(err)
		return filepath.Join(home, rest)
	}
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(v.doc.dir, path)
}

// location reads a store: a URL as it is, or else a path.
func (v value) location() string {
	place := v.place()
	if _, isURL := urlScheme(place); isURL {
		return place
	}
	return v.path()
}

// place is text for a path or a store. These are no secrets, so a fault can name its variable.
func (v value) place() string {
	v.check(CheckLocation(strings.TrimPrefix(v.doc.expand(v.raw, v.line), "~/")))
	return v.text()
}

func urlScheme(text string) (scheme string, ok bool) {
	scheme, _, ok = strings.Cut(text, "://")
	return scheme, ok
}

const maxNameLength = 63

var (
	nameForm  = regexp.MustCompile(`^[\pL\pN_][\pL\pM\pN_.-]*$`)
	plainForm = regexp.MustCompile(`^[\pL\pM\pN _.,*+-]*$`)
)

// harmless text is short, and no part of a URL or of a keyword=value string.
func harmless(text string) bool {
	return utf8.RuneCountInString(text) <= maxNameLength && plainForm.MatchString(text)
}

// name returns the value's key, which must be fit for paths, labels and commands.
func (v value) name() string {
	if !nameForm.MatchString(v.key) || utf8.RuneCountInString(v.key) > maxNameLength {
		v.fail(show(v.key, "this key")+" cannot be a name", "use up to 63 letters, digits, _, - and .")
	}
	return v.key
}

// show quotes the user's text, unless it could hold a password.
func show(text, instead string) string {
	if harmless(text) {
		return `"` + text + `"`
	}
	return instead
}

// Suggest names the choice that was probably meant, or else lists them all after intro.
func Suggest(typed string, choices []string, intro string) string {
	best, bestDistance := "", max(len(typed), 6)/3+1
	for _, choice := range choices {
		distance := levenshtein.ComputeDistance(strings.ToLower(typed), strings.ToLower(choice))
		if distance < bestDistance && distance < len(choice) {
			best, bestDistance = choice, distance
		}
	}
	switch {
	case best != "":
		return "did you mean " + best + "?"
	case len(choices) == 0:
		return "the file has none"
	}
	return intro + " " + strings.Join(choices, ", ")
}
