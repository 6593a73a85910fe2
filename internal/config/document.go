package config

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/parser"
)

// Error is a fault at one line of a file.
type Error struct {
	Path    string
	Line    int
	Problem string
	Fix     string
}

func (e *Error) Error() string {
	text := fmt.Sprintf("%s:%d: %s", e.Path, e.Line, e.Problem)
	if e.Fix != "" {
		text += "; " + e.Fix
	}
	return text
}

// document turns YAML into values, and keeps the first fault that is found in them.
type document struct {
	path, dir  string
	err        *Error
	anchors    map[string]value
	aliased    int      // the weight of what aliases have repeated
	references []string // each ${...} of the file, in order
}

func (d *document) fail(line int, problem, fix string) {
	if d.err == nil {
		d.err = &Error{Path: d.path, Line: max(line, 1), Problem: problem, Fix: fix}
	}
}

func (d *document) parse(data []byte) value {
	root := value{doc: d, line: 1}
	text, err := decode(data)
	if err != nil {
		d.fail(1, "the file is not text", "save it as UTF-8")
	}
	text = d.hideReferences(d.tidyLines(text))
	tokens := d.tokenize(text)
	if d.err != nil {
		return root
	}
	file, err := parser.Parse(tokens, 0, parser.AllowDuplicateMapKey())
	if err != nil {
		d.failSyntax(text, err)
		return root
	}
	d.anchors = map[string]value{}
	for _, doc := range file.Docs {
		if doc.Body == nil || doc.Body.Type() == ast.DirectiveType {
			continue
		}
		if root.present() {
			d.fail(doc.Body.GetToken().Position.Line, "a second YAML document starts here", "remove the --- above it")
		}
		root = d.build(doc.Body)
	}
	if !root.present() {
		d.fail(1, "the file is empty", "write a commented one with waybill init")
	}
	return root
}

// failSyntax leaves out the parser's excerpt, which could show a password.
func (d *document) failSyntax(text string, err error) {
	line, message := 1, "cannot be parsed"
	if syntax, ok := errors.AsType[yaml.Error](err); ok && syntax.GetToken() != nil {
		line = syntax.GetToken().Position.Line
		message, _, _ = strings.Cut(syntax.GetMessage(), ": ")
		message, _, _ = strings.Cut(message, ` "`)
	}
	d.fail(line, "not valid YAML: "+message, syntaxFix(text, line, message))
}

func syntaxFix(text string, line int, message string) string {
	lines := strings.Split(text, "\n")
	content := lines[min(max(line, 1), len(lines))-1]
	switch {
	case strings.HasPrefix(strings.TrimSpace(content), "```"):
		return "remove the lines of backticks, which belong to Markdown"
	case strings.Contains(message, "quoted text"):
		return "close the quotation mark"
	case strings.Contains(message, "escape"):
		return "put text that holds a backslash in single quotes"
	case strings.Contains(message, "not found") || strings.Contains(message, "must be specified"):
		return "close each [ and {, and put commas between their items"
	case unspacedKey.MatchString(content):
		return "put a space after the colon"
	case starredValue.MatchString(content):
		return "put quotes around a value that starts with *, @ or %"
	}
	return `check that this line and the one above are "key: value", indented like their neighbours; quote a value that holds ": "`
}

var (
	unspacedKey  = regexp.MustCompile(`^\s*[\w-]+:[^\s/]`)
	starredValue = regexp.MustCompile(`[:\[,-]\s*[*@%]`)
)

