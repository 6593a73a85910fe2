package preflight

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

func (c *check) judgeSource(s *shard) {
	c.judgeServer(s)
	if s.server.WALLevel != "logical" {
		c.add(Obstacle, s.Name, fmt.Sprintf("wal_level is %s, and must be logical", s.server.WALLevel),
			restartWith("wal_level", "logical")+" (a managed service calls this its logical replication option)")
	}
	c.judgeSlots(s)
	c.judgeReplication(s)
	c.judgeSourceTables(s, s.selected(c.Selection))

	if !s.rights.eventTriggers {
		c.add(Warning, s.Name, fmt.Sprintf("role %s may not create event triggers, so schema changes are found by comparing catalogs: "+
			"they arrive later than the rows around them, and a changed table may be compared in full", s.role()),
			"to follow them in stream order, connect as a superuser or as the service's administrator role")
		c.add(Warning, s.Name, "with no event trigger to step in, a migration that drops a table's primary key or replica identity index, "+
			`and then updates or deletes its rows, fails on the source with "does not have a replica identity"`,
			"begin such a migration with ALTER TABLE name REPLICA IDENTITY FULL, and end it with ALTER TABLE name REPLICA IDENTITY DEFAULT "+
				"once the new key exists; or connect as a role that may create event triggers")
	}
	if s.objects.LargeObjects {
		c.add(Warning, s.Name, fmt.Sprintf("role %s may not read pg_largeobject, so it must read all large objects to find those that "+
			"have changed, also while a switchover pauses writes, and cannot carry those that it may not read", s.role()),
			fmt.Sprintf("GRANT SELECT ON pg_largeobject TO %s; -- as a superuser, and make it a member of the objects' owners", s.role()))
	}
	if s.server.WALUnbounded {
		c.add(Warning, s.Name, "max_slot_wal_keep_size is unset: while no Waybill process runs, the link's slot keeps WAL without limit",
			"ALTER SYSTEM SET max_slot_wal_keep_size = '16GB'; SELECT pg_reload_conf(); -- or what the disk can spare")
	}
}

// judgeSlots wants one slot for each reader, and one more to read a backlog through.
func (c *check) judgeSlots(s *shard) {
	readers := len(where(c.sources, func(other *shard) bool { return other.server.Cluster == s.server.Cluster }))
	kept := readers
	if c.Linked {
		kept = 0
	}
	free := s.server.MaxSlots - s.server.UsedSlots
	usage := fmt.Sprintf("%d of the %d that max_replication_slots allows are in use", s.server.UsedSlots, s.server.MaxSlots)
	fix := "drop unused slots with pg_drop_replication_slot(), or " +
		restartWith("max_replication_slots", strconv.Itoa(s.server.UsedSlots+2*readers+2))
	switch {
	case free < kept:
		c.add(Obstacle, s.Name, "there is no free replication slot: "+usage, fix)
	case free < kept+readers:
		c.add(Warning, s.Name, "there is no spare replication slot for reading a backlog in bulk: "+usage, fix)
	}
}

func (c *check) judgeReplication(s *shard) {
	err := s.replicationErr
	code := pg.Code(err)
	// The server counts its senders before it looks at the role, so a full house hides a missing right.
	if code == pg.InsufficientPrivilege || err != nil && !s.server.Replication {
		c.add(Obstacle, s.Name, fmt.Sprintf("role %s lacks the REPLICATION privilege", s.role()),
			fmt.Sprintf("ALTER ROLE %s REPLICATION; -- or grant it the service's replication role", s.role()))
	}
	switch {
	case err == nil || code == pg.InsufficientPrivilege:
	case code == pg.TooManyConnections:
		severity := Obstacle
		if c.Linked && s.server.MaxSenders > 0 { // the link itself may hold the last one
			severity = Warning
		}
		c.add(severity, s.Name, fmt.Sprintf("no WAL sender is free: max_wal_senders is %d", s.server.MaxSenders),
			restartWith("max_wal_senders", strconv.Itoa(s.server.MaxSenders+10)))
	case s.proxied():
		c.add(Obstacle, s.Name, "a connection pooler such as PgBouncer is in the way, and refuses replication connections: "+serverText(err),
			"use PostgreSQL's own host and port in the address")
	default:
		c.add(Obstacle, s.Name, "a replication connection failed: "+serverText(err), "check pg_hba.conf, and whatever stands before the server")
	}
}

