package lane

import (
	"context"
	"fmt"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/pg"
)

// addMessage puts a topic's send or cancel in the batch, so that it commits with the rows of its transaction.
func (b *batcher) addMessage(ctx context.Context, c change.Change) error {
	l, link := b.lane, b.lane.Source.Link
	if !link.CarriesTopics(link.Row) {
		return nil
	}
	if b.forward == nil {
		b.forward = link.Topics.Forwarder(link.ID, l.Source.Endpoint, l.Target, l.Index)
	}
	insert, err := b.forward(ctx, c)
	if err != nil || insert == nil {
		return err
	}
	if b.inbox == nil {
		if err := b.settle(ctx); err != nil {
			return err
		}
		name := pg.Name{Schema: insert.Relation.Schema, Name: insert.Relation.Name}
		tables, err := pg.LoadTables(ctx, l.Conn, name)
		if err != nil {
			return err
		}
		if tables[name] == nil {
			return fmt.Errorf("table %s is missing", name)
		}
		if b.inbox, err = apply.Bind(insert.Relation, tables[name], ""); err != nil {
			return err
		}
	}
	b.open().Add(b.inbox, *insert)
	return nil
}
