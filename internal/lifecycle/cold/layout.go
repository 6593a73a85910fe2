// Package cold keeps rows as zstd Parquet files, and brings them back.
//
// Invariant: a file gives back exactly the values that PostgreSQL sent. A
// column's Parquet type follows from its PostgreSQL type, and a value that does
// not fit is kept beside it as PostgreSQL's own text.
package cold

import (
	"context"
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"waybill/internal/blob"
	"waybill/internal/pg"
)

// Key is where one part's rows for one segment go.
func Key(group string, table pg.Name, segment string, part int64) string {
	return fmt.Sprintf("%s/%s.%s/seg-%s/part-%016x.parquet", group, escape(table.Schema), escape(table.Name), segment, part)
}

// escape leaves no separator and no dot in a name, so it cannot steer a path.
func escape(name string) string { return strings.ReplaceAll(url.QueryEscape(name), ".", "%2E") }

// Entry is a stored file.
type Entry struct {
	blob.Info
	Segment string
	Part    int64
}

var keyPattern = regexp.MustCompile(`^[^/]+/[^/]+/seg-(\d+)/part-([0-7][0-9a-f]{15})\.parquet$`)

// List finds a group's files. It ignores whatever else is in the store.
func List(ctx context.Context, store blob.Store, group string) ([]Entry, error) {
	objects, err := store.List(ctx, group+"/")
	var entries []Entry
	for _, object := range objects {
		if m := keyPattern.FindStringSubmatch(object.Key); m != nil {
			part, _ := strconv.ParseInt(m[2], 16, 64) // the pattern admits only what fits
			entries = append(entries, Entry{Info: object, Segment: m[1], Part: part})
		}
	}
	return entries, err
}
