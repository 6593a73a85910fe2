package schema

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// stage is the part of a pass in which a setting is applied.
type stage int

const (
	withObject   stage = iota
	beforeDrops        // only to undo a tie, which would block a drop or take its object along
	afterObjects       // ties, once both ends are complete
)

// consent says when a setting's change must wait for every source shard.
type consent int

const (
	toReplace  consent = iota // a first value applies at once
	toRestrict                // removing the value applies at once
	toChange                  // and rows cannot pass it meanwhile
	never
)

// setting is an attribute that can be changed on an existing object. The other
// attributes are facts, which go into creating it or into decisions about it.
type setting struct {
	name      string
	companion string // a fact that changes with it
	stage     stage
	consent   consent
	stamped   bool
	inline    bool // creating the object sets it
	undone    bool // its old value is removed before the drops
	tie       bool // its value is keys, which mean nothing in another database
	spreads   bool // PostgreSQL changes it in the tables below too
	set       func(r *run, have, goal *object) error
}

// settings is in the order of application. It is filled in init, as its functions refer to it.
var settings []setting

func init() {
	settings = []setting{
		{name: "owner", set: (*run).setOwner},
		{name: "type", companion: "collation", consent: toChange, stamped: true, inline: true, spreads: true, set: evaluating((*run).setType)},
		{name: "generated", consent: toChange, stamped: true, inline: true, undone: true, spreads: true, set: evaluating((*run).setGenerated)},
		{name: "parameters", inline: true, set: (*run).setParameters},
		{name: "generation", inline: true, set: (*run).setGeneration},
		{name: "release", inline: true, set: (*run).setRelease},
		{name: "constraint", consent: toRestrict, inline: true, set: (*run).setConstraint},
		{name: "unlogged", consent: never, set: toggle("unlogged", "SET UNLOGGED", "SET LOGGED")},
		{name: "access_method", set: (*run).setAccessMethod},
		{name: "body", stamped: true, inline: true, set: (*run).setBody},
		{name: "default", stamped: true, undone: true, set: (*run).setDefault},
		{name: "not_null", consent: toRestrict, set: evaluating((*run).setNotNull)},
		{name: "storage", set: (*run).setStorage},
		{name: "compression", set: columnSetting("SET COMPRESSION ", "compression", "DEFAULT")},
		{name: "statistics", set: columnSetting("SET STATISTICS ", "statistics", "-1")},
		{name: "options", set: (*run).setOptions},
		{name: "valid", consent: toRestrict, inline: true, set: evaluating((*run).setValid)},
		{name: "enabled", consent: never, set: (*run).setEnabled},
		{name: "replica_identity", consent: never, set: (*run).setReplicaIdentity},
		{name: "identifies", consent: never, set: indexRole("identifies", "REPLICA IDENTITY USING INDEX ", "")},
		{name: "clustered", consent: never, undone: true, set: indexRole("clustered", "CLUSTER ON ", "SET WITHOUT CLUSTER")},
		{name: "row_security", set: toggle("row_security", "ENABLE ROW LEVEL SECURITY", "DISABLE ROW LEVEL SECURITY")},
		{name: "force_row_security", stage: afterObjects, consent: never, set: toggle("force_row_security", "FORCE ROW LEVEL SECURITY", "NO FORCE ROW LEVEL SECURITY")},
		{name: "comment", set: (*run).setComment},
		{name: "constraint_comment", set: (*run).setConstraintComment},
		{name: "revoked", set: (*run).setRevoked},
		{name: "details", set: (*run).checkDetails},
		{name: "owned_by", stage: afterObjects, consent: never, undone: true, tie: true, set: (*run).setOwnedBy},
		{name: "of_type", stage: afterObjects, consent: never, undone: true, tie: true, set: (*run).setOfType},
		{name: "inherits", stage: afterObjects, consent: never, undone: true, tie: true, set: (*run).setInherits},
		{name: "bound", companion: "partition_of", stage: afterObjects, consent: never, stamped: true, undone: true, tie: true, set: evaluating((*run).setBound)},
		{name: "attached_to", stage: afterObjects, consent: never, tie: true, set: (*run).setAttachedTo},
		{name: "contents", stage: afterObjects, consent: never, set: (*run).setContents},
	}
}

// settingsOf lists the settings that could differ between two descriptions: the fixed ones, and one for each grantee.
func settingsOf(a, b *object) []setting {
	var grantees []string
	for _, attr := range slices.Concat(a.attrs, b.attrs) {
		if strings.HasPrefix(attr.name, grantPrefix) {
			grantees = append(grantees, attr.name)
		}
	}
	all := slices.Clip(settings)
	for _, name := range slices.Compact(slices.Sorted(slices.Values(grantees))) {
		all = append(all, setting{name: name, set: func(r *run, have, goal *object) error { return r.setGrant(name, have, goal) }})
	}
	return all
}

