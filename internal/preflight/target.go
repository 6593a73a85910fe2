package preflight

import (
	"fmt"
	"strconv"

	"waybill/internal/pg"
)

func (c *check) judgeTarget(s *shard) {
	c.judgeServer(s)
	if s.proxied() {
		c.add(Warning, s.Name, "a pooler or proxy is in the way; it works only while it gives each client a server session of its own",
			"use PostgreSQL's own host and port in the address, if you can")
	}
	if !s.rights.replicaMode {
		c.add(Warning, s.Name, fmt.Sprintf("role %s may not set session_replication_role, so the target's triggers stay disabled "+
			"and its foreign keys uncreated until drop, switchover or failover", s.role()), s.allowReplicaMode())
	}
	if c.Atomic && len(c.To.Shards) > 1 {
		c.judgePrepared(s)
	}
	if c.home != nil {
		c.judgeFit(s)
		c.judgeLacks(s)
		c.judgeTargetTables(s)
	}
}

func (s *shard) allowReplicaMode() string {
	if s.major() < 15 {
		return "connect as a superuser or as the service's administrator role"
	}
	return fmt.Sprintf("GRANT SET ON PARAMETER session_replication_role TO %s;", s.role())
}

// judgePrepared wants one prepared transaction for each lane into the cluster.
func (c *check) judgePrepared(s *shard) {
	lanes := len(c.From.Shards) * len(where(c.targets, func(other *shard) bool { return other.server.Cluster == s.server.Cluster }))
	if s.server.MaxPrepared < lanes {
		c.add(Obstacle, s.Name, fmt.Sprintf("max_prepared_transactions is %d, and consistency: atomic needs %d", s.server.MaxPrepared, lanes),
			restartWith("max_prepared_transactions", strconv.Itoa(max(2*lanes, 10))))
	}
}

// judgeFit compares what the two servers can hold.
func (c *check) judgeFit(s *shard) {
	if s.major() < c.home.major() {
		c.add(Warning, s.Name, fmt.Sprintf("PostgreSQL %d is older than the source's %d, and will refuse a schema that uses newer features",
			s.major(), c.home.major()), fmt.Sprintf("use PostgreSQL %d or later for the target", c.home.major()))
	}
	from, to := c.home.server.Encoding, s.server.Encoding
	// SQL_ASCII takes any bytes, and UTF8 any character; but an SQL_ASCII source's bytes need not be characters.
	narrower := from != to && to != "SQL_ASCII" && (to != "UTF8" || from == "SQL_ASCII")
	if narrower && !s.ignored.Has(pg.KindCollation, "default") {
		c.add(Warning, s.Name, fmt.Sprintf("encoding %s cannot hold all text of the source's %s, and the link stops at the first value that does not fit", to, from),
			fmt.Sprintf("create the target with CREATE DATABASE %s TEMPLATE template0 ENCODING %s LOCALE 'C'; -- or pass --ignore collation:default",
				pg.Ident(s.server.Database), pg.Literal(from)))
	}
}

func (c *check) judgeLacks(s *shard) {
	l := s.lacks
	if l.err != nil {
		c.failure(Obstacle, s.Name, l.err)
	}
	if len(l.unavailable) > 0 {
		c.add(Obstacle, s.Name, "the server does not have these extensions of the source: "+list(l.unavailable),
			"install their packages on the target's machine; Waybill then runs CREATE EXTENSION itself")
	}
	if len(l.forbidden) > 0 {
		c.add(Obstacle, s.Name, fmt.Sprintf("role %s may not create these extensions of the source: %s", s.role(), list(l.forbidden)),
			"as a superuser, and with the schema that each has on the source, run\n"+
				statements(l.forbidden, func(name string) string { return "CREATE EXTENSION " + pg.Ident(name) + " CASCADE;" }))
	}
	if len(l.Collations) > 0 {
		c.add(Obstacle, s.Name, "these collations of the source are missing: "+list(l.Collations),
			"install their locales on the target's machine, restart PostgreSQL, and run SELECT pg_import_system_collations('pg_catalog');")
	}
	if len(l.Schemas) > 0 {
		c.add(Obstacle, s.Name, fmt.Sprintf("role %s lacks the privilege to create tables in schema %s", s.role(), list(l.Schemas)),
			statements(l.Schemas, func(name string) string {
				return fmt.Sprintf("GRANT USAGE, CREATE ON SCHEMA %s TO %s;", pg.Ident(name), s.role())
			}))
	}
}

func (c *check) judgeTargetTables(s *shard) {
	if occupied := s.lacks.occupied; len(occupied) > 0 {
		c.add(Obstacle, s.Name, "these tables hold rows that Waybill did not put there, and it overwrites nothing: "+list(occupied),
			"use an empty database, pass --adopt to keep the rows that are right and save the others, leave them out with --exclude-table, or, if their rows may go, run\n"+
				statements(occupied, func(t table) string { return "TRUNCATE " + t.name.SQL() + ";" }))
	}
	c.judgeOwnership(s, s.lacks.existing, "load it and follow its schema")

	guarded := where(leaves(c.tables), func(t table) bool { return t.forced && !s.server.BypassRLS })
	if len(guarded) == 0 {
		guarded = where(leaves(s.lacks.existing), func(t table) bool { return t.filtered })
	}
	if len(guarded) > 0 {
		c.add(Obstacle, s.Name, fmt.Sprintf("row-level security would keep role %s from rows of %s", s.role(), list(guarded)),
			fmt.Sprintf("ALTER ROLE %s BYPASSRLS;", s.role()))
	}
}
