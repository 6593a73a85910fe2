package schema

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"waybill/internal/pg"
)

var errKept = errors.New("the source's present history lacks it, and it may hold the only copy of some rows; drop it by hand when they are not needed")

func (r *run) drop(k key) {
	have := r.applied.get(k)
	if have == nil {
		return
	}
	parent := r.applied.get(have.parent)
	if parent != nil && parent.kind != kindSchema && r.goal(parent.key) == nil && have.kind != kindForeignKey {
		return // it goes with its parent
	}
	twins := r.twins(have)
	err := r.tryDrop(have, twins)
	_, waits := errors.AsType[*awaitedError](err)
	if (waits || errors.Is(err, errKept)) && have.is(kindColumn) && have.has("not_null") {
		// The column stays for now, and this source's rows have no value for it.
		if r.setNotNull(have, have.with("not_null", "")) == nil {
			r.unset(k, "not_null")
		}
	}
	structural := r.applied.carriesRows(have) && !waits && !errors.Is(err, errKept) && !errors.Is(err, errNotYet)
	if r.report(k, "drop", structural, err) {
		r.recordDrop(have, twins)
	}
}

func (r *run) recordDrop(have *object, twins []twin) {
	r.forget(have.key)
	for _, t := range twins {
		if t.have != nil && t.want == nil {
			t.forget(t.have.key)
			t.setProblem(t.have.key, problem{})
		}
	}
}

func (r *run) tryDrop(have *object, twins []twin) error {
	if have.has("clone") || have.is(kindColumn) && r.applied.get(have.parent).is(kindView, kindMatview) {
		return nil // it is there exactly as long as what it comes from
	}
	if !have.restricts() {
		if err := r.awaitDrop(have, twins); err != nil {
			return err
		}
	}
	if !r.exists(have) {
		return nil
	}
	if have.has("kept") || have.is(kindLabel) {
		return errKept
	}
	if r.applied.inherited(have) && have.has("inherited") {
		return errNotYet
	}
	for _, heir := range r.applied.heirs(have.key) {
		if have.is(kindTable) && (r.goal(heir.key) != nil || heir.has("kept")) {
			return errNotYet // a partition would go with it
		}
	}
	if have.is(kindDefaultGrants) {
		return r.resetDefaultGrants(have)
	}
	return r.exec(r.applied.dropSQL(have))
}

func (s *objects) dropSQL(o *object) string {
	parent := s.get(o.parent)
	switch {
	case o.is(kindColumn) && parent.is(kindComposite):
		return s.alter(parent) + "DROP ATTRIBUTE " + pg.Ident(o.name) + s.typedTablesToo(parent)
	case o.is(kindColumn):
		return s.alterToDrop(parent) + "DROP COLUMN " + pg.Ident(o.name)
	case o.is(kindIdentity):
		return s.alter(s.get(parent.parent)) + "ALTER " + pg.Ident(parent.name) + " DROP IDENTITY"
	case o.is(kindCheck, kindForeignKey) || o.has("constraint"):
		return s.alterToDrop(parent) + "DROP CONSTRAINT " + pg.Ident(o.name)
	}
	return "DROP " + s.spec(o)
}

// typedTablesToo ends a statement on a composite type's attribute.
func (s *objects) typedTablesToo(composite *object) string {
	if len(s.below[composite.key]) > 0 {
		return " CASCADE"
	}
	return ""
}

// escalate tries a drop with CASCADE, when no order of plain steps gets past
// its dependents. It reports whether another pass is worth making.
func (r *run) escalate() bool {
	for _, k := range slices.SortedFunc(maps.Keys(r.failures), key.compare) {
		have := r.applied.get(k)
		if f := r.failures[k]; f.action != "drop" || pg.Code(f.err) != dependentsExist || have == nil || r.swept[k] {
			continue
		}
		r.swept[k] = true
		twins := r.twins(have)
		if r.sweep(r.applied.dropSQL(have)+" CASCADE", have) == nil {
			r.recordDrop(have, twins)
			return true
		}
	}
	return false
}

// sweep runs statements that drop with CASCADE, and forgets whatever went, so
// that it is made again. It undoes them if they took anything that cannot be:
// rows other than the victim's, or an object that only the target has.
func (r *run) sweep(sql string, victim *object) error {
	// Dropping runs no code, and may reach other roles' objects.
	defer func(outer pg.Confinement) { r.confinement = outer }(r.confinement)
	r.confinement = pg.Confinement{}
	before := r.survey()
	r.control("SAVEPOINT waybill_sweep")
	defer r.control("RELEASE waybill_sweep")
	if err := r.exec(sql); err != nil {
		return err
	}
	after, applied := r.survey(), r.applied.byAddress()
	var lost, lostDefaults []key
	for k, was := range before.byKey {
		mine, now := applied[before.address(was)], after.get(k)
		switch {
		case now != nil && mine != nil && was.has("default") && !now.has("default"):
			lostDefaults = append(lostDefaults, mine.key)
		case now != nil:
		case mine != nil && (mine.key == victim.key || r.expendable(mine)):
			lost = append(lost, mine.key)
		case after.get(was.parent) != nil || was.parent == key{} || before.get(was.parent).is(kindSchema):
			r.control("ROLLBACK TO waybill_sweep")
			return fmt.Errorf("%s depends on it", before.label(was))
		}
	}
	for _, k := range lost {
		r.forget(k)
	}
	for _, k := range lostDefaults {
		r.unset(k, "default")
	}
	r.steps++
	return r.fatal
}

// expendable reports whether the target may lose an object for a while, or for good.
func (r *run) expendable(have *object) bool {
	if !r.applied.carriesRows(have) {
		return true
	}
	return r.goal(have.key) == nil && !have.has("kept") && r.awaitDrop(have, r.twins(have)) == nil
}

// survey describes the target as it is in this transaction.
func (r *run) survey() *objects {
	if r.fatal == nil {
		all, err := describeAll(r.ctx, r.m.conn)
		if r.abort(err); err == nil {
			return all
		}
	}
	return newObjects()
}

// liftChecks drops the stale tables' checks that are not valid, until Settle:
// the rows to be fetched may break them. It reports whether it dropped any.
func (r *run) liftChecks() (lifted bool) {
	for oid := range r.stale {
		for _, check := range r.applied.parts(relationKey(oid), kindCheck) {
			if check.has("valid") || r.settling {
				continue
			}
			for _, ancestor := range r.applied.lineage(check.parent) {
				check = cmp.Or(r.applied.named(ancestor, check), check)
			}
			if r.exec(r.applied.alter(r.applied.get(check.parent))+"DROP CONSTRAINT "+pg.Ident(check.name)) != nil {
				continue // if the rows do break it, the reconciliation says so
			}
			for _, gone := range append(r.applied.copies(check), check) {
				r.forget(gone.key)
			}
			lifted = true
		}
	}
	return lifted
}