func (s setting) same(a, b *object) bool {
	if s.stamped {
		return a.stamp(s.name) == b.stamp(s.name)
	}
	return a.get(s.name) == b.get(s.name)
}

// alike is same for descriptions from two databases.
func (s setting) alike(a, b *object) bool {
	switch {
	case s.tie:
		return len(a.refs(s.name)) > 0 == (len(b.refs(s.name)) > 0)
	case s.stamped:
		return a.text(s.name) == b.text(s.name) && a.get(s.companion) == b.get(s.companion)
	}
	return a.get(s.name) == b.get(s.name)
}

// copied returns o with the setting as from has it.
func (s setting) copied(o, from *object) *object {
	return o.with(s.name, from.get(s.name)).with(s.companion, from.get(s.companion))
}

// matches reports whether no SQL is needed to make have into goal.
func matches(have, goal *object) bool {
	return have == goal || have.name == goal.name && have.parent == goal.parent &&
		!slices.ContainsFunc(settingsOf(have, goal), func(s setting) bool { return !s.same(have, goal) })
}

// bare is goal as the statement that creates it leaves it.
func bare(goal *object) *object {
	o := goal
	for _, s := range settingsOf(goal, goal) {
		if !s.inline {
			o = s.copied(o, nil)
		}
	}
	return o
}

// adopted is goal with the settings that the target's actual object has. Those
// that creation sets are trusted if it is fresh, since versions print SQL differently.
func adopted(goal, actual *object, fresh bool) *object {
	o := goal
	for _, s := range settingsOf(goal, actual) {
		trusted := s.inline && (fresh || s.name != "type" && s.name != "body")
		switch {
		case trusted || s.alike(goal, actual) || s.name == "not_null" && goal.has(s.name) && actual.has(s.name) && goal.text(s.name) == "":
		case s.tie || s.name == "contents":
			o = s.copied(o, nil)
		case s.stamped && actual.has(s.name):
			o = o.with(s.name, "? "+actual.text(s.name))
		default:
			o = s.copied(o, actual)
		}
	}
	return o
}

// configure applies the settings of one object that differ and belong to the stage.
func (r *run) configure(k key, now stage) {
	have, goal := r.applied.get(k), r.goal(k)
	if have == nil || goal == nil {
		return
	}
	for _, s := range settingsOf(have, goal) {
		if have = r.applied.get(k); have == nil {
			return // a sweep took it
		}
		if s.same(have, goal) || s.name == "contents" && !r.settling {
			continue
		}
		switch {
		case now == s.stage:
			r.change(s, have, goal)
		case now != beforeDrops || !s.undone || !have.has(s.name):
		case s.name == "inherits":
			r.change(s, have, goal.with(s.name, commonPrefix(have.refs(s.name), goal.refs(s.name))))
		case s.tie || !goal.has(s.name):
			r.change(s, have, s.copied(goal, nil))
		}
	}
}

func commonPrefix(a, b []key) string {
	n := 0
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return joinKeys(a[:n])
}

func (r *run) change(s setting, have, goal *object) {
	if s.same(have, goal) {
		return
	}
	var twins []twin
	var err error
	if s.consent == toChange || s.consent == toRestrict && goal.has(s.name) || s.consent == toReplace && have.has(s.name) {
		twins = r.twins(have)
		err = await(twins, func(t twin) bool {
			if t.have != nil {
				return t.want == nil || s.alike(t.want, goal)
			}
			// A shard that has yet to add the column sends rows without it, and then rows of its first type.
			return s.consent == toReplace || s.consent == toRestrict && counterpart(r.applied, r.applied.get(have.parent), t.applied) == nil
		})
	}
	if err == nil {
		err = s.set(r, have, goal)
	}
	// Rows would be lost with a parent that a table failed to leave, and fire a trigger that failed to be disabled.
	structural := s.consent == toChange && r.applied.carriesRows(have) && !errors.Is(err, errNotYet) ||
		s.name == "bound" && !goal.has(s.name) || s.name == "enabled" && goal.get(s.name) == "D" && !have.is(kindEventTrigger)
	action := "set the " + strings.ReplaceAll(s.name, "_", " ") + " of"
	if role, isGrant := strings.CutPrefix(s.name, grantPrefix); isGrant {
		action = "set the privileges of " + pg.Ident(role) + " on"
	}
	if !r.report(have.key, action, structural, err) {
		return
	}
	r.recordSetting(s, have.key, goal)
	for _, t := range twins {
		if t.want != nil {
			t.recordSetting(s, t.have.key, t.want)
			t.setProblem(t.have.key, problem{})
		}
	}
}

func (s *state) recordSetting(which setting, k key, goal *object) {
	have := s.applied.get(k)
	if have == nil {
		return
	}
	s.record(which.copied(have, goal))
	if !which.spreads {
		return
	}
	for _, c := range s.applied.copies(have) {
		s.record(which.copied(c, cmp.Or(s.wanted.get(c.key), goal)))
	}
}
