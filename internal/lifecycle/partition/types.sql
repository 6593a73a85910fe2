-- The users' types that the columns of table $1 are built from, innermost first.
-- A domain leaves its constraints behind: the rows have passed them already.
WITH RECURSIVE used(type, depth) AS (
  SELECT atttypid, 0 FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
  UNION
  SELECT inner_type.oid, u.depth + 1
  FROM used u JOIN pg_type t ON t.oid = u.type, LATERAL (
    SELECT t.typbasetype WHERE t.typbasetype <> 0
    UNION ALL SELECT t.typelem WHERE t.typelem <> 0
    UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid
    UNION ALL SELECT rngtypid FROM pg_range WHERE rngmultitypid = t.oid
  ) inner_type(oid)
)
SELECT n.nspname::text, t.oid::regtype::text,
  coalesce(
    (SELECT format('CREATE EXTENSION IF NOT EXISTS %I SCHEMA %I CASCADE', e.extname, n.nspname)
     FROM pg_depend d JOIN pg_extension e ON e.oid = d.refobjid
     WHERE d.classid = 'pg_type'::regclass AND d.objid = t.oid AND d.deptype = 'e'),
    CASE t.typtype
      WHEN 'e' THEN format('CREATE TYPE %s AS ENUM ()', t.oid::regtype)
      WHEN 'd' THEN format('CREATE DOMAIN %s AS %s', t.oid::regtype, format_type(t.typbasetype, t.typtypmod))
      WHEN 'c' THEN format('CREATE TYPE %s AS (%s)', t.oid::regtype,
        (SELECT string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum)
         FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped))
      WHEN 'r' THEN (SELECT format('CREATE TYPE %s AS RANGE (subtype = %s, multirange_type_name = %s)',
        t.oid::regtype, rngsubtype::regtype, rngmultitypid::regtype) FROM pg_range WHERE rngtypid = t.oid)
    END, ''),
  ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
FROM (SELECT type, max(depth) AS depth FROM used GROUP BY type) u
JOIN pg_type t ON t.oid = u.type JOIN pg_namespace n ON n.oid = t.typnamespace
WHERE n.nspname <> 'pg_catalog' AND t.typelem = 0
ORDER BY u.depth DESC, t.oid
