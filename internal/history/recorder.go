package history

import (
	"context"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
)

// These bound a Recorder's memory.
const (
	maxSteps   = 1 << 16 // in one batch
	spillBytes = 8 << 20 // of pages, past which it writes them ahead of their batch
)

// Recorder keeps the rows of a lane's source transactions, before and after each change. It hears of
// every change that goes into a batch, and Seal must come before that batch is written: until then the
// target has the old rows. The stream must be text. After an error it is of no more use.
type Recorder struct {
	// Begin opens the batch's transaction on the target, unless it is open.
	Begin func(context.Context) error

	conn *pgx.Conn
	lane Lane

	part      string
	closesAt  time.Time
	mentioned map[int64]bool // the shapes that this session has entered in the part
	pages     int64          // that this session has written
	newTables bool           // that have yet to get their rights

	txn     change.Txn
	entry   *entry // of txn; nil until that has done something
	ended   entry  // the last that was summarized, whose slices the next can use
	steps   []step
	batched map[change.OID]*batched
	window  int // how many rows to read from the target at once

	page  page
	ready []Statement
	bytes int // of ready

	before, after, spare []change.Value
	key                  []byte
}

// entry is a source transaction, and its tallies so far.
type entry struct {
	txn     change.Txn
	tallies []Tally
	tables  []*Table // of the tallies
}

// tally counts the transaction's changes to a table's rows. The pointer lasts until the next call.
func (e *entry) tally(t *Table) *Tally {
	for i := len(e.tallies) - 1; i >= 0; i-- {
		if e.tallies[i].Shape == t.id && e.tallies[i].Kept == "" {
			return &e.tallies[i]
		}
	}
	return e.add(t, Tally{})
}

func (e *entry) add(t *Table, tally Tally) *Tally {
	tally.Shape = t.id
	e.tallies, e.tables = append(e.tallies, tally), append(e.tables, t)
	return &e.tallies[len(e.tallies)-1]
}

// step is a change that awaits its old row, or with no table the end of a transaction.
type step struct {
	entry *entry
	table *Table
	op    change.Op
	half  bool // of an update whose other row the target never has; to take back an insert would delete it
	old   rowState
	new   change.Tuple
}

// rowState is a row as the batch has left it so far.
type rowState struct {
	row    change.Tuple // nil if only the target has it, and otherwise perhaps with Unchanged values
	origin change.Tuple // holds the key under which the target has the rest; nil if row is whole
}

// batched is the rows of one table that the batch has written, by key.
type batched struct {
	shape int64
	rows  map[string]rowState

	deferred bool // the target has yet to get them, so they outlast the batch
}

func newRecorder(conn *pgx.Conn, lane Lane) *Recorder {
	return &Recorder{
		conn: conn, lane: lane, mentioned: map[int64]bool{}, batched: map[change.OID]*batched{}, window: firstWindow,
		page: page{has: make([]uint64, largeTerm/64+1)},
	}
}

// Start begins a source transaction.
func (r *Recorder) Start(txn change.Txn) { r.txn, r.entry = txn, nil }

// End ends it.
func (r *Recorder) End() {
	if r.entry != nil {
		r.queue(step{entry: r.entry})
	}
	r.txn, r.entry = change.Txn{}, nil
}

func (r *Recorder) current() *entry {
	if r.entry == nil {
		r.entry = &entry{txn: r.txn}
	}
	return r.entry
}

// Miss counts a change that the lane does not apply.
func (r *Recorder) Miss(t *Table) { r.current().tally(t).Missed++ }

// Admits reports whether t's changes can join the batch. They cannot if it is full, or has that table in another shape.
func (r *Recorder) Admits(t *Table) bool {
	earlier := r.batched[t.oid]
	return len(r.steps) < maxSteps && (earlier == nil || earlier.shape == t.id)
}

