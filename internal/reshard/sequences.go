package reshard

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// usedSequencesSQL finds the sequences that the tables own, or that their defaults call.
const usedSequencesSQL = `
WITH tables AS (SELECT to_regclass(name)::oid FROM unnest($1::text[]) name)
SELECT seqrelid::regclass::text, pg_sequence_last_value(seqrelid) FROM pg_sequence WHERE seqrelid IN (
  SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass AND refobjid IN (TABLE tables)
  UNION ALL
  SELECT d.refobjid FROM pg_attrdef a JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = a.oid
  WHERE d.refclassid = 'pg_class'::regclass AND a.adrelid IN (TABLE tables))`

// advanceSQL goes in whole increments, so shards that interleave their values
// still do. A sequence whose bounds exclude the value has a block of its own, and
// stays. A short way is walked by nextval, which unlike setval cannot take back a concurrent call.
const advanceSQL = `
SELECT CASE WHEN steps > 10000 THEN setval(seqrelid, (last + steps * seqincrement)::int8)
  ELSE (SELECT max(value) FROM (SELECT nextval(seqrelid) AS value FROM generate_series(1, steps)) walked) END
FROM pg_sequence,
  LATERAL (SELECT coalesce(pg_sequence_last_value(seqrelid), seqstart::numeric - seqincrement) AS last) l,
  LATERAL (SELECT ceil(($2::int8 - last) / seqincrement) AS steps) s
WHERE seqrelid = to_regclass($1) AND NOT seqcycle AND steps > 0
  AND $2 BETWEEN seqmin AND seqmax AND last + steps * seqincrement BETWEEN seqmin AND seqmax`

// advanceSequences keeps the new owner from giving out values that the moved rows already have.
func (f *follower) advanceSequences(ctx context.Context) error {
	var roots []string
	for _, root := range f.tables.roots {
		roots = append(roots, root.SQL())
	}
	rows, _ := f.from.conn.Query(ctx, usedSequencesSQL, roots) // CollectRows reports the error
	sequences, err := pgx.CollectRows(rows, pgx.RowToStructByPos[struct {
		Name string
		Last *int64
	}])
	if err != nil {
		return fmt.Errorf("read the sequences on %s: %w", f.from.Name, err)
	}
	for _, s := range sequences {
		if _, err := f.to.conn.Exec(ctx, advanceSQL, s.Name, s.Last); err != nil {
			return fmt.Errorf("advance sequence %s on %s: %w", s.Name, f.to.Name, err)
		}
	}
	return nil
}
