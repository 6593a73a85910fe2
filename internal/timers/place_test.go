package timers

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"testing/iotest"

	"waybill/internal/blob"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestObjectsInTheDatabaseAreWholeOrAbsent(t *testing.T) {
	f, ctx := newTopic(t).setup(), t.Context()
	store := objects{1, only(f.db.Connect())}
	data := make([]byte, 2*partBytes+5)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // which cannot fail
	for _, size := range []int{len(data), 0, partBytes, len(data)} {
		pgtest.Must(t, store.Put(ctx, "a", bytes.NewReader(data[:size]), -1))
		if got, err := blob.Read(ctx, store, "a"); err != nil || !bytes.Equal(got, data[:size]) {
			t.Errorf("read %d of %d bytes: %v", len(got), size, err)
		}
	}
	broken := io.MultiReader(bytes.NewReader(make([]byte, partBytes+1)), iotest.ErrReader(io.ErrUnexpectedEOF))
	expectRefusal(t, store.Put(ctx, "a", broken, -1), "unexpected EOF")
	object, err := store.Open(ctx, "a")
	pgtest.Must(t, err)
	across := make([]byte, 10)
	if _, err := object.ReadAt(across, partBytes-3); err != nil || !bytes.Equal(across, data[partBytes-3:][:10]) {
		t.Errorf("read %v across two parts: %v", across, err)
	}
	f.db.Exec("DELETE FROM waybill.topic_object WHERE part = 1")
	if _, err := blob.Read(ctx, store, "a"); !errors.Is(err, blob.ErrNotFound) {
		t.Errorf("an object that lacks a part gave %v", err)
	}
}

func TestATopicKeepsItsStoreUntilItIsMoved(t *testing.T) {
	f := newTopic(t).onDisk()
	f.withBacklog()
	directory := f.spec.Store
	moveTo := func(store, want string) {
		t.Helper()
		f.spec.Store = store
		if status := f.setup().awaitHeld(60); status.Store != want || status.DamagedLedgers > 0 {
			t.Errorf("with store %q: %+v", store, status)
		}
	}
	moveTo("", directory)
	moveTo(InDatabase, InDatabase)
	f.awaitFiles(ledgerFiles, 0)
	moveTo(directory, directory)
	f.db.Expect("SELECT count(*) FROM waybill.topic_object", "0")
	byHand := filepath.Join(f.spec.DataDir, "moved")
	pgtest.Must(t, os.Rename(directory, byHand))
	moveTo(byHand, byHand)
	moveTo(InDatabase, InDatabase)
	pgtest.Must(t, os.RemoveAll(f.spec.DataDir))
	f.start()
	f.expect(numbers(1, 60)...)
}

func TestATopicOfVersion1KeepsItsFilesAndItsCallers(t *testing.T) {
	f := newTopic(t)
	conn, o := f.db.Connect(), outbox{number: 1, id: "0badcafe-0000-4000-8000-000000000000"}
	pgtest.Must(t, pg.Migrate(t.Context(), conn, pg.Component{Name: component.Name, Steps: steps[:1]}))
	f.db.Exec(o.createSQL("t") + `; UPDATE waybill.topic SET senders = ARRAY[current_user::regrole], max_payload = 100;
		CREATE FUNCTION remind() RETURNS bigint RETURN waybill.send('t', '"bound"');
		SELECT waybill.send('t', '"old"'), waybill.send('t', '"cancelled"', key => 'k'), waybill.send('t', '"distant"', now() + '1 h')`)
	f.expectList(Selection{Key: new("k")}, 9, `"cancelled" pending`)
	f.setup()
	f.db.Exec("SELECT remind(), waybill.cancel('t', 'k')")
	f.start()
	if status := f.awaitHeld(1); status.Store == InDatabase || len(f.files(ledgerFiles)) == 0 {
		t.Errorf("%+v", status)
	}
	pgtest.SameLines(t, []string{"old", "bound"}, f.inbox.payloads())
}

func TestNoCopyOfADatabaseRepeatsAnID(t *testing.T) {
	t.Parallel()
	original := ownServer(t)
	newTopic(t, original).setup()
	restored := cloneOf(t, original)
	const send = "SELECT waybill.send('t', '1')"
	ids := map[string]bool{original.Value(send): true, restored.Value(send): true}
	for range 2 { // a database that is made anew under one name, with the same OIDs inside
		restored.Exec("CREATE DATABASE again TEMPLATE postgres")
		again := pgtest.Open(t, restored.Server, "again")
		ids[again.Value(send)] = true
		restored.Exec("DROP DATABASE again (FORCE)")
	}
	if len(ids) != 4 {
		t.Errorf("four messages have the ids %v", ids)
	}
}
