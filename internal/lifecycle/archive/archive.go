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
	"slices"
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

// Key is where a part is stored.
func (a Archive) Key(p Part) string { return a.folder(p.Segment) + p.file() }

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
	return a.store(ctx, a.Key(p), func(out io.Writer) error {
		lines := json.NewEncoder(out)
		lines.SetEscapeHTML(false)
		return each(func(row [][]byte) error {
			if err := l.fill(&record, row); err != nil {
				return err
			}
			return lines.Encode(&record)
		})
	})
}

// store compresses what write produces, and reads it back.
func (a Archive) store(ctx context.Context, key string, write func(io.Writer) error) error {
	sent, stored := sha256.New(), sha256.New()
	err := blob.Stream(ctx, a.Store, key, func(out io.Writer) error {
		zipped := gzip.NewWriter(out)
		if err := write(io.MultiWriter(zipped, sent)); err != nil {
			return err
		}
		return zipped.Close()
	})
	if err != nil {
		return err
	}
	err = a.unzip(ctx, key, func(r io.Reader) error {
		_, err := io.Copy(stored, r)
		return err
	})
	if err == nil && string(sent.Sum(nil)) != string(stored.Sum(nil)) {
		err = fmt.Errorf("%s did not read back as it was written", key)
	}
	return err
}

// draftKey is where a part's next version is proven before it takes the part's place.
func (a Archive) draftKey(p Part) string { return a.Key(p) + ".draft" }

// Rewrite leaves some lines out of a part, counted from 0. The others stay as they are, byte for byte.
func (a Archive) Rewrite(ctx context.Context, p Part, omit func(int64) bool) error {
	if err := a.copyLines(ctx, a.Key(p), a.draftKey(p), omit); err != nil {
		return err
	}
	if err := a.copyLines(ctx, a.draftKey(p), a.Key(p), func(int64) bool { return false }); err != nil {
		return err
	}
	return a.DropDraft(ctx, p)
}

// DropDraft removes what a killed Rewrite left.
func (a Archive) DropDraft(ctx context.Context, p Part) error {
	return errors.Join(a.Tidy(p), a.Store.Delete(ctx, a.draftKey(p)))
}

func (a Archive) copyLines(ctx context.Context, from, to string, omit func(int64) bool) error {
	return a.store(ctx, to, func(out io.Writer) error {
		return a.unzip(ctx, from, func(r io.Reader) error {
			var n int64
			return decodeLines(r, func(line *json.RawMessage) error {
				if n++; omit(n - 1) {
					return nil
				}
				_, err := out.Write(append(*line, '\n'))
				return err
			})
		})
	})
}

// Tidy removes what a killed pass over a part left half written.
func (a Archive) Tidy(p Part) error {
	return errors.Join(blob.Tidy(a.Store, a.Key(p)), blob.Tidy(a.Store, a.manifestKey(p.Segment)))
}

func (a Archive) unzip(ctx context.Context, key string, use func(io.Reader) error) error {
	object, err := a.Store.Open(ctx, key)
	if err != nil {
		return err
	}
	text, err := gzip.NewReader(bufio.NewReaderSize(io.NewSectionReader(object, 0, object.Size()), readBytes))
	if err == nil {
		err = use(text)
	}
	if err = errors.Join(err, object.Close()); err != nil {
		return fmt.Errorf("read %s: %w", key, err)
	}
	return nil
}

// Read passes each of a part's records to visit.
func (a Archive) Read(ctx context.Context, p Part, visit func(*Record) error) error {
	return a.unzip(ctx, a.Key(p), func(r io.Reader) error {
		return decodeLines(r, func(record *Record) error {
			if err := checkVersion(record.FormatVersion); err != nil {
				return err
			}
			return visit(record)
		})
	})
}

func decodeLines[T Record | brief | json.RawMessage](r io.Reader, visit func(*T) error) error {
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

// PartOf is the part that a key names, if it names one.
func PartOf(key string) (Part, bool) {
	m := keyPattern.FindStringSubmatch(key)
	if m == nil {
		return Part{}, false
	}
	p := Part{Segment: m[1]}
	p.Shard, _ = strconv.Atoi(m[2]) // the pattern admits only what fits
	p.ID, _ = strconv.ParseInt(m[3], 16, 64)
	return p, true
}

// Files lists every part of the group.
func (a Archive) Files(ctx context.Context) ([]blob.Info, error) { return a.list(ctx, a.root()) }

func (a Archive) list(ctx context.Context, prefix string) ([]blob.Info, error) {
	objects, err := a.Store.List(ctx, prefix)
	return slices.DeleteFunc(objects, func(object blob.Info) bool {
		p, named := PartOf(object.Key)
		return !named || a.Key(p) != object.Key
	}), err
}
