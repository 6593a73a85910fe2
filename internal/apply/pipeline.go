package apply

import (
	"cmp"
	"maps"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
)

const (
	// The numbers of rows from which one statement beats one for each row. A
	// keyless row may cost a scan of its table.
	setFrom        = 8
	keylessSetFrom = 3
	copyFrom       = 32

	// Small sets let the target start while the next is being encoded.
	setRows  = 8192
	setBytes = 1 << 20

	keylessSetBytes = 16 << 20
	maxParameters   = 1<<16 - 1
)

// listRows are the lengths of the VALUES lists that stand in for arrays where a
// column is an array itself. They are few, so that each is prepared once.
var listRows = [...]int{64, setFrom}

// planner is a set of planner settings. They last only for the transaction, and
// Write restores them, so the caller's own SQL is planned as usual.
type planner string

const (
	// With scans allowed, a plan made while a table was empty would outlive that.
	lookUpRows planner = `SELECT set_config('enable_seqscan', 'off', true), set_config('enable_nestloop', 'on', true),
		set_config('plan_cache_mode', 'force_generic_plan', true)`
	// Only a custom plan hashes the values of = ANY.
	hashRows planner = `SELECT set_config('enable_seqscan', 'off', true), set_config('enable_nestloop', 'off', true),
		set_config('plan_cache_mode', 'force_custom_plan', true)`
	planAsUsual planner = `SELECT set_config('enable_seqscan', NULL, true), set_config('enable_nestloop', NULL, true),
		set_config('plan_cache_mode', NULL, true)`
)

// step is one statement of a pipeline, kept to make sense of its reply.
type step struct {
	run    int            // the position of its run in the batch
	tables []*Table       // what a TRUNCATE empties
	table  *Table         // what any other statement of a batch writes
	edit   edit           // for a set, only the op
	rows   []change.Tuple // of a set
}

// pipeline turns a batch into statements.
type pipeline struct {
	wire  wire
	cache cache

	steps   []step
	run     int
	strict  bool
	planner planner

	preparable bool             // the transaction may end in PREPARE TRANSACTION
	entered    []pg.Confinement // that it has yet to leave

	old, new, parameters []change.Value
	arrays               []array
}

// send runs a statement that is worth preparing.
func (p *pipeline) send(sql string, arguments ...string) {
	p.parameters = p.parameters[:0]
	for _, argument := range arguments {
		p.parameters = append(p.parameters, change.Value{Kind: change.Text, Data: []byte(argument)})
	}
	p.execute(p.cache.get(shape{sql: sql}).name, step{})
}

func (p *pipeline) sendOnce(sql string, s step) {
	p.parameters = p.parameters[:0]
	p.wire.parse("", sql)
	p.execute("", s)
}

func (p *pipeline) execute(name string, s step) {
	s.run = p.run
	p.steps = append(p.steps, s)
	p.wire.execute(name, p.parameters)
	if s.table != nil && s.table.confinement.Needed() {
		p.runSubmitted(s.table, s)
	}
}

func (p *pipeline) plan(wanted planner) {
	if p.planner != wanted {
		p.planner = wanted
		p.send(string(wanted))
	}
}

func (p *pipeline) writeInOrder(t *Table, edits []edit) {
	for _, e := range edits {
		p.writeRow(t, e)
	}
}

func (p *pipeline) writeRow(t *Table, e edit) {
	p.old, p.new = e.old.Values(p.old), e.new.Values(p.new)
	s := shape{table: t, via: p.via(t), op: e.op, rows: 1}
	if e.op != change.Insert {
		p.plan(lookUpRows)
		s.strict, s.moved = p.strict, e.moved && t.identity == byKey
		if t.identity != byKey {
			s.filters = t.chooseFilters(maxFilters, func(at int) bool { return p.old[at].Kind == change.Null })
		}
	}
	if e.op == change.Update {
		s.unsent = t.unsent(p.new)
	}
	statement := p.cache.get(s)
	p.parameters = p.parameters[:0]
	for _, from := range statement.parameters {
		if from.old {
			p.parameters = append(p.parameters, p.old[from.column])
		} else {
			p.parameters = append(p.parameters, p.new[from.column])
		}
	}
	p.execute(statement.name, step{table: t, edit: e})
}

