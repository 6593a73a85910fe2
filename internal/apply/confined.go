package apply

import (
	"fmt"
	"slices"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// A confined table takes the same statements as any other, but they can have no
// parameters. So each is two: the first turns the parameters into literals and
// submits the text, and the second runs it. See pg.Confinement.

// splice brackets an expression within a statement's text. No name can hold it.
const splice = "\x00"

// literalOf stands for parameter n as a literal of a type.
func literalOf(n int, column *pg.Column, typeName string) string {
	received := typeName
	if column.CheckedInput {
		received = "text"
	}
	return fmt.Sprintf("%sformat('%%L', $%d::%s)%[1]s::%[4]s", splice, n, received, typeName)
}

func (b builder) submit(sql string) string {
	pieces := strings.Split(sql, splice)
	for i := 0; i < len(pieces); i += 2 {
		pieces[i] = pg.Literal(pieces[i])
	}
	result := pg.FirstValue
	if b.op == change.Insert {
		result = pg.RowCount
	}
	return pg.SubmitSQL("array_to_string(ARRAY["+strings.Join(pieces, ", ")+"], '')", result)
}

func (p *pipeline) via(t *Table) pg.Confinement {
	if p.preparable && t.confinement.Needed() {
		return t.confinement.Preparable(p.wire.conn)
	}
	return t.confinement
}

// runSubmitted runs the statement that was just submitted for t, as a second step like s.
func (p *pipeline) runSubmitted(t *Table, s step) {
	via := p.via(t)
	if !slices.Contains(p.entered, via) {
		p.entered = append(p.entered, via)
	}
	s.run = p.run
	p.steps = append(p.steps, s)
	p.wire.parse("", via.RunSQL())
	p.wire.execute("", nil)
}

func (p *pipeline) leaveConfinements() {
	for _, via := range p.entered {
		if sql := via.LeaveSQL(); sql != "" {
			p.sendOnce(sql, step{})
		}
	}
}

// truncate empties each confined table on its own, and the others together.
func (p *pipeline) truncate(tables []*Table) {
	name := func(t *Table) pg.Name { return p.via(t).Table() }
	var plain []*Table
	for _, t := range tables {
		if !t.confinement.Needed() {
			plain = append(plain, t)
			continue
		}
		s := step{tables: []*Table{t}}
		p.sendOnce(pg.SubmitSQL(pg.Literal(truncateSQL(s.tables, name)), pg.RowCount), s)
		p.runSubmitted(t, s)
	}
	if plain != nil {
		p.sendOnce(truncateSQL(plain, name), step{tables: plain})
	}
}
