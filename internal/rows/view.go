// Package rows says which of a table's rows a job means. It does no I/O.
//
// Invariant: a View's SQL and its Sieve agree on every row. So a copy, a
// comparison and a stream of changes all mean the same rows. A Rule is a view of a source's rows and columns.
package rows

import (
	"slices"
	"strings"

	"waybill/internal/change"
)

// View is some of a table's rows.
type View interface {
	// Where is SQL over bare column names that holds for just those rows.
	Where() string

	// Sieve sorts the changes to one relation. It is nil if they do not carry enough for that.
	Sieve(*change.Relation) Sieve
}

// Sieve says where a change's rows lie. It is not for concurrent use.
type Sieve func(change.Change) Side

// Side is where a change's rows lie, before and after it.
type Side int

// The sides. The zero Side is Unknown, so one that was never set drops nothing and applies nothing.
const (
	Unknown Side = iota // the row enters or leaves the view, or cannot be read
	Inside
	Outside
)

// All is every row.
var All View = And()

// Condition is the rows for which some SQL holds. Only a server can say which those are.
type Condition string

// Where implements View.
func (c Condition) Where() string { return string(c) }

// Sieve implements View.
func (Condition) Sieve(*change.Relation) Sieve { return nil }

// And is the rows that are in all of the views.
func And(views ...View) View { return and(views) }

type and []View

func (views and) Where() string {
	var conditions []string
	for _, view := range views {
		if where := view.Where(); where != "true" {
			conditions = append(conditions, where)
		}
	}
	switch len(conditions) {
	case 0:
		return "true"
	case 1:
		return conditions[0]
	}
	return "(" + strings.Join(conditions, ") AND (") + ")"
}

func (views and) Sieve(rel *change.Relation) Sieve {
	sieves := make([]Sieve, len(views))
	for i, view := range views {
		sieves[i] = view.Sieve(rel)
	}
	if slices.ContainsFunc(sieves, func(s Sieve) bool { return s == nil }) {
		return nil
	}
	return func(c change.Change) Side {
		side := Inside
		for _, sieve := range sieves {
			switch sieve(c) {
			case Outside:
				return Outside
			case Unknown:
				side = Unknown
			}
		}
		return side
	}
}

// Filter is a view's Where, or "" if that holds for every row.
func Filter(view View) string {
	if where := view.Where(); where != "true" {
		return where
	}
	return ""
}