func (t *Table) unsent(values []change.Value) columnSet {
	return selectColumns(t.written, func(at int) bool { return values[at].Kind == change.Unchanged })
}

func (p *pipeline) writeFolded(r *run) {
	t := r.table
	for _, s := range r.segments {
		if deletes := s.rows(change.Delete); t.identity == byRow {
			p.deleteKeyless(t, s.kinds, deletes)
		} else {
			p.writeSet(shape{table: t, via: p.via(t), op: change.Delete, strict: p.strict}, s.kinds, deletes)
		}
		p.update(t, s)
		p.insert(t, s.kinds, s.rows(change.Insert))
		p.writeInOrder(t, s.after)
	}
}

// rows lists the entries of one kind, in key order.
func (s *segment) rows(op change.Op) []change.Tuple {
	type place struct {
		order [2]uint64
		entry int
	}
	var places []place
	for i := range s.entries {
		if s.entries[i].op == op {
			if places == nil {
				places = make([]place, 0, len(s.entries)-i)
			}
			places = append(places, place{s.entries[i].order, i})
		}
	}
	slices.SortFunc(places, func(a, b place) int {
		switch {
		case a.order[0] != b.order[0]:
			return cmp.Compare(a.order[0], b.order[0])
		case a.order[1] != b.order[1]:
			return cmp.Compare(a.order[1], b.order[1])
		}
		return a.entry - b.entry
	})
	rows := make([]change.Tuple, len(places))
	for i, place := range places {
		rows[i] = s.entries[place.entry].row
	}
	return rows
}

// update sends one set for each combination of unsent columns.
func (p *pipeline) update(t *Table, s *segment) {
	rows := s.rows(change.Update)
	if !s.partial {
		p.writeSet(shape{table: t, via: p.via(t), op: change.Update, strict: p.strict}, s.kinds, rows)
		return
	}
	sets := map[columnSet][]change.Tuple{}
	for _, row := range rows {
		p.new = row.Values(p.new)
		unsent := t.unsent(p.new)
		sets[unsent] = append(sets[unsent], row)
	}
	for _, unsent := range slices.Sorted(maps.Keys(sets)) {
		p.writeSet(shape{table: t, via: p.via(t), op: change.Update, strict: p.strict, unsent: unsent}, s.kinds, sets[unsent])
	}
}

func (p *pipeline) insert(t *Table, kinds []change.Kind, rows []change.Tuple) {
	if len(rows) >= copyFrom && !t.confinement.Needed() {
		if format := t.copyFormat(kinds); format != 0 {
			p.sendOnce(t.copySQL(format), step{table: t, edit: edit{op: change.Insert}, rows: rows})
			p.wire.copyRows(t, format, rows)
			return
		}
	}
	p.writeSet(shape{table: t, via: p.via(t), op: change.Insert}, kinds, rows)
}

// writeSet writes rows that one shape fits, in as few statements as it can.
func (p *pipeline) writeSet(s shape, kinds []change.Kind, rows []change.Tuple) {
	for len(rows) >= setFrom {
		if s.op != change.Insert {
			p.plan(lookUpRows)
		}
		parameters := s.takes()
		count := min(setRows, fitting(rows, setBytes))
		if !s.table.listable(parameters) {
			count = listRows[1]
			if len(rows) >= listRows[0] && listRows[0]*len(parameters) <= maxParameters {
				count = listRows[0]
			}
			s.rows = count
		}
		name := p.cache.get(s).name
		p.bindSet(s, parameters, kinds, rows[:count])
		p.execute(name, step{table: s.table, edit: edit{op: s.op}, rows: rows[:count]})
		rows = rows[count:]
	}
	p.writeEach(s.table, s.op, rows)
}

