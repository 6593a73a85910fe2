package unstreamed

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// A large object's stamp is a sum of hashes, so stamps add up over a bucket of
// neighbouring OIDs. Only the buckets whose sums differ from the ledger's are listed.
const (
	bucketBits     = 8
	bucketsPerList = 200

	// unknownStamp is in the ledger for an object that was claimed.
	unknownStamp = "0"
)

// partsSQL lists the hashes that make up the stamps. Every write to an object, a truncation too, leaves a page with
// a new xmin. A role that may not read the pages has nothing to go by but the contents.
func partsSQL(readsPages bool) string {
	contents := "SELECT id, digest FROM (" + objectsSQL + ") o"
	if readsPages {
		contents = "SELECT loid, hashint4extended(pageno, hashoidextended(loid, xmin::text::int8)) FROM pg_largeobject"
	}
	return `(SELECT oid, hashoidextended(oid, xmin::text::int8) FROM pg_largeobject_metadata
		UNION ALL SELECT objoid, hashtextextended(description, objoid::int8) FROM pg_description WHERE classoid = 'pg_largeobject'::regclass
		UNION ALL ` + contents + `) part(id, hash)`
}

// stamper reads stamps from the source and the ledger.
type stamper struct {
	*visit
	parts string
}

// newStamper returns nil if the link has no use for large objects: it takes only
// some tables, and none of those can refer to one.
func (v *visit) newStamper(ctx context.Context) (*stamper, error) {
	if v.Ignore.Has(pg.KindLargeObject, "*") {
		return nil, nil
	}
	var readsPages bool
	var referrers [][]string
	err := v.source.QueryRow(ctx, `SELECT has_table_privilege('pg_largeobject', 'SELECT'), CASE WHEN $1 THEN (
		SELECT json_agg(ARRAY[n.nspname, c.relname]) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE c.relkind IN ('r', 'p') AND `+pg.UserSchemas+` AND c.oid IN (
			SELECT attrelid FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
			WHERE attnum > 0 AND 'oid'::regtype IN (t.oid, t.typbasetype, t.typelem))) END`, pg.Once, len(v.Selection.Tables) > 0).
		Scan(&readsPages, &referrers)
	selected := func(parts []string) bool {
		name := pg.Name{Schema: parts[0], Name: parts[1]}
		return v.Selection.Includes(name, name)
	}
	if err != nil || len(v.Selection.Tables) > 0 && !slices.ContainsFunc(referrers, selected) {
		return nil, err
	}
	return &stamper{v, partsSQL(readsPages)}, nil
}

// changedBuckets lists, in order, the buckets in which something is to be carried.
func (s *stamper) changedBuckets(ctx context.Context) ([]int64, error) {
	sums, err := readSums(ctx, s.source, fmt.Sprintf("SELECT id::int8 >> %d, sum(hash)::text FROM %s GROUP BY 1", bucketBits, s.parts))
	if err != nil {
		return nil, err
	}
	carried := map[int64]string{}
	if s.hasLedger {
		// A bucket gets no sum if it has an entry to look at in any case.
		carried, err = readSums(ctx, s.target, fmt.Sprintf(`SELECT id::int8 >> %d,
				CASE WHEN bool_or(stamp = 0 OR %t AND finding IS NOT NULL) THEN '?' ELSE sum(stamp)::text END
			FROM waybill.large_object WHERE link = %s GROUP BY 1`, bucketBits, s.Retry, pg.Literal(s.Link)))
	}
	var changed []int64
	for _, side := range []map[int64]string{sums, carried} {
		for bucket := range side {
			if sums[bucket] != carried[bucket] {
				changed = append(changed, bucket)
			}
		}
	}
	slices.Sort(changed)
	return slices.Compact(changed), err
}

func readSums(ctx context.Context, q pg.Querier, sql string, ids ...change.OID) (map[int64]string, error) {
	arguments := []any{pgx.QueryExecModeDescribeExec}
	if ids != nil {
		arguments = append(arguments, ids)
	}
	sums := map[int64]string{}
	var key int64
	var sum string
	found, _ := q.Query(ctx, sql, arguments...) // ForEachRow reports the error
	_, err := pgx.ForEachRow(found, []any{&key, &sum}, func() error {
		sums[key] = sum
		return nil
	})
	return sums, err
}

