package history

import (
	"bufio"
	"cmp"
	_ "embed" // the script's frame
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"strings"

	"waybill/internal/pg"
)

//go:embed script.sql
var frame string

// WriteSQL writes a script that puts a file's rows back, or does a skipped transaction after all.
// A file does not say which columns are keys or generated, so the script asks the database that runs it.
func WriteSQL(w io.Writer, path string) error {
	if f := describe(path); f.Error != "" { // before any of the script has reached a psql
		return errors.New(f.Error)
	}
	head, tail, _ := strings.Cut(frame, "-- rows\n")
	out := bufio.NewWriter(w)
	fmt.Fprint(out, head)
	var before string // the key that a skipped update found its row by, if it changed that
	for line, err := range Read(path) {
		if err != nil {
			return err
		}
		action, skipped := strings.CutPrefix(line.Reason, "skipped ")
		if !skipped {
			action = "put back"
		}
		row, err := line.rowSQL()
		if err != nil {
			return err
		}
		if strings.HasSuffix(action, ", before") {
			before = row
			continue
		}
		fmt.Fprintf(out, "INSERT INTO saved_row VALUES (%s, %s, %s, %s);\n",
			pg.Literal(action), pg.Literal(line.Table.SQL()), row, cmp.Or(before, "NULL"))
		before = ""
	}
	fmt.Fprint(out, tail)
	return out.Flush()
}

// rowSQL is an expression of type jsonb.
func (l Line) rowSQL() (string, error) {
	plain := maps.Clone(l.Row)
	var encoded strings.Builder
	for _, column := range l.Base64 {
		if value := plain[column]; value != nil {
			fmt.Fprintf(&encoded, " || jsonb_build_object(%s, convert_from(decode(%s, 'base64'), getdatabaseencoding()))",
				pg.Literal(column), pg.Literal(*value))
		}
		delete(plain, column)
	}
	text, err := json.Marshal(plain)
	return pg.Literal(string(text)) + "::jsonb" + encoded.String(), err
}
