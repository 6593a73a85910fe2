package job

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf16"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// A command does not reach into a node. It leaves a request in the job's
// database, and whichever process owns the job answers there.

// A process id can be used again, but only by a session that began later.
const askerAliveSQL = "EXISTS (SELECT FROM pg_stat_get_activity(r.asker) a WHERE coalesce(a.backend_start <= r.asked_at, true))"

// answersChannel wakes the commands that wait in a database.
const answersChannel = "waybill_answers"

// ErrForgotten reports that a job was removed while a request waited for it.
var ErrForgotten = errors.New("it was dropped")

// Kind is a kind of request, with the types of its question and its answer.
type Kind[Q, A any] string

// Request is a question as the owner receives it.
type Request struct {
	ID       string          `json:"id"`
	Kind     string          `json:"kind"`
	Question json.RawMessage `json:"question"`
}

// inbox is the requests that a lease has fetched, until their askers have their answers or have left.
type inbox struct {
	requests []Request
	answered []string
	stale    bool // a notification has come since the last fetch
	arrived  func()
}

func (in *inbox) ids() []string {
	ids := slices.Concat([]string{""}, in.answered)
	for _, r := range in.requests {
		ids = append(ids, r.ID)
	}
	return ids
}

func (l *Lease) receive(open []string, fresh []Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	in := &l.inbox
	in.requests = slices.DeleteFunc(append(in.requests, fresh...), func(r Request) bool { return !slices.Contains(open, r.ID) })
	in.answered = slices.DeleteFunc(in.answered, func(id string) bool { return !slices.Contains(open, id) })
	if len(fresh) > 0 && in.arrived != nil {
		in.arrived()
	}
}

// OnRequest has arrived called, from another goroutine, for each new request. It must not wait or use the lease.
func (l *Lease) OnRequest(arrived func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inbox.arrived = arrived
}

// Asked is a request that waits for its answer.
type Asked[Q, A any] struct {
	Question Q
	id       string
	lease    *Lease
}

// Pending lists a lease's requests of this kind, oldest first. Each stays pending until it is answered.
func (k Kind[Q, A]) Pending(l *Lease) []Asked[Q, A] {
	l.mu.Lock()
	defer l.mu.Unlock()
	var pending []Asked[Q, A]
	for _, r := range l.inbox.requests {
		asked := Asked[Q, A]{id: r.ID, lease: l}
		if r.Kind == string(k) && json.Unmarshal(r.Question, &asked.Question) == nil {
			pending = append(pending, asked)
		}
	}
	return pending
}

// Answer ends the asker's wait, with failure if that is not nil.
func (a Asked[Q, A]) Answer(ctx context.Context, answer A, failure error) error {
	text, err := asciiJSON(answer)
	if err != nil {
		return err
	}
	l := a.lease
	err = l.with(ctx, func(conn *pgx.Conn) error {
		var message *string
		if failure != nil {
			message = new(pg.Storable(conn.PgConn(), failure.Error()))
		}
		_, err := conn.Exec(ctx, "UPDATE waybill.job_request SET answer = $2, failure = $3 WHERE id = $1 RETURNING pg_notify('"+answersChannel+"', '')",
			pg.Once, a.id, text, message)
		return err
	})
	if err != nil {
		return fmt.Errorf("answer a request: %w", err)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inbox.requests = slices.DeleteFunc(l.inbox.requests, func(r Request) bool { return r.ID == a.id })
	l.inbox.answered = append(l.inbox.answered, a.id)
	return nil
}

// Wait is how a job stands while a request waits for its answer.
type Wait struct {
	Owned         bool
	State, Reason string // the owner's report, if it is a new one since the request was made
}

// Ask waits for the owner's answer, until keepWaiting returns an error. The
// request lapses with conn, which the caller must close afterwards.
func (k Kind[Q, A]) Ask(ctx context.Context, conn *pgx.Conn, j Job, question Q, keepWaiting func(Wait) error) (answer A, err error) {
	text, err := asciiJSON(question)
	if err != nil {
		return answer, err
	}
	var id string
	err = pg.Together(ctx, conn, pg.Do(ctx, "LISTEN "+answersChannel), func(q pg.Querier) error {
		return q.QueryRow(ctx, `WITH lapsed AS (DELETE FROM waybill.job_request r WHERE NOT `+askerAliveSQL+`)
			INSERT INTO waybill.job_request (job, kind, question) VALUES ($1, $2, $3) RETURNING id::text, `+j.notifySQL(),
			j.Name, string(k), text).Scan(&id, nil)
	})
	if err != nil {
		return answer, fmt.Errorf("leave a request for the owner of %s: %w", j.Name, err)
	}
	poll := `SELECT r.answer, r.failure, EXISTS (SELECT ` + pg.LockJobOwner.HoldersSQL(j.Key()) + `), coalesce(s.state, ''), coalesce(s.reason, '')
		FROM waybill.job_request r LEFT JOIN waybill.job_status s ON s.job = r.job AND s.since > r.asked_at WHERE r.id = $1`
	for began := time.Now(); ; {
		if err := pg.AwaitNotification(ctx, conn, min(10*time.Millisecond+time.Since(began)/2, 500*time.Millisecond)); err != nil {
			return answer, err
		}
		var reply []byte
		var failure *string
		var wait Wait
		err := conn.QueryRow(ctx, poll, id).Scan(&reply, &failure, &wait.Owned, &wait.State, &wait.Reason)
		switch {
		case errors.Is(err, pgx.ErrNoRows):
			return answer, ErrForgotten
		case err != nil:
			return answer, err
		case failure != nil:
			err := errors.Join(json.Unmarshal(reply, &answer), errors.New(*failure))
			return answer, err
		case reply != nil:
			err := json.Unmarshal(reply, &answer)
			return answer, err
		}
		if err := keepWaiting(wait); err != nil {
			return answer, err
		}
	}
}

// asciiJSON escapes all other characters, so that a database of any encoding can hold it.
func asciiJSON[T any](value T) (string, error) {
	text, err := json.Marshal(value)
	var ascii strings.Builder
	for _, unit := range utf16.Encode([]rune(string(text))) {
		if unit < 0x80 {
			ascii.WriteByte(byte(unit))
		} else {
			fmt.Fprintf(&ascii, `\u%04x`, unit)
		}
	}
	return ascii.String(), err
}
