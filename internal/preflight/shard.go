package preflight

import (
	"context"
	_ "embed" // the catalog queries
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

var (
	//go:embed server.sql
	serverSQL string
	//go:embed tables.sql
	tablesSQL string
	//go:embed objects.sql
	objectsSQL string
)

// shard is what a check has learnt about one database.
type shard struct {
	pg.Endpoint
	isSource bool
	ignored  pg.IgnoreList
	conn     *pgx.Conn
	err      error // why it could not be read

	server  server
	rights  rights
	tables  []table
	wide    []pg.WidePublication
	objects objects // only of a source
	lacks   lacks   // only of a target

	pending        map[string]int64 // a source's undelivered messages, by topic
	replicationErr error            // why a source refused a replication connection
}

type server struct {
	PID            uint32 `json:"pid"`
	Cluster        string `json:"cluster"` // tells apart even servers that were copied from one another
	Database       string `json:"database"`
	Role           string `json:"role"`
	Version        int    `json:"version"`
	Encoding       string `json:"encoding"`
	Standby        bool   `json:"standby"`
	Superuser      bool   `json:"superuser"`
	BypassRLS      bool   `json:"bypass_rls"`
	Replication    bool   `json:"replication"`
	WALLevel       string `json:"wal_level"`
	MaxSlots       int    `json:"max_slots"`
	UsedSlots      int    `json:"used_slots"`
	MaxSenders     int    `json:"max_senders"`
	MaxPrepared    int    `json:"max_prepared"`
	MaxLocks       int    `json:"max_locks"`
	MaxConnections int    `json:"max_connections"`
	WALUnbounded   bool   `json:"wal_unbounded"`
	Hollow         bool   `json:"hollow"`        // schema waybill came from a dump without rows
	ForeignOwner   string `json:"foreign_owner"` // who owns schema waybill, if this role does not
}

type table struct {
	name, root            pg.Name
	partitioned, unlogged bool
	estimatedRows         int64
	owner                 string
	owned, readable       bool
	filtered, forced      bool // row security applies to this role; it applies to the owner
	keyless               bool
	grantees              []string
}

func (t table) String() string { return t.name.String() }

type objects struct {
	Topics       bool     `json:"topics"`
	LargeObjects bool     `json:"large_objects"` // there are some, and the role may not read their pages
	Extensions   []string `json:"extensions"`
	Collations   []string `json:"collations"`
	Roles        []string `json:"roles"`
}

func (s *shard) read(ctx context.Context) (err error) {
	// Each query runs once, so preparing it wastes a round trip.
	s.conn, err = s.ConnectWith(ctx, func(d pg.Driver) { d.DefaultQueryExecMode = pgx.QueryExecModeExec })
	if err != nil {
		return err
	}
	steps := []pg.Step{func(q pg.Querier) error {
		return q.QueryRow(ctx, serverSQL).Scan(&s.server)
	}, func(q pg.Querier) (err error) {
		rows, _ := q.Query(ctx, strings.ReplaceAll(tablesSQL, "{{user_relation}}", pg.UserRelation), s.isSource) // CollectRows reports the error
		s.tables, err = pgx.CollectRows(rows, scanTable)
		return err
	}, func(q pg.Querier) (err error) {
		s.wide, err = pg.WidePublications(ctx, q, s.ignored)
		return err
	}}
	if s.isSource {
		steps = append(steps, func(q pg.Querier) error { return q.QueryRow(ctx, objectsSQL).Scan(&s.objects) })
	}
	if err := pg.Together(ctx, s.conn, steps...); err != nil {
		return fmt.Errorf("read the catalogs: %w", err)
	}
	if s.objects.Topics && s.server.ForeignOwner == "" {
		if s.pending, err = pg.PendingTopics(ctx, s.conn); err != nil {
			return err
		}
	}
	return s.probeRights(ctx)
}

func scanTable(row pgx.CollectableRow) (t table, err error) {
	err = row.Scan(&t.name.Schema, &t.name.Name, &t.root.Schema, &t.root.Name, &t.partitioned, &t.unlogged,
		&t.estimatedRows, &t.owner, &t.owned, &t.readable, &t.filtered, &t.forced, &t.keyless, &t.grantees)
	return t, err
}

func (s *shard) close() { pg.Close(s.conn) }

func (s *shard) major() int { return s.server.Version / 10000 }

// role is the role that Waybill connects as, quoted.
func (s *shard) role() string { return pg.Ident(s.server.Role) }

// proxied reports that something which speaks PostgreSQL's protocol stands before the server.
func (s *shard) proxied() bool { return s.conn.PgConn().PID() != s.server.PID }

func (s *shard) selected(selection schema.Selection) []table {
	return where(s.tables, func(t table) bool { return selection.Includes(t.name, t.root) })
}

func leaves(tables []table) []table {
	return where(tables, func(t table) bool { return !t.partitioned })
}
