package config

import (
	"strings"

	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/token"
)

// The parser's work grows with the square of a mapping's size, and it keeps the
// whole path of keys for each value. These bounds are far above any real file.
const (
	maxMarks    = 50_000
	maxKeys     = 5_000
	maxDepth    = 20
	maxKeyBytes = 256

	// maxAliased bounds the weight of all that aliases repeat.
	maxAliased = 100_000
)

// tokenize refuses text that would take too long, or too much memory, to parse.
func (d *document) tokenize(text string) token.Tokens {
	marks := 0
	for _, mark := range []string{",", ":", "[", "]", "{", "}", "- ", "-\n", "?", "&", "*", "!", "#", "'", `"`} {
		marks += strings.Count(text, mark)
	}
	if marks > maxMarks {
		d.failTooMany(1)
		return nil
	}
	tokens := lexer.Tokenize(text)
	d.checkShape(tokens)
	return tokens
}

func (d *document) failTooMany(line int) {
	d.fail(line, "values are nested too deeply, or there are too many", "use patterns for tables, or split it into several files")
}

func (d *document) checkShape(tokens token.Tokens) {
	var brackets, keys int
	var indents []int // the columns of the open blocks
	for i, t := range tokens {
		start := t
		if t.Type == token.MappingValueType && i > 0 {
			start = tokens[i-1]
			keys++
		}
		switch t.Type {
		case token.SequenceStartType, token.MappingStartType:
			brackets++
		case token.SequenceEndType, token.MappingEndType:
			brackets = max(brackets-1, 0)
		case token.SequenceEntryType, token.MappingKeyType, token.MappingValueType:
			for len(indents) > 0 && indents[len(indents)-1] >= start.Position.Column {
				indents = indents[:len(indents)-1]
			}
			indents = append(indents, start.Position.Column)
		case token.CollectEntryType: // the next item is a neighbour, although it is further right
			indents = indents[:max(len(indents)-1, 0)]
		}
		switch {
		case keys > maxKeys:
			d.failTooMany(t.Position.Line)
		case brackets > maxDepth || len(indents) > 2*maxDepth:
			d.fail(t.Position.Line, "values are nested too deeply", "close each [ and {, and check the indentation")
		case start != t && len(start.Value) > maxKeyBytes:
			d.fail(t.Position.Line, "this key is too long", `quote a value that holds ": "`)
		}
	}
}

// weigh measures a value as if its aliases were written out.
func weigh(v value) int {
	const bytesPerUnit = 64
	weight := 1 + (len(v.key)+len(v.raw))/bytesPerUnit
	for _, member := range v.members {
		weight += weigh(member)
	}
	return weight
}

// repeat returns what an alias stands for, or nothing once aliases have repeated too much.
func (d *document) repeat(anchored value, line int) value {
	if d.aliased <= maxAliased {
		d.aliased += weigh(anchored)
	}
	if d.aliased > maxAliased {
		d.fail(line, "the file's aliases repeat too many values", "use fewer of them, or smaller anchors")
		return value{doc: d, line: line}
	}
	return anchored
}
