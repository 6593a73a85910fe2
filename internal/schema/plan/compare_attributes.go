package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"waybill/internal/pg"
)

// bookkeeping lists the attributes that say how a database came by an object, and not what it is.
// Every other attribute is compared.
var bookkeeping = []attribute{
	attrArguments, attrByHand, attrClone, attrFilenode, attrFromExtension, attrInherited, attrIsIdentity, attrKept,
	attrMeant, attrMissing, attrNeeds, attrOrder, attrShape, attrUndo, attrUsedBy, attrUses, attrVaries, attrVersion,
}

// attributes compares an object that both sides have.
func (c *comparison) attributes(goal, actual *object) {
	var differed bool
	for _, name := range attributesOf(goal, actual) {
		if slices.Contains(bookkeeping, name) || c.RowsOnly && !name.movesRows() {
			continue
		}
		wanted, found := c.value(c.source, goal, name), c.value(c.target, actual, name)
		if name == attrGrantors {
			wanted, found = c.delegations(goal, goal, actual), c.delegations(actual, goal, actual)
		}
		if wanted == found || c.excuses(goal, actual, name) || !c.peersAgree(goal, name) {
			continue
		}
		if differed && (name == attrDefinition || name == attrConstraintDefinition || goal.is(kindStatement)) {
			continue // it would say the same again
		}
		if c.sameMeaning(actual, name, wanted, found) {
			continue
		}
		differed = true
		c.differs(goal, actual, name, wanted, found)
	}
}

// value is an attribute in a form that is the same in every database.
func (c *comparison) value(set *Objects, o *object, name attribute) string {
	_, isGrant := name.grantee()
	switch {
	case !o.has(name):
		return ""
	case isGrant, name == attrRevoked:
		return strings.Join(privileges(min(c.SourceMajor, c.TargetMajor), o.get(name)), ",")
	}
	switch name {
	case attrType, attrBody, attrFixedBody, attrDefault, attrGenerated, attrBound:
		return o.text(name)
	case attrNotNull, attrContents: // only from 18 has the one a name, and the other is a file's number
		return "t"
	case attrOptions:
		options, _ := parseList(o.get(name)) // PostgreSQL wrote it
		return strings.Join(slices.Sorted(slices.Values(options)), ", ")
	case attrPartitionOf, attrInherits, attrOfType, attrOwnedBy, attrAttachedTo:
		var labels []string
		for _, k := range o.refs(name) {
			if tied := set.get(k); tied != nil {
				labels = append(labels, set.label(tied))
			}
		}
		return strings.Join(labels, ", ")
	}
	return o.get(name)
}

// excuses reports a difference that is ignored, or that no application could tell.
func (c *comparison) excuses(goal, actual *object, name attribute) bool {
	sel := c.state.Selection
	needed := name == attrType || name == attrGenerated
	if !needed && (sel.ignoresAspect(c.source, goal, name) || sel.ignoresAspect(c.target, actual, name)) {
		return true
	}
	if role, isGrant := name.grantee(); isGrant {
		// An owner's rights are not listed, and a different owner is a difference already.
		isOwner := role == goal.get(attrOwner) || role == actual.get(attrOwner)
		return isOwner || c.Unlinked && role == c.SourceRole || role == c.Role && c.holdsAll(actual, goal, name)
	}
	switch name {
	case attrRelease: // an older server cannot have a newer one's extensions
		return c.TargetMajor < c.SourceMajor || isNewer(actual.get(name), goal.get(name))
	case attrAccessMethod:
		return goal.has(attrPartitionKey) && min(c.SourceMajor, c.TargetMajor) < partitionedMethodSince && isHeap(goal) && isHeap(actual)
	case attrVirtual:
		return c.TargetMajor < 18
	case attrReplicaIdentity: // which a link sets on a table that has no key
		isKey := func(index *object) bool { return index.get(attrConstraint) == "PRIMARY KEY/" } // and not deferrable
		return actual.get(name) == "f" || goal.get(name) == "f" && !slices.ContainsFunc(c.source.parts(goal.key, kindIndex), isKey)
	case attrParameters:
		return c.Sharded
	case attrValid: // the source's own rows may no longer pass such a check
		return goal.has(attrVaries)
	case attrDisabled:
		return goal.has(name)
	}
	return goal.is(kindStatement) && name != attrStatement && name != attrValue && name != attrDefinition
}

// holdsAll reports whether one object's grant includes another's. Waybill's role needs rights of its own on a target.
func (c *comparison) holdsAll(o, other *object, name attribute) bool {
	held := privileges(c.TargetMajor, o.get(name))
	return !slices.ContainsFunc(privileges(c.TargetMajor, other.get(name)), func(p string) bool { return !slices.Contains(held, p) })
}

// isNewer compares releases such as 1.10 and 1.9 by their numbers.
func isNewer(release, than string) bool {
	numbers := func(text string) (list []int) {
		for _, digits := range strings.FieldsFunc(text, func(r rune) bool { return r < '0' || r > '9' }) {
			n, _ := strconv.Atoi(digits) // too large a number is the largest
			list = append(list, n)
		}
		return list
	}
	return slices.Compare(numbers(release), numbers(than)) > 0
}

func (c *comparison) differs(goal, actual *object, name attribute, wanted, found string) {
	subject := "its " + name.words()
	if role, isGrant := name.grantee(); isGrant {
		subject = "what " + pg.Ident(role) + " is granted"
	}
	if name == attrGrantors {
		subject = "what roles other than its owner have granted"
	}
	switch {
	case goal.is(kindStatement) && name == attrDefinition:
		subject = goal.name
	case goal.is(kindStatement):
		subject, wanted, found = goal.name, goal.get(attrValue), actual.get(attrValue)
	case goal.is(kindColumn) && name == attrType:
		subject = "column " + pg.Ident(goal.name)
	case goal.is(kindColumn):
		subject = "for column " + pg.Ident(goal.name) + ", " + subject
	}
	detail := fmt.Sprintf("%s is %s, but %s on %s", subject, shown(name, found), shown(name, wanted), c.Source)
	const longest = 200
	if len(detail) > longest || strings.Contains(detail, "\n") || wanted == found || goal.is(kindOther) {
		detail = subject + " is not as on " + c.Source
	}
	c.add(Difference{Finding: c.finding(c.source, goal, name, detail), InRows: name.movesRows(), goal: goal, actual: actual, attribute: name})
}

// shown puts the catalogs' codes into words.
func shown(name attribute, value string) string {
	switch {
	case name == attrEnabled:
		return map[string]string{"": "on", "D": "off", "A": "always", "R": "replica"}[value]
	case name == attrGrantors:
		return cmp.Or(value, "nothing")
	case value == "t":
		return "set"
	}
	return cmp.Or(strings.TrimSpace(value), "not set")
}
