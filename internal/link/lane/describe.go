package lane

import (
	"context"

	"waybill/internal/pg"
)

// To describe this many tables at once takes about as long as to describe one more on its own, which is mostly planning.
const tablesPerLookUp = 100

// descriptions spares a batch that meets many tables a query for each. It is dropped with the batch, so none grows old.
type descriptions struct {
	lookUps int
	all     map[pg.Name]*pg.Table // nil until the lookups have cost as much as this would
}

// describe returns nil if the target has no such table.
func (l *Lane) describe(ctx context.Context, name pg.Name) (_ *pg.Table, err error) {
	d := &l.descriptions
	if table, known := d.all[name]; known {
		return table, nil
	}
	if d.lookUps++; d.all != nil || d.lookUps <= 2+l.Mirror.CountLeaves()/tablesPerLookUp {
		one, err := pg.LoadTables(ctx, l.Conn, name)
		return one[name], err
	}
	var names []pg.Name
	for _, leaf := range l.Leaves() {
		names = append(names, leaf.Name)
	}
	d.all, err = pg.LoadTables(ctx, l.Conn, names...)
	return d.all[name], err
}
