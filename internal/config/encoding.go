package config

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	encodings "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxDepth bounds nesting, on which the parser spends far more than linear time.
const maxDepth = 64

var lineEnds = strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n")

// decode accepts what editors save: byte-order marks, UTF-16, and any line ends.
// It refuses the characters that look right and would be read as something else.
func (d *document) decode(data []byte) string {
	decoded, _, err := transform.Bytes(encodings.BOMOverride(transform.Nop), data)
	if err != nil {
		d.fail(1, "the file is not text", "save it as UTF-8")
	}
	lines := strings.Split(lineEnds.Replace(strings.TrimLeft(string(decoded), "\ufeff")), "\n")
	depth := 0
	for i, line := range lines {
		line = strings.TrimRight(line, " \t")
		if strings.HasPrefix(strings.TrimSpace(line), "#") {
			line = ""
		}
		lines[i] = line
		d.checkLine(i+1, line)
		depth += strings.Count(line, "[") + strings.Count(line, "{") - strings.Count(line, "]") - strings.Count(line, "}")
		if depth > maxDepth || strings.Count(line, "[[")+strings.Count(line, "- -") > maxDepth {
			d.fail(i+1, "values are nested too deeply", "close each [ and {")
		}
	}
	return strings.Join(lines, "\n")
}

func (d *document) checkLine(number int, line string) {
	content := strings.TrimLeftFunc(line, unicode.IsSpace)
	indent := line[:len(line)-len(content)]
	content, _, _ = strings.Cut(content, " #")
	switch {
	case !utf8.ValidString(content) || strings.ContainsRune(line, 0):
		d.fail(number, "this line is not UTF-8 text", "save the file as UTF-8")
	case strings.Contains(indent, "\t"):
		d.fail(number, "this line is indented with a tab", "indent with spaces, as YAML requires")
	}
	for _, r := range indent + content {
		if r != '\t' && !unicode.IsPrint(r) && !unicode.In(r, unicode.Join_Control) {
			d.fail(number, fmt.Sprintf("this line holds the invisible character %U", r), "type the line again, with plain spaces")
		}
	}
}
