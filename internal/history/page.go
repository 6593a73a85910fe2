package history

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/klauspost/compress/zstd"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// A page is one row of a part. It holds a run of changes, and a summary of each transaction that
// ends among them. A table row for each change would cost the target more than the change itself.
//
// Both fields are a version byte and a zstd frame. Values are text, which outlives types and servers.
//
//	changes: 'B' txn | op shape [before] [after] ...   An Unchanged value in after is the one in before.
//	summary: txn count (shape inserted updated deleted missed flags kept column) ...
const (
	pageVersion = 1
	pageBytes   = 256 << 10
	pageChanges = 2048

	beginTag = 'B'
)

var errDamaged = errors.New("a page of the history is damaged")

// Tally is what one transaction did to one table.
type Tally struct {
	Shape                      int64
	Inserted, Updated, Deleted int64
	Missed                     int64 // changes whose rows history does not have
	Truncated, Dropped         bool

	// Kept names the part with the values that DDL destroyed: those of a dropped
	// table, of a rewritten one, or of Column.
	Kept, Column string
}

// largeFrom is how many rows a transaction must delete or update to stand out.
const largeFrom = 1000

// Large reports a transaction that destroyed much.
func Large(tallies []Tally) bool {
	var rows int64
	for _, t := range tallies {
		if rows += t.Deleted + t.Updated; rows >= largeFrom || t.Truncated || t.Kept != "" {
			return true
		}
	}
	return false
}

// term is a word in a page's index. Each is a short hash, so a match must still be checked. That
// keeps the index at a few bytes a row, and leads a search among ten million to some eighty pages.
type term = int32

const termBits = 17

const (
	keyTerms term = iota << termBits
	tableTerms
	xidTerms
	largeTerm
)

func termOf(kind term, hash uint32) term { return kind | term(hash&(1<<termBits-1)) }

func tableTerm(name pg.Name) term {
	return termOf(tableTerms, crc32.ChecksumIEEE([]byte(name.String())))
}

func xidTerm(xid uint32) term { return termOf(xidTerms, xid>>6) }

// keyTerm depends on neither the names nor the order of the key's columns, which DDL can change.
// It depends on the term of the table's root, or a busy row would match the same id in every other table.
// Values that some type holds equal have the same term.
func keyTerm(root term, values []change.Value, key []int) term {
	sum := uint32(root)
	for _, at := range key {
		sum += crc32.ChecksumIEEE(foldCase(trimZeros(values[at].Data)))
	}
	return termOf(keyTerms, sum)
}

// trimZeros gives equal decimals the same text.
func trimZeros(text []byte) []byte {
	if bytes.IndexByte(text, '.') < 0 {
		return text
	}
	return bytes.TrimSuffix(bytes.TrimRight(text, "0"), []byte("."))
}

// foldCase copies only a text that it may change.
func foldCase(text []byte) []byte {
	if slices.ContainsFunc(text, func(c byte) bool { return 'A' <= c && c <= 'Z' || c >= utf8.RuneSelf }) {
		return bytes.ToLower(text)
	}
	return text
}

// page is one that is being written.
type page struct {
	changes, summary    []byte
	count               int
	terms               []term
	has                 []uint64 // a bit for each term
	first, last         change.Txn
	firstTime, lastTime time.Time // commit times need not be in the order of the log
}

func (p *page) empty() bool { return len(p.changes) == 0 }

func (p *page) full() bool { return p.count >= pageChanges || len(p.changes) >= pageBytes }

func (p *page) addTerm(word term) {
	if mask := uint64(1) << (word % 64); p.has[word/64]&mask == 0 {
		p.has[word/64] |= mask
		p.terms = append(p.terms, word)
	}
}

func (p *page) enter(txn change.Txn) {
	switch {
	case p.empty():
		p.first, p.firstTime, p.lastTime = txn, txn.Time, txn.Time
	case p.last.Same(txn):
		return
	case txn.Time.Before(p.firstTime):
		p.firstTime = txn.Time
	case txn.Time.After(p.lastTime):
		p.lastTime = txn.Time
	}
	p.last = txn
	p.changes = appendTxn(append(p.changes, beginTag), txn)
	p.addTerm(xidTerm(txn.XID))
}

func (p *page) addChange(txn change.Txn, op change.Op, shape int64, before, after change.Tuple) {
	p.enter(txn)
	p.count++
	p.changes = binary.BigEndian.AppendUint64(append(p.changes, byte(op)), uint64(shape))
	p.changes = append(append(p.changes, before...), after...)
}

func (p *page) addSummary(txn change.Txn, tallies []Tally) {
	p.enter(txn)
	out := binary.AppendUvarint(appendTxn(p.summary, txn), uint64(len(tallies)))
	for _, t := range tallies {
		out = binary.BigEndian.AppendUint64(out, uint64(t.Shape))
		for _, n := range [...]int64{t.Inserted, t.Updated, t.Deleted, t.Missed, bit(t.Truncated) | bit(t.Dropped)<<1} {
			out = binary.AppendUvarint(out, uint64(n))
		}
		for _, text := range [...]string{t.Kept, t.Column} {
			out = append(binary.AppendUvarint(out, uint64(len(text))), text...)
		}
	}
	p.summary = out
	if Large(tallies) {
		p.addTerm(largeTerm)
	}
}

