package cluster

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// outsider is another tool's slot or subscription in one database.
type outsider struct {
	Kind   pg.Kind
	Name   string
	Writes bool
}

const outsidersSQL = `
SELECT 'slot', slot_name::text, false FROM pg_replication_slots
WHERE database = current_database() AND NOT temporary AND slot_name !~ $1 AND slot_name !~ '^waybill_topic_[0-9a-f]{8}_'
UNION ALL
SELECT 'subscription', subname::text, subenabled FROM pg_subscription
WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())`

// Outsiders lists the other tools' slots and subscriptions that would stay with a source, whose name is shard.
// One that has a namesake on the target is taken care of, unless it goes on writing.
func Outsiders(ctx context.Context, source, target pg.Querier, shard string) ([]pg.Finding, error) {
	staying, err := readOutsiders(ctx, source)
	if err != nil || len(staying) == 0 {
		return nil, err
	}
	replacements, err := readOutsiders(ctx, target)
	var found []pg.Finding
	for _, o := range staying {
		replaced := slices.ContainsFunc(replacements, func(r outsider) bool { return r.Kind == o.Kind && r.Name == o.Name })
		f := pg.NewFinding(o.Kind, o.Name, shard, "would stay behind; make one of that name on the other side, or drop it")
		switch {
		case o.Writes:
			f.Detail, f.Fix = "would go on writing behind the fence", "ALTER SUBSCRIPTION "+pg.Ident(o.Name)+" DISABLE;"
		case replaced:
			continue
		case o.Kind == pg.KindSlot:
			f.Detail = "would stay behind with its subscriber; make one of that name on the other side, or drop it"
		}
		found = append(found, f)
	}
	return found, err
}

func readOutsiders(ctx context.Context, q pg.Querier) ([]outsider, error) {
	rows, _ := q.Query(ctx, outsidersSQL, linkSlots) // CollectRows reports the error
	found, err := pgx.CollectRows(rows, pgx.RowToStructByPos[outsider])
	if err != nil {
		return nil, fmt.Errorf("list slots and subscriptions: %w", err)
	}
	return found, nil
}
