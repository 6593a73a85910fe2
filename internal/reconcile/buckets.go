package reconcile

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/bits"
)

const (
	slotBits      = 6 // a bucket has 64 slots, so a uint64 holds a set of them
	allSlots      = ^uint64(0)
	rowsPerBucket = 32
	maxBuckets    = 1 << 17

	// maxListedRows bounds one listing, and with it the server's temporary files.
	maxListedRows = 8 << 20
)

// suspects are the places where two sides may differ. The low bits of a key's
// hash choose a slot, and the next ones a bucket, so both sides agree on a row's
// place however they collate. There is a set of slots for each bucket.
type suspects struct {
	slots []uint64
	rows  []int64 // in each bucket, on the side that has more
}

// bucketsFor is a power of two.
func bucketsFor(rows int64) int {
	return min(1<<bits.Len64(uint64(rows/rowsPerBucket)), maxBuckets)
}

func newSuspects(buckets int) suspects {
	return suspects{slots: make([]uint64, buckets), rows: make([]int64, buckets)}
}

func bucketSQL(keyHash string, buckets int) string {
	return fmt.Sprintf("(%s >> %d) & %d", keyHash, slotBits, buckets-1)
}

func slotOf(keyHash uint64) uint64 { return 1 << (keyHash % (1 << slotBits)) }

// filters cover the suspects between them.
func (s suspects) filters(p *pair) []filter {
	var filters []filter
	var bitmap []byte
	var listed int64
	flush := func() {
		filters = append(filters, filter{bitmap: bitmap, sql: func(on *session) string {
			return fmt.Sprintf("get_bit($1::bytea, %s & %d) = 1", p.keyHash(on), len(s.slots)<<slotBits-1)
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
	buckets := bucketsFor(rows)
	digests, err := onBoth(ctx, w, func(ctx context.Context, s *session) ([]Digest, error) {
		digests := make([]Digest, buckets)
		sql := "SELECT " + bucketSQL(p.keyHash(s), buckets) + ", count(*), sum(" + s.row(p.columns) + ")" + p.from() + " GROUP BY 1"
		return digests, s.scan(ctx, sql, func(values [][]byte) error {
			digests[wrapped(values[0])] = parseDigest(values[1], values[2])
			return nil
		})
	})
	if err != nil {
		return nil, err
	}
	found := newSuspects(buckets)
	for i, source := range digests.source {
		if target := digests.target[i]; source != target {
			found.slots[i], found.rows[i] = allSlots, max(source.Rows, target.Rows)
		}
	}
	return found.filters(p), nil
}
