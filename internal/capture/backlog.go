package capture

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/task"
)

const (
	// A backlog smaller than this is not worth a second pass over its WAL.
	minBacklogBytes = 16 << 20

	// A call returns nothing until it ends, so chunks are what overlaps reading with applying.
	// Bytes alone would mislead: WAL that is mostly page images decodes ten times as fast.
	chunkBytes    = 64 << 20
	chunkMessages = 300_000

	// A call stores its whole result on the source's disk, so none reads more WAL than this.
	maxChunkBytes = 512 << 20

	// Larger transactions cannot be read in chunks: a call that ends inside one leaves all of it to the next.
	maxBytesPerTxn = 64 << 10

	advanceEvery = 2 * time.Second

	// While the caller applies the end of a backlog, what follows is read this often, for at most so long.
	lingerEvery = 20 * time.Millisecond
	lingerFor   = 10 * time.Second
)

// place is where the slot being read stands in the source's WAL.
type place struct {
	restart, end change.LSN
	transactions uint64 // begun since the oldest that the slot needs
	bounded      bool   // the source limits the session's temporary files
}

// locate also raises r.position to the slot's confirmed position.
func (r *reading) locate(ctx context.Context) (place, error) {
	slot := r.Slot
	if r.copied != "" {
		slot = r.copied
	}
	results, err := r.conn.Exec(ctx, `SELECT restart_lsn, confirmed_flush_lsn, pg_current_wal_flush_lsn(), age(catalog_xmin),
			current_setting('temp_file_limit') <> '-1'
		FROM pg_replication_slots WHERE restart_lsn IS NOT NULL AND slot_name = `+pg.Literal(slot)).ReadAll()
	if err != nil {
		return place{}, err
	}
	if len(results[0].Rows) == 0 {
		return place{}, ErrSlotGone
	}
	var at place
	var confirmed change.LSN
	row := results[0].Rows[0]
	at.bounded = string(row[4]) == "t"
	at.transactions, err = strconv.ParseUint(string(row[3]), 10, 64)
	err = errors.Join(err, at.restart.UnmarshalText(row[0]), confirmed.UnmarshalText(row[1]), at.end.UnmarshalText(row[2]))
	r.position = max(r.position, confirmed)
	return at, err
}

// copySlot makes the temporary slot that reads may consume: they do so even if their results are lost.
func (r *reading) copySlot(ctx context.Context) error {
	if r.copied != "" {
		return nil
	}
	name := fmt.Sprint(r.Slot, copyInfix, r.conn.PID())
	sql := fmt.Sprintf("SELECT pg_copy_logical_replication_slot(%s, '%s', true);", pg.Literal(r.Slot), name)
	if err := r.conn.Exec(ctx, sql).Close(); err != nil {
		return err
	}
	r.copied = name
	return r.conn.Exec(ctx, fmt.Sprintf(`SELECT pg_replication_slot_advance(slot_name, '%[1]s') FROM pg_replication_slots
		WHERE slot_name = '%[2]s' AND confirmed_flush_lsn < '%[1]s'`, r.position, name)).Close()
}

// drainBacklog reads through SQL for as long as that is the quicker way. The walsender makes a system call for each message.
func (r *reading) drainBacklog(ctx context.Context) error {
	at, err := r.locate(ctx)
	if err != nil || at.end < r.position+minBacklogBytes {
		return err
	}
	read := r.readChunks
	if held := at.end - at.restart; uint64(held) > at.transactions*maxBytesPerTxn {
		if held > maxChunkBytes || !at.bounded || at.end-r.position < held/2 || isPaced(r.conn.Conn()) {
			return nil
		}
		read = r.readWhole
	}
	stop := r.keepAdvancing(ctx)
	if err = read(ctx, at); err == nil {
		err = r.linger(ctx)
	}
	stop()
	switch {
	case outOfRoom(err) && !r.decoder.begun && r.decoder.earlyXID == 0:
		return r.dropCopy(ctx) // a borrower then makes a new one
	case err != nil || r.Borrow:
		return err
	}
	if err := r.dropCopy(ctx); err != nil {
		return err
	}
	return r.moveRestart(ctx, r.Slot)
}

// readWhole reads in one call. The handler may take a large transaction before its commit arrives, since no call follows to repeat it.
func (r *reading) readWhole(ctx context.Context, at place) error {
	r.decoder.early, _ = r.decoder.handler.(EarlyHandler)
	_, err := r.readUpTo(ctx, at.end, math.MaxInt32)
	if r.decoder.early = nil; err == nil && r.decoder.earlyXID != 0 {
		return handlerError{ErrTakenBack} // it has committed since the call began
	}
	return err
}