// Add takes an insert, an update or a delete. It does no I/O.
func (r *Recorder) Add(t *Table, c change.Change) {
	if r.batched[t.oid] == nil {
		r.batched[t.oid] = &batched{shape: t.id, rows: map[string]rowState{}}
	}
	s := step{entry: r.current(), table: t, op: c.Op, half: c.Crosses, new: c.New}
	switch {
	case t.whole:
		s.old.row = c.Old
	case t.key != nil:
		s.old = r.follow(t, c)
	}
	r.queue(s)
}

// Defer is Add for a change that goes into no batch. The table's rows on the target must stay as they are until EndDeferring.
func (r *Recorder) Defer(t *Table, c change.Change) {
	r.Add(t, c)
	r.batched[t.oid].deferred = true
}

// EndDeferring follows a Seal.
func (r *Recorder) EndDeferring() { clear(r.batched) }

func (r *Recorder) queue(s step) {
	if len(r.steps) == cap(r.steps) {
		r.steps = slices.Grow(r.steps, len(r.steps)) // append alone grows a long slice by a quarter
	}
	r.steps = append(r.steps, s)
}

// follow returns the row that a change finds, and notes the one that it leaves.
func (r *Recorder) follow(t *Table, c change.Change) (old rowState) {
	rows := r.batched[t.oid].rows
	r.before = r.before[:0]
	if c.Op != change.Insert {
		identity := c.Old
		if len(identity) == 0 {
			identity = c.New
		}
		r.before = identity.Values(r.before)
		r.key = AppendKey(r.key[:0], r.before, t.key)
		var known bool
		if old, known = rows[string(r.key)]; !known {
			old = rowState{origin: identity}
		} else if len(c.Old) > 0 {
			delete(rows, string(r.key))
		}
	}
	if c.Op == change.Delete {
		return old
	}
	left := rowState{row: c.New}
	if r.after = c.New.Values(r.after); !fill(r.after, nil) {
		r.spare = old.row.Values(r.spare)
		fill(r.after, r.spare)
		for _, at := range t.key {
			if r.after[at].Kind == change.Unchanged && len(r.before) > 0 {
				r.after[at] = r.before[at]
			}
		}
		if left.row = change.NewTuple(r.after...); !fill(r.after, nil) {
			left.origin = old.origin
		}
	}
	r.key = AppendKey(r.key[:0], r.after, t.key)
	rows[string(r.key)] = left
	return old
}

// AppendKey appends some of a row's values, such that only equal text gives equal bytes.
func AppendKey(key []byte, row []change.Value, columns []int) []byte {
	for _, at := range columns {
		key = append(append(append(key, byte(row[at].Kind)), row[at].Data...), 0)
	}
	return key
}

// Pending reports that Seal has work to do.
func (r *Recorder) Pending() bool { return len(r.steps) > 0 || !r.page.empty() || len(r.ready) > 0 }

// Seal reads the old rows from the target, and makes pages of all that it has heard. It returns the
// statements that store them, and goes on doing so until Stored is called.
func (r *Recorder) Seal(ctx context.Context) ([]Statement, error) {
	for steps := r.steps; len(steps) > 0; {
		found, err := r.readOld(ctx, steps)
		if err != nil {
			return nil, err
		}
		for i, old := range found {
			r.record(steps[i], old)
		}
		if err := r.spill(ctx); err != nil {
			return nil, err
		}
		steps = steps[len(found):]
	}
	r.closePage()
	clear(r.steps)
	r.steps = r.steps[:0]
	maps.DeleteFunc(r.batched, func(_ change.OID, b *batched) bool { return !b.deferred })
	return slices.Clip(r.ready), nil
}

// Stored says that Seal's statements have run.
func (r *Recorder) Stored() { r.ready, r.bytes = nil, 0 }

