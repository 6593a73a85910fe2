package rows

// Query is the rows of one table or subquery that are in a view.
type Query struct {
	From string // as a FROM clause names it
	View View
}

// And is those of the rows that are in some more views too.
func (q Query) And(views ...View) Query { return Query{q.From, And(q.View, And(views...))} }

// SQL is what follows FROM. It ends in a WHERE clause, to which AND can add.
func (q Query) SQL() string { return q.From + " WHERE (" + q.View.Where() + ")" }
