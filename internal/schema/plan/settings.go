package plan

import (
	"cmp"
	"errors"
	"slices"
	"strings"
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
	name      attribute
	companion attribute // a fact that changes with it
	stage     stage
	consent   consent
	stamped   bool
	inline    bool // creating the object sets it
	undone    bool // its old value is removed before the drops
	tie       bool // its value is keys, which mean nothing in another database
	spreads   bool // PostgreSQL changes it in the tables below too
	evaluates bool // its SQL checks or computes rows
	set       setter
	after     func(p *Planner, have, goal *object) // records what else its SQL has changed
}

// settings is in the order of application. It is filled in init, as its functions refer to it.
var settings []setting

func init() {
	settings = []setting{
		{name: attrOwner, set: setOwner, after: afterOwner},
		{name: attrType, companion: attrCollation, consent: toChange, stamped: true, inline: true, spreads: true,
			evaluates: true, set: setType, after: afterType},
		{name: attrGenerated, consent: toChange, stamped: true, inline: true, undone: true, spreads: true,
			evaluates: true, set: setGenerated},
		{name: attrParameters, inline: true, set: setParameters},
		{name: attrGeneration, inline: true, set: setGeneration},
		{name: attrRelease, inline: true, set: setRelease},
		{name: attrConstraint, consent: toRestrict, inline: true, set: setConstraint},
		{name: attrUnlogged, consent: never, set: toggle(attrUnlogged, "SET UNLOGGED", "SET LOGGED")},
		{name: attrAccessMethod, set: setAccessMethod},
		{name: attrBody, stamped: true, inline: true, set: setBody, after: afterBody},
		{name: attrDefault, stamped: true, undone: true, set: setDefault},
		{name: attrNotNull, consent: toRestrict, evaluates: true, set: setNotNull, after: afterNotNull},
		{name: attrStorage, set: setStorage},
		{name: attrCompression, set: columnSetting("SET COMPRESSION ", attrCompression, "DEFAULT")},
		{name: attrStatistics, set: columnSetting("SET STATISTICS ", attrStatistics, "-1")},
		{name: attrOptions, set: setOptions},
		{name: attrValid, consent: toRestrict, inline: true, evaluates: true, set: setValid},
		{name: attrEnabled, consent: never, set: setEnabled},
		{name: attrReplicaIdentity, consent: never, set: setReplicaIdentity},
		{name: attrIdentifies, consent: never, set: indexRole(attrIdentifies, "REPLICA IDENTITY USING INDEX ", "")},
		{name: attrClustered, consent: never, undone: true, set: indexRole(attrClustered, "CLUSTER ON ", "SET WITHOUT CLUSTER")},
		{name: attrRowSecurity, set: toggle(attrRowSecurity, "ENABLE ROW LEVEL SECURITY", "DISABLE ROW LEVEL SECURITY")},
		{name: attrForceRowSecurity, stage: afterObjects, consent: never, set: toggle(attrForceRowSecurity, "FORCE ROW LEVEL SECURITY", "NO FORCE ROW LEVEL SECURITY")},
		{name: attrComment, set: setComment},
		{name: attrConstraintComment, set: setConstraintComment},
		{name: attrRevoked, set: setRevoked},
		{name: attrGrantors, stage: afterObjects, consent: never, undone: true, set: setGrantors, after: afterGrantors},
		{name: attrStatement, companion: attrValue, consent: never, inline: true, set: setStatement},
		{name: attrJoined, stage: afterObjects, consent: never, undone: true, set: setJoined},
		{name: attrOwnedBy, stage: afterObjects, consent: never, undone: true, tie: true, set: setOwnedBy},
		{name: attrOfType, stage: afterObjects, consent: never, undone: true, tie: true, set: setOfType},
		{name: attrInherits, stage: afterObjects, consent: never, undone: true, tie: true, set: setInherits},
		{name: attrBound, companion: attrPartitionOf, stage: afterObjects, consent: never, stamped: true, undone: true, tie: true,
			evaluates: true, set: setBound},
		{name: attrAttachedTo, stage: afterObjects, consent: never, tie: true, set: setAttachedTo},
		{name: attrContents, stage: afterObjects, consent: never, set: setContents},
	}
}

