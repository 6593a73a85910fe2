package plan

import (
	"slices"

	"waybill/internal/pg"
)

// isPristinePublic reports schema public as a new database has it, or merely given to the owner that is wanted.
// Before 15, everyone may create in it.
func isPristinePublic(o, wanted *object) bool {
	usual := []attr{{grantTo("public"), "USAGE"}, {attrOwner, "pg_database_owner"}}
	if wanted != nil && o.get(attrOwner) == wanted.get(attrOwner) {
		o = o.with(attrOwner, "pg_database_owner")
	}
	if o.get(grantTo("public")) == "CREATE,USAGE" {
		o = o.with(grantTo("public"), "USAGE")
	}
	return o.is(kindSchema) && o.name == "public" && slices.Equal(o.with(attrComment, "").attrs, usual)
}

// asItIs records an existing object so that nothing is done to it but holding
// it back. Schema public is always there, and counts only if someone has changed it.
func asItIs(s *State, wanted, actual *object, rowsToCome bool) *object {
	o := s.withoutStrangers(wanted)
	if s.Phase == Empty && isPristinePublic(actual, wanted) {
		return adopted(o, actual, false)
	}
	o = o.with(attrEnabled, actual.get(attrEnabled)).with(attrForceRowSecurity, actual.get(attrForceRowSecurity))
	if rowsToCome {
		o = o.with(attrContents, "")
	}
	return o
}

// Job is the statements for one table, whose locks would only make them wait for one another.
type Job struct {
	Table      string // quoted
	Statements []string
}

// FinishingJobs plans the building of indexes and statistics after the first copy's rows. The roots come last.
func FinishingJobs(s *State) (leaves, roots []Job) {
	complete := *s
	complete.early = false
	s = &complete
	for _, schema := range s.applied.parts(key{}, kindSchema) {
		for _, table := range s.applied.parts(schema.key, kindTable) {
			var statements []string
			for _, index := range s.wanted.parts(table.key, kindIndex) {
				if s.applied.get(index.key) == nil && s.goal(index.key) != nil && !table.has(attrPartitionKey) &&
					!s.wanted.runsCode(indexSQL(s.applied, index)) {
					statements = append(statements, indexSQL(s.applied, index))
				}
			}
			analyze := "ANALYZE " + s.applied.sqlName(table)
			switch {
			case table.has(attrBound): // its root's ANALYZE covers it
			case table.has(attrPartitionKey):
				roots = append(roots, Job{s.applied.sqlName(table), []string{analyze}})
			default:
				statements = append(statements, analyze)
			}
			if len(statements) > 0 {
				leaves = append(leaves, Job{s.applied.sqlName(table), statements})
			}
		}
	}
	return leaves, roots
}

// Start begins a first copy of a catalog on a target that has actual. It returns the existing tables, which must be empty.
// It records only the users' own objects as applied: the rest are what an earlier start got to.
func Start(s *State, catalog, actual *Objects) (tables []pg.Name) {
	resumed, theirs := s.Phase == Empty && s.Revision != 0, s.applied.byAddress()
	restart(s, catalog, Empty)
	addresses := actual.byAddress()
	for _, o := range catalog.byKey {
		address := catalog.address(o)
		if addresses[address] == nil || !s.belongs(o, maxNeeds) {
			continue
		}
		if o.is(kindTable) && !o.has(attrPartitionKey) {
			tables = append(tables, catalog.name(o))
		}
		if !resumed || theirs[address] != nil {
			s.record(asItIs(s, o, addresses[address], true))
		}
	}
	return tables
}

func restart(s *State, catalog *Objects, phase Phase) {
	for k := range s.applied.byKey {
		s.touch(k)
	}
	s.applied, s.Phase, s.Released = NewObjects(), phase, false
	s.AbsorbCatalog(catalog)
}

// AwaitRows records what has been made since Start.
func AwaitRows(s *State, actual *Objects) {
	s.Phase, s.early = Created, true
	adoptAll(s, actual, func(wanted, actual *object) *object { return adopted(wanted, actual, !wanted.is(kindView)) })
}

// Finish lets what belongs after the rows be planned. built holds the jobs' statements that have succeeded.
func Finish(s *State, built map[string]bool) {
	s.Phase, s.early = Complete, false
	for k, o := range s.wanted.byKey {
		if o.is(kindIndex) && s.applied.get(o.parent) != nil && s.goal(k) != nil && built[indexSQL(s.applied, o)] {
			s.record(bare(s.goal(k)))
		}
	}
	s.review()
}

// ForgetContents makes every materialized view that has been filled due for a refresh.
func ForgetContents(s *State) {
	for _, schema := range s.applied.parts(key{}, kindSchema) {
		for _, view := range s.applied.parts(schema.key, kindMatview) {
			s.outdate(view.key)
		}
	}
}

// Adopt starts from a target that has the catalog's schema already.
func Adopt(s *State, catalog, actual *Objects, rowsToCome bool) {
	restart(s, catalog, Complete)
	adoptAll(s, actual, func(wanted, actual *object) *object { return asItIs(s, wanted, actual, rowsToCome) })
}

// adoptAll records every wanted object that the target has, and that is not recorded yet.
func adoptAll(s *State, target *Objects, as func(wanted, actual *object) *object) {
	actual := target.byAddress()
	var found []*object
	for k, o := range s.wanted.byKey {
		if a := actual[s.wanted.address(o)]; a != nil && s.applied.get(k) == nil && s.belongs(o, maxNeeds) {
			found = append(found, as(s.withoutStrangers(o), a))
		}
	}
	for _, o := range found {
		s.record(o)
	}
	s.review()
}
