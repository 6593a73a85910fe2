package frame

import (
	"encoding/binary"
	"fmt"

	"github.com/RoaringBitmap/roaring/v2"
)

// AppendUints encodes numbers for Decoder.Uint.
func AppendUints(to []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		to = binary.AppendUvarint(to, n)
	}
	return to
}

// AppendBytes encodes data for Decoder.Bytes.
func AppendBytes[T string | []byte](to []byte, data T) []byte {
	return append(binary.AppendUvarint(to, uint64(len(data))), data...)
}

// AppendSet encodes a set for Decoder.Set, as runs: what is left of a ledger is
// nearly always one run.
func AppendSet(to []byte, set *roaring.Bitmap) []byte {
	var previous uint64
	for start, end := range set.Ranges() {
		to = AppendUints(to, end-uint64(start), uint64(start)-previous)
		previous = end
	}
	return append(to, 0)
}

// Decoder reads values in the order of their writing. Once one is malformed
// the rest are zero, so a caller checks only Close.
type Decoder struct {
	data   []byte
	broken bool
}

// NewDecoder reads data. What Bytes returns points into it.
func NewDecoder(data []byte) *Decoder { return &Decoder{data: data} }

// Len is the number of bytes left.
func (d *Decoder) Len() int { return len(d.data) }

// Reject marks the data as malformed.
func (d *Decoder) Reject() { d.data, d.broken = nil, true }

// Uint reads an unsigned number.
func (d *Decoder) Uint() uint64 {
	n, size := binary.Uvarint(d.data)
	if size <= 0 {
		d.Reject()
		return 0
	}
	d.data = d.data[size:]
	return n
}

// Int reads what binary.AppendVarint wrote.
func (d *Decoder) Int() int64 {
	n := d.Uint()
	return int64(n>>1) ^ -int64(n&1)
}

// Count reads the length of a list, which cannot exceed the bytes that are left.
func (d *Decoder) Count() int {
	n := d.Uint()
	if n > uint64(len(d.data)) {
		d.Reject()
		return 0
	}
	return int(n)
}

// Bytes reads a string of bytes.
func (d *Decoder) Bytes() []byte {
	n := d.Count()
	data := d.data[:n:n]
	d.data = d.data[n:]
	return data
}

// Set reads a set.
func (d *Decoder) Set() *roaring.Bitmap {
	set := roaring.New()
	var end uint64
	for length := d.Uint(); length > 0; length = d.Uint() {
		gap := d.Uint()
		if end += gap + length; max(gap, length, end) > 1<<32 {
			d.Reject()
			break
		}
		set.AddRange(end-length, end)
	}
	return set
}

// Section reads a section's place.
func (d *Decoder) Section() Section {
	return Section{Offset: int64(d.Uint()), Size: uint32(d.Uint()), Checksum: uint32(d.Uint())}
}

// Close reports whether the data was well formed, and read to its end.
func (d *Decoder) Close() error {
	if d.broken || len(d.data) > 0 {
		return fmt.Errorf("%w: its contents are malformed", ErrDamaged)
	}
	return nil
}