func serverText(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Message
	}
	return err.Error()
}

func (c *check) judgeSourceTables(s *shard, tables []table) {
	if hidden := where(leaves(tables), func(t table) bool { return t.filtered }); len(hidden) > 0 {
		c.add(Obstacle, s.Name, fmt.Sprintf("row-level security would hide rows from role %s in %s", s.role(), list(hidden)),
			fmt.Sprintf("ALTER ROLE %s BYPASSRLS;", s.role()))
	}
	if closed := where(tables, func(t table) bool { return !t.readable }); len(closed) > 0 {
		c.add(Obstacle, s.Name, fmt.Sprintf("role %s lacks the privilege to read %s", s.role(), list(closed)),
			statements(closed, func(t table) string {
				return fmt.Sprintf("GRANT USAGE ON SCHEMA %s TO %s; GRANT SELECT ON %s TO %[2]s;", pg.Ident(t.name.Schema), s.role(), t.name.SQL())
			}))
	}
	published := where(leaves(tables), func(t table) bool { return !t.unlogged })
	c.judgeOwnership(s, published, "publish it")

	if unlogged := where(leaves(tables), func(t table) bool { return t.unlogged }); len(unlogged) > 0 {
		c.add(Warning, s.Name, "unlogged tables send no changes, so these are compared and mended periodically instead: "+list(unlogged),
			"leave them out with --exclude-table, or run\n"+statements(unlogged, func(t table) string { return "ALTER TABLE " + t.name.SQL() + " SET LOGGED;" }))
	}
	if keyless := where(published, func(t table) bool { return t.keyless }); len(keyless) > 0 {
		c.add(Warning, s.Name, "tables without a usable key get REPLICA IDENTITY FULL, so that they stay updatable; "+
			"their updates and deletes then write more WAL and apply more slowly: "+list(keyless),
			"give each a primary key that is not deferrable, if it is large and often updated")
	}
}

// judgeCode finds a table that a superuser may not read. A sync learns that by itself, as it begins to copy.
func (c *check) judgeCode(ctx context.Context, s *shard) {
	if !c.Thorough || !s.server.Superuser {
		return
	}
	var names []pg.Name
	for _, t := range s.selected(c.Selection) {
		names = append(names, t.name)
	}
	tables, err := pg.LoadTables(ctx, s.conn, names...)
	if err == nil {
		err = pg.RequireSafeReads(ctx, s.conn, slices.Collect(maps.Values(tables))...)
	}
	if err != nil {
		c.failure(Obstacle, s.Name, err)
	}
}

// judgePatterns catches typing mistakes. A pattern may also be meant for tables yet to come.
func (c *check) judgePatterns() {
	if c.home == nil {
		return
	}
	for _, pattern := range slices.Concat(c.Selection.Tables, c.Selection.Exclude) {
		alone := schema.Selection{Tables: []string{pattern}}
		if !slices.ContainsFunc(c.home.tables, func(t table) bool { return alone.Includes(t.name, t.root) }) {
			c.add(Warning, c.home.Name, fmt.Sprintf("the pattern %q matches no table", pattern), "check its spelling; patterns look like public.orders or sales.*")
		}
	}
}

func (c *check) judgeTopics() {
	pending := map[string]int64{}
	for _, s := range c.sources {
		for topic, n := range s.pending {
			pending[topic] += n
		}
	}
	if len(pending) > 0 && len(c.Selection.Tables) > 0 {
		c.add(Warning, "", pg.TopicsStay(c.From.Name, pending), "")
	}
}
