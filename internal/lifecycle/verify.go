package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"waybill/internal/blob"
	"waybill/internal/pg"
	"waybill/internal/progress"
)

// Verifying says how far Verify goes.
type Verifying struct {
	Deep       bool // read every byte
	AcceptLoss bool // take the missing files out of the catalog
}

// Verified is the result of Verify.
type Verified struct {
	Group     string   `json:"group"`
	Deep      bool     `json:"deep"`
	Files     int      `json:"files"`
	Rows      int64    `json:"rows"`
	Bytes     int64    `json:"bytes"`
	Faults    []string `json:"faults"`              // each names a file that is missing or damaged
	Unread    []string `json:"unread,omitempty"`    // these exist, in a storage class that cannot be read now
	Forgotten []string `json:"forgotten,omitempty"` // by AcceptLoss
}

// Verify checks that each file of the cold stage and the archive exists, and with Deep that it is intact.
func Verify(ctx context.Context, spec Spec, how Verifying) (Verified, error) {
	v := Verified{Group: spec.Name, Deep: how.Deep, Faults: []string{}}
	s := newSession(spec, true)
	defer s.close(ctx)
	if err := s.connectAll(ctx); err != nil {
		return v, err
	}
	// A run completes the catalog itself. Reading takes long, and so is done without the group's lock.
	running, err := groupJob(s.Name).Owned(ctx, s.home().control)
	if err == nil && (!running || how.AcceptLoss) {
		v.Forgotten, err = completeCatalog(ctx, spec, how.AcceptLoss)
		s.home().installed, s.home().current = true, true
	}
	if err != nil {
		return v, err
	}
	shelves, err := s.shelves(ctx)
	for i := 0; i < len(shelves) && err == nil; i++ {
		err = s.verifyShelf(ctx, shelves[i], &v)
	}
	return v, err
}

func completeCatalog(ctx context.Context, spec Spec, acceptLoss bool) (forgotten []string, err error) {
	s := newSession(spec, false)
	defer s.close(ctx)
	if err := s.connectAll(ctx); err != nil {
		return nil, err
	}
	err = s.eachFile(ctx, func(on shelf, f file) error {
		if !f.missing || !acceptLoss {
			return nil
		}
		forgotten = append(forgotten, on.fault(f))
		return s.forget(ctx, on, f.Key)
	})
	return forgotten, err
}

// eachFile visits the files that should be in the cold stage and the archive.
func (s *session) eachFile(ctx context.Context, visit func(shelf, file) error) error {
	shelves, err := s.shelves(ctx)
	if err != nil {
		return err
	}
	for _, on := range shelves {
		files, err := s.inventory(ctx, on)
		for i := 0; i < len(files) && err == nil; i++ {
			err = visit(on, files[i])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *session) verifyShelf(ctx context.Context, on shelf, v *Verified) error {
	files, err := s.inventory(ctx, on)
	if err != nil {
		return fmt.Errorf("%s: %w", on.location, err)
	}
	var rows int64
	for _, f := range files {
		rows += f.Rows
	}
	task := progress.Start(ctx, "verify "+on.location, rows, progress.Rows)
	defer task.Done()
	for _, f := range files {
		if !f.missing && (v.Deep || f.Damage != "") {
			switch err := s.recheck(ctx, on, &f); {
			case errors.Is(err, errReplaced):
				continue
			case errors.Is(err, blob.ErrArchived):
				v.Unread = append(v.Unread, on.path(f.Key))
			case err != nil:
				return err
			}
		}
		if f.faulty() {
			v.Faults = append(v.Faults, on.fault(f))
		}
		v.Files, v.Rows, v.Bytes = v.Files+1, v.Rows+f.Rows, v.Bytes+f.Bytes
		task.Add(f.Rows)
	}
	return nil
}

var errReplaced = errors.New("a run replaced the file while it was being read")

// recheck reads a file whole, and stores the verdict. It needs no lock: the verdict goes only to the entry that it is about.
func (s *session) recheck(ctx context.Context, on shelf, f *file) error {
	expected := f.SHA256
	err := on.read(ctx, f)
	if f.missing = errors.Is(err, blob.ErrNotFound); err != nil && !f.missing {
		return fmt.Errorf("read %s: %w", on.path(f.Key), err)
	}
	if !s.home().current {
		return nil
	}
	tag, err := s.home().control.Exec(ctx, `UPDATE waybill.lifecycle_files SET sha256 = $5, damage = $6, checked = $7
		WHERE (group_name, archived, key, sha256) = ($1, $2, $3, $4)`,
		s.Name, f.Archived, f.Key, expected, f.SHA256, pg.Storable(s.home().control.PgConn(), f.Damage), later(time.Now(), f.modified))
	if err == nil && tag.RowsAffected() == 0 && expected != "" && f.faulty() && s.readOnly {
		return errReplaced
	}
	return err
}

const (
	patrolEvery = 30 * time.Second
	rereadEvery = 30 * 24 * time.Hour
)

// patrol is a node's background work. It reads each file that is new, has been touched, or was last read a month ago.
func patrol(ctx context.Context, spec Spec) error {
	for failures := 0; ; {
		pause := patrolEvery
		if err := patrolOnce(ctx, spec); err != nil && ctx.Err() == nil {
			slog.Warn("cannot check the group's files", "group", spec.Name, "cause", err)
			failures++
			pause = pg.Backoff(failures, patrolEvery, time.Hour)
		} else {
			failures = 0
		}
		if err := pg.Sleep(ctx, pause); err != nil {
			return err
		}
	}
}

func patrolOnce(ctx context.Context, spec Spec) error {
	s := newSession(spec, true)
	defer s.close(ctx)
	if err := s.connectHome(ctx); err != nil || !s.home().current {
		return err
	}
	shelves, err := s.shelves(ctx)
	for i := 0; i < len(shelves) && err == nil; i++ {
		err = s.patrolShelf(ctx, shelves[i])
	}
	return err
}

func (s *session) patrolShelf(ctx context.Context, on shelf) error {
	files, _, err := s.compare(ctx, on)
	if err != nil {
		return err
	}
	for _, f := range files {
		// The database rounds times to microseconds.
		fresh := f.Checked != nil && f.modified.Sub(*f.Checked) < time.Millisecond && time.Since(*f.Checked) < rereadEvery
		if f.missing || fresh {
			continue
		}
		switch err := s.recheck(ctx, on, &f); {
		case errors.Is(err, errReplaced) || errors.Is(err, blob.ErrArchived):
		case err != nil:
			return err
		case f.faulty():
			slog.Error("a file is not intact", "group", s.Name, "cause", on.fault(f))
		}
	}
	return nil
}