func (p *pipeline) writeEach(t *Table, op change.Op, rows []change.Tuple) {
	for _, row := range rows {
		e := edit{op: op}
		if op != change.Insert {
			e.old = row
		}
		if op != change.Delete {
			e.new = row
		}
		p.writeRow(t, e)
	}
}

// deleteKeyless makes its sets large, because each may scan the table.
func (p *pipeline) deleteKeyless(t *Table, kinds []change.Kind, rows []change.Tuple) {
	for len(rows) >= keylessSetFrom {
		s := shape{table: t, via: p.via(t), op: change.Delete, strict: p.strict}
		parameters := s.takes()
		count := max(keylessSetFrom, fitting(rows, keylessSetBytes))
		if !t.listable(parameters) {
			count = min(count, (maxParameters-maxFilters)/max(1, len(parameters)))
			s.rows = count
		}
		null := make([]bool, len(t.columns))
		for _, row := range rows[:count] {
			p.old = row.Values(p.old)
			for at := range null {
				null[at] = null[at] || p.old[at].Kind == change.Null
			}
		}
		s.filters = t.chooseFilters(min(maxFilters, max(1, filterValues/count)), func(at int) bool { return null[at] })

		p.plan(hashRows)
		sql, _ := s.statement()
		p.wire.parse("", sql)
		p.bindSet(s, parameters, kinds, rows[:count])
		p.execute("", step{table: t, edit: edit{op: change.Delete}, rows: rows[:count]})
		rows = rows[count:]
	}
	p.writeEach(t, change.Delete, rows)
}

// bindSet leaves the parameters of a set in p.parameters.
func (p *pipeline) bindSet(s shape, parameters []parameter, kinds []change.Kind, rows []change.Tuple) {
	p.arrays, p.parameters = p.arrays[:0], p.parameters[:0]
	addArray := func(column int) {
		p.arrays = slices.Grow(p.arrays, 1)[:len(p.arrays)+1]
		p.arrays[len(p.arrays)-1].start(s.table, column, kinds[column], len(rows))
	}
	if s.rows == asArrays {
		for _, from := range parameters {
			addArray(from.column)
		}
	}
	for _, at := range s.table.match {
		if s.filters.has(at) {
			addArray(at)
		}
	}
	for _, row := range rows {
		p.new = row.Values(p.new)
		for i := range p.arrays {
			p.arrays[i].add(p.new[p.arrays[i].column])
		}
		if s.rows != asArrays {
			for _, from := range parameters {
				p.parameters = append(p.parameters, p.new[from.column])
			}
		}
	}
	for i := range p.arrays {
		p.parameters = append(p.parameters, p.arrays[i].finish())
	}
}

// release lets go of the batch, and of buffers that an unusual one left large.
func (p *pipeline) release() {
	clear(p.steps)
	p.steps = p.steps[:0]
	for _, values := range [...][]change.Value{p.old, p.new, p.parameters} {
		clear(values[:cap(values)])
	}
	size := 0
	for _, a := range p.arrays[:cap(p.arrays)] {
		size += cap(a.data)
	}
	if size > keptBytes || cap(p.steps) > setRows || cap(p.parameters) > setRows {
		p.arrays, p.steps, p.parameters = nil, nil, nil
	}
}

// listable reports whether the parameters can travel as arrays.
func (t *Table) listable(parameters []parameter) bool {
	return len(parameters) > 0 && !slices.ContainsFunc(parameters, func(p parameter) bool { return !t.columns[p.column].Listable })
}

// fitting counts the leading rows that reach a size.
func fitting(rows []change.Tuple, size int) int {
	for i, row := range rows {
		if size -= len(row); size <= 0 {
			return i + 1
		}
	}
	return len(rows)
}
