package lifecycle

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/blob"
	"waybill/internal/lifecycle/archive"
	"waybill/internal/lifecycle/cold"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// shelf is a place where a group keeps files: its cold stage, or its archive.
type shelf struct {
	location string
	store    blob.Store
	stage    *stage           // nil for the archive
	archive  *archive.Archive // nil for the cold stage
	place    archivePlace
	former   bool // the group archives elsewhere now
}

type archivePlace struct{ Root, Subdir string }

func (on shelf) archived() bool { return on.archive != nil }

func (on shelf) path(key string) string { return strings.TrimSuffix(on.location, "/") + "/" + key }

func (st *stage) shelf() shelf { return shelf{location: st.Store, store: st.store, stage: st} }

func (s *session) archiveShelf(ctx context.Context) (shelf, error) {
	root := s.Options.MeasureRoot
	if s.Catalog == Stream {
		root = s.Options.StreamRoot
	}
	root, err := absolute(root)
	if err != nil {
		return shelf{}, err
	}
	return s.archiveAt(ctx, archivePlace{root, s.Options.ArchiveSubdir})
}

func absolute(location string) (string, error) {
	if strings.Contains(location, "://") {
		return location, nil
	}
	return filepath.Abs(location)
}

func (s *session) archiveAt(ctx context.Context, place archivePlace) (shelf, error) {
	store, err := s.openStore(ctx, place.Root)
	a := &archive.Archive{Store: store, Subdir: place.Subdir, Group: s.Name, Catalog: string(s.Catalog)}
	return shelf{location: place.Root, store: store, archive: a, place: place}, err
}

// archives is the present archive, and then those that runs with other settings have written to.
func (s *session) archives(ctx context.Context) ([]shelf, error) {
	present, err := s.archiveShelf(ctx)
	shelves := []shelf{present}
	if err != nil || !s.home().current {
		return shelves, err
	}
	rows, _ := s.home().control.Query(ctx, `SELECT DISTINCT location, subdir FROM waybill.lifecycle_files
		WHERE group_name = $1 AND archived AND (location, subdir) <> ($2, $3) ORDER BY 1, 2`,
		s.Name, present.place.Root, present.place.Subdir) // CollectRows reports the error
	places, err := pgx.CollectRows(rows, pgx.RowToStructByPos[archivePlace])
	for i := 0; i < len(places) && err == nil; i++ {
		var on shelf
		on, err = s.archiveAt(ctx, places[i])
		on.former = true
		shelves = append(shelves, on)
	}
	return shelves, err
}

// shelves is the cold stage, if there is one, and the archive.
func (s *session) shelves(ctx context.Context) (shelves []shelf, err error) {
	if last := s.stages[len(s.stages)-1]; last.Cold() {
		if last.store, err = s.openStore(ctx, last.Store); err != nil {
			return nil, err
		}
		shelves = append(shelves, last.shelf())
	}
	archives, err := s.archives(ctx)
	return append(shelves, archives...), err
}

// list gives what the names and sizes of a group's files say.
func (on shelf) list(ctx context.Context, group string) (files []file, err error) {
	if on.archived() {
		objects, err := on.archive.Files(ctx)
		for _, o := range objects {
			p, _ := archive.PartOf(o.Key)
			files = append(files, file{Archived: true, Key: o.Key, Segment: p.Segment, ID: p.ID, Bytes: o.Size, modified: o.Modified})
		}
		return files, err
	}
	entries, err := cold.List(ctx, on.store, group)
	for _, e := range entries {
		files = append(files, file{Key: e.Key, Segment: e.Segment, ID: e.Part, Bytes: e.Size, modified: e.Modified})
	}
	return files, err
}

// describe adds what a file says of itself. That takes a cold file's footer, and all of an archive's file.
func (on shelf) describe(ctx context.Context, f *file) error {
	if !on.archived() {
		return cold.With(ctx, on.store, f.Key, func(opened *cold.File) error {
			modified := f.modified
			*f = coldFile(f.Key, f.Segment, f.ID, cold.Written{Header: opened.Header, Rows: opened.Rows, Bytes: f.Bytes})
			f.modified = modified
			return nil
		})
	}
	held := segment.Window{From: segment.Max, To: segment.Min}
	f.Rows = 0
	part, _ := archive.PartOf(f.Key)
	err := on.archive.Read(ctx, part, func(r *archive.Record) error {
		at, err := time.Parse(time.RFC3339Nano, r.Timestamp)
		if err != nil { // after the year 9999
			at = segment.Max
		}
		held = segment.Window{From: earlier(held.From, at), To: later(held.To, at.Add(time.Microsecond))}
		f.Root = r.Table
		f.Rows++
		return nil
	})
	if err != nil {
		return err
	}
	f.Starts, f.Ends = held.Seconds()
	f.SHA256, f.Bytes, err = on.checksum(ctx, f.Key)
	return err
}

const checksumBytes = 1 << 20

func (on shelf) checksum(ctx context.Context, key string) (sum string, size int64, err error) {
	object, err := on.store.Open(ctx, key)
	if err != nil {
		return "", 0, err
	}
	hash := sha256.New()
	size, err = io.CopyBuffer(hash, io.NewSectionReader(object, 0, object.Size()), make([]byte, checksumBytes))
	return hex.EncodeToString(hash.Sum(nil)), size, errors.Join(err, object.Close())
}

// read goes through all of a file, and sets its Damage. An error says nothing of the file.
func (on shelf) read(ctx context.Context, f *file) error {
	sum, _, err := on.checksum(ctx, f.Key)
	if err != nil {
		return err
	}
	if f.Damage = ""; f.SHA256 != "" {
		if sum != f.SHA256 {
			f.Damage = "its checksum has changed"
		}
		return nil
	}
	// A file that was found earns its checksum by decoding.
	if on.archived() {
		err = on.describe(ctx, f)
	} else {
		err = cold.With(ctx, on.store, f.Key, (*cold.File).Decode)
	}
	if err != nil {
		return on.blame(ctx, f, err)
	}
	f.SHA256 = sum
	return nil
}

// blame takes a failure to understand a file for damage, if the store can deliver its bytes.
func (on shelf) blame(ctx context.Context, f *file, failure error) error {
	if _, _, err := on.checksum(ctx, f.Key); err != nil {
		return err
	}
	f.Damage = failure.Error()
	return nil
}

// fault says what is wrong with a file.
func (on shelf) fault(f file) string {
	what := on.path(f.Key) + " is missing"
	if !f.missing {
		what = on.path(f.Key) + " is damaged: " + f.Damage
	}
	if f.vague {
		return what
	}
	return fmt.Sprintf("%s (%d rows of %s in seg-%s)", what, f.Rows, f.Root, f.Segment)
}

func (s *session) faultError(on shelf, f file) error {
	next := "put it back from a backup; if it is gone for good, run " + s.Command("verify", "--accept-loss")
	if !f.missing {
		next = "put it back from a backup; or delete it, and run " + s.Command("verify", "--accept-loss")
	}
	return &pg.UserError{What: on.fault(f), Next: next}
}

// requireIntact reads a file before its rows are relied on.
func (s *session) requireIntact(ctx context.Context, on shelf, f file) error {
	if !f.missing && !f.vague {
		if err := s.recheck(ctx, on, &f); err != nil {
			return err
		}
	}
	if f.faulty() {
		return s.faultError(on, f)
	}
	return nil
}

// folder is shared by a file and those that it was made from.
func (f file) folder() string { return path.Dir(f.Key) }
