package capture

import (
	"bytes"
	"fmt"
	"slices"

	"waybill/internal/change"
)

const slabBytes = 128 << 10

// handlerError keeps a Handler's own error apart from the stream's.
type handlerError struct{ error }

func (e handlerError) Unwrap() error { return e.error }

func handled(err error) error {
	if err != nil {
		return handlerError{err}
	}
	return nil
}

// decoder turns pgoutput messages into calls of a Handler.
type decoder struct {
	handler   Handler
	relations map[change.OID]*change.Relation
	anew      map[change.OID]bool // described again since their last change
	slab      []byte              // rows are copied here, since the read buffer is reused

	txn   change.Txn
	begun bool // the handler has heard of txn

	spoolDir string
	spools   map[uint32]*spool // intents, by top-level transaction
	spooling *spool            // set between a stream start and its stop

	early    EarlyHandler // nil unless the handler is one, and the stream cannot start over
	earlyXID uint32       // the transaction that bypasses its spool
	inEarly  bool         // the present messages are its
}

func newDecoder(h Handler, spoolDir string) *decoder {
	return &decoder{
		handler: h, relations: map[change.OID]*change.Relation{}, anew: map[change.OID]bool{}, spoolDir: spoolDir, spools: map[uint32]*spool{},
	}
}

// reset drops all intents. A new decoding session sends them again from their start.
func (d *decoder) reset() {
	for xid := range d.spools {
		d.discard(xid)
	}
	d.spooling = nil
}

func (d *decoder) discard(xid uint32) {
	if s := d.spools[xid]; s != nil {
		s.close()
		delete(d.spools, xid)
	}
}

func (d *decoder) decode(message []byte) error {
	f := fields{rest: message}
	kind := f.byte()
	if !d.inSegment() {
		return d.dispatch(kind, f.rest)
	}
	switch kind {
	case 'E':
		d.spooling, d.inEarly = nil, false
		return nil
	case 'O':
		return nil
	}
	subtransaction := f.uint32()
	if f.err != nil {
		return f.err
	}
	if d.inEarly {
		return d.content(kind, f.rest)
	}
	return d.spooling.add(subtransaction, kind, f.rest)
}

// inSegment reports that the messages belong to a transaction whose commit has yet to come.
func (d *decoder) inSegment() bool { return d.spooling != nil || d.inEarly }

func (d *decoder) dispatch(kind byte, body []byte) error {
	f := fields{rest: body}
	switch kind {
	case 'B':
		d.txn = change.Txn{LSN: f.lsn(), Time: f.time(), XID: f.uint32()}
		return f.err
	case 'C':
		return d.commit()
	case 'S':
		return d.startIntents(&f)
	case 'A':
		return d.abortIntents(&f)
	case 'c':
		return d.commitIntents(&f)
	}
	return d.content(kind, body)
}

// content handles the messages that can also come back from a spool.
func (d *decoder) content(kind byte, body []byte) error {
	f := fields{rest: body}
	switch kind {
	case 'I', 'U', 'D':
		f.rest = d.keep(body)
		rel, err := d.relation(&f)
		if err != nil {
			return err
		}
		return d.emit(f.row(change.Op(kind), rel), f.err)
	case 'T':
		return d.truncate(&f)
	case 'R':
		if rel := f.relation(); f.err == nil && !sameRelation(d.relations[rel.OID], rel) {
			d.relations[rel.OID] = rel
		} else if f.err == nil {
			d.anew[rel.OID] = true
		}
		return f.err
	case 'Y', 'O', 'M': // types and origins add nothing, and any role can forge a logical message
		return nil
	}
	return fmt.Errorf("%w of type %q", errTruncated, kind)
}

func sameRelation(a, b *change.Relation) bool {
	return a != nil && a.Schema == b.Schema && a.Name == b.Name && a.FullIdentity == b.FullIdentity && slices.Equal(a.Columns, b.Columns)
}