// settingsOf lists the settings that could differ between two descriptions: the fixed ones, and one for each
// grantee and each part.
func settingsOf(a, b *object) []setting {
	all := slices.Clip(settings)
	for _, name := range attributesOf(a, b) {
		if role, ok := name.grantee(); ok {
			all = append(all, grantSetting(role))
		} else if strings.HasPrefix(string(name), partPrefix) {
			all = append(all, partSetting(name))
		}
	}
	return all
}

// attributesOf lists, in order, the attributes that either description has. One may be nil.
func attributesOf(a, b *object) (names []attribute) {
	for _, attr := range slices.Concat(cmp.Or(a, b).attrs, cmp.Or(b, a).attrs) {
		names = append(names, attr.name)
	}
	slices.Sort(names)
	return slices.Compact(names)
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
		trusted := s.inline && (fresh || s.name != attrType && s.name != attrBody)
		switch {
		case trusted || s.alike(goal, actual) || s.name == attrNotNull && goal.has(s.name) && actual.has(s.name) && goal.text(s.name) == "":
		case s.tie || s.name == attrContents:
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
func (p *Planner) configure(k key, now stage) {
	have, goal := p.applied.get(k), p.state.goal(k)
	if have == nil || goal == nil {
		return
	}
	for _, s := range settingsOf(have, goal) {
		have = p.applied.get(k)
		if have == nil {
			return // a sweep took it
		}
		if s.same(have, goal) || s.name == attrContents && !p.Settling {
			continue
		}
		switch {
		case now == s.stage:
			p.change(s, have, goal)
		case now != beforeDrops || !s.undone || !have.has(s.name):
		case s.name == attrInherits:
			p.change(s, have, goal.with(s.name, commonPrefix(have.refs(s.name), goal.refs(s.name))))
		case s.tie || s.name == attrGrantors || !goal.has(s.name):
			p.change(s, have, s.copied(goal, nil))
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

func (p *Planner) change(s setting, have, goal *object) {
	if s.same(have, goal) {
		return
	}
	var twins []twin
	var err error
	if s.consent == toChange || s.consent == toRestrict && goal.has(s.name) || s.consent == toReplace && have.has(s.name) {
		twins = twinsOf(p, have)
		err = await(twins, func(t twin) bool {
			if t.have != nil {
				return t.want == nil || s.alike(t.want, goal)
			}
			// A shard that has yet to add the column sends rows without it, and then rows of its first type.
			return s.consent == toReplace || s.consent == toRestrict && counterpart(p.applied, p.applied.get(have.parent), t.applied) == nil
		})
	}
	if err == nil {
		err = p.set(s, have, goal)
	}
	// Rows would be lost with a parent that a table failed to leave, and fire a trigger that failed to be disabled.
	structural := s.consent == toChange && p.applied.carriesRows(have) && !errors.Is(err, errNotYet) ||
		s.name == attrBound && !goal.has(s.name) || s.name == attrEnabled && goal.get(s.name) == "D" && !have.is(kindEventTrigger)
	p.noteStep(have.key, failure{s.name.action(), s.name, err, structural})
	if err != nil {
		return
	}
	p.state.recordSetting(s, have.key, goal)
	for _, t := range twins {
		if t.want != nil {
			t.recordSetting(s, t.have.key, t.want)
			t.setProblem(t.have.key, problem{})
		}
	}
}

// set emits the step for one setting, and records its side effects.
func (p *Planner) set(s setting, have, goal *object) error {
	if ways, ignored := p.overlook(s, have, goal); ignored {
		return p.emit(s.name.action(), have.key, nil, ways...).Err
	}
	var evaluates *Evaluation
	if s.evaluates {
		evaluates = evaluation(p.applied, goal)
	}
	outcome := p.emit(s.name.action(), have.key, evaluates, s.set(p, have, goal)...)
	if s.name == attrType {
		outcome = p.retype(have, goal, outcome)
	}
	if outcome.Err != nil || !outcome.Sent {
		return outcome.Err
	}
	if outcome.Way.Stale {
		p.markStale(have.parent)
	}
	if outcome.Way.Cascade != nil {
		p.recordLosses(outcome.Losses)
	}
	if s.after != nil {
		s.after(p, have, goal)
	}
	return nil
}

func (s *State) recordSetting(which setting, k key, goal *object) {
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
