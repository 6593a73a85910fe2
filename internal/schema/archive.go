package schema

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
)

// entry is one object in pg_dump's table of contents.
type entry struct {
	id    int
	key   key // zero for a step that is not an object, such as attaching a partition
	class string
	sql   string
	needs []int
}

// The archive versions, 1.14 to 1.16, that pg_dump 12 to 18 write.
const (
	oldestArchive = 14
	newestArchive = 16
)

var errMalformedArchive = errors.New("pg_dump's output is cut short or malformed")

// parseArchive reads the table of contents of a custom-format dump. Unlike the
// plain script it gives each statement's extent, object and dependencies exactly.
func parseArchive(data []byte) ([]entry, error) {
	data, ok := bytes.CutPrefix(data, []byte("PGDMP"))
	if !ok || len(data) < 6 || data[3] != 4 {
		return nil, errMalformedArchive
	}
	major, minor, offsetSize := data[0], data[1], int(data[4])
	if major != 1 || minor < oldestArchive || minor > newestArchive {
		return nil, fmt.Errorf("pg_dump wrote archive version %d.%d, which this Waybill cannot read", major, minor)
	}
	r := archiveReader{rest: data[6:], minor: minor}
	if minor >= 15 { // compression
		r.take(1)
	} else {
		r.number()
	}
	r.take(7 * 5) // the time
	r.skipTexts(3)
	var entries []entry
	for range r.number() {
		if entries = append(entries, r.entry()); r.take(1+offsetSize) == nil {
			break
		}
	}
	if r.failed {
		return nil, errMalformedArchive
	}
	return entries, nil
}

type archiveReader struct {
	rest   []byte
	minor  byte
	failed bool
}

func (r *archiveReader) entry() entry {
	e := entry{id: r.number()}
	r.number() // whether it has rows
	e.key = parseKey(r.text() + "." + r.text() + ".0")
	r.skipTexts(1) // name
	e.class = r.text()
	r.number() // section
	e.sql = r.text()
	r.skipTexts(5) // DROP and COPY statements, schema, tablespace, access method
	if r.minor >= 16 {
		r.number() // relkind
	}
	r.skipTexts(2) // owner, WITH OIDS
	for text := r.text(); text != ""; text = r.text() {
		id, err := strconv.Atoi(text)
		r.failed = r.failed || err != nil
		e.needs = append(e.needs, id)
	}
	return e
}

func (r *archiveReader) take(n int) []byte {
	if r.failed = r.failed || n > len(r.rest); r.failed {
		return nil
	}
	taken := r.rest[:n]
	r.rest = r.rest[n:]
	return taken
}

// number reads a sign byte and four little-endian bytes.
func (r *archiveReader) number() int {
	b := r.take(5)
	if b == nil {
		return 0
	}
	n := int(b[1]) | int(b[2])<<8 | int(b[3])<<16 | int(b[4]&0x7f)<<24
	if b[0] != 0 {
		return -n
	}
	return n
}

// text reads a length and that many bytes. A null has a negative length.
func (r *archiveReader) text() string { return string(r.take(max(r.number(), 0))) }

func (r *archiveReader) skipTexts(n int) {
	for range n {
		r.text()
	}
}
