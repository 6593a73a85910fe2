package capture

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"waybill/internal/change"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var errSeenAll = errors.New("the last row arrived")

// recorder keeps the first column of each row, and stops at the row "end".
type recorder struct {
	rows []string
	txns []change.Txn
}

func (r *recorder) Begin(txn change.Txn) error { r.txns = append(r.txns, txn); return nil }
func (r *recorder) Idle() error                { return nil }

func (r *recorder) Change(c change.Change) error {
	if c.New != nil {
		r.rows = append(r.rows, string(c.New.Values(nil)[0].Data))
	}
	return nil
}

func (r *recorder) Commit() error {
	if len(r.rows) > 0 && r.rows[len(r.rows)-1] == "end" {
		return errSeenAll
	}
	return nil
}

func newStream(t *testing.T, db *pgtest.DB) Stream {
	db.Exec("CREATE TABLE t (id text PRIMARY KEY, pad text); CREATE PUBLICATION p FOR TABLE t")
	pgtest.Must(t, CreateSlot(t.Context(), db.Connect(), db.Name))
	return Stream{Source: db.Endpoint("source"), Slot: db.Name, Publication: "p", SpoolDir: t.TempDir(), Binary: true}
}

func readAll(t *testing.T, s Stream) *recorder {
	t.Helper()
	var r recorder
	if err := s.Run(t.Context(), &r); !errors.Is(err, errSeenAll) {
		t.Fatal(err)
	}
	return &r
}

func insert(prefix string, rows int) string {
	return fmt.Sprintf("INSERT INTO t SELECT '%s' || i, repeat('x', 200) FROM generate_series(1, %d) i;", prefix, rows)
}

func TestIntentsFollowTheirTransaction(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("ALTER DATABASE " + db.Name + " SET logical_decoding_work_mem = '64kB'")
	s := newStream(t, db)
	kept, aborted := db.Session(), db.Session()
	kept.Exec("BEGIN;" + insert("a", 3000) + "SAVEPOINT outer_one; SAVEPOINT inner_one;" + insert("b", 3000) + "RELEASE inner_one")
	aborted.Exec("BEGIN;" + insert("c", 3000))
	db.Exec(insert("first", 1))
	kept.Exec(insert("d", 500) + "ROLLBACK TO outer_one;" + insert("e", 3000) + "COMMIT")
	aborted.Exec("ROLLBACK")
	db.Exec("INSERT INTO t VALUES ('end')")

	for _, s.Borrow = range []bool{true, false} {
		r := readAll(t, s)
		pgtest.SameLines(t, db.Query("SELECT id FROM t"), r.rows)
		if r.rows[0] != "first1" || len(r.txns) != 3 {
			t.Errorf("got %d transactions, starting with %s", len(r.txns), r.rows[0])
		}
	}
}

func TestOnlyACopyThatIsTooFarBehindIsEnded(t *testing.T) {
	db := pgtest.Source(t)
	s := newStream(t, db)
	frozen := &reading{Stream: s, conn: db.Connect().PgConn()}
	pgtest.Must(t, frozen.copySlot(t.Context()))
	db.Exec(insert("a", 100))
	const copies = "SELECT count(*) FROM pg_replication_slots WHERE temporary AND database = current_database()"
	pgtest.Must(t, EndCopies(t.Context(), db.Connect(), s.Slot, 1<<40))
	pgtest.Must(t, frozen.conn.Ping(t.Context()))
	db.Expect(copies, "1")
	pgtest.Must(t, EndCopies(t.Context(), db.Connect(), s.Slot, 1000))
	db.Await(copies, "0")
}

func TestBacklogHandsOverToTheWalsender(t *testing.T) {
	db := pgtest.Source(t)
	s := newStream(t, db)
	straddling := db.Session()
	straddling.Exec("BEGIN;" + insert("open", 30000))
	db.Exec(`DO $$ BEGIN FOR n IN 1..2000 LOOP
		INSERT INTO t SELECT n || '.' || i, repeat('x', 1000) FROM generate_series(1, 8) i; COMMIT; END LOOP; END $$`)

	s.Bulk = true
	h := &handOver{commit: func() {
		db.Expect("SELECT count(*) FROM pg_replication_slots WHERE temporary AND database = current_database()", "1")
		straddling.Exec("COMMIT; INSERT INTO t VALUES ('end')")
	}}
	s.Confirmed = func() change.LSN { return change.LSN(h.reached.Load()) }
	if err := s.Run(t.Context(), h); !errors.Is(err, errSeenAll) {
		t.Fatal(err)
	}
	pgtest.SameLines(t, db.Query("SELECT id FROM t"), h.rows)

	pgtest.Must(t, ReleaseSlot(t.Context(), db.Connect(), s.Slot))
	last := h.txns[len(h.txns)-1]
	pgtest.Must(t, AdvanceSlot(t.Context(), db.Connect(), s.Slot, last.LSN))
	if again := readAll(t, s); len(again.txns) != 1 || !again.txns[0].Same(last) {
		t.Errorf("after confirming %v the stream sent %v", last, again.txns)
	}
}