// record adds a step to the page. stored is the row that the target has under its origin.
func (r *Recorder) record(s step, stored change.Tuple) {
	t := s.table
	if t == nil {
		r.summarize(s.entry)
		return
	}
	r.mention(t) // before DDL can give its name to another
	if s.entry.tallies == nil {
		s.entry.tallies, s.entry.tables, r.ended = r.ended.tallies[:0], r.ended.tables[:0], entry{}
	}
	tally, before := s.entry.tally(t), s.old.row
	switch {
	case s.old.origin == nil:
	case stored == nil || before == nil:
		before = stored
	default:
		r.before, r.spare = before.Values(r.before), stored.Values(r.spare)
		fill(r.before, r.spare)
		before = change.NewTuple(r.before...)
	}
	r.before, r.after = before.Values(r.before), s.new.Values(r.after)
	if s.half || s.op != change.Insert && len(before) == 0 || !fill(r.before, nil) || !fill(r.after, r.before) {
		tally.Missed++
		return
	}
	switch s.op {
	case change.Insert:
		tally.Inserted++
	case change.Update:
		tally.Updated++
	default:
		tally.Deleted++
	}
	for _, row := range [...][]change.Value{r.before, r.after} {
		if t.key != nil && len(row) > 0 {
			r.page.addTerm(keyTerm(t.rootTerm, row, t.key))
		}
	}
	if r.page.addChange(s.entry.txn, s.op, t.id, before, s.new); r.page.full() {
		r.closePage()
	}
}

func (r *Recorder) mention(t *Table) {
	if !r.mentioned[t.id] {
		r.mentioned[t.id] = true
		r.ready = append(r.ready, t.mention(r.part))
	}
}

func (r *Recorder) summarize(e *entry) {
	for _, t := range e.tables {
		r.mention(t)
		r.page.addTerm(t.nameTerm)
		r.page.addTerm(t.rootTerm)
	}
	r.page.addSummary(e.txn, e.tallies)
	r.ended = *e
}

func (r *Recorder) closePage() {
	p := &r.page
	if p.empty() {
		return
	}
	terms := []byte{'{'}
	for _, word := range p.terms {
		p.has[word/64] = 0
		terms = append(strconv.AppendInt(terms, int64(word), 10), ',')
	}
	terms[len(terms)-1] = '}'
	summary, changes := "", hex.EncodeToString(pack(p.changes))
	if len(p.summary) > 0 {
		summary = hex.EncodeToString(pack(p.summary))
	}
	r.pages++
	r.bytes += len(changes)
	r.ready = append(r.ready, Statement{
		"INSERT INTO " + partTable(r.part).SQL() + " VALUES ($1, $2, $3, $4, $5, $6, decode(nullif($7, ''), 'hex'), decode($8, 'hex'))",
		[]string{strconv.FormatInt(r.pages, 10), p.first.LSN.String(), p.last.LSN.String(),
			timeText(p.firstTime), timeText(p.lastTime), string(terms), summary, changes},
	})
	*p = page{changes: p.changes[:0], summary: p.summary[:0], terms: p.terms[:0], has: p.has}
	if cap(p.changes) > 4*pageBytes {
		p.changes = nil
	}
}

func timeText(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }

// spill bounds the memory of a batch whose old rows are far larger than its changes, as a deletion's are.
func (r *Recorder) spill(ctx context.Context) error {
	if r.bytes < spillBytes {
		return nil
	}
	if err := r.Begin(ctx); err != nil {
		return err
	}
	return r.Store(ctx)
}

// execute runs statements in one round trip.
func (r *Recorder) execute(ctx context.Context, statements ...Statement) error {
	var batch pgconn.Batch
	for _, s := range statements {
		arguments := make([][]byte, len(s.Args))
		for i, argument := range s.Args {
			arguments[i] = []byte(argument)
		}
		batch.ExecParams(s.SQL, arguments, nil, nil, nil)
	}
	if err := r.conn.PgConn().ExecBatch(ctx, &batch).Close(); err != nil {
		return fmt.Errorf("write the history: %w", err)
	}
	return nil
}

// Store runs the statements that Seal has returned, in the open transaction.
func (r *Recorder) Store(ctx context.Context) error {
	if len(r.ready) == 0 {
		return nil
	}
	defer r.Stored()
	return r.execute(ctx, r.ready...)
}
