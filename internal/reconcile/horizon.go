package reconcile

import (
	"context"
	"fmt"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// firstNormalXID follows the ids that PostgreSQL reserves.
const firstNormalXID = 3

// sinceSQL is a condition that holds for every row which the snapshot sees and
// whose transaction is not below the horizon. It may also hold for rows of an
// older epoch, since xmin has only 32 bits. It is "" if the horizon is of no use.
func sinceSQL(horizon change.XID, snapshot change.Snapshot) string {
	if horizon < firstNormalXID || horizon > snapshot.Xmax {
		return ""
	}
	switch span := snapshot.Xmax - horizon; {
	case span < 1<<30:
		// age is several times quicker, but counts from the present, and wraps at 2^31.
		return fmt.Sprintf("age(xmin) <= (SELECT CASE WHEN a < 0 THEN 2147483647 ELSE a END FROM age('%d'::xid) a)", uint32(horizon))
	case span < 1<<32:
		return fmt.Sprintf("((xmin::text::int8 - %d) & 4294967295) < %d", uint32(horizon), span)
	}
	return ""
}

// keySketch sums up the keys in one bucket.
type keySketch struct {
	Digest        // of the keys' hashes
	xor    uint64 // of the same
	recent uint64 // the slots that hold a row from past the horizon
}

// narrowByHorizon finds the slots of rows that match since on the source, and of
// keys that only one side has. It reads no other column.
//
// surplus is the target's sum of key hashes less the source's. The slots hold
// every key that one side lacks only if their differences account for it.
func (w *worker) narrowByHorizon(ctx context.Context, p *pair, since string) (filters []filter, surplus uint64, err error) {
	g := p.grid(max(p.source.rows, p.target.rows))
	sketches, err := w.sketchKeys(ctx, g, since)
	if err != nil {
		return nil, 0, err
	}
	found := g.suspects()
	for i, source := range sketches.source {
		target := sketches.target[i]
		found.slots[i], found.rows[i] = source.recent|unmatchedSlots(source, target), max(source.Rows, target.Rows)
		surplus += target.Sum - source.Sum
	}
	return found.filters(), surplus, nil
}

// sketchKeys reads each side's keys once. since picks the source's recent rows.
func (w *worker) sketchKeys(ctx context.Context, g grid, since string) (sides[[]keySketch], error) {
	sketches := sides[[]keySketch]{make([]keySketch, g.buckets), make([]keySketch, g.buckets)}
	return sketches, w.sweep(ctx, g.pair, narrowing, func(s *session, from string) string {
		recent, column := "0", ", "+pg.Ident(g.key[0].Name)
		if s == w.source {
			recent, column = "bit_or(1::int8 << (waybill_hash & 63)::int4) FILTER (WHERE waybill_recent)", column+", "+since+" AS waybill_recent"
		}
		// OFFSET 0 has the key hashed once, rather than for each aggregate.
		keys := "SELECT " + g.keyHash(s) + " AS waybill_hash" + column + from + " OFFSET 0"
		return fmt.Sprintf("SELECT %s, count(*), sum(waybill_hash), bit_xor(waybill_hash), %s FROM (%s) keys GROUP BY 1", g.bucketSQL("waybill_hash"), recent, keys)
	}, func(s *session, values [][]byte) {
		sketch := &(*sketches.of(s))[wrapped(values[0])]
		sketch.add(parseDigest(values[1], values[2]))
		sketch.xor ^= wrapped(values[3])
		sketch.recent |= wrapped(values[4])
	})
}

// unmatchedSlots are where a bucket may hold keys that one side lacks. When there
// is just one such key, the sums and the XORs both differ by exactly its hash.
func unmatchedSlots(source, target keySketch) uint64 {
	hash := source.xor ^ target.xor
	switch {
	case source.Digest == target.Digest:
		return 0
	case target.Rows == source.Rows+1 && target.Sum == source.Sum+hash,
		source.Rows == target.Rows+1 && source.Sum == target.Sum+hash:
		return slotOf(hash)
	}
	return allSlots
}