func bit(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

func appendTxn(out []byte, txn change.Txn) []byte {
	out = binary.AppendUvarint(out, uint64(txn.XID))
	out = binary.AppendUvarint(out, uint64(txn.LSN))
	return binary.AppendUvarint(out, uint64(txn.Time.UnixMicro()))
}

// Only options that are out of range could make these fail.
var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(pageBytes), zstd.WithEncoderConcurrency(2))
		return e
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1))
		return d
	})
)

func pack(field []byte) []byte { return compressor().EncodeAll(field, []byte{pageVersion}) }

// fields reads one of a page's fields. After an error it is empty, and returns zeros.
type fields struct {
	data []byte
	err  error
}

func unpack(packed []byte) *fields {
	if len(packed) == 0 || packed[0] != pageVersion {
		return &fields{err: errors.New("a page of the history has an unknown format; upgrade Waybill")}
	}
	data, err := decompressor().DecodeAll(packed[1:], nil)
	if err != nil {
		return &fields{err: fmt.Errorf("%w: %w", errDamaged, err)}
	}
	return &fields{data: data}
}

func (f *fields) more() bool { return len(f.data) > 0 }

func (f *fields) fail() { f.data, f.err = nil, errDamaged }

func (f *fields) bytes(n uint64) []byte {
	if n > uint64(len(f.data)) {
		f.fail()
		return make([]byte, min(n, 8))
	}
	taken := f.data[:n]
	f.data = f.data[n:]
	return taken
}

func (f *fields) number() uint64 {
	n, size := binary.Uvarint(f.data)
	if size <= 0 {
		f.fail()
		return 0
	}
	f.data = f.data[size:]
	return n
}

func (f *fields) shape() int64 { return int64(binary.BigEndian.Uint64(f.bytes(8))) }

func (f *fields) text() string { return string(f.bytes(f.number())) }

func (f *fields) tuple() change.Tuple {
	tuple, rest, err := change.CutTuple(f.data)
	if f.data = rest; err != nil {
		f.fail()
	}
	return tuple
}

func (f *fields) txn() change.Txn {
	return change.Txn{XID: uint32(f.number()), LSN: change.LSN(f.number()), Time: time.UnixMicro(int64(f.number())).UTC()}
}

func readSummary(packed []byte, use func(change.Txn, []Tally)) error {
	f := unpack(packed)
	for f.more() {
		txn := f.txn()
		var tallies []Tally
		for n := f.number(); n > 0 && f.err == nil; n-- {
			t := Tally{Shape: f.shape(), Inserted: int64(f.number()), Updated: int64(f.number()), Deleted: int64(f.number()), Missed: int64(f.number())}
			flags := f.number()
			t.Truncated, t.Dropped = flags&1 != 0, flags&2 != 0
			t.Kept, t.Column = f.text(), f.text()
			tallies = append(tallies, t)
		}
		if f.err == nil {
			use(txn, tallies)
		}
	}
	return f.err
}

// Change is one row before and after a source transaction's statement. An insert has no Before,
// and a delete no After. The slices are reused for the next change, but the values' bytes are not.
type Change struct {
	Txn           change.Txn
	Shape         *Shape
	Before, After []change.Value
}

func readChanges(packed []byte, shapes map[int64]*Shape, use func(Change) error) error {
	var txn change.Txn
	var before, after []change.Value
	f := unpack(packed)
	for f.more() {
		op := change.Op(f.bytes(1)[0])
		if op == beginTag {
			txn = f.txn()
			continue
		}
		c := Change{Txn: txn, Shape: shapes[f.shape()]}
		if op != change.Insert {
			before = f.tuple().Values(nonNil(before))
			c.Before = before
		}
		if op != change.Delete {
			after = f.tuple().Values(nonNil(after))
			c.After = after
		}
		if f.err != nil || c.Shape == nil || !c.Shape.fits(c.Before) || !c.Shape.fits(c.After) {
			return errDamaged
		}
		fill(c.After, c.Before)
		if err := use(c); err != nil {
			return err
		}
	}
	return f.err
}

// nonNil tells a row with no columns from no row.
func nonNil(values []change.Value) []change.Value {
	if values == nil {
		return []change.Value{}
	}
	return values
}

// fill gives a row's Unchanged values those of an earlier row, if there is one, and reports whether none is left.
func fill(row, earlier []change.Value) (whole bool) {
	whole = true
	for i := range row {
		if row[i].Kind == change.Unchanged && i < len(earlier) {
			row[i] = earlier[i]
		}
		whole = whole && row[i].Kind != change.Unchanged
	}
	return whole
}
