package archive

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/fnv"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"time"

	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// Layout says what a part's columns mean.
type Layout struct {
	Table   pg.Name
	Columns []pg.Column
	Axis    segment.Axis
	Stream  bool

	// Column names. Only Time is required.
	Time, Subject, Series, Version, ElementID string
	Fields, Entity, Indexed, Key              []string
}

// SelectList is what to select for Writer.Add, in text format.
func (l Layout) SelectList() string {
	list := make([]string, len(l.Columns))
	for i, c := range l.Columns {
		list[i] = pg.Ident(c.Name)
	}
	subject := pg.Literal(l.Table.String())
	if l.Subject != "" {
		subject = pg.Ident(l.Subject) + "::text"
	}
	return strings.Join(append(list, subject, "xmin", "ctid"), ", ")
}

// fill sets the parts of a record that come from its row.
func (l Layout) fill(r *Record, row [][]byte) error {
	subject, xmin, ctid := row[len(l.Columns)], row[len(l.Columns)+1], row[len(l.Columns)+2]
	r.Measure = SubjectName(string(subject))
	for i, c := range l.Columns {
		value := typed(c.Type, row[i])
		if slices.Contains(l.Fields, c.Name) {
			r.Fields[c.Name] = value
		} else if r.Tags[c.Name] = value; !l.Stream && slices.Contains(l.Indexed, c.Name) {
			r.IndexedTags[c.Name] = value
		}
		if c.Name == l.Time {
			point, err := l.Axis.Parse(string(row[i]))
			if err != nil {
				return fmt.Errorf("column %s: %w", c.Name, err)
			}
			r.setTime(l.Axis.Moment(point))
		}
	}
	r.Entity = r.Entity[:0]
	for _, name := range l.Entity {
		r.Entity = append(r.Entity, r.value(name, null))
	}
	if r.SeriesID = r.value(l.Series, nil); r.SeriesID == nil {
		r.SeriesID = seriesHash(subject, r.Entity)
	}
	if l.Stream {
		r.ElementID = l.elementID(r, ctid)
	} else {
		r.Version = r.value(l.Version, xmin)
	}
	return nil
}

func (r *Record) value(column string, otherwise json.RawMessage) json.RawMessage {
	if t, ok := r.Tags[column]; ok {
		return t.Value
	}
	if t, ok := r.Fields[column]; ok {
		return t.Value
	}
	return otherwise
}

func (r *Record) setTime(t time.Time) {
	r.Timestamp = t.Format(time.RFC3339Nano)
	nanos := big.NewInt(t.Unix()) // past int64 before 1678
	nanos.Mul(nanos, big.NewInt(int64(time.Second))).Add(nanos, big.NewInt(int64(t.Nanosecond())))
	r.TimestampUnixNano = json.Number(nanos.String())
}

// elementID is the configured column, or else the primary key as a JSON array
// in a string, or else the row's position.
func (l Layout) elementID(r *Record, ctid []byte) json.RawMessage {
	if id := r.value(l.ElementID, nil); id != nil {
		return id
	}
	if len(l.Key) == 0 {
		return quote(string(ctid))
	}
	key := make([]string, len(l.Key))
	for i, name := range l.Key {
		key[i] = string(r.value(name, null))
	}
	return quote("[" + strings.Join(key, ",") + "]")
}

// seriesHash stands in for a series column. It keeps to the 53 bits that every JSON reader holds exactly.
func seriesHash(subject []byte, entity []json.RawMessage) json.RawMessage {
	return strconv.AppendUint(nil, hash(subject, entity...)>>11, 10)
}

func hash(first []byte, rest ...json.RawMessage) uint64 {
	h := fnv.New64a()
	h.Write(first)
	for _, value := range rest {
		h.Write(binary.BigEndian.AppendUint32(nil, uint32(len(value))))
		h.Write(value)
	}
	return h.Sum64()
}
