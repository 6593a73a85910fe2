-- The enums, domains and range types whose OIDs are in $1, and their parts.
SELECT part.*
FROM pg_type y JOIN pg_namespace n ON n.oid = y.typnamespace
CROSS JOIN LATERAL (
  SELECT 1247::oid, y.oid, 0, '2615.' || n.oid || '.0',
    CASE y.typtype WHEN 'e' THEN 'enum' WHEN 'd' THEN 'domain' ELSE 'range type' END,
    y.typname::text, y.typowner, y.typacl, 'T'::"char", y.xmin, NULL::xid, NULL::xid, ARRAY[
    'uses', (SELECT {{type_key}} FROM pg_type t
      WHERE t.oid = coalesce((SELECT rngsubtype FROM pg_range WHERE rngtypid = y.oid), y.typbasetype)),
    'definition', CASE y.typtype
      WHEN 'd' THEN format_type(y.typbasetype, y.typtypmod) || coalesce((
        SELECT ' COLLATE ' || y.typcollation::regcollation FROM pg_type WHERE oid = y.typbasetype AND typcollation <> y.typcollation), '')
      WHEN 'r' THEN (
        SELECT concat_ws(', ', 'subtype = ' || format_type(rngsubtype, NULL),
          'multirange_type_name = ' || format_type(rngmultitypid, NULL),
          (SELECT format('subtype_opclass = %s.%I', opcnamespace::regnamespace, opcname) FROM pg_opclass WHERE oid = rngsubopc AND NOT opcdefault),
          'collation = ' || nullif(nullif(rngcollation, 0), 100)::regcollation,
          'canonical = ' || nullif(rngcanonical::oid, 0)::regproc, 'subtype_diff = ' || nullif(rngsubdiff::oid, 0)::regproc)
        FROM pg_range WHERE rngtypid = y.oid) END,
    'not_null', CASE WHEN y.typnotnull THEN 'as ' END,
    'default', md5(y.typdefaultbin::text) || ' ' || pg_get_expr(y.typdefaultbin, 0)]

  UNION ALL
  SELECT 3501, e.oid, 0, '1247.' || y.oid || '.0', 'enum label', e.enumlabel::text, NULL, NULL, NULL, e.xmin, NULL, NULL,
    ARRAY['order', e.enumsortorder::text]
  FROM pg_enum e WHERE e.enumtypid = y.oid

  UNION ALL
  SELECT 2606, k.oid, 0, '1247.' || y.oid || '.0', 'check constraint', k.conname::text, NULL, NULL, NULL, k.xmin, NULL, NULL, ARRAY[
    'shape', y.oid::text,
    'definition', regexp_replace(pg_get_constraintdef(k.oid), ' NOT VALID$', ''),
    'varies', {{varies}},
    'valid', CASE WHEN k.convalidated THEN 't' END]
  FROM pg_constraint k WHERE k.contypid = y.oid AND k.contype = 'c'
) part
WHERE y.oid = ANY ($1) AND y.typtype IN ('e', 'd', 'r') AND {{user_schemas}}
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype = 'e' AND e.classid = 1247 AND e.objid = y.oid)
