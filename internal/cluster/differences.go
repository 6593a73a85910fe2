package cluster

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// difference is one statement that a target's role lacks.
type difference struct {
	role   string
	detail string
	sql    string
	advice string // stands in for sql where that holds a secret
	isNew  bool   // the role itself is missing
	byHand bool   // it is only advised
}

const passwordAdvice = "pg_dumpall --roles-only on the source, and its ALTER ROLE for this role on the target"

// comparison is two servers' roles. Its methods do no I/O.
type comparison struct {
	source, target *roster
	names          []string // the source's roles that count
	gone           []string // those that counted once, and that the source has dropped
	ignore         pg.IgnoreList

	// exact is for a link that copies passwords. Two hashes of one password differ, so others only look for one.
	exact bool
}

// differences come in an order in which they can be run.
func (c *comparison) differences() []difference {
	var creations, rest []difference
	for _, name := range c.names {
		want, have := c.source.Roles[name], c.target.Roles[name]
		isNew := have == nil
		if isNew {
			have = &role{Attributes: newAttributes}
			creations = append(creations, difference{role: name, detail: "is missing", sql: createRole(name), isNew: true})
		}
		for _, d := range slices.Concat(c.attributes(name, want, have), c.groups(name, want, have), c.settings(name, want, have),
			parameters(pg.Ident(name), want, have)) {
			d.role, d.isNew = name, isNew
			rest = append(rest, d)
		}
	}
	for _, name := range c.gone {
		if have := c.target.Roles[name]; have != nil && have.logsIn() && !have.spared() {
			rest = append(rest, difference{role: name, detail: "can log in, and is gone from the source", sql: alter(name, "NOLOGIN")})
		}
	}
	return slices.Concat(creations, rest, c.forEveryone())
}

// everyone stands for all roles in findings. No role can have this name.
const everyone = "public"

// forEveryone compares what holds for all roles. A target with databases of its own would have it change for those too.
func (c *comparison) forEveryone() []difference {
	if c.ignore.Has(pg.KindRole, everyone) {
		return nil
	}
	want, have := &c.source.Everyone, &c.target.Everyone
	found := slices.Concat(c.settings(everyone, want, have), parameters("PUBLIC", want, have))
	for i := range found {
		found[i].role, found[i].byHand = everyone, found[i].byHand || !c.target.replaces(c.source)
	}
	return found
}

// replicaMode is what Waybill's role, or a group of it, is granted on a target alone.
const replicaMode = "SET ON PARAMETER session_replication_role"

func parameters(grantee string, want, have *role) (found []difference) {
	for _, privilege := range slices.Sorted(maps.Keys(want.Parameters)) {
		grantable, grant := want.Parameters[privilege], "GRANT "+privilege+" TO "+grantee
		switch had, held := have.Parameters[privilege]; {
		case held && had == grantable, privilege == replicaMode && want.Own, have.First:
		case grantable:
			found = append(found, difference{detail: "lacks " + privilege + " with grant option", sql: grant + " WITH GRANT OPTION"})
		case !held:
			found = append(found, difference{detail: "lacks " + privilege, sql: grant})
		case !have.spared():
			found = append(found, difference{
				detail: "may grant " + privilege + ", and the source's may not", sql: "REVOKE GRANT OPTION FOR " + privilege + " FROM " + grantee,
			})
		}
	}
	for _, privilege := range slices.Sorted(maps.Keys(have.Parameters)) {
		if _, wanted := want.Parameters[privilege]; !wanted && privilege != replicaMode && !have.spared() && !want.First {
			found = append(found, difference{detail: "has " + privilege + ", and the source's does not", sql: "REVOKE " + privilege + " FROM " + grantee})
		}
	}
	return found
}

// spared reports a role on which the target's administration, or Waybill's work there, depends.
func (r *role) spared() bool { return r.Own || r.First }

func createRole(name string) string { return "CREATE ROLE " + pg.Ident(name) }

func alter(name, how string) string {
	if name == everyone {
		return "ALTER ROLE ALL " + how
	}
	return "ALTER ROLE " + pg.Ident(name) + " " + how
}

func (c *comparison) attributes(name string, want, have *role) (found []difference) {
	if have.spared() {
		return nil
	}
	// The password comes first, so that the role never logs in with another.
	switch known := c.source.hasPasswords && (c.target.hasPasswords || c.target.Roles[name] == nil); {
	case !known || want.Password == have.Password:
	case want.Password == "" && c.exact:
		found = append(found, difference{detail: "has a password, and the source's has none", sql: alter(name, "PASSWORD NULL")})
	case want.Password != "" && (c.exact || have.Password == ""):
		found = append(found, difference{
			detail: "lacks the source's password", sql: alter(name, "PASSWORD "+pg.Literal(want.Password)), advice: passwordAdvice,
		})
	}
	for i, attribute := range want.Attributes {
		if have.Attributes[i] != attribute {
			detail := fmt.Sprintf("has %s, and the source's has %s", have.Attributes[i], attribute)
			found = append(found, difference{detail: detail, sql: alter(name, attribute)})
		}
	}
	return found
}

