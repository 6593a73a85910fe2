package link

import (
	"cmp"
	"context"
	_ "embed" // the stored schemas
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/trust"
)

var (
	//go:embed target.sql
	targetSQL string
	//go:embed target_2.sql
	target2SQL string
	//go:embed target_3.sql
	target3SQL string
	//go:embed source.sql
	sourceSQL string

	targetComponent = pg.Component{Name: "link", Steps: []string{targetSQL, target2SQL, target3SQL}, Drop: `
		DROP FUNCTION waybill.advance, waybill.guard;
		DROP TABLE waybill.link, waybill.cursor, waybill.lane, waybill.global_horizon, waybill.reached, waybill.verdict, waybill.lane_status, waybill.request`}
	sourceComponent = pg.Component{Name: "reader", Steps: []string{sourceSQL}, Drop: "DROP TABLE waybill.reader, waybill.heartbeat"}
)

// The last link to leave a database takes Waybill's tables with it. These locks keep a new link from arriving meanwhile.
const (
	linkLock     = 1463900502 // on a target
	registryLock = 1463900531 // on a source
)

func holding(ctx context.Context, conn *pgx.Conn, lock int, work func() error) error {
	if _, err := conn.Exec(ctx, fmt.Sprintf("SELECT pg_advisory_lock(%d, 0)", lock)); err != nil {
		return err
	}
	err := work()
	_, unlockErr := conn.Exec(ctx, fmt.Sprintf("SELECT pg_advisory_unlock(%d, 0)", lock))
	return cmp.Or(err, unlockErr)
}

// notOwner is the SQLSTATE with which a target refuses a writer of an old epoch.
const notOwner = "WB002"

// phase is how far a lane's first copy has come.
type phase string

const (
	phaseNew     phase = "new"
	phaseCopying phase = "copying" // the tables exist
	phaseCopied  phase = "copied"  // the rows are there, and the indexes may not be
	phaseReady   phase = "ready"
)

// laneKey names a lane within its target shard.
type laneKey struct{ link, source string }

// cursor is a row of waybill.cursor.
type cursor struct {
	epoch       int64
	last        change.Txn
	shipTime    time.Time // everything that committed before it is on the target
	rowsApplied int64
	decision    string // the last atomic batch that this shard decided to commit
}

// record is a row of waybill.lane.
type record struct {
	Phase phase `json:"phase"`
	landmark
	trust.Source // as last trusted, or loaded from

	// Snapshot is the one that a copy or a recovery loaded. The stream skips
	// what it covers, until Heartbeat, which was written after it, goes by.
	// SnapshotUntil is that heartbeat's Xmax, which any later one exceeds.
	Snapshot      string     `json:"snapshot"`
	SnapshotUntil change.XID `json:"snapshot_until"`

	// Fingerprint is the source's catalog as the target last matched it in full.
	Fingerprint string `json:"fingerprint"`

	// Polled names the tables that no stream can carry, each with the reason.
	Polled []string `json:"polled"`

	// Placed is the link's assignments, as the lane last shipped by them.
	Placed map[string]string `json:"placed"`

	// Stale tables have had changes skipped, and Drift lists keys whose update or
	// delete found no row. Both are owed a reconcile, which accounts for them.
	Stale []change.OID              `json:"stale"`
	Drift map[change.OID][][]string `json:"drift"`

	// Up to CarefulUntil transactions go one by one, to find the one that the
	// target rejects. Blocked is the reason once that is the one at CarefulUntil.
	CarefulUntil change.LSN `json:"careful_until"`
	Blocked      string     `json:"blocked"`

	// Recovery is why one is due. From then on the stream alone cannot make the target whole.
	Recovery string `json:"recovery"`
	Forked   bool   `json:"forked"`
	Held     string `json:"held"` // why it waits for a person to accept its source

	Recoveries    int64 `json:"recoveries"`
	RowsRecovered int64 `json:"rows_recovered"`
	RowsSaved     int64 `json:"rows_saved"`
	RowsDiscarded int64 `json:"rows_discarded"`
	RowsDrifted   int64 `json:"rows_drifted"`
	RangesGained  int64 `json:"ranges_gained"`
}

// landmark is a heartbeat, and the history in which its horizon means something.
type landmark struct {
	Cluster   string     `json:"cluster"`
	Timeline  int64      `json:"timeline"`
	Heartbeat string     `json:"heartbeat"`
	Horizon   change.XID `json:"horizon"`
}

