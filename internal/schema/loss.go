package schema

import (
	"slices"

	"waybill/internal/change"
)

// Lacks reports that the catalog has no table of this OID, selected or not.
func (c *Catalog) Lacks(table change.OID) bool { return c.objects.get(relationKey(table)) == nil }

// WouldDrop names the tables, views, functions and the like that Converge
// would drop from the target, or Rebase if rebased is set.
func (m *Mirror) WouldDrop(catalog *Catalog, rebased bool) []string {
	applied, addresses := m.own.applied, catalog.objects.byAddress()
	var labels []string
	for k, have := range applied.byKey {
		gone := catalog.objects.get(k) == nil
		if rebased {
			gone = addresses[applied.address(have)] == nil && !applied.carriesRows(have)
		}
		if gone && !have.has("kept") && applied.get(have.parent).is(kindSchema) {
			labels = append(labels, applied.label(have))
		}
	}
	slices.Sort(labels)
	return labels
}

// beforeLoss tells Mirror.BeforeLoss of a table, and those below it, whose values a statement is about to replace.
func (r *run) beforeLoss(table *object) {
	if r.m.BeforeLoss == nil {
		return
	}
	for _, t := range append(r.applied.heirs(table.key), table) {
		if r.fatal == nil && t.is(kindTable) && !t.has("partition_key") && r.exists(t) {
			r.abort(r.m.BeforeLoss(r.ctx, r.applied.name(t)))
		}
	}
}
