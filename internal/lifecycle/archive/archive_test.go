package archive

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"waybill/internal/blob"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

var (
	part   = Part{Segment: "20260601", ID: 59}
	layout = Layout{
		Columns: []pg.Column{{Name: "t", Type: "bigint"}}, Time: "t",
		Axis: segment.Axis{Kind: segment.Int8, Unit: time.Second},
	}
)

func open(t *testing.T) Archive {
	store, err := blob.Open(t.Context(), t.TempDir())
	pgtest.Must(t, err)
	return Archive{Store: store, Subdir: "archive", Group: "g", Catalog: "measure"}
}

// write stores one row, and then ends with err.
func write(t *testing.T, a Archive, seconds string, err error) error {
	return a.Write(t.Context(), part, "hot", layout, func(yield func([][]byte) error) error {
		return errors.Join(yield([][]byte{[]byte(seconds), []byte("m"), []byte("7"), []byte("(0,1)")}), err)
	})
}

func TestAFailedPassLeavesTheEarlierFileWhole(t *testing.T) {
	a := open(t)
	pgtest.Must(t, write(t, a, "1", nil))
	if err := write(t, a, "2", io.ErrUnexpectedEOF); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Fatalf("got %v", err)
	}
	var times []string
	pgtest.Must(t, a.Read(t.Context(), part, func(r *Record) error { times = append(times, r.Timestamp); return nil }))
	pgtest.SameLines(t, []string{"1970-01-01T00:00:01Z"}, times)
}

// forgetful accepts every write and keeps none.
type forgetful struct{ blob.Store }

func (forgetful) Put(_ context.Context, _ string, r io.Reader, _ int64) error {
	_, err := io.Copy(io.Discard, r)
	return err
}

func TestFilesAndManifestsAreReadBack(t *testing.T) {
	a := open(t)
	pgtest.Must(t, write(t, a, "1", nil))
	pgtest.Must(t, a.WriteManifest(t.Context(), part.Segment, time.Unix(1, 0)))
	a.Store = forgetful{a.Store}
	for _, err := range []error{write(t, a, "2", nil), a.WriteManifest(t.Context(), part.Segment, time.Unix(2, 0))} {
		if err == nil || !strings.Contains(err.Error(), "did not read back") {
			t.Errorf("got %v", err)
		}
	}
}
