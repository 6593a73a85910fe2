package plan

import (
	"errors"

	"waybill/internal/pg"
)

// entry is what a user would write to have a whole object ignored. A column or a label goes by what it is part of.
func (s *Objects) entry(o *object) pg.Ignore {
	parent, class := s.get(o.parent), kinds[o.kind].class
	switch {
	case o.is(kindStatement):
		return pg.Ignore{Kind: pg.Kind(o.get(attrClass)), Pattern: o.get(attrSubject)}
	case o.is(kindColumn, kindLabel) && parent != nil:
		return s.entry(parent)
	case o.is(kindExtension):
		return pg.Ignore{Kind: class, Pattern: o.name}
	case o.has(attrConstraint):
		class = pg.KindConstraint // so that index:* leaves a table its keys
	case kinds[o.kind].inSchema:
		return pg.Ignore{Kind: class, Pattern: s.name(o).String()}
	}
	if parent == nil {
		return pg.Ignore{Kind: class, Pattern: o.name}
	}
	return pg.Ignore{Kind: class, Pattern: pg.Qualified(s.entry(parent).Pattern, o.name)}
}

// aspectEntry is the entry that would ignore one attribute of an object. It leaves a table its rows.
func (s *Objects) aspectEntry(o *object, name attribute) pg.Ignore {
	entry := s.entry(o)
	_, isGrant := name.grantee()
	switch {
	case o.is(kindStatement), name == "":
	case name == attrOwner:
		entry.Kind = pg.KindOwner
	case isGrant, name == attrRevoked:
		entry.Kind = pg.KindGrant
	case name == attrGrantors:
		entry.Kind = pg.KindGrantor
	case name == attrComment, name == attrConstraintComment:
		entry.Kind = pg.KindComment
	case entry.Kind == pg.KindTable, entry.Kind == pg.KindSequence:
		entry.Kind = pg.KindOption
	}
	return entry
}

// ignores reports whether the user wants an object neither carried nor compared.
func (s Selection) ignores(set *Objects, o *object) bool {
	if len(s.Ignore) == 0 || o.is(kindColumn, kindLabel, kindIdentity) {
		return false
	}
	return s.Ignore.Covers(set.entry(o)) || o.has(attrRole) && s.Ignore.Has(pg.KindRole, o.get(attrRole)) ||
		o.has(attrQualifier) && s.Ignore.Has(pg.KindSchema, o.get(attrQualifier))
}

// ignoresAspect reports the same of one attribute, as o has it.
func (s Selection) ignoresAspect(set *Objects, o *object, name attribute) bool {
	if len(s.Ignore) == 0 {
		return false
	}
	role, namesRole := name.grantee()
	if name == attrOwner {
		role, namesRole = o.get(attrOwner), true
	}
	if name == attrGrantors && s.ignoresAspect(set, o, attrRevoked) {
		return true // with the grants themselves
	}
	return s.Ignore.Covers(set.aspectEntry(o, name)) || namesRole && s.ignoresRole(role)
}

func (s Selection) ignoresRole(role string) bool {
	return role != "public" && s.Ignore.Has(pg.KindRole, role)
}

// overlook gives the ways to leave an ignored setting as it is, and reports false for any other.
func (p *Planner) overlook(s setting, have, goal *object) (ways []Way, ignored bool) {
	rowsNeedIt := s.tie || s.consent == toChange || s.name == attrEnabled
	if rowsNeedIt || !p.state.Selection.ignoresAspect(p.wanted, goal, s.name) {
		return nil, false
	}
	if s.name != attrOwner {
		return nil, true
	}
	// What stayed a superuser's would lend that role's rights to code that someone else wrote.
	isOurs := "SELECT true WHERE current_setting('is_superuser')::boolean AND current_user = " + pg.Literal(have.get(attrOwner))
	return []Way{{If: isOurs, SQL: p.applied.alter(have) + "OWNER TO " + StandIn}}, true
}

// entryFor is the entry that would do away with a failure.
func (p *Planner) entryFor(goal *object, f failure) pg.Ignore {
	if role, missing := errors.AsType[missingRoleError](f.err); missing {
		return pg.Ignore{Kind: pg.KindRole, Pattern: string(role)}
	}
	return p.wanted.aspectEntry(goal, f.aspect)
}
