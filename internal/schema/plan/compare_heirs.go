package plan

import "slices"

// strayRows finds the partitions and children that only the target has, and whose rows show in a carried table.
// They may be in a schema that only the target has too. It returns their keys.
func (c *comparison) strayRows() map[key]bool {
	strays := map[key]bool{}
	for schema := range c.target.within[key{}] {
		for k := range c.target.within[schema] {
			if parent := c.target.get(k); len(c.target.below[k]) > 0 && parent.is(kindTable) && c.isCarried(parent) {
				c.straysBelow(parent, parent, strays)
			}
		}
	}
	return strays
}

func (c *comparison) isCarried(actual *object) bool {
	wanted := c.twin(actual, c.source)
	return wanted != nil && c.state.goal(wanted.key) != nil
}

// straysBelow stops at a table that a source has, since that one's ties are compared like any other attribute.
func (c *comparison) straysBelow(carried, parent *object, strays map[key]bool) {
	for _, heir := range c.target.sorted(c.target.below[parent.key]) {
		shared := slices.ContainsFunc(c.Peers, func(peer *State) bool { return c.twin(heir, peer.wanted) != nil })
		if shared || strays[heir.key] || !heir.is(kindTable, kindForeignTable) || c.twin(heir, c.source) != nil ||
			c.state.Selection.Excludes(c.target.name(heir), c.target.name(c.target.root(heir))) {
			continue
		}
		c.straysBelow(carried, heir, strays)
		if heir.has(attrPartitionKey) || c.isEmpty(heir) {
			continue
		}
		strays[heir.key] = true
		detail := "is extra: " + c.Source + " does not have it, and its rows show in " + c.target.name(carried).String()
		d := Difference{Finding: c.finding(c.target, heir, "", detail), InRows: true, actual: heir}
		// These may be the only copy of its rows, so the advice keeps them.
		if d.Fix = c.target.alter(heir) + "NO INHERIT " + c.target.sqlName(parent); heir.has(attrPartitionOf) {
			d.Fix = c.target.alter(parent) + "DETACH PARTITION " + c.target.sqlName(heir)
		}
		c.found = append(c.found, d)
	}
}

// isEmpty reports a target's table that is known to have no rows. A foreign one is not asked.
func (c *comparison) isEmpty(table *object) bool {
	if !table.is(kindTable) {
		return false
	}
	empty := c.Ask("SELECT NOT EXISTS (SELECT FROM ONLY " + c.target.sqlName(table) + ")")
	return empty != nil && *empty
}

// twin is counterpart for a target's table, from an index, as there may be thousands of partitions.
func (c *comparison) twin(table *object, set *Objects) *object {
	if c.tables[set] == nil {
		c.tables[set] = map[string]*object{}
		for schema := range set.within[key{}] {
			for k := range set.within[schema] {
				if o := set.get(k); o.is(kindTable, kindForeignTable) {
					c.tables[set][set.address(o)] = o
				}
			}
		}
	}
	return c.tables[set][c.target.address(table)]
}
