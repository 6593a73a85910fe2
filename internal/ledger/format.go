package ledger

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"sort"

	"waybill/internal/bucket"
	"waybill/internal/bucket/frame"
)

var format = frame.Format{Magic: "WBLG", Version: 1}

// blockBytes is the memory that a decoded block holds, or one message more.
// Delivery keeps a block of each ledger that it is reading.
const blockBytes = 16 << 10

// index is a ledger's footer.
type index struct {
	ref            Ref
	count          int
	schedule, note frame.Section
	blocks         []block
}

type block struct {
	frame.Section
	first uint32 // the index of its first message
}

// blockOf finds the block that holds a message.
func (x *index) blockOf(message uint32) int {
	return sort.Search(len(x.blocks), func(i int) bool { return x.blocks[i].first > message }) - 1
}

func encode(l *Ledger) ([]byte, error) {
	var object bytes.Buffer
	w := frame.NewWriter(&object)
	var blocks []block
	var raw []byte
	for first := 0; first < len(l.Messages); {
		end := first
		for size := 0; end < len(l.Messages) && size < blockBytes; end++ {
			size += l.Messages[end].Size()
		}
		raw = appendBlock(raw[:0], l.Messages[first:end])
		blocks = append(blocks, block{w.Section(raw), uint32(first)})
		first = end
	}
	footer := frame.AppendUints(nil, uint64(l.ID), uint64(l.Epoch), uint64(len(l.Messages)))
	footer = w.Section(appendSchedule(raw[:0], l)).Append(footer)
	footer = w.Section(frame.AppendBytes(nil, l.Note)).Append(footer)
	footer = frame.AppendUints(footer, uint64(len(blocks)))
	for _, b := range blocks {
		footer = frame.AppendUints(b.Append(footer), uint64(b.first))
	}
	err := w.Finish(format, footer)
	return object.Bytes(), err
}

func readIndex(r io.ReaderAt, size int64, ref Ref) (*index, error) {
	d, err := format.Footer(r, size)
	if err != nil {
		return nil, err
	}
	x, err := decodeIndex(d)
	if err == nil && x.ref != ref {
		return nil, fmt.Errorf("%w: it holds %s", ErrDamaged, x.ref)
	}
	return x, err
}

func decodeIndex(d *frame.Decoder) (*index, error) {
	x := &index{ref: Ref{ID(d.Uint()), int64(d.Uint())}, count: int(d.Uint()), schedule: d.Section(), note: d.Section()}
	x.blocks = make([]block, d.Count())
	for i := range x.blocks {
		x.blocks[i] = block{d.Section(), uint32(d.Uint())}
	}
	return x, d.Close()
}

func appendBlock(to []byte, messages []Message) []byte {
	to = frame.AppendUints(to, uint64(len(messages)))
	var previous Message
	for _, m := range messages {
		for _, step := range [...]int64{m.ID - previous.ID, m.Due - previous.Due, m.Sent - previous.Sent, int64(m.Origin - previous.Origin)} {
			to = binary.AppendVarint(to, step)
		}
		if m.Key == nil {
			to = append(to, 0)
		} else {
			to = frame.AppendBytes(append(to, 1), m.Key)
		}
		to = frame.AppendBytes(to, m.Payload)
		previous = m
	}
	return to
}

func (b block) read(r io.ReaderAt) ([]Message, error) {
	d, err := b.Read(r)
	if err != nil {
		return nil, err
	}
	return decodeBlock(d)
}

func decodeBlock(d *frame.Decoder) ([]Message, error) {
	messages := make([]Message, d.Count())
	var previous Message
	for i := range messages {
		m := Message{ID: previous.ID + d.Int(), Due: previous.Due + d.Int(), Sent: previous.Sent + d.Int(), Origin: previous.Origin + ID(d.Int())}
		if d.Uint() != 0 {
			m.Key = d.Bytes()
		}
		m.Payload = d.Bytes()
		messages[i], previous = m, m
	}
	return messages, d.Close()
}

func appendSchedule(to []byte, l *Ledger) []byte {
	to = frame.AppendUints(to, uint64(len(l.Messages)))
	var previous int64
	for _, m := range l.Messages {
		to = frame.AppendUints(binary.AppendVarint(to, m.Due-previous), uint64(l.ID-m.Origin))
		previous = m.Due
	}
	return to
}

func decodeSchedule(d *frame.Decoder, id ID) ([]bucket.Entry, error) {
	entries := make([]bucket.Entry, d.Count())
	var due int64
	for i := range entries {
		due += d.Int()
		entries[i] = bucket.Entry{Due: due, Origin: id - ID(d.Uint()), Ledger: id, Index: uint32(i)}
	}
	return entries, d.Close()
}

// decode reads and checks every byte of an object.
func decode(object []byte, ref Ref) (*Ledger, error) {
	r := bytes.NewReader(object)
	x, err := readIndex(r, r.Size(), ref)
	if err != nil {
		return nil, err
	}
	l := &Ledger{Ref: ref}
	for _, b := range x.blocks {
		messages, err := b.read(r)
		if err != nil {
			return nil, err
		}
		l.Messages = append(l.Messages, messages...)
	}
	if len(l.Messages) != x.count {
		return nil, fmt.Errorf("%w: it holds %d messages of %d", ErrDamaged, len(l.Messages), x.count)
	}
	if _, err := x.schedule.Read(r); err != nil {
		return nil, err
	}
	note, err := x.note.Read(r)
	if err != nil {
		return nil, err
	}
	l.Note = note.Bytes()
	return l, note.Close()
}