// within lists the objects that the source or the ledger has in some buckets.
func (s *stamper) within(ctx context.Context, buckets []int64) ([]change.OID, error) {
	const sql = `SELECT ARRAY(SELECT id FROM unnest($1::int8[]) bucket, LATERAL (
		SELECT id FROM (%s) o WHERE id BETWEEN (bucket << %d)::oid AND (((bucket + 1) << %[2]d) - 1)::oid OFFSET 0) found)`
	var present, carried []change.OID
	err := s.source.QueryRow(ctx, fmt.Sprintf(sql, "SELECT oid AS id FROM pg_largeobject_metadata", bucketBits), buckets).Scan(&present)
	if err != nil {
		return nil, err
	}
	ledger := "SELECT id FROM waybill.large_object WHERE link = " + pg.Literal(s.Link)
	err = s.target.QueryRow(ctx, fmt.Sprintf(sql, ledger, bucketBits), buckets).Scan(&carried)
	return union(present, carried), err
}

func union(a, b []change.OID) []change.OID {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// standing is one object's stamp on the source, which is "" if it is gone, and in the ledgers.
type standing struct {
	id      change.OID
	stamp   string
	carried entry
	foreign bool // another link has carried an object of this OID
}

func (s *stamper) standings(ctx context.Context, ids []change.OID) ([]*standing, error) {
	stamps, err := readSums(ctx, s.source, "SELECT id::int8, sum(hash)::text FROM "+s.parts+" WHERE id = ANY ($1) GROUP BY 1", ids...)
	if err != nil {
		return nil, err
	}
	list, byID := make([]*standing, len(ids)), make(map[change.OID]*standing, len(ids))
	for i, id := range ids {
		list[i] = &standing{id: id, stamp: stamps[int64(id)]}
		byID[id] = list[i]
	}
	if !s.hasLedger {
		return list, nil
	}
	var id change.OID
	var ours bool
	var carried entry
	found, _ := s.target.Query(ctx, `SELECT o.id, link = $1, stamp::text, finding FROM waybill.large_object o
		WHERE link = ANY (ARRAY(SELECT id FROM waybill.link) || $1::text) AND o.id = ANY ($2)`, pgx.QueryExecModeDescribeExec, s.Link, ids)
	_, err = pgx.ForEachRow(found, []any{&id, &ours, &carried.stamp, &carried.finding}, func() error { // it reports Query's error too
		if ours {
			byID[id].carried = carried
		} else if carried.finding == nil {
			byID[id].foreign = true
		}
		carried = entry{}
		return nil
	})
	return list, err
}

// record writes the standings to the ledger, as carried.
func (s *stamper) record(ctx context.Context, list []*standing) error {
	if !s.hasLedger {
		return nil
	}
	ids, stamps, findings := make([]change.OID, len(list)), make([]string, len(list)), make([]*pg.Finding, len(list))
	for i, o := range list {
		ids[i], stamps[i], findings[i] = o.id, o.stamp, o.carried.finding
	}
	_, err := s.target.Exec(ctx, `WITH new AS (SELECT * FROM unnest($2::oid[], $3::text[], $4::jsonb[]) n(id, stamp, finding)),
		gone AS (DELETE FROM waybill.large_object WHERE link = $1 AND id = ANY (ARRAY(SELECT id FROM new WHERE stamp = '')))
		INSERT INTO waybill.large_object SELECT $1, id, stamp::numeric, finding FROM new WHERE stamp <> ''
		ON CONFLICT (link, id) DO UPDATE SET stamp = excluded.stamp, finding = excluded.finding`, s.Link, ids, stamps, findings)
	return err
}

// takeClaim enters all of the target's objects in the ledger, if Claim has asked for that.
func (s *stamper) takeClaim(ctx context.Context) error {
	if !s.hasLedger {
		return nil
	}
	_, err := s.target.Exec(ctx, `WITH claim AS (DELETE FROM waybill.large_object WHERE link = $1 AND id = 0 RETURNING true)
		INSERT INTO waybill.large_object SELECT $1, oid, 0 FROM pg_largeobject_metadata WHERE EXISTS (TABLE claim)
		ON CONFLICT DO NOTHING`, s.Link)
	return err
}

// claimed reports that takeClaim has yet to do that.
func (s *stamper) claimed(ctx context.Context) (claimed bool, err error) {
	if s.hasLedger {
		err = s.target.QueryRow(ctx, "SELECT EXISTS (SELECT FROM waybill.large_object WHERE link = $1 AND id = 0)", s.Link).Scan(&claimed)
	}
	return claimed, err
}
