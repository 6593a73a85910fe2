// Package frame is the layout that ledgers and bucket snapshots share:
//
//	section ... section  footer  trailer
//
// Sections and the footer are compressed one by one, so each can be read alone.
// The footer says where the sections are, and the trailer where the footer is.
//
// Invariant: every byte is under a checksum that the trailer leads to, so a
// reader returns what was written or ErrDamaged.
package frame

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"sync"

	"github.com/klauspost/compress/zstd"
)

// ErrDamaged reports an object that is not as it was written.
var ErrDamaged = errors.New("damaged")

const (
	// The trailer: footer size (4), footer checksum (4), magic (4), version (2), its own checksum (4).
	trailerBytes    = 18
	maxSectionBytes = 256 << 20
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

var compressor = sync.OnceValues(func() (*zstd.Encoder, error) {
	return zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(2),
		zstd.WithWindowSize(1<<18), zstd.WithEncoderCRC(false))
})

var decompressor = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxSectionBytes))
})

// Format names a kind of object, and the version that this program writes.
type Format struct {
	Magic   string // four bytes
	Version uint16
}

// Section locates one compressed part of an object.
type Section struct {
	Offset         int64
	Size, Checksum uint32
}

// Append encodes the section for a footer.
func (s Section) Append(to []byte) []byte {
	return AppendUints(to, uint64(s.Offset), uint64(s.Size), uint64(s.Checksum))
}

// Read returns the section's contents.
func (s Section) Read(r io.ReaderAt) (*Decoder, error) {
	if s.Offset < 0 || s.Size > maxSectionBytes {
		return nil, fmt.Errorf("%w: a section lies outside it", ErrDamaged)
	}
	stored, err := readAt(r, s.Offset, int(s.Size))
	if err != nil {
		return nil, err
	}
	if checksum(stored) != s.Checksum {
		return nil, fmt.Errorf("%w: wrong checksum at byte %d", ErrDamaged, s.Offset)
	}
	decoder, err := decompressor()
	if err != nil {
		return nil, err
	}
	raw, err := decoder.DecodeAll(stored, nil)
	if err != nil {
		return nil, fmt.Errorf("%w: at byte %d: %w", ErrDamaged, s.Offset, err)
	}
	return NewDecoder(raw), nil
}

func readAt(r io.ReaderAt, offset int64, size int) ([]byte, error) {
	data := make([]byte, size)
	n, err := r.ReadAt(data, offset)
	switch {
	case n == size:
		return data, nil
	case errors.Is(err, io.EOF):
		return nil, fmt.Errorf("%w: it is cut short", ErrDamaged)
	}
	return nil, err
}

// Footer returns the footer of an object of the given size.
func (f Format) Footer(r io.ReaderAt, size int64) (*Decoder, error) {
	if size < trailerBytes {
		return nil, fmt.Errorf("%w: it is cut short", ErrDamaged)
	}
	trailer, err := readAt(r, size-trailerBytes, trailerBytes)
	if err != nil {
		return nil, err
	}
	if checksum(trailer[:14]) != binary.BigEndian.Uint32(trailer[14:]) || string(trailer[8:12]) != f.Magic {
		return nil, fmt.Errorf("%w: it does not end in a trailer", ErrDamaged)
	}
	if version := binary.BigEndian.Uint16(trailer[12:]); version != f.Version {
		return nil, fmt.Errorf("it has format version %d, and this program reads version %d; upgrade Waybill", version, f.Version)
	}
	footer := Section{Size: binary.BigEndian.Uint32(trailer), Checksum: binary.BigEndian.Uint32(trailer[4:])}
	footer.Offset = size - trailerBytes - int64(footer.Size)
	return footer.Read(r)
}

// Writer writes an object. After an error it writes nothing, and Finish reports the error.
type Writer struct {
	to      io.Writer
	offset  int64
	scratch []byte
	err     error
}

// NewWriter starts an object.
func NewWriter(to io.Writer) *Writer { return &Writer{to: to} }

// Section compresses and writes one section.
func (w *Writer) Section(raw []byte) Section {
	encoder, err := compressor()
	if w.err = errors.Join(w.err, err); w.err != nil {
		return Section{}
	}
	w.scratch = encoder.EncodeAll(raw, w.scratch[:0])
	section := Section{Offset: w.offset, Size: uint32(len(w.scratch)), Checksum: checksum(w.scratch)}
	_, w.err = w.to.Write(w.scratch)
	w.offset += int64(len(w.scratch))
	return section
}

// Finish writes the footer and the trailer.
func (w *Writer) Finish(format Format, footer []byte) error {
	section := w.Section(footer)
	if w.err != nil {
		return w.err
	}
	trailer := binary.BigEndian.AppendUint32(nil, section.Size)
	trailer = binary.BigEndian.AppendUint32(trailer, section.Checksum)
	trailer = binary.BigEndian.AppendUint16(append(trailer, format.Magic...), format.Version)
	_, err := w.to.Write(binary.BigEndian.AppendUint32(trailer, checksum(trailer)))
	return err
}
