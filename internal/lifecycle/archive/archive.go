package archive

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"
	"strconv"

	"github.com/klauspost/compress/gzip"

	"waybill/internal/blob"
)

const readBytes = 1 << 20

// Archive is one group's share of a catalog's root.
type Archive struct {
	Store          blob.Store
	Subdir         string
	Group, Catalog string
}

// Part names one file. Nothing in it comes from a row.
type Part struct {
	Segment string // digits
	Shard   int
	ID      int64
}

func (p Part) file() string { return fmt.Sprintf("shard-%d/part-%016x.jsonl.gz", p.Shard, p.ID) }

func (a Archive) root() string { return path.Join(a.Subdir, a.Group) + "/" }

func (a Archive) folder(segment string) string { return a.root() + "seg-" + segment + "/" }

func (a Archive) key(p Part) string { return a.folder(p.Segment) + p.file() }

// Write stores a part's orphans in place of any earlier file, and reads them
// back. each yields rows of the layout's SelectList.
func (a Archive) Write(ctx context.Context, p Part, stage string, l Layout, each func(yield func(row [][]byte) error) error) error {
	record := Record{
		FormatVersion: formatVersion, Group: a.Group, Catalog: a.Catalog, Table: l.Table.String(),
		Source: Source{Stage: stage, Segment: p.Segment, Shard: p.Shard, PartID: fmt.Sprintf("%016x", p.ID)},
		Entity: []json.RawMessage{}, Tags: map[string]Typed{},
	}
	if !l.Stream {
		record.IndexedTags, record.Fields = map[string]Typed{}, map[string]Typed{}
	}
	sent, stored := sha256.New(), sha256.New()
	err := blob.Stream(ctx, a.Store, a.key(p), func(out io.Writer) error {
		zipped := gzip.NewWriter(out)
		lines := json.NewEncoder(io.MultiWriter(zipped, sent))
		lines.SetEscapeHTML(false)
		err := each(func(row [][]byte) error {
			if err := l.fill(&record, row); err != nil {
				return err
			}
			return lines.Encode(&record)
		})
		if err != nil {
			return err
		}
		return zipped.Close()
	})
	if err != nil {
		return err
	}
	err = a.unzip(ctx, p, func(r io.Reader) error {
		_, err := io.Copy(stored, r)
		return err
	})
	if err == nil && string(sent.Sum(nil)) != string(stored.Sum(nil)) {
		err = fmt.Errorf("%s did not read back as it was written", a.key(p))
	}
	return err
}

// Tidy removes what a killed pass over a part left half written.
func (a Archive) Tidy(p Part) error {
	return errors.Join(blob.Tidy(a.Store, a.key(p)), blob.Tidy(a.Store, a.manifestKey(p.Segment)))
}

// Withdraw removes the file of an open part that turns out to have no orphans after all.
func (a Archive) Withdraw(ctx context.Context, p Part) error { return a.Store.Delete(ctx, a.key(p)) }

func (a Archive) unzip(ctx context.Context, p Part, use func(io.Reader) error) error {
	object, err := a.Store.Open(ctx, a.key(p))
	if err != nil {
		return err
	}
	text, err := gzip.NewReader(bufio.NewReaderSize(io.NewSectionReader(object, 0, object.Size()), readBytes))
	if err == nil {
		err = use(text)
	}
	if err = errors.Join(err, object.Close()); err != nil {
		return fmt.Errorf("read %s: %w", a.key(p), err)
	}
	return nil
}

// Read passes each of a part's records to visit.
func (a Archive) Read(ctx context.Context, p Part, visit func(*Record) error) error {
	return a.unzip(ctx, p, func(r io.Reader) error {
		return decodeLines(r, func(record *Record) error {
			if err := checkVersion(record.FormatVersion); err != nil {
				return err
			}
			return visit(record)
		})
	})
}

func decodeLines[T Record | brief](r io.Reader, visit func(*T) error) error {
	for lines := json.NewDecoder(r); ; {
		var line T
		if err := lines.Decode(&line); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := visit(&line); err != nil {
			return err
		}
	}
}

func checkVersion(version int) error {
	if version != formatVersion {
		return fmt.Errorf("it has format version %d, and this program knows %d; upgrade Waybill", version, formatVersion)
	}
	return nil
}

var keyPattern = regexp.MustCompile(`seg-(\d+)/shard-(\d{1,6})/part-([0-7][0-9a-f]{15})\.jsonl\.gz$`)

// Parts lists every file of the group.
func (a Archive) Parts(ctx context.Context) ([]Part, error) { return a.list(ctx, a.root()) }

func (a Archive) list(ctx context.Context, prefix string) ([]Part, error) {
	objects, err := a.Store.List(ctx, prefix)
	var parts []Part
	for _, object := range objects {
		if m := keyPattern.FindStringSubmatch(object.Key); m != nil {
			p := Part{Segment: m[1]}
			p.Shard, _ = strconv.Atoi(m[2]) // the pattern admits only what fits
			p.ID, _ = strconv.ParseInt(m[3], 16, 64)
			if a.key(p) == object.Key {
				parts = append(parts, p)
			}
		}
	}
	return parts, err
}
