package cold

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/parquet-go/parquet-go"

	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

const (
	formatVersion = 2 // version 1 has no split columns, and replaces no file
	headerKey     = "waybill"
)

// Header is a file's description of itself, kept as JSON in its Parquet metadata.
type Header struct {
	Version int      `json:"version"`
	Group   string   `json:"group"`
	Table   pg.Name  `json:"table"`
	From    int64    `json:"from_unix"` // the segment
	To      int64    `json:"to_unix"`
	Columns []Column `json:"columns"`

	// Beyond names the columns in which some number is out of its decimal's range.
	Beyond []string `json:"beyond,omitempty"`

	// Replaces has the ids of the files in its folder that this one was made from. Ancestors adds theirs.
	Replaces  []int64 `json:"replaces,omitempty"`
	Ancestors []int64 `json:"ancestors,omitempty"`
}

// Window is the segment that the file belongs to.
func (h Header) Window() segment.Window { return segment.Between(h.From, h.To) }

// Types is the PostgreSQL types of the table's own columns, by name.
func (h Header) Types() map[string]string {
	types := map[string]string{}
	for _, c := range h.Columns {
		if c.Of == "" {
			types[c.Name] = c.Type
		}
	}
	return types
}

// Column is one column, with its PostgreSQL type and the form that it takes in the file.
type Column struct {
	Name      string `json:"name"`
	Type      string `json:"type"`
	Form      string `json:"form"`
	List      bool   `json:"list,omitempty"`
	Precision int    `json:"precision,omitempty"`
	Scale     int    `json:"scale,omitempty"`

	Exact   string `json:"exact,omitempty"`   // the column with the text of the values that this one does not hold exactly
	Of      string `json:"of,omitempty"`      // in that column, this one
	Trimmed bool   `json:"trimmed,omitempty"` // the decimal's trailing zeros are no part of the value

	// Only an export needs these.
	textual, money, splits bool   // textual: the server sends this type as its text already
	computed               string // selects an Exact column
}

func parseHeader(text string) (Header, error) {
	var version struct{ Version int }
	if err := json.Unmarshal([]byte(text), &version); err != nil {
		return Header{}, errors.New("it has no Waybill header")
	}
	if version.Version < 1 || version.Version > formatVersion {
		return Header{}, fmt.Errorf("it has format version %d, and this program knows %d; upgrade Waybill", version.Version, formatVersion)
	}
	var h Header
	if err := json.Unmarshal([]byte(text), &h); err != nil {
		return Header{}, err
	}
	for _, c := range h.Columns {
		if _, known := c.form(); !known {
			return Header{}, fmt.Errorf("column %q has the unknown form %q", c.Name, c.Form)
		}
		if c.Exact != "" && position(h.Columns, c.Exact) < 0 {
			return Header{}, fmt.Errorf("column %q is missing", c.Exact)
		}
	}
	return h, nil
}

const moneyOID = 790

// choose picks a column's form from the type that the server sends, which for
// a domain is its base type.
func choose(column pg.Column, field pgconn.FieldDescription) Column {
	c := Column{Name: column.Name, Type: column.Type, Form: textForm}
	switch field.DataTypeOID {
	case pgtype.TextOID, pgtype.VarcharOID, pgtype.BPCharOID:
		c.textual = true
	case pgtype.TextArrayOID, pgtype.VarcharArrayOID:
		c.List = true
	case pgtype.JSONBOID: // type json admits escapes that Parquet's readers refuse, so it stays text
		c.Form = jsonForm
	case pgtype.NumericOID, pgtype.NumericArrayOID:
		c.List = field.DataTypeOID == pgtype.NumericArrayOID
		return number(c, field.TypeModifier)
	case moneyOID:
		c.money = true
		return number(c, -1)
	default:
		for name, f := range forms {
			if f.oid == field.DataTypeOID || f.arrayOID == field.DataTypeOID {
				c.Form, c.List = name, f.arrayOID == field.DataTypeOID
			}
		}
	}
	return c
}

// widen gives the next form to try when a value does not fit.
func (c Column) widen() Column {
	if c.maySplit() {
		c.splits = true
		return c
	}
	wider := Column{Name: c.Name, Type: c.Type, Form: textForm, Exact: c.Exact, Of: c.Of, textual: c.textual, computed: c.computed}
	if c.Form == textForm && !c.List {
		wider.Form = rawTextForm
	}
	return wider
}

func (c Column) form() (form, bool) {
	if c.Form == decimalForm {
		return decimal(c.Precision, c.Scale)
	}
	f, known := forms[c.Form]
	return f, known
}

// wireType is the type in which the column's values travel to and from the server.
func (c Column) wireType() string {
	f, _ := c.form()
	if c.List {
		return f.wireType + "[]"
	}
	return f.wireType
}

func (c Column) selection() string {
	name := pg.Ident(c.Name)
	switch {
	case c.computed != "":
		return c.computed
	case c.splits:
		return c.nearestSQL()
	case c.textual || c.List && c.Form != textForm:
		return name
	case c.List || c.Form == decimalForm || c.Form == jsonForm:
		return name + "::" + c.wireType()
	case c.wireType() == "text":
		// A cast to text is not always the type's output, and a row of nulls IS NULL.
		return "CASE num_nulls(" + name + ") WHEN 0 THEN concat(" + name + ") END"
	}
	return name
}

func selectList(columns []Column) string {
	list := make([]string, len(columns))
	for i, c := range columns {
		list[i] = c.selection()
	}
	return strings.Join(list, ", ")
}

// ordered keeps the table's column order, where parquet.Group would sort by name.
type ordered struct {
	parquet.Group
	fields []parquet.Field
}

func (o ordered) Fields() []parquet.Field { return slices.Clone(o.fields) }

func schemaOf(columns []Column) *parquet.Schema {
	root := ordered{Group: parquet.Group{}}
	for _, c := range columns {
		f, _ := c.form()
		node := parquet.Optional(f.node)
		if c.List {
			node = parquet.Optional(parquet.List(node))
		}
		root.Group[c.Name] = node
		root.fields = append(root.fields, parquet.Group{c.Name: node}.Fields()[0])
	}
	return parquet.NewSchema("row", root)
}
