package timers

import (
	"bytes"
	"fmt"
	"os"
	"testing"

	"waybill/internal/pgtest"
)

func fixture(t testing.TB, name string) []byte {
	data, err := os.ReadFile("testdata/" + name)
	pgtest.Must(t, err)
	return data
}

func TestVersion1RecordsStillOpen(t *testing.T) {
	a, err := decodeAccount(fixture(t, "v1.account"), fixture(t, "v1.failures"))
	pgtest.Must(t, err)
	if got := fmt.Sprint(a.pending, a.dead, a.failures[3], a.revived); got != "{2,3,4,9} {1} {2 1000 } true" {
		t.Error(got)
	}
	pgtest.Must(t, a.decodeCauses(fixture(t, "v1.causes")))
	if cause := a.failures[3].cause; cause != "503" {
		t.Errorf("the cause is %q", cause)
	}
	n, err := decodeNote(fixture(t, "v1.note"))
	pgtest.Must(t, err)
	if got := fmt.Sprint(n.Positions[1].Cursor, n.Positions[1].Taken, n.Replaces); got != "0/1A2B map[5:{7,18014398509481985}] [3]" {
		t.Error(got)
	}
	_, err = decodeNote([]byte(`{"version": 2}`))
	expectRefusal(t, err, "upgrade Waybill")
}

func FuzzAccount(f *testing.F) {
	f.Add(fixture(f, "v1.account"), fixture(f, "v1.failures"))
	f.Fuzz(func(t *testing.T, messages, failures []byte) {
		a, err := decodeAccount(messages, failures)
		if err != nil {
			return
		}
		again, err := decodeAccount(a.encode(), a.encodeFailures())
		if err != nil || !again.pending.Equals(a.pending) || !again.dead.Equals(a.dead) || !bytes.Equal(again.encodeFailures(), a.encodeFailures()) {
			t.Errorf("%+v came back as %+v, %v", a, again, err)
		}
	})
}
