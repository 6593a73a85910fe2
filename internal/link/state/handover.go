package state

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/link/fence"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// A switchover or a failover retires a link, and its successor is an ordinary
// link the other way. What ties them together is one row on each side.

// HandoverTable holds those rows.
var HandoverTable = pg.Component{Name: "handover", Steps: []string{`
CREATE TABLE waybill.handover (
  family text PRIMARY KEY,
  generation bigint NOT NULL,
  leads boolean NOT NULL,
  peers jsonb NOT NULL,
  retired jsonb NOT NULL,
  planned boolean NOT NULL,
  safe_time timestamptz,
  covered boolean NOT NULL,
  finished boolean NOT NULL,
  joined boolean NOT NULL
)`}, Drop: "DROP TABLE waybill.handover"}

// Handover is a row of waybill.handover: a link's latest reversal, as one database knows it.
type Handover struct {
	Family     string `json:"family"`     // the first link's id
	Generation int64  `json:"generation"` // counts the reversals
	Leads      bool   `json:"leads"`      // this database is on the side that takes writes
	Peers      []Peer `json:"peers"`      // the other side's shards
	Retired    Row    `json:"retired"`

	Planned  bool       `json:"planned"`   // the old source was fenced and drained
	SafeTime *time.Time `json:"safe_time"` // if not, what it committed before this is on the new one
	Covered  bool       `json:"covered"`   // the safe time is read, and the sequences are advanced
	Finished bool       `json:"finished"`  // the command got to its end
	Joined   bool       `json:"joined"`    // the old source is set to follow
}

// SuccessorID needs no record, so what a killed switchover left can always be found.
func SuccessorID(linkID string) string { return fmt.Sprintf("%.6x", sha256.Sum256([]byte(linkID))) }

// Successor is the reverse link's row. It is paused until the old source has joined.
func (h *Handover) Successor() Row {
	row := h.Retired
	row.ID, row.Sources, row.Paused, row.Dropping = SuccessorID(row.ID), nil, true, false
	return row
}

// Fence is the family's fence.
func (h *Handover) Fence() fence.Fence {
	f := fence.Fence{ID: h.Family}
	if len(h.Retired.Included)+len(h.Retired.Excluded) > 0 {
		f.Covers = h.Retired.Selection().Includes
	}
	return f
}

// Write stores the row on one shard. It is durable, and so makes durable what the lanes committed before it.
func (h *Handover) Write(ctx context.Context, conn *pgx.Conn) error { return h.write(ctx, conn, "") }

// Decide is Write for the new leader's home shard, where the old link ends in the same transaction.
func (h *Handover) Decide(ctx context.Context, home *pgx.Conn) error {
	return h.write(ctx, home, "UPDATE waybill.link SET dropping = true WHERE id = "+pg.Literal(h.Retired.ID))
}

// StartSuccessor is Write for a shard of the old source, where the reverse link starts in the same transaction.
func (h *Handover) StartSuccessor(ctx context.Context, conn *pgx.Conn) error {
	return h.write(ctx, conn, "UPDATE waybill.link SET paused = false WHERE id = "+pg.Literal(SuccessorID(h.Retired.ID)))
}

func (h *Handover) write(ctx context.Context, conn *pgx.Conn, also string) error {
	const columns = "generation, leads, peers, retired, planned, safe_time, covered, finished, joined"
	_, err := conn.Exec(ctx, `INSERT INTO waybill.handover AS h
		SELECT * FROM json_populate_record(NULL::waybill.handover, `+pg.Literal(asJSON(h))+`)
		ON CONFLICT (family) DO UPDATE SET (`+columns+`) = (SELECT `+columns+` FROM (SELECT excluded.*) e)
		WHERE h.generation <= excluded.generation; `+also+"; "+job.Durably)
	return err
}

// Publish stores the leader's row on all its shards. The home's is the one that counts, so it goes last.
func (h *Handover) Publish(ctx context.Context, leader site.Site) error {
	for _, shard := range slices.Backward(leader.Shards) {
		if err := shard.With(ctx, func(conn *pgx.Conn) error { return h.Write(ctx, conn) }); err != nil {
			return fmt.Errorf("record the handover on %s: %w", shard, err)
		}
	}
	return nil
}

// ReadHandovers lists those that a database knows of.
func ReadHandovers(ctx context.Context, q pg.Querier) ([]Handover, error) {
	return pg.Stored[Handover](ctx, q, HandoverTable, "SELECT to_jsonb(h) FROM waybill.handover h ORDER BY family")
}

// ForgetHandovers removes from one shard the fence, and whatever else the
// link's reversals, finished or not, have left besides the link itself.
func ForgetHandovers(ctx context.Context, conn *pgx.Conn, family string, spec Spec, otherLinks []string) error {
	if err := (fence.Fence{ID: family}).Remove(ctx, conn); err != nil {
		return err
	}
	for _, id := range otherLinks {
		if err := Discard(ctx, conn, spec, id); err != nil {
			return err
		}
	}
	handovers, err := ReadHandovers(ctx, conn)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(handovers, func(h Handover) bool { return h.Family != family }) {
		_, err := conn.Exec(ctx, "DELETE FROM waybill.handover WHERE family = $1", family)
		return err
	}
	return pg.Remove(ctx, conn, HandoverTable)
}
