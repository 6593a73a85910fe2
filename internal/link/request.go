package link

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf16"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
)

// A command does not reach into a node. It leaves a request on the lane's
// target, and whichever process owns the lane answers there.

type requestKind string

const (
	askSettle requestKind = "settle" // apply everything committed so far: rows, schema and sequences
	askVerify requestKind = "verify"
	askResync requestKind = "resync"
	askSkip   requestKind = "skip"
)

type request struct {
	ID       string   `json:"id"`
	Question question `json:"question"`
}

type question struct {
	Kind   requestKind   `json:"kind"`
	Verify VerifyOptions `json:"verify,omitzero"`
	Resync ResyncOptions `json:"resync,omitzero"`
	At     change.LSN    `json:"at,omitzero"` // the transaction to skip
}

type answer struct {
	Failure string            `json:"failure,omitempty"`
	Report  *reconcile.Report `json:"report,omitempty"`
	Outcome reconcile.Outcome `json:"outcome,omitzero"`
	Skipped *Skipped          `json:"skipped,omitempty"`
}

// patience is what an asker sits out.
type patience int

const (
	whileOwned   patience = iota // gives up if the lane has no owner
	whileWorking                 // gives up if the link is paused or blocked, or its target stays away
	always
)

var errUnowned = errors.New("no node owns the lane")

// ask waits for the answer of a lane's owner. A request lapses with its
// connection, so it is made again after the target restarts.
func (l *link) ask(ctx context.Context, source, target int, q question, p patience) (reply answer, err error) {
	lastReached := time.Now()
	for attempt := 0; ; attempt++ {
		err = l.To.Shards[target].With(ctx, func(conn *pgx.Conn) error {
			defer func() { lastReached = time.Now() }()
			reply, err = askOn(ctx, conn, l.lane(source), q, p)
			if errors.Is(err, errPaused) {
				return &pg.UserError{What: errPaused.Error(), Next: "run " + l.Command("resume")}
			}
			return err
		})
		switch {
		case ctx.Err() != nil && err != nil:
			return answer{}, context.Cause(ctx)
		case err == nil && reply.Failure != "":
			return answer{}, errors.New(reply.Failure)
		case !pg.Unavailable(err), p != always && time.Since(lastReached) > commandPatience:
			return reply, err
		}
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 20*time.Millisecond, time.Second)); err != nil {
			return answer{}, err
		}
	}
}

func askOn(ctx context.Context, conn *pgx.Conn, key laneKey, q question, p patience) (answer, error) {
	var id string
	err := conn.QueryRow(ctx, `WITH lapsed AS (DELETE FROM waybill.request WHERE NOT EXISTS (SELECT FROM pg_stat_get_activity(asker)))
		INSERT INTO waybill.request (link, source, question) VALUES ($1, $2, $3) RETURNING id::text`, key.link, key.source, asASCII(asJSON(q))).Scan(&id)
	if err != nil {
		return answer{}, fmt.Errorf("leave a request for the link's node: %w", err)
	}
	for began := time.Now(); ; {
		if err := pg.Sleep(ctx, min(10*time.Millisecond+time.Since(began)/200, requestPoll)); err != nil {
			return answer{}, err
		}
		var reply *answer
		var paused bool
		var blocked *string
		err := conn.QueryRow(ctx, `SELECT r.answer, l.paused, (SELECT reason FROM waybill.lane_status s
				WHERE s.link = r.link AND s.source = r.source AND state = 'blocked' AND since > r.asked_at
					AND NOT ($2 AND EXISTS (SELECT FROM waybill.lane h WHERE h.link = r.link AND h.source = r.source AND held <> '')))
			FROM waybill.request r JOIN waybill.link l ON l.id = r.link AND NOT l.dropping WHERE r.id = $1`,
			id, q.Resync.AcceptSource).Scan(&reply, &paused, &blocked)
		switch {
		case errors.Is(err, pgx.ErrNoRows):
			return answer{}, errDropped
		case err != nil:
			return answer{}, err
		case reply != nil:
			return *reply, nil
		case p == whileOwned:
			if owned, err := isOwned(ctx, conn, key); err != nil || !owned {
				return answer{}, errors.Join(err, errUnowned)
			}
		case p == whileWorking && paused:
			return answer{}, errPaused
		case p == whileWorking && blocked != nil && q.Kind != askSkip:
			return answer{}, &blockedError{*blocked}
		}
	}
}

// asASCII escapes the rest of some JSON's characters, so that a database of any encoding can hold it.
func asASCII(text string) string {
	var ascii strings.Builder
	for _, unit := range utf16.Encode([]rune(text)) {
		if unit < 0x80 {
			ascii.WriteByte(byte(unit))
		} else {
			fmt.Fprintf(&ascii, `\u%04x`, unit)
		}
	}
	return ascii.String()
}
