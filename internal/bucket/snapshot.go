package bucket

import (
	"encoding/binary"
	"io"

	"waybill/internal/bucket/frame"
)

var snapshotFormat = frame.Format{Magic: "WBBS", Version: 1}

// snapshot is the footer of a stored bucket. It is immutable.
type snapshot struct {
	name  string
	pages []page
}

// page is a stored run of entries in order, all of them after the previous
// page's. It holds one full segment, or as many sparse ones as fit: else a bucket
// that spans a year would need 100,000 footer rows, in memory, for a few entries each.
type page struct {
	frame.Section
	firstDue, lastDue int64
}

// snapshotWriter cuts entries, which must come in order, into pages.
type snapshotWriter struct {
	out        *frame.Writer
	maxEntries int
	open       []Entry
	scratch    []byte
	pages      []page
}

func newSnapshotWriter(to io.Writer, options Options) *snapshotWriter {
	return &snapshotWriter{out: frame.NewWriter(to), maxEntries: options.SegmentEntries}
}

func (w *snapshotWriter) add(e Entry) {
	if len(w.open) == w.maxEntries {
		w.cut()
	}
	w.open = append(w.open, e)
}

func (w *snapshotWriter) cut() {
	raw := frame.AppendUints(w.scratch[:0], uint64(len(w.open)))
	previous := Entry{Due: w.open[0].Due}
	for _, e := range w.open {
		raw = binary.AppendUvarint(raw, uint64(e.Due-previous.Due))
		raw = binary.AppendVarint(raw, int64(e.Ledger-previous.Ledger))
		raw = frame.AppendUints(raw, uint64(e.Ledger-e.Origin), uint64(e.Index))
		previous = e
	}
	w.pages = append(w.pages, page{w.out.Section(raw), w.open[0].Due, previous.Due})
	w.open, w.scratch = w.open[:0], raw
}

// finish writes the footer. contents is the set of entries that were added.
func (w *snapshotWriter) finish(contents holdings) error {
	if len(w.open) > 0 {
		w.cut()
	}
	footer := frame.AppendUints(nil, uint64(len(contents)))
	for _, ledger := range contents.ledgers() {
		footer = frame.AppendSet(frame.AppendUints(footer, uint64(ledger)), contents[ledger])
	}
	footer = frame.AppendUints(footer, uint64(len(w.pages)))
	for _, s := range w.pages {
		footer = binary.AppendVarint(binary.AppendVarint(s.Append(footer), s.firstDue), s.lastDue)
	}
	return w.out.Finish(snapshotFormat, footer)
}

func decodeFooter(d *frame.Decoder) (holdings, []page, error) {
	contents := holdings{}
	for range d.Count() {
		contents.add(LedgerID(d.Uint()), d.Set())
	}
	pages := make([]page, d.Count())
	for i := range pages {
		pages[i] = page{d.Section(), d.Int(), d.Int()}
	}
	return contents, pages, d.Close()
}

func (s page) read(r io.ReaderAt) ([]Entry, error) {
	d, err := s.Read(r)
	if err != nil {
		return nil, err
	}
	return decodePage(d, s.firstDue)
}

func decodePage(d *frame.Decoder, firstDue int64) ([]Entry, error) {
	entries := make([]Entry, d.Count())
	e := Entry{Due: firstDue}
	for i := range entries {
		e.Due += int64(d.Uint())
		e.Ledger += LedgerID(d.Int())
		e.Origin = e.Ledger - LedgerID(d.Uint())
		e.Index = uint32(d.Uint())
		entries[i] = e
	}
	return entries, d.Close()
}
