package reshard

import (
	"context"
	"fmt"

	"waybill/internal/schema"
	"waybill/internal/sequence"
)

// advanceSequences keeps the new owner from giving out values that the moved rows already have.
func (f *follower) advanceSequences(ctx context.Context) error {
	var tables schema.Selection
	for _, root := range f.tables.roots {
		tables.Tables = append(tables.Tables, root.SQL())
	}
	used, err := sequence.ReadUsed(ctx, f.from.conn, tables)
	if err != nil {
		return fmt.Errorf("shard %s: %w", f.from.Name, err)
	}
	if err := sequence.Pass(ctx, f.to.conn, used); err != nil {
		return fmt.Errorf("shard %s: %w", f.to.Name, err)
	}
	return nil
}