func (d *decoder) keep(data []byte) []byte {
	if len(data) > slabBytes/8 {
		return bytes.Clone(data)
	}
	if len(data) > cap(d.slab)-len(d.slab) {
		d.slab = make([]byte, 0, slabBytes)
	}
	start := len(d.slab)
	d.slab = append(d.slab, data...)
	return d.slab[start:]
}

func (d *decoder) relation(f *fields) (*change.Relation, error) {
	oid := f.uint32()
	if rel := d.relations[oid]; rel != nil || f.err != nil {
		return rel, f.err
	}
	return nil, fmt.Errorf("the stream changes relation %d without describing it", oid)
}

func (d *decoder) truncate(f *fields) error {
	count := f.uint32()
	f.byte() // CASCADE has listed its tables, and sequences follow on their own
	for ; count > 0; count-- {
		rel, err := d.relation(f)
		if err := d.emit(change.Change{Op: change.Truncate, Relation: rel}, err); err != nil {
			return err
		}
	}
	return f.err
}

// emit begins a transaction at its first change. Whether the server sends an
// empty one depends on whether it was streamed, so a cursor must not rest on it.
func (d *decoder) emit(c change.Change, malformed error) error {
	if malformed != nil {
		return malformed
	}
	if c.Anew = d.anew[c.Relation.OID]; c.Anew {
		delete(d.anew, c.Relation.OID)
	}
	if d.inEarly {
		return handled(d.early.ChangeEarly(c))
	}
	if !d.begun {
		d.begun = true
		if err := d.handler.Begin(d.txn); err != nil {
			return handlerError{err}
		}
	}
	return handled(d.handler.Change(c))
}

func (d *decoder) commit() error {
	if !d.begun {
		return nil
	}
	d.begun = false
	return handled(d.handler.Commit())
}

func (d *decoder) startIntents(f *fields) error {
	xid, first := f.uint32(), f.byte() == 1
	if f.err != nil {
		return f.err
	}
	if d.inEarly = xid == d.earlyXID && xid != 0; d.inEarly {
		return nil
	}
	if first {
		d.discard(xid)
		d.spools[xid] = newSpool(d.spoolDir)
	}
	if d.spooling = d.spools[xid]; d.spooling == nil {
		return fmt.Errorf("the stream continues transaction %d without its start", xid)
	}
	return d.offerEarly(xid)
}

func (d *decoder) offerEarly(xid uint32) error {
	s := d.spooling
	if d.early == nil || d.earlyXID != 0 || s.size() == 0 {
		return nil
	}
	if taken, err := d.early.BeginEarly(xid); err != nil || !taken {
		return handled(err)
	}
	defer d.discard(xid)
	d.spooling, d.earlyXID, d.inEarly = nil, xid, true
	return s.replay(d.content)
}

func (d *decoder) abortIntents(f *fields) error {
	xid, subtransaction := f.uint32(), f.uint32()
	switch s := d.spools[xid]; {
	case f.err == nil && xid == d.earlyXID:
		return ErrTakenBack
	case f.err != nil || s == nil:
		return f.err
	case xid != subtransaction:
		return s.rollBack(subtransaction)
	}
	d.discard(xid)
	return nil
}

func (d *decoder) commitIntents(f *fields) error {
	xid, _, lsn, _, at := f.uint32(), f.byte(), f.lsn(), f.lsn(), f.time()
	if f.err != nil {
		return f.err
	}
	txn := change.Txn{XID: xid, LSN: lsn, Time: at}
	if xid == d.earlyXID && xid != 0 {
		d.earlyXID, d.txn = 0, txn
		return handled(d.early.CommitEarly(txn))
	}
	s := d.spools[xid]
	if s == nil {
		return fmt.Errorf("the stream commits transaction %d without its start", xid)
	}
	defer d.discard(xid)
	d.txn = txn
	if err := s.replay(d.content); err != nil {
		return err
	}
	return d.commit()
}
