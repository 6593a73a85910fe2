package cli

import (
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

// printable is a writer that escapes what a terminal would obey, apart from
// line ends and tabs. The escapes are JSON's, so JSON stays valid.
type printable struct{ out io.Writer }

func (p printable) Write(data []byte) (int, error) {
	if _, err := io.WriteString(p.out, escape(string(data), "\n\t")); err != nil {
		return 0, err
	}
	return len(data), nil
}

// oneLine escapes line ends and tabs too, so that a name cannot forge a line or a column.
func oneLine(text string) string { return escape(text, "") }

func escape(text, keep string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&out, `\x%02x`, text[0])
		case (unicode.IsControl(r) || unicode.In(r, unicode.Bidi_Control)) && !strings.ContainsRune(keep, r):
			fmt.Fprintf(&out, `\u%04x`, r)
		default:
			out.WriteRune(r)
		}
		text = text[size:]
	}
	return out.String()
}

// writeTable aligns rows of cells in columns.
func writeTable(w io.Writer, rows [][]string) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = oneLine(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	_ = table.Flush() // w is print's buffer
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}
