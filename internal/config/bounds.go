package config

import (
	"strings"

	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/token"
)

// The parser's work grows with the square of a mapping's size, and it keeps the
// whole path of keys for each value. These bounds are far above any real file.
const (
	maxMarks     = 50_000
	maxKeys      = 5_000
	maxDepth     = 40
	maxPathBytes = 1024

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

// level is a bracket, a list's item or a key that is still open.
type level struct {
	column    int // 0 for a bracket, which no indentation closes
	pathBytes int // of all keys down to here
}

func (d *document) checkShape(tokens token.Tokens) {
	open := []level{{}}
	closeFrom := func(column int) {
		for open[len(open)-1].column >= column {
			open = open[:len(open)-1]
		}
	}
	enter := func(column int, key string) {
		open = append(open, level{column, open[len(open)-1].pathBytes + len(key)})
	}
	keys := 0
	for i, t := range tokens {
		switch t.Type {
		case token.SequenceStartType, token.MappingStartType:
			enter(0, "")
		case token.SequenceEndType, token.MappingEndType:
			closeFrom(1)
			open = open[:max(len(open)-1, 1)]
		case token.CollectEntryType:
			closeFrom(1)
		case token.SequenceEntryType, token.MappingKeyType:
			column := max(t.Position.Column, 1) + 1 // a list may be level with its key
			closeFrom(column)
			enter(column, "")
		case token.MappingValueType:
			key := tokens[max(i-1, 0)]
			column := max(key.Position.Column, 1)
			closeFrom(column)
			enter(column, key.Value)
			keys++
		}
		switch {
		case keys > maxKeys:
			d.failTooMany(t.Position.Line)
		case len(open) > maxDepth:
			d.fail(t.Position.Line, "values are nested too deeply", "close each [ and {, and check the indentation")
		case open[len(open)-1].pathBytes > maxPathBytes:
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
