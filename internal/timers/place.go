package timers

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/blob"
	"waybill/internal/ledger"
	"waybill/internal/task"
	"waybill/internal/trust"
)

// InDatabase is the store that keeps a topic's objects in its home database.
const InDatabase = "database"

// copyWorkers is how many objects are copied at once.
const copyWorkers = 4

// place is where a topic keeps its objects. The home records it, so a file that names no store changes nothing.
type place struct {
	Location string `json:"location"` // InDatabase, a directory or an S3 address; "" is topics under the data directory
	Prefix   string `json:"prefix"`

	// Former is the prefix that the objects were copied from, where a ledger that was missing then may yet turn up.
	Former string `json:"former,omitempty"`
}

func (p place) inDatabase() bool { return p.Location == InDatabase }

func (p place) ledgers() string { return p.Prefix + "ledgers/" }

func (p place) address(spec Spec) string {
	return cmp.Or(p.Location, filepath.Join(spec.DataDir, "topics"))
}

// place also serves a topic that has none on record. That has its objects in files, wherever the spec says.
func (o outbox) place(spec Spec) place {
	if o.store != nil {
		return *o.store
	}
	p := place{Prefix: o.prefix(spec.Name, o.lineage())}
	if spec.Store != InDatabase {
		p.Location = spec.Store
	}
	return p
}

// prefix keeps apart the databases that share a store, by the topic's id, and a database and its copies, by the suffix.
func (o outbox) prefix(name, suffix string) string {
	return strings.TrimSuffix(name+"-"+o.id[:8]+"-"+suffix, "-") + "/"
}

func randomSuffix() string { return strings.ToLower(rand.Text()[:8]) }

// openStore addresses a place's store. o must be the home, and home lends connections to it.
func (o outbox) openStore(ctx context.Context, spec Spec, p place, home lender) (blob.Store, error) {
	if p.inDatabase() {
		return objects{o.number, home}, nil
	}
	return blob.Open(ctx, p.address(spec))
}

// claimPlace leaves the topic in the store that the spec names, under a prefix that no other database writes to.
func (s *session) claimPlace(ctx context.Context) error {
	var now trust.Seat
	var displaced bool
	err := s.stored.use(func(ctx context.Context, conn *pgx.Conn) (err error) {
		if s.home, err = findOutbox(ctx, conn, s.spec.Name); err != nil { // an earlier owner may have changed it
			return err
		}
		now, displaced, err = s.home.locate(ctx, conn, s.spec.Site.Home())
		return err
	})
	if err != nil {
		return err
	}
	from, err := s.findObjects(ctx, displaced)
	if err != nil {
		return err
	}
	if s.place, err = s.relocate(ctx, from, displaced); err != nil {
		return err
	}
	lineage := s.home.lineage()
	if displaced {
		lineage = randomSuffix()
	}
	err = s.stored.use(func(ctx context.Context, conn *pgx.Conn) error {
		return pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error { return s.recordPlace(ctx, tx, now, lineage) })
	})
	if err != nil {
		return err
	}
	if s.store, err = s.open(ctx, s.place); err != nil {
		return err
	}
	if s.place != from && !from.inDatabase() {
		s.leave(ctx, from, displaced)
	}
	return nil
}

func (s *session) open(ctx context.Context, p place) (blob.Store, error) {
	return s.home.openStore(ctx, s.spec, p, s.pool.With)
}

func (s *session) recordPlace(ctx context.Context, tx pgx.Tx, now trust.Seat, lineage string) error {
	batch := &pgx.Batch{}
	batch.Queue(s.lease.CheckSQL())
	batch.Queue("UPDATE waybill.topic SET store = $2 WHERE number = $1 AND store IS DISTINCT FROM $2", s.home.number, s.place)
	batch.Queue("DELETE FROM waybill.topic_object WHERE topic = $1 AND NOT starts_with(key, $2)", s.home.number, s.place.Prefix)
	if err := tx.SendBatch(ctx, batch).Close(); err != nil {
		return err
	}
	return s.home.sit(ctx, tx, now, lineage)
}

// findObjects returns the place on record, unless the spec names another that has the topic's files already:
// someone has moved them by hand, or this node mounts the same directory elsewhere.
func (s *session) findObjects(ctx context.Context, displaced bool) (place, error) {
	recorded := s.home.place(s.spec)
	named := recorded
	named.Location = cmp.Or(s.spec.Store, recorded.Location)
	if named == recorded || named.inDatabase() || recorded.inDatabase() {
		return recorded, nil
	}
	present, err := s.keys(ctx, named)
	if err != nil || len(present) == 0 {
		return recorded, err
	}
	if displaced { // the files are the original's, and nothing may be added to them
		return named, nil
	}
	// A node that could not find the files may have gone on with new ledgers.
	stray, err := s.keys(ctx, recorded)
	if err == nil {
		stray = slices.DeleteFunc(stray, func(key string) bool {
			_, found := slices.BinarySearch(present, key)
			return found
		})
		err = s.copyObjects(ctx, recorded, named, stray)
	}
	if err != nil {
		slog.Warn("cannot look for ledgers in the topic's earlier store", "topic", s.spec.Name, "cause", err)
	}
	return named, nil
}