// handOver commits an open transaction once the backlog has been read.
type handOver struct {
	recorder
	commit  func()
	reached atomic.Uint64
}

func (h *handOver) Idle() error {
	if len(h.txns) == 2000 && h.commit != nil {
		h.commit()
		h.commit = nil
		h.reached.Store(uint64(h.txns[1999].LSN))
	}
	return nil
}

func TestAMissingPublicationIsAGap(t *testing.T) {
	for _, db := range []*pgtest.DB{pgtest.Source(t), pgtest.Target(t)} {
		s := newStream(t, db)
		db.Exec("DROP PUBLICATION p")
		db.Exec(insert("lost", 1))
		db.Exec("CREATE PUBLICATION p FOR TABLE t; INSERT INTO t VALUES ('end')")
		for _, err := range []error{s.Peek(t.Context(), &recorder{}), s.Run(t.Context(), &recorder{})} {
			if !errors.Is(err, ErrPublicationGone) {
				t.Errorf("PostgreSQL %d: %v", db.Server.Install.Major, err)
			}
		}
	}
}

func TestATypeWithNoBinaryFormAsksForText(t *testing.T) {
	db := pgtest.Source(t)
	s := newStream(t, db)
	db.Exec("ALTER TABLE t ADD acl aclitem[]; INSERT INTO t VALUES ('end', '', '{postgres=r/postgres}')")
	if err := s.Peek(t.Context(), &recorder{}); !errors.Is(err, ErrNeedsText) {
		t.Fatal(err)
	}
	s.Binary = false
	readAll(t, s)
}

func TestAnUnconfirmedStreamLetsTheSourceShutDown(t *testing.T) {
	db := pgtest.NewDB(t, pgtest.NewServer(t, pgtest.SourceInstall(t)))
	s := newStream(t, db)
	db.Exec(insert("a", 1))
	ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	defer cancel()
	ended := make(chan error)
	go func() { ended <- s.Run(ctx, &recorder{}) }()
	db.Await("SELECT state FROM pg_stat_replication", "streaming")
	pgtest.Must(t, db.Server.Stop())
	if err := <-ended; ctx.Err() != nil {
		t.Fatalf("the shutdown waited for the stream: %v", err)
	}
}

func TestParseTimelines(t *testing.T) {
	ends, err := parseTimelines("1\t0/3000158\tno recovery target specified\n\n2\t1/A0\tbefore 2026-01-01\n")
	if err != nil || len(ends) != 2 || ends[1] != 0x3000158 || ends[2] != 1<<32|0xA0 {
		t.Errorf("got %v, %v", ends, err)
	}
}

func FuzzDecode(f *testing.F) {
	const separator = "\xfe\xfe"
	relation := "R\x00\x00\x00\x01s\x00t\x00d\x00\x01\x01id\x00\x00\x00\x00\x19\xff\xff\xff\xff"
	row := "N\x00\x01t\x00\x00\x00\x01a"
	f.Add(strings.Join([]string{relation, "I\x00\x00\x00\x01" + row, "U\x00\x00\x00\x01K\x00\x01n" + row, "C"}, separator))
	f.Add(strings.Join([]string{relation, "S\x00\x00\x00\x09\x01", "I\x00\x00\x00\x0a\x00\x00\x00\x01" + row, "E",
		"A\x00\x00\x00\x09\x00\x00\x00\x0a", "c\x00\x00\x00\x09" + strings.Repeat("\x00", 25)}, separator))
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, stream string) {
		d := newDecoder(widthCheck{t}, dir)
		defer d.reset()
		_ = slices.ContainsFunc(strings.Split(stream, separator), func(m string) bool { return d.decode([]byte(m)) != nil })
	})
}

// widthCheck fails on a row that does not match its relation.
type widthCheck struct{ t *testing.T }

func (widthCheck) Begin(change.Txn) error { return nil }
func (widthCheck) Commit() error          { return nil }
func (widthCheck) Idle() error            { return nil }

func (w widthCheck) Change(c change.Change) error {
	for _, row := range []change.Tuple{c.Old, c.New} {
		if row != nil && len(row.Values(nil)) != len(c.Relation.Columns) {
			w.t.Errorf("row %q does not fit %v", row, c.Relation)
		}
	}
	return nil
}
