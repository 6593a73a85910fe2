package share

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

// The catalog does not show that a table was once a partition, so a rule remembers its parts.

// partSubjectSQL is a Part's Subject on shard $2. The schema's OID tells a restored database from the original.
const partSubjectSQL = `concat_ws('/', $2::text, to_regnamespace('waybill')::oid, ` + subjectSQL + `)`

// partsSQL lists the partitions of table $1, the tables with the subjects $3 or the names $4, and their partitions.
const partsSQL = `
WITH remembered AS MATERIALIZED (
  SELECT oid FROM pg_class c WHERE relkind IN ('r', 'p') AND ` + partSubjectSQL + ` = ANY ($3)
  UNION SELECT to_regclass(name) FROM unnest($4::text[] || $1::text) name)
SELECT c.oid, n.nspname, c.relname, ` + partSubjectSQL + `, rn.nspname, r.relname
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_class r ON r.oid = coalesce(CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid END, c.oid)
JOIN pg_namespace rn ON rn.oid = r.relnamespace
WHERE c.relkind IN ('r', 'p') AND (c.oid IN (TABLE remembered) OR r.oid IN (TABLE remembered)) AND c.oid IS DISTINCT FROM to_regclass($1)
ORDER BY 2, 3`

// findParts lists a rule's parts as they are on the shard now, without those that another rule has taken over.
func (l Layout) findParts(ctx context.Context, q pg.Querier, r *rows.Rule) (parts []rows.Part, oids []change.OID, err error) {
	var subjects, names []string
	for _, part := range r.Parts {
		subjects = append(subjects, part.Subject)
		names = append(names, pg.Name{Schema: part.Schema, Name: part.Table}.SQL())
	}
	var oid change.OID
	var part rows.Part
	var root pg.Name
	found, _ := q.Query(ctx, partsSQL, pg.Once, tableOf(r).SQL(), l.shard, subjects, names) // ForEachRow reports the error
	_, err = pgx.ForEachRow(found, []any{&oid, &part.Schema, &part.Table, &part.Subject, &root.Schema, &root.Name}, func() error {
		if root == tableOf(r) || l.rules.For(root.Schema, root.Name) == nil {
			parts, oids = append(parts, part), append(oids, oid)
		}
		return nil
	})
	if err != nil {
		return nil, nil, fmt.Errorf("list the partitions of %s: %w", tableOf(r), err)
	}
	return parts, oids, nil
}

// FollowParts returns a link's rules with the parts that the shard has now, and whether those are others.
func (l Layout) FollowParts(ctx context.Context, q pg.Querier, stored rows.Rules) (next rows.Rules, changed bool, err error) {
	next = slices.Clone(stored)
	sameName := func(a, b rows.Part) bool { return a.Schema == b.Schema && a.Table == b.Table }
	for i := range l.rules {
		parts, _, err := l.findParts(ctx, q, &l.rules[i])
		if err != nil {
			return nil, false, err
		}
		r := next.For(l.rules[i].Schema, l.rules[i].Table)
		changed = changed || !slices.EqualFunc(parts, r.Parts, sameName)
		r.Parts = parts
	}
	return next, changed, nil
}