func (d *document) build(node ast.Node) value {
	if node == nil {
		return value{doc: d}
	}
	v := value{doc: d, line: node.GetToken().Position.Line}
	switch n := node.(type) {
	case *ast.NullNode:
	case *ast.MappingNode:
		v.kind, v.members = mapping, d.members(n.Values)
	case *ast.MappingValueNode:
		v.kind, v.members = mapping, d.members([]*ast.MappingValueNode{n})
	case *ast.SequenceNode:
		v.kind = sequence
		for _, item := range n.Values {
			v.members = append(v.members, d.build(item))
		}
	case *ast.AnchorNode:
		v = d.build(n.Value)
		d.anchors[n.Name.GetToken().Value] = v
	case *ast.AliasNode:
		anchored, ok := d.anchors[n.Value.GetToken().Value]
		if !ok {
			d.fail(v.line, "a value that starts with * is read as an alias, and no anchor has its name", "put quotes around it")
			return v
		}
		return d.repeat(anchored, v.line)
	case *ast.TagNode:
		if !strings.HasPrefix(n.Start.Value, "!!") {
			d.fail(v.line, "a value that starts with ! is read as a YAML tag", "put quotes around it")
		}
		return d.build(n.Value)
	case *ast.MappingKeyNode:
		return d.build(n.Value)
	case *ast.LiteralNode:
		v.kind, v.raw = scalar, strings.TrimRight(n.Value.Value, "\n")
	case *ast.StringNode:
		v.kind, v.raw = scalar, n.Value
	default: // numbers and booleans stay as they were typed: 007 and 1.10 may be names
		v.kind, v.raw = scalar, n.GetToken().Value
	}
	return v
}

func (d *document) members(pairs []*ast.MappingValueNode) []value {
	var members, merged []value
	lines := map[string]int{}
	for _, pair := range pairs {
		member := d.build(pair.Value)
		if pair.Key.IsMergeKey() {
			for _, source := range member.items() {
				merged = append(merged, source.entries()...)
			}
			continue
		}
		key := d.build(pair.Key)
		member.key, member.line = d.replaceReferences(key.raw, func(typed string) string { return typed }), key.line
		if first, seen := lines[member.key]; seen {
			d.fail(key.line, fmt.Sprintf("%s is already set on line %d", show(member.key, "this key"), first), "remove one, or join the two")
		}
		lines[member.key] = key.line
		members = append(members, member)
	}
	for _, member := range merged {
		if _, seen := lines[member.key]; !seen {
			lines[member.key] = member.line
			members = append(members, member)
		}
	}
	return members
}

// A reference's braces would end a YAML flow collection, so the parser sees a
// number between two private-use characters instead. Its value is put in after
// parsing, where it cannot change the file's structure.
const hiddenOpen, hiddenClose = "\ue000", "\ue001"

var (
	reference       = regexp.MustCompile(`\$\$\{|\$\{[A-Za-z_]\w*(:-[^}\n]*)?\}`)
	hiddenReference = regexp.MustCompile(hiddenOpen + `\d+` + hiddenClose)
)

func (d *document) hideReferences(text string) string {
	return reference.ReplaceAllStringFunc(text, func(typed string) string {
		d.references = append(d.references, typed)
		return hiddenOpen + strconv.Itoa(len(d.references)-1) + hiddenClose
	})
}

func (d *document) replaceReferences(text string, replace func(typed string) string) string {
	return hiddenReference.ReplaceAllStringFunc(text, func(hidden string) string {
		index, err := strconv.Atoi(strings.Trim(hidden, hiddenOpen+hiddenClose))
		if err != nil || index >= len(d.references) {
			return hidden
		}
		return replace(d.references[index])
	})
}

func (d *document) expand(text string, line int) string {
	if strings.Contains(text, "${") {
		d.fail(line, "${ starts no variable", "write ${NAME} or ${NAME:-default}, or $${ for the text itself")
	}
	return d.replaceReferences(text, func(typed string) string {
		if typed == "$${" {
			return "${"
		}
		name, fallback, hasFallback := strings.Cut(typed[len("${"):len(typed)-len("}")], ":-")
		if set := os.Getenv(name); set != "" {
			return set
		}
		if !hasFallback {
			d.fail(line, "the environment variable "+name+" is not set, or is empty", "export it, or write ${"+name+":-default}")
		}
		return fallback
	})
}
