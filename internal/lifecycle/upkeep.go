package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"waybill/internal/blob"
	"waybill/internal/fault"
	"waybill/internal/lifecycle/cold"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// keepFiles expires and joins the cold files, and reports each file that is missing or damaged.
func (mg *migration) keepFiles(ctx context.Context) error {
	shelves, err := mg.shelves(ctx)
	if err != nil {
		return err
	}
	for _, on := range shelves {
		if err := mg.keepShelf(ctx, on); err != nil {
			return fmt.Errorf("%s: %w", on.location, err)
		}
	}
	return nil
}

const faultsShown = 10

func (mg *migration) keepShelf(ctx context.Context, on shelf) error {
	files, err := mg.inventory(ctx, on)
	if err == nil && !on.archived() {
		files, err = mg.expire(ctx, on, files)
	}
	if err != nil {
		return err
	}
	var faults int
	for i := range files {
		f := &files[i]
		if f.Damage != "" && !f.missing && !f.vague && !mg.readOnly { // it may have been put back
			if err := mg.recheck(ctx, on, f); err != nil {
				return err
			}
		}
		if !f.faulty() {
			continue
		}
		if faults++; faults <= faultsShown {
			mg.report.fail(mg.Name, mg.faultError(on, *f))
		}
	}
	if faults > faultsShown {
		mg.report.fail(mg.Name, fmt.Errorf("%d more files are missing or damaged; to list them, run %s", faults-faultsShown, mg.Command("verify")))
	}
	if on.archived() || mg.readOnly {
		return nil
	}
	return mg.joinAll(ctx, on, files)
}

// expire deletes the cold files whose time is up, and returns the others.
func (mg *migration) expire(ctx context.Context, on shelf, files []file) (staying []file, err error) {
	st := on.stage
	if st.keepsForEver() {
		return files, nil
	}
	if err := fault.At(ctx, "listed"); err != nil {
		return nil, err
	}
	for _, seg := range grouped(files, func(f file) string { return f.Segment }) {
		tally := SegmentReport{Group: mg.Name, Stage: st.Name, Segment: "seg-" + seg[0].Segment}
		for _, f := range seg {
			// A hold's rows are copies, which its release deletes.
			if f.window().To.After(mg.cutoff(st)) || mg.holdOn(mg.stages[st.index-1], f.window()) != nil {
				staying = append(staying, f)
				continue
			}
			if !mg.readOnly {
				if err := mg.deleteFile(ctx, on, f.Key); err != nil {
					return nil, err
				}
			}
			tally.RowsExpired += f.Rows
			tally.dropped = true
		}
		if tally.dropped {
			mg.report.add(tally)
		}
	}
	return staying, nil
}

// A file is joined with others while it is small, into one that a restore or an erasure can still unpack with ease.
const (
	smallBytes  = 64 << 20
	joinedBytes = 256 << 20
	joinedRows  = 20_000_000
)

func (mg *migration) joinAll(ctx context.Context, on shelf, files []file) error {
	small := slices.DeleteFunc(files, func(f file) bool {
		return f.faulty() || f.vague || f.Bytes > smallBytes || f.Rows > joinedRows/2
	})
	for _, neighbours := range grouped(small, file.folder) {
		if len(neighbours) < 2 {
			continue
		}
		closed, err := mg.closed(ctx, on.stage, neighbours[0])
		if err == nil && closed {
			err = mg.join(ctx, on, neighbours)
		}
		if _, damaged := errors.AsType[*pg.UserError](err); damaged {
			mg.report.fail(mg.Name, err)
		} else if err != nil && !errors.Is(err, blob.ErrArchived) {
			return fmt.Errorf("join the files of %s: %w", neighbours[0].folder(), err)
		}
	}
	return nil
}

// closed reports that only late rows can still come to a file's segment, and that no restore reads it.
func (mg *migration) closed(ctx context.Context, st *stage, f file) (bool, error) {
	asked := func(h hold) bool { return h.Subject == nil && h.asked().Overlaps(f.window()) }
	if f.window().To.After(mg.cutoff(mg.stages[st.index-1])) || slices.ContainsFunc(mg.holds, asked) {
		return false, nil
	}
	if err := mg.requireSettled(ctx, f.window()); errors.Is(err, errUnsettled) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	for _, before := range mg.stages[:st.index] {
		for _, sh := range before.shards {
			table := sh.tables[mg.tableOf(f)]
			for i := 0; table != nil && i < len(table.Partitions); i++ {
				moments := table.Axis.Moments(table.Partitions[i].Window)
				if moments.From.After(segment.Min) && moments.Overlaps(f.window()) && moments.To.After(mg.cutoff(before)) {
					return false, nil
				}
			}
		}
	}
	return true, nil
}

