package timers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/RoaringBitmap/roaring/v2/roaring64"
	"github.com/jackc/pgx/v5"

	"waybill/internal/ledger"
)

// Ledgers in the home database go back with it, when it is restored or fails over to a standby that lags. So each other
// shard keeps a spare of every ledger: a smaller one, with only the messages that were committed on that shard.
//
// A spare has its ledger's id, and a mark in place of the epoch. The home commits each mark, after the ledger, before
// the shard gets a spare with it. So a spare with a later mark than the home's is of a ledger that the home has lost.

const (
	sparesPrefix = "spares/"

	// A spare that was needed and could not be read stays here, as the record of a loss, until that is given up.
	damagedPrefix = sparesPrefix + "damaged/"
)

var errHomeBehind = errors.New("it has messages that the home has lost; a node takes them in again")

func (o outbox) spareShelf(conn *pgx.Conn) *ledger.Shelf {
	return ledger.NewShelf(objects{o.number, only(conn)}, sparesPrefix)
}

func (o outbox) deleteSparesSQL() string {
	return fmt.Sprintf("DELETE FROM waybill.topic_object WHERE topic = %d AND starts_with(key, '%s')", o.number, sparesPrefix)
}

// latestMark is 0 if the shard has no spare. Read it before the home's.
func (o outbox) latestMark(ctx context.Context, conn *pgx.Conn) (mark int64, err error) {
	if o.shard == 0 || !o.migrated {
		return 0, nil
	}
	stored, err := o.spareShelf(conn).List(ctx)
	for ref := range stored {
		mark = max(mark, ref.Epoch)
	}
	return mark, err
}

// spares is what an intake knows of those on its shard.
type spares struct {
	*intake
	shelf     *ledger.Shelf
	mark      int64
	stored    map[ledger.Ref]int64
	latest    map[ledger.ID]int64 // the mark of the spare that stands for each ledger; 0 if it needs none
	cancelled map[ledger.ID]int64 // how many of each ledger's messages were cancelled by then
	intact    bool                // none is under damagedPrefix
}

// openSpares first puts back in the outbox whatever the home has lost.
func (in *intake) openSpares(ctx context.Context) (sp *spares, err error) {
	sp = &spares{intake: in, shelf: in.o.spareShelf(in.conn), latest: map[ledger.ID]int64{}, cancelled: map[ledger.ID]int64{}}
	if sp.stored, err = sp.shelf.List(ctx); err != nil {
		return nil, err
	}
	err = in.s.stored.use(func(ctx context.Context, conn *pgx.Conn) error {
		r, err := in.s.home.readRoster(ctx, conn)
		sp.mark = r.mark(in.o.shard)
		return err
	})
	if err != nil {
		return nil, err
	}
	var lost []ledger.Ref
	for ref := range sp.stored {
		if ref.Epoch > sp.mark {
			lost = append(lost, ref)
			delete(sp.stored, ref)
		} else {
			sp.latest[ref.ID] = max(sp.latest[ref.ID], ref.Epoch)
		}
	}
	if len(lost) > 0 {
		if err := sp.putBack(ctx, lost); err != nil {
			return nil, err
		}
	}
	return sp, sp.reportDamaged(ctx)
}

// reportDamaged keeps the topic from being healthy while the shard has the record of a loss.
func (sp *spares) reportDamaged(ctx context.Context) error {
	if sp.intact {
		return nil
	}
	damaged, err := objects{sp.o.number, only(sp.conn)}.List(ctx, damagedPrefix)
	if err != nil {
		return err
	}
	var loss error
	if sp.intact = len(damaged) == 0; !sp.intact {
		loss = fmt.Errorf("the home has lost commits, and %d of the spares that had their messages are damaged; "+
			"send those again, and run %s", len(damaged), sp.s.spec.command("clear", "--lost"))
	}
	sp.s.catalog.with(func() { sp.s.catalog.setProblem("shard "+sp.shard.Name, loss) })
	return nil
}

// setAside moves a damaged spare out of the way of later messages.
func (sp *spares) setAside(ctx context.Context, ref ledger.Ref) error {
	_, err := sp.conn.Exec(ctx, "UPDATE waybill.topic_object SET key = $3 WHERE topic = $1 AND key = $2",
		sp.o.number, sparesPrefix+ref.String(), damagedPrefix+ref.String())
	return err
}

// giveUpSpares deletes the damaged ones on every shard.
func (s *session) giveUpSpares(ctx context.Context) error {
	return s.cancels.onEach(ctx, func(ctx context.Context, _ int, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, `DELETE FROM waybill.topic_object
			WHERE topic = (SELECT number FROM waybill.topic WHERE name = $1) AND starts_with(key, $2)`, s.spec.Name, damagedPrefix)
		return err
	})
}

// putBack sends again the messages of some spares, unless the topic has them anyway.
func (sp *spares) putBack(ctx context.Context, lost []ledger.Ref) error {
	held, err := sp.heldIDs(ctx)
	if err != nil {
		return err
	}
	log, before := slog.With("topic", sp.s.spec.Name, "shard", sp.shard.Name), held.GetCardinality()
	for _, ref := range lost {
		l, err := sp.shelf.Read(ctx, ref)
		if isDamage(err) {
			log.Error("a spare is damaged, so those of its messages that the home has lost are gone", "cause", err)
			if err := sp.setAside(ctx, ref); err != nil {
				return err
			}
			continue
		} else if err != nil {
			return err
		}
		l.Messages = slices.DeleteFunc(l.Messages, func(m ledger.Message) bool { return !held.CheckedAdd(uint64(m.ID)) })
		if err := pgx.BeginTxFunc(ctx, sp.conn, briefTx, func(tx pgx.Tx) error { return sp.resend(ctx, tx, l) }); err != nil {
			return err
		}
	}
	log.Warn("the home database has lost commits; the shard's messages are back in its outbox", "messages", held.GetCardinality()-before)
	return nil
}

