package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/cold"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// file is a file of the cold stage or the archive, as the catalog has it.
type file struct {
	Archived     bool
	Key, Root    string
	Segment      string
	ID           int64
	Ancestors    []int64
	Starts, Ends int64
	Rows, Bytes  int64
	SHA256       string
	Damage       string
	Checked      *time.Time

	// What a look at the store adds.
	missing  bool
	modified time.Time
	replaces []int64
	vague    bool // it could not be read, so only its name says what it may hold
	arriving bool // its rows have yet to leave their stage
}

func coldFile(key, segment string, id int64, w cold.Written) file {
	return file{
		Key: key, Root: w.Table.String(), Segment: segment, ID: id, Ancestors: w.Ancestors, replaces: w.Replaces,
		Starts: w.From, Ends: w.To, Rows: w.Rows, Bytes: w.Bytes, SHA256: w.SHA256,
	}
}

func (f file) window() segment.Window { return segment.Between(f.Starts, f.Ends) }

// origin is the id under which the oldest of its rows were written. No rewriting changes it.
func (f file) origin() int64 { return slices.Min(append([]int64{f.ID}, f.Ancestors...)) }

func (f file) faulty() bool { return f.missing || f.Damage != "" }

// tableOf is the present name of a file's table.
func (s *session) tableOf(f file) pg.Name {
	name, _ := pg.ParseName(f.Root) // a file that could not be read has none
	if now, renamed := s.renames[name]; renamed {
		return now
	}
	return name
}

const fileColumns = "archived, key, root, segment, id, ancestors, starts, ends, rows, bytes, sha256, damage, checked"

// catalogued lists a shelf's files by key.
func (s *session) catalogued(ctx context.Context, on shelf) ([]file, error) {
	if !s.home().current {
		return nil, nil
	}
	rows, _ := s.home().control.Query(ctx, "SELECT "+fileColumns+` FROM waybill.lifecycle_files
		WHERE group_name = $1 AND (archived, location, subdir) = ($2, $3, $4) ORDER BY key COLLATE "C"`,
		s.Name, on.archived(), on.place.Root, on.place.Subdir) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowToStructByPos[file])
}

// record enters a file, in place of those that it was made from, and of its entry in an archive that has moved.
func (s *session) record(ctx context.Context, on shelf, f file) error {
	_, err := s.home().control.Exec(ctx, `WITH replaced AS (
		  DELETE FROM waybill.lifecycle_files WHERE (group_name, archived, root, segment) = ($1, $2, $4, $5) AND id = ANY ($7))
		INSERT INTO waybill.lifecycle_files (group_name, `+fileColumns+`, location, subdir)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, '', NULL, $13, $14)
		ON CONFLICT (group_name, archived, key) DO UPDATE SET location = $13, subdir = $14`,
		s.Name, f.Archived, f.Key, f.Root, f.Segment, f.ID, f.Ancestors, f.Starts, f.Ends, f.Rows, f.Bytes, f.SHA256,
		on.place.Root, on.place.Subdir)
	if err != nil {
		return fmt.Errorf("enter %s in the catalog: %w", f.Key, err)
	}
	return nil
}

// forget comes before any change to a file. After a kill between the two, the file is found again.
func (s *session) forget(ctx context.Context, on shelf, key string) error {
	_, err := s.home().control.Exec(ctx, "DELETE FROM waybill.lifecycle_files WHERE (group_name, archived, key) = ($1, $2, $3)",
		s.Name, on.archived(), key)
	return err
}

func (s *session) deleteFile(ctx context.Context, on shelf, key string) error {
	if err := s.forget(ctx, on, key); err != nil {
		return err
	}
	return on.store.Delete(ctx, key)
}
