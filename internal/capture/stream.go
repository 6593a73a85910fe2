// Package capture reads a pgoutput slot, and hands its committed transactions
// to a Handler in commit order. A backlog is read in bulk through SQL, and live
// traffic over the replication protocol. A large transaction arrives before it
// commits, and waits on disk.
//
// Invariant: the slot moves only to positions that the caller has confirmed.
package capture

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// Handler receives transactions, one at a time and only those that changed a
// published row. It may block, and may keep what it is given.
type Handler interface {
	Begin(change.Txn) error
	Change(change.Change) error
	Commit() error
	// Idle says that nothing more is at hand, so that work held back for batching should start.
	Idle() error
}

// EarlyHandler is a Handler that can take a large transaction while it is still
// being decoded. Other transactions then come between its changes.
type EarlyHandler interface {
	Handler
	// BeginEarly is asked again at each of the transaction's segments, until it accepts.
	BeginEarly(xid uint32) (bool, error)
	ChangeEarly(change.Change) error
	CommitEarly(change.Txn) error
}

// ErrTakenBack reports that some changes that an EarlyHandler took were rolled back, or that this stream cannot bring their commit.
var ErrTakenBack = errors.New("changes that were taken early must be read again")

// ErrPublicationGone reports that the stream has a gap where its publication did not exist.
var ErrPublicationGone = errors.New("the publication was dropped")

// ErrSlotGone reports a slot that was dropped or has lost its WAL.
var ErrSlotGone = errors.New("the slot is gone")

// ErrNeedsText reports a value that has no binary form. The same position reads well as text.
var ErrNeedsText = errors.New("a published type has no binary form")

// Stream says what to read.
type Stream struct {
	Source      pg.Endpoint
	Slot        string
	Publication string
	SpoolDir    string
	Binary      bool

	// From skips transactions that committed before it. The server silently
	// raises it to the slot's confirmed position.
	From change.LSN

	// Borrow reads a temporary copy of the slot, and leaves the slot to its owner.
	Borrow bool

	// Bulk allows a backlog to be read through SQL.
	Bulk bool

	// Confirmed is polled, from other goroutines, for how far the slot may move;
	// 0 leaves it. Given a Txn's LSN, the next stream starts with that Txn.
	Confirmed func() change.LSN
}

// Run reads until ctx ends or something fails. It never returns nil.
func (s Stream) Run(ctx context.Context, h Handler) error {
	return s.with(ctx, h, func(r *reading) error {
		if s.Bulk {
			if err := r.drainBacklog(ctx); err != nil {
				return err
			}
		}
		return r.follow(ctx)
	})
}

// Peek reads what the slot holds now, and leaves the slot as it is.
func (s Stream) Peek(ctx context.Context, h Handler) error {
	s.Borrow = true
	return s.with(ctx, h, func(r *reading) error {
		at, err := r.locate(ctx)
		for end := at.end; err == nil && r.position < end; {
			at.end = end
			at, err = r.readChunk(ctx, at)
		}
		return err
	})
}

// reading is one connection's pass over a Stream.
type reading struct {
	Stream
	conn     *pgconn.PgConn
	decoder  *decoder
	position change.LSN // everything that committed before it has been handled
	copied   string     // the temporary copy of the slot, once there is one
	warning  error

	toldOfStandby bool
}

// Streaming early keeps a large transaction out of the source's memory and off its disk.
const limitDecodingMemory = `SELECT set_config(name, '4MB', false) FROM pg_settings
	WHERE name = 'logical_decoding_work_mem' AND setting::int > 4096`

// Compressed values can make the result of a read through SQL many times as large as its WAL. Not every role may bound it.
const limitTemporaryFiles = `DO $$ BEGIN
	IF current_setting('temp_file_limit') = '-1' THEN SET temp_file_limit = '2GB'; END IF;
	EXCEPTION WHEN insufficient_privilege THEN END $$`

func (s Stream) with(ctx context.Context, h Handler, read func(*reading) error) error {
	r := &reading{Stream: s, decoder: newDecoder(h, s.SpoolDir), position: s.From}
	defer r.decoder.reset()
	var err error
	onNotice := func(n *pgconn.Notice) { r.notice((*pgconn.PgError)(n)) }
	if r.conn, err = connect(ctx, s.Source, onNotice, limitDecodingMemory, limitTemporaryFiles); err != nil {
		return err
	}
	defer hangUp(r.conn)
	err = read(r)
	var fromHandler handlerError
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.As(err, &fromHandler):
		return fromHandler.error
	case pg.Code(err) == pg.UndefinedFunction && s.Binary:
		err = fmt.Errorf("%w: %w", ErrNeedsText, err)
	case pg.Code(err) == pg.UndefinedObject && inDecoding(err):
		err = fmt.Errorf("%w: %w", ErrPublicationGone, err)
	case pg.Code(err) == pg.UndefinedObject:
		err = fmt.Errorf("%w: %w", ErrSlotGone, err)
	}
	return fmt.Errorf("read slot %s on %s: %w", s.Slot, s.Source, err)
}

// notice catches the warning with which PostgreSQL 18 skips a missing publication's changes.
// The same code from outside the plugin says that the stream waits for a standby.
func (r *reading) notice(n *pgconn.PgError) {
	switch {
	case n.Code != "55000":
	case inDecoding(n):
		r.warning = ErrPublicationGone
	case !r.toldOfStandby:
		r.toldOfStandby = true
		slog.Warn("the source holds the stream back", "source", r.Source.Name, "reason", n.Message)
	}
}

// inDecoding tells an error of the output plugin from one about the slot itself.
func inDecoding(err error) bool {
	serverErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && serverErr.Where != ""
}

// options are pgoutput's, as names and values in turn.
func (s Stream) options() []string {
	return []string{
		"proto_version", "2", "streaming", "on",
		"publication_names", pg.Ident(s.Publication), "binary", fmt.Sprint(s.Binary),
	}
}

func (s Stream) confirmed() change.LSN {
	if s.Confirmed == nil || s.Borrow {
		return 0
	}
	return s.Confirmed()
}
