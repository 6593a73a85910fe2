package ledger

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"reflect"
	"strings"
	"testing"

	"waybill/internal/blob"
	"waybill/internal/bucket/frame"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sample(n int) *Ledger {
	l := &Ledger{Ref: Ref{ID: 7, Epoch: 3}, Note: []byte("note")}
	for i := range int64(n) {
		key := [][]byte{nil, {}, []byte("key")}[i%3]
		l.Messages = append(l.Messages, Message{ID: 1<<54 - i, Due: i/2*1000 - 1000, Sent: 5 * i, Origin: 6 + ID(i%2), Key: key, Payload: fmt.Appendf(nil, `{"n": %d}`, i)})
	}
	return l
}

func shelfIn(t *testing.T, dir string) *Shelf {
	store, err := blob.Open(t.Context(), dir)
	must(t, err)
	return NewShelf(store, "")
}

func TestALedgerReadsBackWholeAndPiecemeal(t *testing.T) {
	shelf, want := shelfIn(t, t.TempDir()), sample(2000)
	size, err := shelf.Write(t.Context(), want)
	must(t, err)
	if got, err := shelf.Read(t.Context(), want.Ref); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("the whole differs: %v", err)
	}
	if got, err := shelf.Entries(t.Context(), want.Ref); err != nil || !reflect.DeepEqual(got, want.Entries()) {
		t.Errorf("the entries differ: %v", err)
	}
	for i, m := range want.Messages {
		if got, err := shelf.Message(t.Context(), want.Ref, uint32(i)); err != nil || !reflect.DeepEqual(got, m) {
			t.Fatalf("message %d is %+v, %v", i, got, err)
		}
	}
	if _, err := shelf.Message(t.Context(), want.Ref, 2000); !errors.Is(err, ErrDamaged) {
		t.Errorf("a message past the end gave %v", err)
	}
	must(t, shelf.WriteRoll(t.Context(), Roll{}))
	if got, err := shelf.List(t.Context()); err != nil || !reflect.DeepEqual(got, map[Ref]int64{want.Ref: size}) {
		t.Errorf("listed %v, %v", got, err)
	}
	must(t, shelf.Delete(t.Context(), want.Ref))
	if _, err := shelf.Read(t.Context(), want.Ref); !errors.Is(err, ErrDamaged) {
		t.Errorf("a missing ledger gave %v", err)
	}
}

func TestEveryChangeToAnObjectIsReported(t *testing.T) {
	l := sample(20)
	object, err := encode(l)
	must(t, err)
	for at := range object {
		changed := bytes.Clone(object)
		changed[at] ^= 1
		for _, damaged := range [][]byte{changed, object[:at], object[at+1:]} {
			if _, err := decode(damaged, l.Ref); !errors.Is(err, ErrDamaged) {
				t.Fatalf("damage at byte %d gave %v", at, err)
			}
		}
	}
	if _, err := decode(object, Ref{ID: 8, Epoch: 3}); !errors.Is(err, ErrDamaged) {
		t.Errorf("another ledger's object gave %v", err)
	}

	trailer := object[len(object)-18:]
	trailer[13]++
	binary.BigEndian.PutUint32(trailer[14:], crc32.Checksum(trailer[:14], crc32.MakeTable(crc32.Castagnoli)))
	if _, err := decode(object, l.Ref); errors.Is(err, ErrDamaged) || !strings.Contains(fmt.Sprint(err), "upgrade Waybill") {
		t.Errorf("a later version gave %v", err)
	}
}

// forgetful is a store that acknowledges a write and keeps half of it.
type forgetful struct{ blob.Store }

func (f forgetful) Put(ctx context.Context, key string, r io.Reader, size int64) error {
	return f.Store.Put(ctx, key, io.LimitReader(r, size/2), -1)
}

func TestWriteReadsBack(t *testing.T) {
	shelf := NewShelf(forgetful{shelfIn(t, t.TempDir()).store}, "")
	if _, err := shelf.Write(t.Context(), sample(5)); err == nil {
		t.Error("a ledger that was not stored was accepted")
	}
}

func TestVersion1ObjectsStillOpen(t *testing.T) {
	shelf, want := shelfIn(t, "testdata"), sample(5)
	if got, err := shelf.Read(t.Context(), want.Ref); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("read %+v, %v", got, err)
	}
	roll, err := shelf.ReadRoll(t.Context())
	must(t, err)
	for id, retired := range map[ID]bool{1: true, 2: false, 3: true, 7: false, 8: true, 9: false} {
		if roll.Retired(id) != retired {
			t.Errorf("ledger %d of %+v", id, roll)
		}
	}
}

func TestTheCacheDropsTheLeastRecentlyUsed(t *testing.T) {
	c := newCache[string, int](10)
	c.put("a", 1, 4)
	c.put("b", 2, 4)
	c.get("a")
	c.put("c", 3, 4)
	for key, want := range map[string]bool{"a": true, "b": false, "c": true} {
		if _, found := c.get(key); found != want {
			t.Errorf("%s is cached: %v", key, found)
		}
	}
}

func FuzzDecode(f *testing.F) {
	object, err := os.ReadFile("testdata/" + sample(0).String())
	must(f, err)
	f.Add(object)
	f.Add(appendBlock(nil, sample(5).Messages))
	f.Fuzz(func(t *testing.T, data []byte) {
		_, _ = decode(data, sample(0).Ref) // only that it returns; the rest goes in behind the checksums
		_, errIndex := decodeIndex(frame.NewDecoder(data))
		_, errSchedule := decodeSchedule(frame.NewDecoder(data), 1)
		_, errRoll := decodeRoll(frame.NewDecoder(data))
		messages, errBlock := decodeBlock(frame.NewDecoder(data))
		for _, err := range []error{errIndex, errSchedule, errRoll, errBlock} {
			if err != nil && !errors.Is(err, ErrDamaged) {
				t.Error(err)
			}
		}
		if again, err := decodeBlock(frame.NewDecoder(appendBlock(nil, messages))); errBlock == nil && (err != nil || !reflect.DeepEqual(again, messages)) {
			t.Errorf("%+v came back as %+v, %v", messages, again, err)
		}
	})
}