// join makes one file of each run of neighbours that have the same columns.
func (mg *migration) join(ctx context.Context, on shelf, neighbours []file) error {
	shapes, err := mg.byShape(ctx, on, neighbours, false)
	if err != nil {
		return err
	}
	for _, shape := range shapes {
		for rest := shape.files; len(rest) > 1; {
			var n int
			for rows, bytes := int64(0), int64(0); n < len(rest) && rows < joinedRows && bytes < joinedBytes; n++ {
				rows, bytes = rows+rest[n].Rows, bytes+rest[n].Bytes
			}
			for _, f := range rest[:n] {
				if err := mg.requireIntact(ctx, on, f); err != nil {
					return err
				}
			}
			if _, err := mg.rewrite(ctx, on, rest[:n], nil); err != nil {
				return err
			}
			mg.report.Summary.FilesJoined += n
			rest = rest[n:]
		}
	}
	return nil
}

// shape is cold files whose columns are the same, and mean the same.
type shape struct {
	header cold.Header
	files  []file
}

// byShape with outliers gathers in each header those of all of the shape's files.
func (s *session) byShape(ctx context.Context, on shelf, files []file, outliers bool) (shapes []shape, err error) {
	for _, f := range files {
		history := s.histories[s.tableOf(f)]
		err := cold.With(ctx, on.store, f.Key, func(opened *cold.File) error {
			at := slices.IndexFunc(shapes, func(other shape) bool {
				return slices.Equal(other.header.Columns, opened.Columns) &&
					len(history.RenamingsAfter(other.files[0].origin())) == len(history.RenamingsAfter(f.origin()))
			})
			if at < 0 {
				at, shapes = len(shapes), append(shapes, shape{header: opened.Header})
			}
			shapes[at].files = append(shapes[at].files, f)
			if outliers {
				beyond, err := opened.Outliers()
				shapes[at].header.Beyond = append(shapes[at].header.Beyond, beyond...)
				return err
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return shapes, nil
}

// rewrite replaces cold files of one shape with one file, which lacks the rows to omit.
// It writes even an empty one, which tells an older catalog that nothing was lost.
func (s *session) rewrite(ctx context.Context, on shelf, sources []file, omit rowSet) (file, error) {
	var header cold.Header
	if err := cold.With(ctx, on.store, sources[0].Key, func(f *cold.File) error { header = f.Header; return nil }); err != nil {
		return file{}, err
	}
	header.Replaces, header.Ancestors = nil, nil
	var keys []string
	want := -omit.count()
	for _, f := range sources {
		header.From, header.To = min(header.From, f.Starts), max(header.To, f.Ends)
		header.Replaces = append(header.Replaces, f.ID)
		header.Ancestors = append(append(header.Ancestors, f.Ancestors...), f.ID)
		keys, want = append(keys, f.Key), want+f.Rows
	}
	id, err := s.nextID(ctx)
	if err != nil {
		return file{}, err
	}
	key := cold.Key(s.Name, header.Table, sources[0].Segment, id)
	if err := blob.Tidy(on.store, key); err != nil {
		return file{}, err
	}
	written, err := cold.Rewrite(ctx, on.store, key, header, keys, omit.has)
	if err == nil && written.Rows != want {
		err = fmt.Errorf("%s has %d rows, and should have %d", key, written.Rows, want)
	}
	if err != nil {
		return file{}, err
	}
	if err := fault.At(ctx, "rewritten"); err != nil {
		return file{}, err
	}
	replacement := coldFile(key, sources[0].Segment, id, written)
	if err := s.record(ctx, on, replacement); err != nil {
		return file{}, err
	}
	for _, key := range keys {
		if err := fault.At(ctx, "replaced"); err != nil {
			return file{}, err
		}
		if err := on.store.Delete(ctx, key); err != nil {
			return file{}, err
		}
	}
	return replacement, nil
}