// linger reads on from the copy until the real slot can leave the backlog behind. The walsender would otherwise decode it again.
func (r *reading) linger(ctx context.Context) error {
	if err := r.moveRestart(ctx, r.copied); err != nil || r.Borrow {
		return err
	}
	var past change.LSN // the backlog
	for began := time.Now(); time.Since(began) < lingerFor; {
		at, err := r.locate(ctx)
		past = cmp.Or(past, at.restart)
		if err != nil || r.confirmed() > past || r.position-at.restart > minBacklogBytes {
			return err
		}
		if at.end > r.position {
			_, err = r.readChunk(ctx, at)
		}
		if err := cmp.Or(err, pg.Sleep(ctx, lingerEvery)); err != nil {
			return err
		}
	}
	return nil
}

// moveRestart brings a slot's restart position as near as it can come to the confirmed one. A read moves it only to the first chance that it meets.
func (r *reading) moveRestart(ctx context.Context, slot string) error {
	return r.conn.Exec(ctx, fmt.Sprintf(`SELECT pg_replication_slot_advance(slot_name, confirmed_flush_lsn) FROM pg_replication_slots
		WHERE slot_name = %s AND confirmed_flush_lsn - restart_lsn > %d`, pg.Literal(slot), minBacklogBytes)).Close()
}

func (r *reading) readChunks(ctx context.Context, at place) (err error) {
	task := progress.Start(ctx, "reading the backlog of "+r.Source.Name, int64(at.end-r.position), progress.Bytes)
	defer task.Done()
	for end := at.end; r.position < end && r.position-at.restart < maxChunkBytes; {
		from := r.position
		if at, err = r.readChunk(ctx, at); err != nil {
			return err
		}
		task.Add(int64(r.position - from))
		if at.end > r.position+minBacklogBytes {
			end = at.end
		}
	}
	return nil
}

func (r *reading) dropCopy(ctx context.Context) error {
	// An error has already dropped the session's temporary slots.
	sql := "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = " + pg.Literal(r.copied)
	r.copied = ""
	return r.conn.Exec(ctx, sql).Close()
}

// outOfRoom reports that the source has no slot or no temporary space to spare.
func outOfRoom(err error) bool {
	_, fromHandler := errors.AsType[handlerError](err)
	return !fromHandler && strings.HasPrefix(pg.Code(err), "53")
}

// Each call reads again from the restart position, so a chunk is at least that long.
func (r *reading) readChunk(ctx context.Context, at place) (place, error) {
	return r.readUpTo(ctx, min(r.position+max(chunkBytes, r.position-at.restart), at.end), chunkMessages)
}

func (r *reading) readUpTo(ctx context.Context, upto change.LSN, messages int) (place, error) {
	if err := r.copySlot(ctx); err != nil {
		return place{}, err
	}
	options := r.options()
	for i, option := range options {
		options[i] = pg.Literal(option)
	}
	sql := fmt.Sprintf("COPY (SELECT data FROM pg_logical_slot_get_binary_changes('%s', '%s', %d, %s)) TO STDOUT (FORMAT binary)",
		r.copied, upto, messages, strings.Join(options, ", "))
	rows := &copyRows{reading: r}
	_, err := r.conn.CopyTo(ctx, rows, sql)
	r.decoder.reset()
	if err = errors.Join(rows.err, r.warning, err); err != nil {
		return place{}, err
	}
	if err := r.decoder.handler.Idle(); err != nil {
		return place{}, handlerError{err}
	}
	return r.locate(ctx)
}

// copyRows decodes a binary COPY of one bytea column. The server sends a row in each write.
type copyRows struct {
	*reading
	err error
}

var copyHeader = []byte("PGCOPY\n\xff\r\n\x00\x00\x00\x00\x00\x00\x00\x00\x00")

func (c *copyRows) Write(data []byte) (int, error) {
	const rowHeader = 2 + 4 // the column count and the value's length
	if row := bytes.TrimPrefix(data, copyHeader); len(row) > rowHeader {
		if c.err = c.warning; c.err == nil {
			c.err = c.decoder.decode(row[rowHeader:])
		}
	}
	return len(data), c.err
}

// keepAdvancing moves the real slot behind the caller while a copy of it is
// read, and a last time when stop is called.
func (r *reading) keepAdvancing(ctx context.Context) (stop func()) {
	return task.Background(context.WithoutCancel(ctx), func(ctx context.Context) {
		var reached change.LSN
		for last := false; !last; {
			last = pg.Sleep(ctx, advanceEvery) != nil
			if to := r.confirmed(); to > reached && r.advance(ctx, to) == nil {
				reached = to // a failure only keeps WAL for longer
			}
		}
	})
}

func (r *reading) advance(ctx context.Context, to change.LSN) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 30*time.Second)
	defer cancel()
	return r.Source.With(ctx, func(conn *pgx.Conn) error { return AdvanceSlot(ctx, conn, r.Slot, to) })
}
