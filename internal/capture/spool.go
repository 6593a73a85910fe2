package capture

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"

	"waybill/internal/pg"
)

const spoolBuffer = 256 << 10

// spool holds one uncommitted transaction's messages, each after its length.
// Its file has no name, so a crash leaves nothing behind: the slot resends it all.
type spool struct {
	dir     string
	file    *os.File // nil until the buffer first fills
	written int64
	buffer  []byte

	starts map[uint32]int64 // where each subtransaction's first message is
	order  []uint32         // the keys of starts, by position
	latest uint32
}

func newSpool(dir string) *spool { return &spool{dir: dir, starts: map[uint32]int64{}} }

func (s *spool) size() int64 { return s.written + int64(len(s.buffer)) }

func (s *spool) add(subtransaction uint32, kind byte, body []byte) error {
	if subtransaction != s.latest {
		s.latest = subtransaction
		if _, known := s.starts[subtransaction]; !known {
			s.starts[subtransaction] = s.size()
			s.order = append(s.order, subtransaction)
		}
	}
	s.buffer = append(binary.BigEndian.AppendUint32(s.buffer, uint32(len(body)+1)), kind)
	if s.buffer = append(s.buffer, body...); len(s.buffer) < spoolBuffer {
		return nil
	}
	return s.failure(s.flush())
}

func (s *spool) flush() (err error) {
	if s.file == nil {
		if err := os.MkdirAll(s.dir, 0o700); err != nil {
			return err
		}
		if s.file, err = os.CreateTemp(s.dir, "intents-"); err != nil {
			return err
		}
		if err := os.Remove(s.file.Name()); err != nil {
			return err
		}
	}
	if _, err := s.file.WriteAt(s.buffer, s.written); err != nil {
		return err
	}
	s.written += int64(len(s.buffer))
	s.buffer = s.buffer[:0]
	return nil
}

// rollBack drops a subtransaction, and what followed it: that can only be its own children.
func (s *spool) rollBack(subtransaction uint32) error {
	start, known := s.starts[subtransaction]
	if !known {
		return nil
	}
	for n := len(s.order); n > 0 && s.starts[s.order[n-1]] >= start; n-- {
		delete(s.starts, s.order[n-1])
		s.order = s.order[:n-1]
	}
	s.latest = 0
	if start >= s.written {
		s.buffer = s.buffer[:start-s.written]
		return nil
	}
	s.written, s.buffer = start, s.buffer[:0]
	return s.failure(s.file.Truncate(start))
}

func (s *spool) replay(each func(kind byte, body []byte) error) error {
	var contents io.Reader = bytes.NewReader(s.buffer)
	if s.file != nil {
		contents = bufio.NewReaderSize(io.MultiReader(io.NewSectionReader(s.file, 0, s.written), contents), spoolBuffer)
	}
	header := make([]byte, 4)
	var message []byte
	for {
		if _, err := io.ReadFull(contents, header); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return s.failure(err)
		}
		size := int(binary.BigEndian.Uint32(header))
		message = slices.Grow(message[:0], size)[:size]
		if _, err := io.ReadFull(contents, message); err != nil {
			return s.failure(err)
		}
		if err := each(message[0], message[1:]); err != nil {
			return err
		}
	}
}

func (s *spool) close() {
	if s.file != nil {
		_ = s.file.Close() // nothing will read it again
	}
}

func (s *spool) failure(err error) error {
	if err == nil {
		return nil
	}
	return &pg.UserError{
		What: "cannot spool a large transaction in " + s.dir,
		Next: "free some space there or choose another data_dir; the source still has the transaction",
		Err:  err,
	}
}
