package plan

import (
	"slices"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// View is a materialized view that is filled on the source. No statement can write its rows, so the target computes its own.
type View struct {
	Name pg.Name
	OID  change.OID
	Mark string // changes with each refresh

	Carried    bool // the target has it filled too, and is meant to
	Behind     bool // the target has yet to follow its last refresh
	Concurrent bool // it can be refreshed without keeping its readers waiting
}

func (s *Objects) filledViews() (views []*object) {
	for schema := range s.within[key{}] {
		for k := range s.within[schema] {
			if o := s.get(k); o.has(attrContents) {
				views = append(views, o)
			}
		}
	}
	return views
}

// outdate makes a view due for a refresh. It still counts as filled, since the source may want it emptied.
func (s *State) outdate(view key) {
	if o := s.applied.get(view); o.has(attrContents) {
		s.record(o.with(attrContents, "outdated"))
	}
}

// HasFilledViews reports whether Views would list any.
func (s *Objects) HasFilledViews() bool { return len(s.filledViews()) > 0 }

// Views lists those that a state wants. mirror is what follows the source, with its objects, or nil.
func Views(s, mirror *State, target *Objects) (views []View) {
	filled := map[pg.Name]bool{}
	for _, o := range target.filledViews() {
		filled[target.name(o)] = true
	}
	for _, o := range s.wanted.filledViews() {
		view := View{Name: s.wanted.name(o), OID: o.key.oid, Mark: o.get(attrContents)}
		view.Carried = filled[view.Name] && s.goal(o.key) != nil
		view.Behind = mirror != nil && mirror.applied.get(o.key).get(attrContents) != view.Mark
		view.Concurrent = slices.ContainsFunc(s.wanted.parts(o.key, kindIndex), isPlainUnique)
		views = append(views, view)
	}
	return views
}

// isPlainUnique reports a unique index with no expression and no condition.
func isPlainUnique(index *object) bool {
	definition := index.get(attrDefinition)
	return index.has(attrUnique) && strings.Count(definition, "(") == 1 && !strings.Contains(definition, " WHERE ")
}
