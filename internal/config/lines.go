package config

import (
	"fmt"
	"strings"
	"unicode"
)

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// tidyLines blanks comment lines and trailing space, which trip the parser. It
// refuses the characters that look right and would be read as something else.
func (d *document) tidyLines(text string) string {
	lines := strings.Split(lineEnds.Replace(text), "\n")
	for i, line := range lines {
		lines[i] = strings.TrimRight(line, " \t")
		if strings.HasPrefix(strings.TrimSpace(line), "#") {
			lines[i] = ""
		}
		d.checkLine(i+1, lines[i])
	}
	return strings.Join(lines, "\n")
}

func (d *document) checkLine(number int, line string) {
	content := strings.TrimLeftFunc(line, unicode.IsSpace)
	indent := line[:len(line)-len(content)]
	content, _, _ = strings.Cut(content, " #")
	switch {
	case strings.ContainsRune(content, unicode.ReplacementChar) || strings.ContainsRune(line, 0):
		d.fail(number, "this line is not UTF-8 text", "save the file as UTF-8")
	case strings.Contains(indent, "\t"):
		d.fail(number, "this line is indented with a tab", "indent with spaces, as YAML requires")
	}
	for _, r := range indent + content {
		if r != '\t' && !unicode.IsPrint(r) && !unicode.In(r, unicode.Join_Control) {
			d.fail(number, fmt.Sprintf("this line holds the invisible character %U", r), "type the line again, with plain spaces")
			return
		}
	}
}