func (r *record) isStale(table change.OID) bool {
	_, found := slices.BinarySearch(r.Stale, table)
	return found
}

func (r *record) markStale(tables ...change.OID) {
	r.Stale = slices.Concat(r.Stale, tables)
	slices.Sort(r.Stale)
	r.Stale = slices.Compact(r.Stale)
}

// readPosition reports false if either half of the position is missing.
func readPosition(ctx context.Context, q pg.Querier, key laneKey) (c cursor, r record, found bool, err error) {
	var commitTime, shipTime *time.Time
	err = q.QueryRow(ctx, `SELECT c.epoch, (c.lsn - '0/0')::int8, c.xid, c.commit_time, c.ship_time, c.rows_applied, c.decision,
			to_jsonb(l) - 'published'
		FROM waybill.cursor c JOIN waybill.lane l USING (link, source) WHERE link = $1 AND source = $2`, key.link, key.source).
		Scan(&c.epoch, &c.last.LSN, &c.last.XID, &commitTime, &shipTime, &c.rowsApplied, &c.decision, &r)
	if errors.Is(err, pgx.ErrNoRows) {
		return cursor{}, record{}, false, nil
	}
	if commitTime != nil {
		c.last.Time = *commitTime
	}
	if shipTime != nil {
		c.shipTime = *shipTime
	}
	return c, r, err == nil, err
}

func (c cursor) statement(key laneKey) apply.Statement {
	return apply.Statement{SQL: "SELECT waybill.advance($1, $2, $3, $4, $5, $6, $7, $8, $9)", Args: []string{
		key.link, key.source, strconv.FormatInt(c.epoch, 10), c.last.LSN.String(), strconv.FormatUint(uint64(c.last.XID), 10),
		timeText(c.last.Time), timeText(c.shipTime), strconv.FormatInt(c.rowsApplied, 10), c.decision,
	}}
}

func timeText(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(time.RFC3339Nano)
}

const recordColumns = `phase, cluster, timeline, heartbeat, horizon, snapshot, snapshot_until, fingerprint, polled, stale,
	drift, careful_until, blocked, recovery, forked, recoveries, rows_recovered, rows_saved, rows_discarded, rows_drifted,
	ranges_gained, placed, source_identity, source_address, held`

func (r record) statement(key laneKey) apply.Statement {
	return apply.Statement{SQL: `UPDATE waybill.lane SET (` + recordColumns + `) = (
		SELECT ` + recordColumns + ` FROM json_populate_record(NULL::waybill.lane, $3)) WHERE link = $1 AND source = $2`,
		Args: []string{key.link, key.source, asJSON(r)}}
}

func (m landmark) statement(key laneKey) apply.Statement {
	return apply.Statement{SQL: `INSERT INTO waybill.global_horizon VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (link, source)
		DO UPDATE SET cluster = $3, timeline = $4, heartbeat = $5, horizon = $6`, Args: []string{
		key.link, key.source, m.Cluster, strconv.FormatInt(m.Timeline, 10), m.Heartbeat, strconv.FormatUint(uint64(m.Horizon), 10),
	}}
}

// membership maps each published table to its entry in the publication. The
// entry is new if the table was taken out and put back.
type membership = map[change.OID]change.OID

func membershipStatement(key laneKey, m membership) apply.Statement {
	return apply.Statement{
		SQL:  "UPDATE waybill.lane SET published = $3 WHERE link = $1 AND source = $2",
		Args: []string{key.link, key.source, asJSON(m)},
	}
}

// durably makes the commit wait for the target's disk, and for its synchronous standbys.
var durably = apply.Statement{SQL: "SELECT set_config('synchronous_commit', 'on', true)"}

// asJSON encodes this package's plain structs and maps, which cannot fail.
func asJSON[T any](value T) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("encode %T: %v", value, err))
	}
	return string(text)
}

func execute(ctx context.Context, conn *pgx.Conn, statements ...apply.Statement) error {
	for _, s := range statements {
		arguments := make([][]byte, len(s.Args))
		for i, argument := range s.Args {
			arguments[i] = []byte(argument)
		}
		if _, err := conn.PgConn().ExecParams(ctx, s.SQL, arguments, nil, nil, nil).Close(); err != nil {
			return err
		}
	}
	return nil
}