// relocate copies the topic's objects, if they are to be in another store or may be shared with another database.
func (s *session) relocate(ctx context.Context, from place, displaced bool) (place, error) {
	to := place{Location: cmp.Or(s.spec.Store, from.Location), Prefix: s.home.prefix(s.spec.Name, randomSuffix())}
	mustBranch := displaced && !from.inDatabase()
	if to.Location == from.Location && !mustBranch {
		return from, nil
	}
	missing, err := s.countMissing(ctx, from)
	if err != nil {
		return from, err
	}
	if missing > 0 && to.Location != from.Location {
		s.report(ctx, "moving to store "+to.Location, fmt.Errorf("%d ledgers are missing from %s; put them back, "+
			"or run %s, and then restart the node", missing, from.address(s.spec), s.spec.command("clear", "--lost")))
		if !mustBranch {
			return from, nil
		}
		to.Location = from.Location
	}
	if missing > 0 {
		to.Former = from.Prefix
	}
	keys, err := s.keys(ctx, from)
	if err == nil {
		err = s.copyObjects(ctx, from, to, keys)
	}
	if err != nil {
		return from, errors.Join(fmt.Errorf("copy the topic's ledgers to %s: %w", to.address(s.spec), err), s.deletePlace(ctx, to))
	}
	return to, nil
}

// countMissing counts the ledgers that the catalog lists, and that a place neither has nor has retired.
func (s *session) countMissing(ctx context.Context, p place) (missing int, err error) {
	store, err := s.open(ctx, p)
	if err != nil {
		return 0, err
	}
	shelf := ledger.NewShelf(store, p.ledgers())
	stored, err := shelf.List(ctx)
	if err != nil {
		return 0, err
	}
	roll, err := shelf.ReadRoll(ctx)
	if err != nil && !errors.Is(err, ledger.ErrDamaged) && !errors.Is(err, blob.ErrNotFound) {
		return 0, err
	}
	s.catalog.with(func() {
		for id, r := range s.catalog.ledgers {
			if _, found := stored[r.Ref]; !found && !roll.Retired(id) {
				missing++
			}
		}
	})
	return missing, nil
}

// leave follows the commit that gave the topic another place than from.
func (s *session) leave(ctx context.Context, from place, displaced bool) {
	log := slog.With("topic", s.spec.Name, "store", from.address(s.spec), "old", from.Prefix, "new", s.place.Prefix)
	if displaced {
		log.Warn("the database is a copy or has moved, so the topic goes on with copies of its ledgers; " +
			"delete the old ones once the database that wrote them is gone for good")
	} else if err := s.deletePlace(ctx, from); err != nil {
		log.Warn("the topic has moved to another store, and its old files could not be deleted", "cause", err)
	}
}

// keys lists a place's objects in order, without its prefix.
func (s *session) keys(ctx context.Context, p place) (keys []string, err error) {
	store, err := s.open(ctx, p)
	if err != nil {
		return nil, err
	}
	found, err := store.List(ctx, p.Prefix)
	for _, object := range found {
		keys = append(keys, strings.TrimPrefix(object.Key, p.Prefix))
	}
	return keys, err
}

func (s *session) deletePlace(ctx context.Context, p place) error {
	store, err := s.open(ctx, p)
	if err != nil {
		return err
	}
	return deleteAll(ctx, store, p.Prefix)
}

func (s *session) copyObjects(ctx context.Context, from, to place, keys []string) error {
	source, err := s.open(ctx, from)
	if err != nil {
		return err
	}
	target, err := s.open(ctx, to)
	if err != nil {
		return err
	}
	copying, ctx := task.WithContext(ctx)
	copying.SetLimit(copyWorkers)
	for _, key := range keys {
		copying.Go(func() error { return copyObject(ctx, source, from.Prefix+key, target, to.Prefix+key) })
	}
	return copying.Wait()
}

// copyObject reads the copy back, since the original may be deleted on the strength of it.
func copyObject(ctx context.Context, source blob.Store, from string, target blob.Store, to string) error {
	data, err := blob.Read(ctx, source, from)
	if errors.Is(err, blob.ErrNotFound) {
		return nil // the original's node has finished with it
	}
	if err != nil {
		return err
	}
	if err := target.Put(ctx, to, bytes.NewReader(data), int64(len(data))); err != nil {
		return err
	}
	stored, err := blob.Read(ctx, target, to)
	if err == nil && !bytes.Equal(stored, data) {
		return fmt.Errorf("%s: the store returned other bytes than it was given", to)
	}
	return err
}
