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

// partsSQL lists the partitions of table $1 on shard $2, the parts with the subjects $3 and names $4, and their partitions.
// A subject is the database and the table's OID in it. A part of another database, as after a restore, goes by its name.
const partsSQL = `
WITH here AS (
  SELECT format('%s/%s/%s/', $2::text, oid, to_regnamespace('waybill')::oid) AS prefix FROM pg_database WHERE datname = current_database()
), remembered AS MATERIALIZED (
  SELECT CASE WHEN starts_with(subject, prefix) THEN split_part(subject, '/', -1)::oid ELSE to_regclass(name)::oid END
  FROM unnest($3::text[], $4::text[]) part(subject, name), here
  UNION SELECT to_regclass($1)::oid)
SELECT c.oid, n.nspname, c.relname, (TABLE here) || c.oid, rn.nspname, r.relname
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

// LocateParts follows WithRules, and extends each rule to the parts that it remembers.
func (l Layout) LocateParts(ctx context.Context, q pg.Querier) error {
	for i := range l.rules {
		r := &l.rules[i]
		if len(r.Parts) == 0 {
			continue
		}
		parts, oids, err := l.findParts(ctx, q, r)
		if err != nil {
			return err
		}
		r.Parts = parts
		for _, oid := range oids {
			l.ruled[oid] = r
		}
	}
	return nil
}

// CurrentRules is the active rules, with the parts that the shard has now.
func (l Layout) CurrentRules(ctx context.Context, q pg.Querier) (current rows.Rules, err error) {
	current = slices.Clone(l.rules)
	for i := range current {
		if current[i].Parts, _, err = l.findParts(ctx, q, &current[i]); err != nil {
			return nil, err
		}
	}
	return current, nil
}
