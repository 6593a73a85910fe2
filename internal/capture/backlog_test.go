package capture

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

// eager takes every large transaction early, and confirms whatever it has been given.
type eager struct {
	recorder
	onEarly, onIdle func()
	reached         atomic.Uint64
}

func (e *eager) BeginEarly(uint32) (bool, error)   { e.onEarly(); return true, nil }
func (e *eager) ChangeEarly(c change.Change) error { return e.Change(c) }
func (e *eager) CommitEarly(txn change.Txn) error  { return e.Begin(txn) }

func (e *eager) Idle() error {
	if len(e.txns) > 0 {
		e.reached.Store(uint64(e.txns[len(e.txns)-1].LSN))
	}
	e.onIdle()
	return nil
}

func TestALargeTransactionIsReadInOneCallOverTLS(t *testing.T) {
	t.Parallel()
	server := pgtest.NewServer(t, pgtest.SourceInstall(t))
	_, err := pgtest.EnableTLS(t.Context(), server)
	pgtest.Must(t, err)
	db := pgtest.NewDB(t, server)
	s := newStream(t, db)
	s.Source, err = pg.ParseEndpoint("source", strings.Replace(db.URL(), "sslmode=disable", "sslmode=require", 1))
	pgtest.Must(t, err)
	const copies = "SELECT count(*) FROM pg_replication_slots WHERE temporary"
	for _, sql := range []string{"CHECKPOINT", "ANALYZE t", "CHECKPOINT"} { // restart positions that a single advance would stop at
		db.Exec(sql)
	}
	writer := db.Session()
	writer.Exec("BEGIN;" + insert("a", 80_000))
	db.Exec("CHECKPOINT")

	h := &eager{onEarly: func() { db.Expect(copies, "1") }, onIdle: func() {}}
	s.Bulk, s.Confirmed = true, func() change.LSN { return change.LSN(h.reached.Load()) }
	if err := s.Run(t.Context(), h); !errors.Is(err, ErrTakenBack) {
		t.Fatalf("a call that ended before the commit gave %v", err)
	}

	db.Await(copies, "0")
	t.Log("a role that cannot limit the call's temporary file uses the walsender")
	db.Exec("CREATE ROLE reader LOGIN REPLICATION")
	unbounded := s
	unbounded.Source, err = pg.ParseEndpoint("source", strings.Replace(db.URLAs("reader"), "sslmode=disable", "sslmode=require", 1))
	pgtest.Must(t, err)
	ctx, stop := context.WithCancelCause(t.Context())
	streamed := &eager{onEarly: func() { db.Expect(copies, "0"); stop(errSeenAll) }, onIdle: func() {}}
	if err := unbounded.Run(ctx, streamed); !errors.Is(err, errSeenAll) {
		t.Fatal(err)
	}
	pgtest.Must(t, ReleaseSlot(t.Context(), db.Connect(), s.Slot))

	writer.Exec("COMMIT")
	db.Exec("CHECKPOINT")
	h.recorder, h.onIdle = recorder{}, func() {
		db.Exec("INSERT INTO t VALUES ('after the backlog') ON CONFLICT DO NOTHING")
		if db.Value(copies) == "0" {
			db.Exec("INSERT INTO t VALUES ('end') ON CONFLICT DO NOTHING")
		}
	}
	if err := s.Run(t.Context(), h); !errors.Is(err, errSeenAll) {
		t.Fatal(err)
	}
	pgtest.SameLines(t, db.Query("SELECT id FROM t"), h.rows)
	db.Expect("SELECT spill_count FROM pg_stat_replication_slots WHERE slot_name = '"+s.Slot+"'", "0") // the walsender did not decode it again
}

func TestAReadLimitsItsTemporaryFiles(t *testing.T) {
	t.Parallel()
	s := Stream{Source: pgtest.Source(t).Endpoint("source")}
	pgtest.Must(t, s.with(t.Context(), &recorder{}, func(r *reading) error {
		results, err := r.conn.Exec(t.Context(), "SHOW temp_file_limit").ReadAll()
		if err == nil && string(results[0].Rows[0][0]) != "2GB" {
			t.Errorf("the limit is %s", results[0].Rows[0][0])
		}
		return err
	}))
}
