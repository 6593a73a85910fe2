package state

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/link/fence"
	"waybill/internal/pg"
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
)`, `
ALTER TABLE waybill.handover ADD phase text, ADD one_way boolean, ADD together text[], ADD starts jsonb;
UPDATE waybill.handover h SET phase = ` + phaseOfVersion1 + `;
ALTER TABLE waybill.handover ALTER phase SET NOT NULL, DROP covered, DROP finished, DROP joined`,
}, Drop: "DROP TABLE waybill.handover"}

// phaseOfVersion1 is the phase of a row h from before there was such a column.
const phaseOfVersion1 = `CASE
  WHEN to_jsonb(h) @> '{"finished": true, "joined": true}' THEN 'joined'
  WHEN to_jsonb(h) @> '{"finished": true}' THEN 'opened'
  WHEN to_jsonb(h) @> '{"covered": true}' OR planned THEN 'ready'
  ELSE 'decided' END`

// Phase is how far a handover has come since its decision.
type Phase string

// The phases, in order.
const (
	Decided Phase = "decided" // the old link has ended
	Ready   Phase = "ready"   // all is stored that must be known before the new leader takes a write
	Opened  Phase = "opened"  // it takes writes, and its clients have been told
	Joined  Phase = "joined"  // the old source is set to follow
)

// Before reports whether p has yet to reach other.
func (p Phase) Before(other Phase) bool {
	order := []Phase{Decided, Ready, Opened, Joined}
	return slices.Index(order, p) < slices.Index(order, other)
}

// Handover is a row of waybill.handover: a link's latest reversal, as one database knows it.
type Handover struct {
	Family     string `json:"family"`     // the first link's id
	Generation int64  `json:"generation"` // counts the reversals
	Leads      bool   `json:"leads"`      // this database is on the side that takes writes
	Peers      []Peer `json:"peers"`      // the other side's shards
	Retired    Row    `json:"retired"`
	Phase      Phase  `json:"phase"`

	Planned  bool       `json:"planned"`   // the old source was fenced and drained
	SafeTime *time.Time `json:"safe_time"` // if not, what it committed before this is on the new one
	OneWay   bool       `json:"one_way"`   // there is no reverse link

	// Together has the Key of every handover of the same switchover. The first such row to commit decides them all.
	Together []string `json:"together"`

	// Starts has one entry for each of the leader's shards, once a switchover is Ready.
	Starts []Start `json:"starts"`
}

// Start is a shard of the new leader at the last instant at which the old source equals it.
type Start struct {
	Snapshot    string          `json:"snapshot"`
	Until       change.XID      `json:"until"`
	Landmark    cursor.Landmark `json:"landmark"`
	Time        time.Time       `json:"time"`
	Fingerprint string          `json:"fingerprint"`
	MapVersion  int64           `json:"map_version"`
}

// Key tells this handover from all others.
func (h *Handover) Key() string { return fmt.Sprintf("%s/%d", h.Family, h.Generation) }

// CutShort reports a handover whose command has to be run again. A failover's ends before the old source joins.
func (h *Handover) CutShort() bool { return h.Phase.Before(Opened) || h.Planned && h.Phase != Joined }

// AwaitRejoin makes it read as a failover whose old source has yet to return.
func (h *Handover) AwaitRejoin() { h.Planned, h.Phase = false, Opened }

// SuccessorID needs no record, so what a killed switchover left can always be found.
func SuccessorID(linkID string) string { return fmt.Sprintf("%.6x", sha256.Sum256([]byte(linkID))) }

// Successor is the reverse link's row. It is paused until the old source has joined.
func (h *Handover) Successor() Row {
	row := h.Retired
	row.ID, row.Sources, row.Paused, row.Dropping = SuccessorID(row.ID), nil, true, false
	row.Adopts, row.Reverses = false, true
	return row
}

// Fence is the family's fence.
func (h *Handover) Fence() fence.Fence {
	f := fence.Fence{ID: h.Family}
	if len(h.Retired.Included)+len(h.Retired.Excluded) > 0 {
		selection := h.Retired.Selection()
		f.Covers = func(name, root pg.Name) bool {
			if pg.HoldsMessages(name) {
				return len(selection.Tables) == 0
			}
			return selection.Includes(name, root)
		}
	}
	return f
}

// Write stores the row on one shard, whose HandoverTable is up to date.
// It is durable, and so makes durable what the lanes committed before it.
func (h *Handover) Write(ctx context.Context, conn *pgx.Conn) error { return h.write(ctx, conn, "") }

// Decide is Write for the new leader's home shard, where the old link ends in the same transaction.
func (h *Handover) Decide(ctx context.Context, home *pgx.Conn) error {
	return h.write(ctx, home, "UPDATE waybill.link SET dropping = true WHERE id = "+pg.Literal(h.Retired.ID))
}

// StartSuccessor is Write for a shard of the old source, where the reverse link starts in the same transaction.
func (h *Handover) StartSuccessor(ctx context.Context, conn *pgx.Conn) error {
	if h.OneWay {
		return h.Write(ctx, conn)
	}
	return h.write(ctx, conn, "UPDATE waybill.link SET paused = false WHERE id = "+pg.Literal(SuccessorID(h.Retired.ID)))
}

func (h *Handover) write(ctx context.Context, conn *pgx.Conn, also string) error {
	const columns = "generation, leads, peers, retired, phase, planned, safe_time, one_way, together, starts"
	_, err := conn.Exec(ctx, `INSERT INTO waybill.handover AS h
		SELECT * FROM json_populate_record(NULL::waybill.handover, `+pg.Literal(asJSON(h))+`)
		ON CONFLICT (family) DO UPDATE SET (`+columns+`) = (SELECT `+columns+` FROM (SELECT excluded.*) e)
		WHERE h.generation <= excluded.generation; `+also+"; "+job.Durably)
	return err
}

// Rehearse does on one shard of the new leader what Decide will, and changes nothing.
// So all that the old link wrote there is durable, and whatever would hold up the decision shows before it.
func (h *Handover) Rehearse(ctx context.Context, conn *pgx.Conn) error {
	_, err := conn.Exec(ctx, "UPDATE waybill.link SET dropping = dropping WHERE id = "+pg.Literal(h.Retired.ID)+"; "+job.Durably)
	return err
}

// Advance stores a later phase on the leader's shards. The home's row is the one that counts, so it goes last.
func (h *Handover) Advance(ctx context.Context, leader []*pgx.Conn, to Phase) error {
	if !h.Phase.Before(to) {
		return nil
	}
	h.Phase = to
	for _, conn := range slices.Backward(leader) {
		if err := h.Write(ctx, conn); err != nil {
			return fmt.Errorf("record the handover: %w", err)
		}
	}
	return nil
}

// ReadHandovers lists those that a database knows of.
func ReadHandovers(ctx context.Context, q pg.Querier) ([]Handover, error) {
	return pg.Stored[Handover](ctx, q, HandoverTable,
		"SELECT jsonb_build_object('phase', "+phaseOfVersion1+") || to_jsonb(h) FROM waybill.handover h ORDER BY family")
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
