package state

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/apply"
	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/task"

	_ "embed"
)

// the steps

var (
	//go:embed target.sql
	targetSQL string
	//go:embed target_2.sql
	target2SQL string
	//go:embed monitor.sql
	monitorSQL string
	//go:embed source.sql
	sourceSQL string

	// TargetTables is what a link keeps on each target shard.
	TargetTables = pg.Component{Name: "link", Steps: []string{targetSQL, target2SQL + monitorSQL}, Drop: `
		DROP FUNCTION waybill.advance; DROP FUNCTION IF EXISTS waybill.monitor_lane;
		DROP TABLE waybill.link, waybill.cursor, waybill.lane, waybill.global_horizon, waybill.reached, waybill.verdict`}

	// SourceTables is what links keep on each source shard.
	SourceTables = pg.Component{
		Name: "reader", Steps: []string{sourceSQL, "ALTER TABLE waybill.reader ADD memo jsonb, ADD parts jsonb"},
		Drop: "DROP TABLE waybill.reader, waybill.heartbeat",
	}

	// UndoTables is where a source shard lists the transactions that it has taken back, each with the one that did so.
	UndoTables = pg.Component{Name: "undo", Drop: "DROP TABLE waybill.undone", Steps: []string{`CREATE TABLE waybill.undone (
		xid bigint NOT NULL, commit_time timestamptz NOT NULL, by_xid bigint NOT NULL, undone_at timestamptz NOT NULL,
		lane text NOT NULL, by_lane text NOT NULL)`}}
)

// asJSON encodes this package's plain structs and maps, which cannot fail.
func asJSON[T any](value T) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("encode %T: %v", value, err))
	}
	return string(text)
}

// Execute runs statements in order, within a transaction.
func Execute(ctx context.Context, conn *pgx.Conn, statements ...apply.Statement) error {
	var steps []pg.Step
	for _, s := range statements {
		arguments := make([]any, len(s.Args))
		for i, argument := range s.Args {
			arguments[i] = argument
		}
		steps = append(steps, pg.Do(ctx, s.SQL, arguments...))
	}
	return pg.Together(ctx, conn, steps...)
}

// GlanceTimeout bounds a look at one shard, so that one that hangs cannot hide the rest.
const GlanceTimeout = 5 * time.Second

// Glance visits shards at once, and returns each one's error. A visit must leave nothing on its session.
func Glance(ctx context.Context, shards []pg.Endpoint, visit func(context.Context, int, *pgx.Conn) error) []error {
	ctx, cancel := context.WithTimeout(ctx, GlanceTimeout)
	defer cancel()
	return task.Each(shards, func(i int, shard pg.Endpoint) error {
		return shard.Briefly(ctx, func(conn *pgx.Conn) error { return visit(ctx, i, conn) })
	})
}

// OnEach visits shards one after another.
func OnEach(ctx context.Context, s site.Site, what string, visit func(*pgx.Conn) error) error {
	for _, shard := range s.Shards {
		if err := shard.With(ctx, visit); err != nil {
			return fmt.Errorf("%s on %s: %w", what, shard, err)
		}
	}
	return nil
}
