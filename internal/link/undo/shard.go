package undo

import (
	"context"
	_ "embed" // the catalog query
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/link/state"
	"waybill/internal/pg"
)

// beginSQL gives up on a row that stays locked, since the rows that the undo has locked keep the application waiting.
const beginSQL = "BEGIN; SET LOCAL lock_timeout = '5s'; SET LOCAL work_mem = '64MB'; SET LOCAL default_statistics_target = 10"

// shard is the undo's transaction on one shard of the source. A plan writes only to its stages, and locks no row.
type shard struct {
	pg.Endpoint
	lane    string // by which history knows its transactions
	conn    *pgx.Conn
	tx      pgx.Tx
	writes  bool
	unwatch func()

	stages  map[*table]*stage
	ordered []*stage
	rules   []rule

	// needsTriggers says that the rules alone do not keep every constraint, so the server must.
	needsTriggers bool
	replica       bool     // the session fires neither ordinary triggers nor foreign keys
	silenced      []string // statements that enable what has been disabled
}

func (s *shard) begin(ctx context.Context, writes bool, read []state.Peer) (err error) {
	if s.conn, err = s.Connect(ctx); err != nil {
		return err
	}
	identity, err := pg.Identity(ctx, s.conn)
	if err != nil {
		return err
	}
	for _, p := range read {
		if p.Identity == identity && (s.lane == "" || p.Name == s.Name) { // a physical copy shares its original's identity
			s.lane = p.Key
		}
	}
	if read == nil {
		s.lane = identity
	} else if s.lane == "" {
		return &pg.UserError{What: "it is not the database that the history came from", Next: "check the source's address"}
	}
	begin := beginSQL
	if s.writes = writes; writes {
		if err := pg.Migrate(ctx, s.conn, state.UndoTables); err != nil {
			return err
		}
		s.unwatch = s.WatchLocks(ctx)
		begin += "; LOCK waybill.undone IN SHARE ROW EXCLUSIVE MODE" // one undo at a time
	}
	s.tx, err = s.conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: begin})
	return err
}

func (s *shard) close() {
	if s.tx != nil { // so that no lock outlives the command
		ctx, cancel := context.WithTimeout(context.Background(), state.CommandPatience)
		defer cancel()
		_ = s.tx.Rollback(ctx) // closing ends the transaction too
	}
	pg.Close(s.conn)
	if s.unwatch != nil {
		s.unwatch()
	}
}

func (s *shard) locking(strength string) string {
	if !s.writes {
		return ""
	}
	return " FOR " + strength
}

//go:embed triggers.sql
var triggersSQL string

// reaction is a trigger or a rule.
type reaction struct {
	Table, Object, Enabled string
	Guard                  bool // it is Waybill's, such as a range's fence, and must fire
}

// silenceTriggers keeps users' triggers and rules from firing, since the undo takes back what they did.
// Replica mode does that with no lock. Where it will not do, they are disabled until just before the commit.
func (s *shard) silenceTriggers(ctx context.Context) error {
	var tables []string
	for _, st := range s.ordered {
		tables = append(tables, "ONLY "+st.Name.SQL())
	}
	// No trigger, and so no fence, can be added from here on.
	if _, err := s.tx.Exec(ctx, "LOCK "+strings.Join(tables, ", ")+" IN ROW EXCLUSIVE MODE"); err != nil {
		return err
	}
	reactions, err := fromCatalog[reaction](ctx, s, triggersSQL)
	if err != nil {
		return err
	}
	if !s.needsTriggers && !slices.ContainsFunc(reactions, func(r reaction) bool { return r.Guard && r.Enabled == "O" }) {
		err := s.attempt(ctx, func() error { return s.exec(ctx, "SET LOCAL session_replication_role = replica") })
		if s.replica = err == nil; err != nil && pg.Code(err) != pg.InsufficientPrivilege {
			return err
		}
	}
	for _, r := range reactions {
		if r.Guard || r.Enabled != "A" && s.replica != (r.Enabled == "R") {
			continue
		}
		alter := "ALTER TABLE ONLY " + r.Table
		err := pg.ExecWithShortLocks(ctx, s.tx, "disable the triggers of "+r.Table, alter+" DISABLE "+r.Object)
		if pg.Code(err) == pg.InsufficientPrivilege {
			return &pg.UserError{What: "cannot keep " + r.Object + " on " + r.Table + " from firing again", Next: "connect as the table's owner", Err: err}
		}
		if err != nil {
			return err
		}
		s.silenced = append(s.silenced, alter+" ENABLE "+map[string]string{"A": "ALWAYS ", "R": "REPLICA "}[r.Enabled]+r.Object)
	}
	return nil
}

func (s *shard) exec(ctx context.Context, sql string) error {
	_, err := s.tx.Exec(ctx, sql)
	return err
}

// attempt runs work under a savepoint.
func (s *shard) attempt(ctx context.Context, work func() error) error {
	return pgx.BeginFunc(ctx, s.tx, func(pgx.Tx) error { return work() })
}

// undone is a row of waybill.undone.
type undone struct {
	XID        uint32    `json:"xid"`
	CommitTime time.Time `json:"commit_time"`
	By         uint32    `json:"by_xid"`
	At         time.Time `json:"undone_at"`

	// Each shard numbers its own transactions.
	Lane   string `json:"lane"`
	ByLane string `json:"by_lane"`
}

func readUndone(ctx context.Context, q pg.Querier) ([]undone, error) {
	return pg.Stored[undone](ctx, q, state.UndoTables, "SELECT to_jsonb(u) FROM waybill.undone u")
}

// hasUndone reports that one of the transactions was taken back by an undo that still stands.
// Its rows may have moved since, so the records of every shard count, and those of a former writer.
func (u *undoing) hasUndone(ctx context.Context) (bool, error) {
	records := slices.Clone(u.archive.undone)
	for _, s := range u.shards {
		more, err := readUndone(ctx, s.tx)
		if err != nil {
			return false, fmt.Errorf("%s: %w", s.Endpoint, err)
		}
		records = append(records, more...)
	}
	slices.SortFunc(records, func(a, b undone) int { return b.At.Compare(a.At) })
	type id struct {
		lane string
		xid  uint32
	}
	takenBack := map[id]bool{}
	for _, record := range records {
		if takenBack[id{record.ByLane, record.By}] {
			continue
		}
		takenBack[id{record.Lane, record.XID}] = true
		if slices.ContainsFunc(u.txns, func(t *transaction) bool { return t.XID == record.XID && t.Time.Equal(record.CommitTime) }) {
			return true, nil
		}
	}
	return false, nil
}

func (s *shard) noteUndone(ctx context.Context, txns []*transaction) error {
	var rows []string
	for _, t := range txns {
		rows = append(rows, fmt.Sprintf("(%d, '%s', pg_current_xact_id()::text::int8 & 4294967295, clock_timestamp(), %s, %s)",
			t.XID, t.Time.Format(time.RFC3339Nano), pg.Literal(t.Lane), pg.Literal(s.lane)))
	}
	return s.exec(ctx, "INSERT INTO waybill.undone VALUES "+strings.Join(rows, ", "))
}
