package reconcile

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"slices"
)

const (
	writeRows       = 5000 // in one statement
	spoolEntryBytes = 16
	spoolBytes      = 2 << 20 // in memory
)

// plan is what one table needs written, by kind, since deletes must come first.
type plan struct {
	missing, extra, changed spool

	surplus uint64 // the extra rows' key hashes, less the missing rows'
}

func (p *plan) add(d difference) error {
	switch d.kind() {
	case Missing:
		p.surplus -= uint64(d.key)
		return p.missing.add(d)
	case Extra:
		p.surplus += uint64(d.key)
		return p.extra.add(d)
	}
	return p.changed.add(d)
}

func (p *plan) outcome() Outcome {
	return Outcome{Inserted: p.missing.length, Updated: p.changed.length, Deleted: p.extra.length}
}

// reset empties the plan, and frees its files.
func (p *plan) reset() {
	for _, s := range []*spool{&p.missing, &p.extra, &p.changed} {
		if s.file != nil {
			_ = s.file.Close() // it has no name, and nothing will read it again
		}
	}
	*p = plan{}
}

// spool is a list of row addresses that overflows into a temporary file.
type spool struct {
	length  int64
	tail    []byte
	file    *os.File
	spilled int64
}

func (s *spool) add(d difference) error {
	s.length++
	s.tail = binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(s.tail, uint64(d.source)), uint64(d.target))
	if len(s.tail) < spoolBytes {
		return nil
	}
	if err := s.spill(); err != nil {
		return fmt.Errorf("list differences in a temporary file (TMPDIR chooses its folder): %w", err)
	}
	return nil
}

func (s *spool) spill() (err error) {
	if s.file == nil {
		if s.file, err = os.CreateTemp("", "waybill-differences-"); err != nil {
			return err
		}
		if err := os.Remove(s.file.Name()); err != nil { // so a kill leaves nothing behind
			return err
		}
	}
	n, err := s.file.Write(s.tail)
	s.spilled, s.tail = s.spilled+int64(n), s.tail[:0]
	return err
}

// each visits the list in runs of at most writeRows. It sorts what it has in
// memory, so that neighbours on a page are visited together.
func (s *spool) each(visit func([]difference) error) error {
	var all io.Reader = bytes.NewReader(s.tail)
	if s.file != nil {
		all = io.MultiReader(io.NewSectionReader(s.file, 0, s.spilled), all)
	}
	buffer := make([]byte, min(s.length*spoolEntryBytes, spoolBytes))
	for left := s.length * spoolEntryBytes; left > 0; left -= spoolBytes {
		block := buffer[:min(left, spoolBytes)]
		if _, err := io.ReadFull(all, block); err != nil {
			return fmt.Errorf("read the list of differences back: %w", err)
		}
		for run := range slices.Chunk(decodeSorted(block), writeRows) {
			if err := visit(run); err != nil {
				return err
			}
		}
	}
	return nil
}

func decodeSorted(block []byte) []difference {
	list := make([]difference, 0, len(block)/spoolEntryBytes)
	for e := range slices.Chunk(block, spoolEntryBytes) {
		list = append(list, difference{source: tid(binary.LittleEndian.Uint64(e)), target: tid(binary.LittleEndian.Uint64(e[8:]))})
	}
	slices.SortFunc(list, func(a, b difference) int {
		return cmp.Or(cmp.Compare(a.target, b.target), cmp.Compare(a.source, b.source))
	})
	return list
}

// addresses lists the differences' rows on each side.
func addresses(list []difference) (tids sides[[]tid]) {
	for _, d := range list {
		if d.source != 0 {
			tids.source = append(tids.source, d.source)
		}
		if d.target != 0 {
			tids.target = append(tids.target, d.target)
		}
	}
	return tids
}
