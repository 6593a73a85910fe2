package preflight

import (
	"fmt"
	"strconv"

	"waybill/internal/pg"
)

const (
	oldestMajor = 14
	newestMajor = 18
)

// judgeServer applies the rules that hold at both ends.
func (c *check) judgeServer(s *shard) {
	switch {
	case s.major() < oldestMajor:
		c.add(Obstacle, s.Name, fmt.Sprintf("PostgreSQL %d is too old", s.major()), fmt.Sprintf("upgrade it to %d or later", oldestMajor))
	case s.major() > newestMajor:
		c.add(Warning, s.Name, fmt.Sprintf("this Waybill was not tested with PostgreSQL %d", s.major()), "look for a later Waybill")
	}
	if s.server.Standby {
		c.add(Obstacle, s.Name, "the server is a standby, and Waybill has to write there", "use the primary's address, or list both hosts in the URL")
	}
	if !s.rights.create {
		c.add(Obstacle, s.Name, fmt.Sprintf("role %s may not create the waybill schema: it lacks the CREATE privilege on the database", s.role()),
			fmt.Sprintf("GRANT CREATE ON DATABASE %s TO %s;", pg.Ident(s.server.Database), s.role()))
	}
	for _, p := range s.wide {
		severity := Obstacle
		if c.Linked { // its tables are there already
			severity = Warning
		}
		c.add(severity, s.Name, p.Harm(), p.Cure("with --ignore, or to the link's ignore list in the file"))
	}
	// pg_dump locks every table in one transaction, in a table of locks that all sessions share.
	if n := len(c.tables); !c.Linked && n > s.server.MaxLocks*s.server.MaxConnections {
		c.add(Warning, s.Name, fmt.Sprintf("the first sync locks %d tables at once, which may exhaust the server's shared memory for locks", n),
			restartWith("max_locks_per_transaction", strconv.Itoa(4*n/s.server.MaxConnections)))
	}
	if s.server.Hollow {
		c.add(Obstacle, s.Name, "schema waybill has its tables but none of their rows, as after a restore of pg_dump --schema-only",
			"DROP SCHEMA waybill CASCADE;")
	}
	if owner := pg.Ident(s.server.ForeignOwner); s.server.ForeignOwner != "" {
		c.add(Obstacle, s.Name, fmt.Sprintf("schema waybill belongs to role %s", owner),
			fmt.Sprintf("connect as %s, or GRANT %[1]s TO %s;", owner, s.role()))
	}
}

// judgeIdentity catches two addresses that lead to one database.
func (c *check) judgeIdentity() {
	type database struct{ cluster, name string }
	seen := map[database]*shard{}
	for _, s := range c.shards() {
		id := database{s.server.Cluster, s.server.Database}
		if first := seen[id]; first != nil {
			c.add(Obstacle, s.Name, fmt.Sprintf("%s and %s are the same database", first.Endpoint, s.Endpoint), "correct one of the addresses")
		}
		seen[id] = s
	}
}

// judgeOwnership reports tables that the role must own in order to do something.
func (c *check) judgeOwnership(s *shard, tables []table, purpose string) {
	if foreign := where(tables, func(t table) bool { return !t.owned }); len(foreign) > 0 {
		c.add(Obstacle, s.Name, fmt.Sprintf("role %s must own a table to %s, and does not own %s", s.role(), purpose, list(foreign)),
			"make it a member of the owning role, or run\n"+statements(foreign, func(t table) string {
				return fmt.Sprintf("ALTER TABLE %s OWNER TO %s;", t.name.SQL(), s.role())
			}))
	}
}

func restartWith(setting, value string) string {
	return fmt.Sprintf("ALTER SYSTEM SET %s = %s; then restart PostgreSQL", setting, value)
}
