-- Continues a WITH RECURSIVE whose "wanted" lists table OIDs.
-- pg_type grows with the number of tables, so OFFSET 0 keeps its joins from becoming scans.
-- parts pairs each column type with every type that it is built from.
parts(type, part) AS (
  SELECT DISTINCT a.atttypid, a.atttypid
  FROM wanted w JOIN pg_attribute a ON a.attrelid = w.oid AND a.attnum > 0 AND NOT a.attisdropped
  UNION
  SELECT p.type, inner_type.oid
  FROM parts p, LATERAL (SELECT * FROM pg_type WHERE oid = p.part OFFSET 0) t, LATERAL (
    SELECT t.typbasetype WHERE t.typbasetype <> 0
    UNION ALL SELECT t.typelem WHERE t.typelem <> 0 AND t.typlen = -1
    UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT rngsubtype FROM pg_range WHERE t.typtype IN ('r', 'm') AND t.oid IN (rngtypid, rngmultitypid)
  ) inner_type(oid)
),
-- In binary, reg* types are raw OIDs, and the receivers of the vector types reject empty ones.
-- An infinite interval, which 17 introduced, reads as a finite one on an older server.
unsafe AS (
  SELECT array_agg(DISTINCT p.type) AS types FROM parts p, LATERAL (SELECT * FROM pg_type WHERE oid = p.part OFFSET 0) t
  WHERE t.typsend::oid = 0 OR t.typreceive::oid = 0
     OR t.typnamespace = 'pg_catalog'::regnamespace AND (t.typname ~ '^reg' OR t.typname IN ('int2vector', 'oidvector'))
     OR t.oid = 'interval'::regtype AND current_setting('server_version_num')::int >= 170000
)
SELECT c.oid, n.nspname, c.relname, coalesce(rn.nspname, n.nspname), coalesce(r.relname, c.relname),
  c.relkind = 'p', c.relpersistence = 'u',
  (SELECT coalesce(json_agg(json_build_object(
      'name', a.attname, 'type', format_type(a.atttypid, a.atttypmod), 'bare_type', format_type(a.atttypid, -1),
      'type_oid', a.atttypid::int8, 'type_mod', a.atttypmod, 'array_oid', t.typarray::int8, 'not_null', a.attnotnull,
      'generated', a.attgenerated <> '', 'virtual', a.attgenerated = 'v', 'identity_always', a.attidentity = 'a',
      'base_type', format_type(b.oid, -1), 'base_oid', b.oid::int8, 'listable', b.typarray <> 0 AND b.typdelim = ',',
      'lax', t.typtype = 'd' AND EXISTS (SELECT FROM pg_constraint WHERE contypid = t.oid AND NOT convalidated),
      'binary', NOT coalesce(a.atttypid = ANY (unsafe.types), false)) ORDER BY a.attnum), '[]')
   FROM pg_attribute a, LATERAL (SELECT * FROM pg_type WHERE oid = a.atttypid OFFSET 0) t,
   LATERAL (SELECT * FROM pg_type WHERE oid = CASE WHEN t.typbasetype = 0 THEN t.oid ELSE (
     WITH RECURSIVE under(type, base) AS (
       SELECT t.oid, t.typbasetype UNION ALL SELECT d.oid, d.typbasetype FROM under JOIN pg_type d ON d.oid = under.base)
     SELECT type FROM under WHERE base = 0) END OFFSET 0) b
   WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped),
  (SELECT coalesce(json_agg(json_build_object('column', a.attname,
      'equals', format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)) ORDER BY i), '[]')
   FROM generate_series(0, k.indnkeyatts - 1) i
   JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = k.indkey[i]
   JOIN pg_opclass oc ON oc.oid = k.indclass[i]
   JOIN pg_amop m ON m.amopfamily = oc.opcfamily AND m.amoplefttype = oc.opcintype
     AND m.amoprighttype = oc.opcintype AND m.amopstrategy = 3
   JOIN pg_operator o ON o.oid = m.amopopr),
  EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND (i.indisunique OR i.indisexclusion)
          AND i.indexrelid IS DISTINCT FROM k.indexrelid),
  -- Whether code.sql has anywhere to start from. Planning that query takes longer than all of this one.
  (c.relkind = 'p' OR c.relchecks > 0 OR c.relhasrules
    OR c.relispartition AND EXISTS (SELECT FROM pg_partitioned_table WHERE partexprs IS NOT NULL)
    OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND (atthasdef OR atttypid >= 16384))
    OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND coalesce(indexprs, indpred) IS NOT NULL)
    OR EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = c.oid AND stxexprs IS NOT NULL)
    OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgenabled IN ('A', 'R')))
FROM wanted w CROSS JOIN unsafe
JOIN pg_class c ON c.oid = w.oid
JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_class r ON r.oid = CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid END
LEFT JOIN pg_namespace rn ON rn.oid = r.relnamespace
LEFT JOIN LATERAL (
  SELECT i.indexrelid, i.indnkeyatts, i.indkey, i.indclass FROM pg_index i
  WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate AND NOT i.indisexclusion AND (i.indisreplident OR i.indisprimary)
  ORDER BY i.indisreplident DESC LIMIT 1
) k ON true
ORDER BY n.nspname, c.relname
