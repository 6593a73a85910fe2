package reconcile

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/bits"

	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/pg"
)

const (
	slotBits   = 6 // a bucket has 64 slots, so a uint64 holds a set of them
	allSlots   = ^uint64(0)
	maxBuckets = 1 << 17

	// maxListedRows bounds one listing, and with it the server's temporary files.
	maxListedRows = 8 << 20

	// narrowing is about the share of a table's reconcile that finding its suspects takes.
	narrowing = 0.6
)

// grid divides a scope into buckets, and each bucket into slots, by hashes of the
// key's bytes. So both sides agree on a row's place, however they collate.
type grid struct {
	*pair
	buckets int // a power of two
}

func (p *pair) grid(rows int64) grid {
	perBucket := int64(128)
	if p.serialKey() {
		perBucket = 32
	}
	return grid{p, min(1<<bits.Len64(uint64(rows/perBucket)), maxBuckets)}
}

func (p *pair) serialKey() bool {
	return len(p.key) == 1 && (p.key[0].TypeOID == pgtype.Int4OID || p.key[0].TypeOID == pgtype.Int8OID)
}

// bucketSQL keeps runs of 16 integers together. They are usually neighbours in
// the heap, and the server groups rows three times as fast when it stays in its cache.
func (g grid) bucketSQL(keyHash string) string {
	if g.serialKey() {
		return fmt.Sprintf("(coalesce(hashint8(%s >> 4), 0) & %d)", pg.Ident(g.key[0].Name), g.buckets-1)
	}
	return fmt.Sprintf("((%s >> %d) & %d)", keyHash, slotBits, g.buckets-1)
}

// placeSQL numbers the slots of all buckets.
func (g grid) placeSQL(keyHash string) string {
	if g.serialKey() {
		return fmt.Sprintf("(%s << %d) | (%s & %d)", g.bucketSQL(keyHash), slotBits, keyHash, 1<<slotBits-1)
	}
	return fmt.Sprintf("%s & %d", keyHash, g.buckets<<slotBits-1)
}

// suspects are the places where two sides may differ: a set of slots for each bucket.
type suspects struct {
	grid
	slots []uint64
	rows  []int64 // in each bucket, on the side that has more
}

func (g grid) suspects() suspects {
	return suspects{g, make([]uint64, g.buckets), make([]int64, g.buckets)}
}

func slotOf(keyHash uint64) uint64 { return 1 << (keyHash % (1 << slotBits)) }

// filters cover the suspects between them.
func (s suspects) filters() []filter {
	var filters []filter
	var bitmap []byte
	var listed int64
	flush := func() {
		filters = append(filters, filter{bitmap: bitmap, sql: func(on *session) string {
			return "get_bit($1::bytea, " + s.placeSQL(s.keyHash(on)) + ") = 1"
		}})
		bitmap, listed = nil, 0
	}
	for bucket, slots := range s.slots {
		if slots == 0 {
			continue
		}
		if bitmap == nil {
			bitmap = make([]byte, 8*len(s.slots))
		}
		binary.LittleEndian.PutUint64(bitmap[8*bucket:], slots)
		if listed += s.rows[bucket] * int64(bits.OnesCount64(slots)) >> slotBits; listed >= maxListedRows {
			flush()
		}
	}
	if bitmap != nil {
		flush()
	}
	return filters
}

// narrowByDigest finds the buckets whose digests differ, in a scope of about so many rows.
func (w *worker) narrowByDigest(ctx context.Context, p *pair, rows int64) ([]filter, error) {
	if p.small() {
		return []filter{everyRow}, nil
	}
	g := p.grid(rows)
	digests := sides[[]Digest]{make([]Digest, g.buckets), make([]Digest, g.buckets)}
	err := w.sweep(ctx, p, narrowing, func(s *session, from string) string {
		return "SELECT " + g.bucketSQL(p.keyHash(s)) + ", " + s.digest(p.columns) + from + " GROUP BY 1"
	}, func(s *session, values [][]byte) {
		(*digests.of(s))[wrapped(values[0])].add(parseDigest(values[1], values[2]))
	})
	if err != nil {
		return nil, err
	}
	found := g.suspects()
	for i, source := range digests.source {
		if target := digests.target[i]; source != target {
			found.slots[i], found.rows[i] = allSlots, max(source.Rows, target.Rows)
		}
	}
	return found.filters(), nil
}
