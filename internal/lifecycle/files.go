package lifecycle

import (
	"context"
	"errors"
	"maps"
	"slices"

	"waybill/internal/blob"
	"waybill/internal/lifecycle/cold"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// coldFile is a file of the cold stage, and what its footer says.
type coldFile struct {
	cold.Entry
	table  pg.Name // zero if the file vanished after the listing
	window segment.Window
	rows   int64
}

const footerReaders = 8

func (s *session) coldFiles(ctx context.Context, st *stage) ([]coldFile, error) {
	entries, err := cold.List(ctx, st.store, s.Name)
	if err != nil {
		return nil, err
	}
	files := make([]coldFile, len(entries))
	readers, ctx := task.WithContext(ctx)
	readers.SetLimit(footerReaders)
	for i, entry := range entries {
		readers.Go(func() error {
			err := cold.With(ctx, st.store, entry.Key, func(f *cold.File) error {
				files[i] = coldFile{Entry: entry, table: f.Table, window: f.Window(), rows: f.Rows}
				return nil
			})
			if errors.Is(err, blob.ErrNotFound) {
				return nil
			}
			return err
		})
	}
	err = readers.Wait()
	return slices.DeleteFunc(files, func(f coldFile) bool { return f.table == pg.Name{} }), err
}

// bySegment groups files, oldest segment first.
func bySegment(files []coldFile) [][]coldFile {
	named := map[string][]coldFile{}
	for _, f := range files {
		named[f.Segment] = append(named[f.Segment], f)
	}
	var segments [][]coldFile
	for _, name := range slices.Sorted(maps.Keys(named)) {
		segments = append(segments, named[name])
	}
	return segments
}
