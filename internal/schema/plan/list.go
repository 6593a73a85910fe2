package plan

import (
	"errors"
	"strings"
)

// Descriptions travel in the text form of a one-dimensional text[]. Unlike JSON
// it carries any bytes, and a SQL_ASCII database may have any in its names.

var errMalformedList = errors.New("malformed list")

// parseList reads an array's text. A NULL reads as "", and so does an empty list as no elements.
func parseList(text string) ([]string, error) {
	if text == "" || text == "{}" {
		return nil, nil
	}
	rest, ok := strings.CutPrefix(text, "{")
	var elements []string
	for ok {
		var element string
		if element, rest, ok = cutElement(rest); !ok {
			break
		}
		elements = append(elements, element)
		if rest == "}" {
			return elements, nil
		}
		rest, ok = strings.CutPrefix(rest, ",")
	}
	return nil, errMalformedList
}

func cutElement(text string) (element, rest string, ok bool) {
	if !strings.HasPrefix(text, `"`) {
		end := strings.IndexAny(text, ",}")
		if end <= 0 {
			return "", "", false
		}
		if text[:end] == "NULL" {
			return "", text[end:], true
		}
		return text[:end], text[end:], true
	}
	var unescaped []byte
	for i := 1; i < len(text); i++ {
		if text[i] == '"' {
			return string(unescaped), text[i+1:], true
		}
		if text[i] == '\\' && i+1 < len(text) {
			i++
		}
		unescaped = append(unescaped, text[i])
	}
	return "", "", false
}

var listEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// formatList writes what parseList reads.
func formatList(elements []string) string {
	text := []byte{'{'}
	for i, element := range elements {
		if i > 0 {
			text = append(text, ',')
		}
		if element == "" || element == "NULL" || strings.ContainsAny(element, `{},"\`) {
			element = `"` + listEscaper.Replace(element) + `"`
		}
		text = append(text, element...)
	}
	return string(append(text, '}'))
}
