package blob_test

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"go.uber.org/goleak"

	"waybill/internal/blob"
	"waybill/internal/blob/blobtest"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func open(t *testing.T, location string) blob.Store {
	t.Helper()
	store, err := blob.Open(t.Context(), location)
	pgtest.Must(t, err)
	return store
}

func expectKeys(t *testing.T, store blob.Store, prefix string, want ...string) {
	t.Helper()
	infos, err := store.List(t.Context(), prefix)
	pgtest.Must(t, err)
	var got []string
	for _, info := range infos {
		got = append(got, info.Key)
	}
	if !slices.Equal(got, want) {
		t.Errorf("under %q: got %q, want %q", prefix, got, want)
	}
}

func TestDirectory(t *testing.T) { checkStore(t, open(t, t.TempDir()+"/not/yet/made")) }

func TestS3(t *testing.T) {
	location := blobtest.S3(t)
	checkStore(t, open(t, location))
	t.Run("with rights only under a prefix", func(t *testing.T) { checkPrefixPolicy(t, location+"/mine") })
	t.Run("that goes silent", func(t *testing.T) { checkSilence(t, location+"/silent") })

	if _, err := open(t, "s3://no-such-bucket").Open(t.Context(), "a"); err == nil || errors.Is(err, blob.ErrNotFound) {
		t.Errorf("a missing bucket gave %v", err)
	}
	t.Setenv("AWS_SECRET_ACCESS_KEY", "wrong")
	if _, err := open(t, location).Open(t.Context(), "absent"); err == nil || errors.Is(err, blob.ErrNotFound) {
		t.Errorf("a refused request gave %v", err)
	}
}

func checkPrefixPolicy(t *testing.T, location string) {
	blobtest.Front(t, func(w http.ResponseWriter, r *http.Request, service http.Handler) {
		_, key, _ := strings.Cut(r.URL.Path[1:], "/")
		if !strings.HasPrefix(key+r.URL.Query().Get("prefix"), "test/mine/") || r.Method == http.MethodHead && key != "test/mine/a/b" &&
			!strings.HasSuffix(key, "/e") { // so S3 answers for a missing object, and for one that may not be read
			blobtest.Refuse(w, "AccessDenied")
			return
		}
		service.ServeHTTP(w, r)
	})
	store := open(t, location)
	checkStore(t, store)
	if _, err := store.Open(t.Context(), "a"); !errors.Is(err, blob.ErrNotFound) {
		t.Errorf("a missing object gave %v", err)
	}
	if _, err := store.Open(t.Context(), "a.z"); err == nil || errors.Is(err, blob.ErrNotFound) {
		t.Errorf("a forbidden object gave %v", err)
	}
}

// checkSilence stalls the first try of each request: a GET halfway through its reply, and the others before it.
func checkSilence(t *testing.T, location string) {
	defer func(usual time.Duration) { *blob.SilenceLimit = usual }(*blob.SilenceLimit)
	*blob.SilenceLimit = time.Second
	var tried sync.Map
	blobtest.Front(t, func(w http.ResponseWriter, r *http.Request, service http.Handler) {
		if _, again := tried.LoadOrStore(r.Method+r.URL.Path, true); again {
			service.ServeHTTP(w, r)
			return
		}
		_, _ = io.Copy(io.Discard, r.Body) // or the server would not notice the client leave
		if r.Method == http.MethodGet {
			_, _ = io.WriteString(w, "half")
			w.(http.Flusher).Flush()
		}
		<-r.Context().Done()
	})
	store := open(t, location)
	pgtest.Must(t, store.Put(t.Context(), "a", strings.NewReader("whole"), 5))
	if data, err := blob.Read(t.Context(), store, "a"); string(data) != "whole" {
		t.Errorf("read %q, %v", data, err)
	}
	expectKeys(t, store, "", "a")
}

func checkStore(t *testing.T, store blob.Store) {
	ctx := t.Context()
	expectKeys(t, store, "")
	pgtest.Must(t, store.Put(ctx, "a/b", strings.NewReader("first"), 5))
	pgtest.Must(t, store.Put(ctx, "a/b", strings.NewReader("0123456789"), -1))
	pgtest.Must(t, store.Put(ctx, "a/c d%/e", strings.NewReader(""), 0))
	pgtest.Must(t, store.Put(ctx, "a.z", strings.NewReader("z"), 1))

	broken := io.MultiReader(strings.NewReader("half"), iotest.ErrReader(errors.New("broken")))
	if store.Put(ctx, "a/b", broken, -1) == nil || store.Put(ctx, "a/short", strings.NewReader("x"), 2) == nil {
		t.Error("an incomplete object was accepted")
	}
	expectKeys(t, store, "", "a.z", "a/b", "a/c d%/e")
	expectKeys(t, store, "a/", "a/b", "a/c d%/e")
	expectKeys(t, store, "a/c", "a/c d%/e")

	object, err := store.Open(ctx, "a/b")
	pgtest.Must(t, err)
	tail := make([]byte, 5)
	if n, err := object.ReadAt(tail, 7); string(tail[:n]) != "789" || !errors.Is(err, io.EOF) || object.Size() != 10 {
		t.Errorf("read %q, %v, of %d bytes", tail[:n], err, object.Size())
	}
	pgtest.Must(t, object.Close())
	if data, err := blob.Read(ctx, store, "a/c d%/e"); len(data) != 0 || err != nil {
		t.Errorf("the empty object read as %q, %v", data, err)
	}

	pgtest.Must(t, store.Delete(ctx, "a/b"))
	pgtest.Must(t, store.Delete(ctx, "a/b"))
	if _, err := store.Open(ctx, "a/b"); !errors.Is(err, blob.ErrNotFound) {
		t.Errorf("a deleted object gave %v", err)
	}
	for _, key := range []string{"../out", "/out", "a/../../out", "", "."} {
		if store.Put(ctx, key, strings.NewReader("x"), 1) == nil {
			t.Errorf("key %q was accepted", key)
		}
	}
}

func TestBadLocationsAreRefused(t *testing.T) {
	for _, location := range []string{"", "gs://bucket", "s3://", "s3://bucket/../up", "s3://key:hunter2@bucket"} {
		if _, err := blob.Open(t.Context(), location); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q gave %v", location, err)
		}
	}
}