// resend turns a spare into rows of the outbox.
func (sp *spares) resend(ctx context.Context, tx pgx.Tx, l *ledger.Ledger) error {
	run := time.Now() // a new one, since the position may count their first as taken
	_, err := tx.CopyFrom(ctx, pgx.Identifier{"waybill", "outbox"}, []string{"id", "run", "due", "sent", "leaf", "key", "payload"},
		pgx.CopyFromSlice(len(l.Messages), func(i int) ([]any, error) {
			m := l.Messages[i]
			return []any{m.ID, run, time.UnixMicro(m.Due), time.UnixMicro(m.Sent), leaves * sp.o.number, m.Key, m.Payload}, nil
		}))
	if err != nil {
		return err
	}
	return sp.shelf.Delete(ctx, l.Ref)
}

// heldIDs is the shard's messages that are in its outbox, or in a ledger that can be read.
func (sp *spares) heldIDs(ctx context.Context) (*roaring64.Bitmap, error) {
	held, err := readRowSet(ctx, sp.conn, sp.o.rows())
	if err != nil {
		return nil, err
	}
	ids := roaring64.New()
	for _, ofRun := range held {
		ids.Or(ofRun.Bitmap)
	}
	sp.s.moving.RLock()
	defer sp.s.moving.RUnlock()
	var records []*ledgerRecord
	sp.s.catalog.with(func() { records = slices.Collect(maps.Values(sp.s.catalog.ledgers)) })
	for _, r := range records {
		_, own, err := sp.readLedger(ctx, r)
		if err != nil && !isDamage(err) {
			return nil, err
		}
		if err == nil {
			ids.Or(own.Bitmap)
		}
	}
	return ids, nil
}

// readLedger also returns the ids of the messages that came from this shard.
func (sp *spares) readLedger(ctx context.Context, r *ledgerRecord) (*ledger.Ledger, idSet, error) {
	l, err := sp.s.shelf.Read(ctx, r.Ref)
	if err != nil {
		sp.s.noteDamage(r.ID, err)
		return nil, idSet{}, err
	}
	n, err := decodeNote(l.Note)
	return l, n.From.of(int64(sp.o.shard)), err
}

// update gives every ledger a spare, and then deletes the others. Only after that may a row leave the outbox.
func (sp *spares) update(ctx context.Context) error {
	// Meanwhile a ledger can leave the catalog only by being settled.
	sp.s.moving.RLock()
	defer sp.s.moving.RUnlock()
	var outdated []*ledgerRecord
	sp.s.catalog.with(func() { outdated = sp.compare(sp.s.catalog) })
	if err := sp.s.commit(); err != nil {
		return err
	}
	mark := max(sp.mark+1, time.Now().UnixMicro()) // the clock sets apart two histories of one home
	for _, r := range outdated {
		if err := sp.write(ctx, r, mark); err != nil {
			return err
		}
	}
	for ref := range sp.stored {
		if sp.latest[ref.ID] == ref.Epoch {
			continue
		}
		if err := sp.shelf.Delete(ctx, ref); err != nil {
			return err
		}
		delete(sp.stored, ref)
	}
	return sp.reportDamaged(ctx)
}

// compare forgets the ledgers that are gone, and returns those whose spare is missing or has cancelled messages.
func (sp *spares) compare(c *catalog) (outdated []*ledgerRecord) {
	ledgers := c.ledgers
	if !sp.s.place.inDatabase() {
		ledgers = nil // files do not go back with the home
	}
	for id := range sp.latest {
		if ledgers[id] == nil {
			delete(sp.latest, id)
			delete(sp.cancelled, id)
		}
	}
	for id, r := range ledgers {
		if _, known := sp.latest[id]; r.damage == "" && (!known || sp.cancelled[id] != count(r.cancelled)) {
			outdated = append(outdated, r)
		}
	}
	return outdated
}

func (sp *spares) write(ctx context.Context, r *ledgerRecord, mark int64) error {
	var unsettled *roaring.Bitmap
	var cancelled int64
	sp.s.catalog.with(func() { unsettled, cancelled = sp.s.catalog.unsettled(r.ID), count(r.cancelled) })
	l, own, err := sp.readLedger(ctx, r)
	if isDamage(err) {
		return nil // it is reported, or was settled meanwhile
	}
	if err != nil {
		return err
	}
	spare := &ledger.Ledger{Ref: ledger.Ref{ID: r.ID}}
	for index := range roaring.Values(unsettled) {
		if m := l.Messages[index]; own.Contains(uint64(m.ID)) {
			spare.Messages = append(spare.Messages, m)
		}
	}
	if len(spare.Messages) > 0 {
		if err := sp.raiseMark(mark); err != nil {
			return err
		}
		spare.Epoch = mark
		if sp.stored[spare.Ref], err = sp.shelf.Write(ctx, spare); err != nil {
			return err
		}
	}
	sp.latest[r.ID], sp.cancelled[r.ID] = spare.Epoch, cancelled
	return nil
}

func (sp *spares) raiseMark(mark int64) error {
	if sp.mark == mark {
		return nil
	}
	sp.mark = mark
	return sp.s.stored.use(func(ctx context.Context, conn *pgx.Conn) error {
		batch := &pgx.Batch{}
		batch.Queue(sp.s.lease.CheckSQL())
		batch.Queue("UPDATE waybill.topic_shard SET mark = $3 WHERE topic = $1 AND shard = $2", sp.s.home.number, sp.o.shard, mark)
		return conn.SendBatch(ctx, batch).Close()
	})
}