// optionsSince is the version from which each membership says whether it is inherited, and whether it allows SET ROLE.
const optionsSince = 16

func (c *comparison) groups(name string, want, have *role) (found []difference) {
	for _, group := range slices.Sorted(maps.Keys(want.Groups)) {
		if c.ignore.Has(pg.KindRole, group) || predefined(group) && c.target.Roles[group] == nil {
			continue
		}
		wanted := want.Groups[group]
		had, isMember := have.Groups[group]
		if !wanted.Inherit && !wanted.Set && (c.target.major < optionsSince || have.spared()) {
			continue // it only marks who created the group
		}
		if c.target.major < optionsSince {
			had.Inherit, had.Set = wanted.Inherit, wanted.Set
		}
		switch {
		case !isMember:
			found = append(found, difference{detail: "is not a member of " + group, sql: c.grant(group, name, wanted)})
		case had != wanted && !have.spared():
			found = append(found, difference{detail: "has other options in " + group, sql: c.regrant(group, name, wanted)})
		}
	}
	for _, group := range slices.Sorted(maps.Keys(have.Groups)) {
		_, wanted := want.Groups[group]
		if !wanted && !have.spared() && c.source.Roles[group] != nil && !c.ignore.Has(pg.KindRole, group) {
			found = append(found, difference{
				detail: "is a member of " + group + ", and the source's is not",
				sql:    fmt.Sprintf("REVOKE %s FROM %s", pg.Ident(group), pg.Ident(name)),
			})
		}
	}
	return found
}

func (c *comparison) grant(group, member string, m membership) string {
	sql := fmt.Sprintf("GRANT %s TO %s", pg.Ident(group), pg.Ident(member))
	switch {
	case c.target.major >= optionsSince:
		return fmt.Sprintf("%s WITH ADMIN %t, INHERIT %t, SET %t", sql, m.Admin, m.Inherit, m.Set)
	case m.Admin:
		return sql + " WITH ADMIN OPTION"
	}
	return sql
}

func (c *comparison) regrant(group, member string, m membership) string {
	if c.target.major < optionsSince && !m.Admin {
		return fmt.Sprintf("REVOKE ADMIN OPTION FOR %s FROM %s", pg.Ident(group), pg.Ident(member))
	}
	return c.grant(group, member, m)
}

func (c *comparison) settings(name string, want, have *role) (found []difference) {
	all := slices.Concat(slices.Collect(maps.Keys(want.Settings)), slices.Collect(maps.Keys(have.Settings)))
	for _, setting := range slices.Compact(slices.Sorted(slices.Values(all))) {
		value, wanted := want.Settings[setting]
		// What holds for everyone holds for Waybill too, and a value that is there may be the server's own.
		byHand := name == everyone && (have.Settings[setting] != "" || changesSession(setting) || setting == pg.FenceSetting)
		switch {
		case value == have.Settings[setting], c.ignore.Has(pg.KindSetting, setting):
		case have.spared() && (!wanted || changesSession(setting)):
		case !wanted:
			found = append(found, difference{
				detail: "sets " + setting + ", and the source's does not", sql: alter(name, "RESET "+pg.Ident(setting)), byHand: byHand,
			})
		default:
			d := difference{detail: "lacks the source's " + setting, sql: alter(name, "SET "+pg.Ident(setting)+" TO "+value), byHand: byHand}
			if strings.Contains(setting, ".") { // an application's own settings often hold keys
				d.advice = "pg_dumpall --roles-only on the source, and its ALTER ROLE for " + setting + " on the target"
			}
			found = append(found, d)
		}
	}
	return found
}

// changesSession reports a setting that could keep a role out of the server, or that Waybill's sessions do not override.
func changesSession(setting string) bool {
	return strings.HasSuffix(setting, "_libraries") ||
		slices.Contains([]string{"role", "session_authorization", "session_replication_role"}, setting)
}

// summarize makes one finding of each role's differences.
func summarize(differences []difference, shard string) (found []pg.Finding) {
	at := map[string]int{}
	for _, d := range differences {
		i, seen := at[d.role]
		if !seen {
			i, at[d.role] = len(found), len(found)
			found = append(found, pg.NewFinding(pg.KindRole, d.role, shard, d.detail))
		} else if !d.isNew {
			found[i].Detail += ", and " + d.detail
		}
		if d.advice == "" {
			found[i].Fix = strings.TrimSpace(found[i].Fix + " " + d.sql + ";")
		}
	}
	for _, d := range differences {
		if f := &found[at[d.role]]; d.advice != "" && f.Fix == "" {
			f.Fix = d.advice
		} else if d.advice != "" {
			f.Fix += " -- and then " + d.advice
		}
	}
	return found
}
