-- Every user sequence, with the tables that it serves (schema, name, root schema, root name) and its owning column.
SELECT c.oid, n.nspname, c.relname, s.seqincrement, s.seqmin, s.seqmax, s.seqcycle, coalesce(owner.attname, ''),
  has_table_privilege(c.oid, 'UPDATE') OR NOT EXISTS (SELECT FROM pg_depend WHERE deptype = 'e' AND classid = 1259 AND objid = c.oid),
  ARRAY(
    SELECT unnest(ARRAY[tn.nspname, t.relname, coalesce(rn.nspname, tn.nspname), coalesce(r.relname, t.relname)]::text[])
    FROM pg_class t JOIN pg_namespace tn ON tn.oid = t.relnamespace
    LEFT JOIN pg_class r ON r.oid = CASE WHEN t.relispartition THEN pg_partition_root(t.oid)::oid END
    LEFT JOIN pg_namespace rn ON rn.oid = r.relnamespace
    WHERE t.oid = ANY (owner.attrelid || ARRAY(
      SELECT f.adrelid FROM pg_depend u JOIN pg_attrdef f ON f.oid = u.objid
      -- The cast keeps the planner from an index that starts with classid, which it picks before the catalogs are analyzed.
      WHERE u.refclassid = 1259 AND u.refobjid = c.oid AND u.classid::int8 = 2604))),
  CASE WHEN owner.atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype)
    THEN format('SELECT %s(%I) FROM %s WHERE %2$I BETWEEN %4$s AND %5$s',
      CASE WHEN s.seqincrement > 0 THEN 'max' ELSE 'min' END, owner.attname, owner.attrelid::regclass, s.seqmin, s.seqmax)
    ELSE '' END
FROM pg_sequence s JOIN pg_class c ON c.oid = s.seqrelid JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_depend d ON d.classid = 1259 AND d.objid = c.oid AND d.refclassid = 1259 AND d.deptype IN ('a', 'i')
LEFT JOIN pg_attribute owner ON owner.attrelid = d.refobjid AND owner.attnum = d.refobjsubid
WHERE {{user_schemas}}
  -- Of an extension's sequences, those count that it lists as configuration, or that serve a table which it lists.
  AND NOT EXISTS (SELECT FROM pg_depend e JOIN pg_extension x ON x.oid = e.refobjid
    WHERE e.deptype = 'e' AND e.classid = 1259 AND e.objid = c.oid AND NOT (
      coalesce(ARRAY[c.oid, d.refobjid] && x.extconfig, false) AND has_schema_privilege(n.oid, 'USAGE')
      AND has_table_privilege(c.oid, 'SELECT')))
ORDER BY 2, 3
