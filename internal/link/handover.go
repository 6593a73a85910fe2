package link

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/link/fence"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// A switchover or a failover retires a link, and its successor is an ordinary
// link the other way. What ties them together is one row on each side.
//
// The row on the new leader's home shard is the decision. Until it commits, the
// old link is whole and the attempt can be undone. After it, every step only goes forward.

var handoverComponent = pg.Component{Name: "handover", Steps: []string{`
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

// handover is a row of waybill.handover: a link's latest reversal, as one database knows it.
type handover struct {
	Family     string `json:"family"`     // the first link's id
	Generation int64  `json:"generation"` // counts the reversals
	Leads      bool   `json:"leads"`      // this database is on the side that takes writes
	Peers      []peer `json:"peers"`      // the other side's shards
	Retired    stored `json:"retired"`

	Planned  bool       `json:"planned"`   // the old source was fenced and drained
	SafeTime *time.Time `json:"safe_time"` // if not, what it committed before this is on the new one
	Covered  bool       `json:"covered"`   // the safe time is read, and the sequences are advanced
	Finished bool       `json:"finished"`  // the command got to its end
	Joined   bool       `json:"joined"`    // the old source is set to follow
}

// successorID needs no record, so what a killed switchover left can always be found.
func successorID(linkID string) string { return fmt.Sprintf("%.6x", sha256.Sum256([]byte(linkID))) }

// successor is the reverse link's row. It is paused until the old source has joined.
func (h *handover) successor() stored {
	row := h.Retired
	row.ID, row.Sources, row.Paused, row.Dropping = successorID(row.ID), nil, true, false
	return row
}

func (h *handover) fence() fence.Fence {
	f := fence.Fence{ID: h.Family}
	if len(h.Retired.Included)+len(h.Retired.Excluded) > 0 {
		f.Covers = (&link{stored: h.Retired}).selection().Includes
	}
	return f
}

// write is durable, and so makes durable what the lanes committed before it.
func (h *handover) write(ctx context.Context, conn *pgx.Conn, more ...string) error {
	return pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `INSERT INTO waybill.handover AS h SELECT * FROM json_populate_record(NULL::waybill.handover, $1)
			ON CONFLICT (family) DO UPDATE SET (generation, leads, peers, retired, planned, safe_time, covered, finished, joined) = (excluded.generation,
				excluded.leads, excluded.peers, excluded.retired, excluded.planned, excluded.safe_time, excluded.covered, excluded.finished, excluded.joined)
			WHERE h.generation <= excluded.generation`, asJSON(h))
		for _, sql := range append(more, durably.SQL) {
			if err == nil {
				_, err = tx.Exec(ctx, sql)
			}
		}
		return err
	})
}

// publish stores the leader's row on all its shards. The home's is the one that counts, so it goes last.
func (h *handover) publish(ctx context.Context, leader site.Site) error {
	for _, shard := range slices.Backward(leader.Shards) {
		if err := shard.With(ctx, func(conn *pgx.Conn) error { return h.write(ctx, conn) }); err != nil {
			return fmt.Errorf("record the handover on %s: %w", shard, err)
		}
	}
	return nil
}

func readHandovers(ctx context.Context, q pg.Querier) ([]handover, error) {
	return pg.Stored[handover](ctx, q, handoverComponent, "SELECT to_jsonb(h) FROM waybill.handover h ORDER BY family")
}

// handoverPatience is how long a command waits for another to finish with the same leader.
const handoverPatience = time.Minute

// withHandoverLock keeps apart the switchovers, failovers and rejoins that make one site the leader.
func withHandoverLock(ctx context.Context, leader site.Site, work func(home *pgx.Conn) error) error {
	return leader.Home().With(ctx, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, fmt.Sprintf("SET LOCAL lock_timeout = %d; SELECT pg_advisory_lock(1463900530, 0)", handoverPatience.Milliseconds()))
		if pg.Code(err) == pg.LockNotAvailable {
			return &pg.UserError{What: "another switchover, failover or rejoin is at work on " + leader.Home().String(), Next: "let it end, and try again", Err: err}
		}
		if err != nil {
			return err
		}
		return work(conn)
	})
}

// reorient reads the bearing again under the lock, and fails if the link has turned meanwhile.
func reorient(ctx context.Context, spec Spec, earlier bearing) (bearing, error) {
	b := orient(ctx, spec)
	if b.generation() != earlier.generation() {
		return b, &pg.UserError{What: "the link's direction changed, or one side stopped answering, while this command waited", Next: "see " + spec.Command("status")}
	}
	return b, nil
}

// nextHandover describes the reversal of a link.
func (b bearing) nextHandover(l *link) *handover {
	h := &handover{Family: l.ID, Generation: b.generation() + 1, Leads: true, Peers: l.Sources, Retired: l.stored}
	if b.last != nil {
		h.Family = b.last.Family
	}
	return h
}

// decide commits the decision. In the same transaction the old link ends on the home shard.
func (h *handover) decide(ctx context.Context, home *pgx.Conn) error {
	return h.write(ctx, home, "UPDATE waybill.link SET dropping = true WHERE id = "+pg.Literal(h.Retired.ID))
}

// onEach visits shards one after another.
func onEach(ctx context.Context, s site.Site, what string, visit func(*pgx.Conn) error) error {
	for _, shard := range s.Shards {
		if err := shard.With(ctx, visit); err != nil {
			return fmt.Errorf("%s on %s: %w", what, shard, err)
		}
	}
	return nil
}

// stopRetired ends the old link's lanes, on every shard before any is opened.
func (h *handover) stopRetired(ctx context.Context, b bearing) error {
	retired := &link{Spec: b.reversed(), stored: h.Retired}
	return onEach(ctx, b.From, "stop the old link", func(conn *pgx.Conn) error {
		if err := h.write(ctx, conn); err != nil {
			return err
		}
		return retired.stopForGood(ctx, conn)
	})
}

// open lets applications write to the new leader, with the triggers and foreign keys that were held back.
func (h *handover) open(ctx context.Context, b bearing) error {
	retired := &link{Spec: b.reversed(), stored: h.Retired}
	return onEach(ctx, b.From, "open the database for writes", func(conn *pgx.Conn) error {
		if err := retired.forget(ctx, conn); err != nil {
			return err
		}
		return h.fence().Lower(ctx, conn)
	})
}

// forgetHandovers removes from one shard the fence, and whatever else the
// link's reversals, finished or not, have left besides the link itself.
func forgetHandovers(ctx context.Context, conn *pgx.Conn, family string, spec Spec, otherLinks []string) error {
	if err := (fence.Fence{ID: family}).Remove(ctx, conn); err != nil {
		return err
	}
	for _, id := range otherLinks {
		if err := discard(ctx, conn, spec, id); err != nil {
			return err
		}
	}
	handovers, err := readHandovers(ctx, conn)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(handovers, func(h handover) bool { return h.Family != family }) {
		_, err := conn.Exec(ctx, "DELETE FROM waybill.handover WHERE family = $1", family)
		return err
	}
	return pg.Remove(ctx, conn, handoverComponent)
}

// discard removes a link that is not in use from one shard, whichever side of it that is.
func discard(ctx context.Context, conn *pgx.Conn, spec Spec, id string) error {
	links, err := readLinks(ctx, conn)
	if err != nil {
		return err
	}
	if at := slices.IndexFunc(links, func(l stored) bool { return l.ID == id }); at >= 0 {
		l := &link{Spec: spec, stored: links[at]}
		return errors.Join(l.stopForGood(ctx, conn), l.forget(ctx, conn))
	}
	readers, err := readRegistrations(ctx, conn)
	if err != nil || !slices.ContainsFunc(readers, func(r registration) bool { return r.Link == id }) {
		return err
	}
	return unregister(ctx, conn, id)
}
