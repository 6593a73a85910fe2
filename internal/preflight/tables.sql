-- Every user table, on a source ($1) less extensions' own, with what the present role may do with it.
SELECT n.nspname, c.relname, coalesce(rn.nspname, n.nspname), coalesce(root.relname, c.relname),
  c.relkind = 'p' AS partitioned,
  c.relpersistence = 'u' AS unlogged,
  greatest(c.reltuples, 0)::int8 AS estimated_rows,
  o.rolname,
  pg_has_role(c.relowner, 'USAGE') AS owned,
  has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE') AS readable,
  row_security_active(c.oid) AS filtered,
  c.relrowsecurity AND c.relforcerowsecurity AS forced,
  c.relreplident <> 'f' AND NOT EXISTS (
    SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
      AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident ELSE false END) AS keyless,
  ARRAY(SELECT pg_get_userbyid(role)::text FROM (
      SELECT grantee FROM aclexplode(c.relacl)
      UNION SELECT unnest(polroles) FROM pg_policy WHERE polrelid = c.oid) named(role)
    WHERE role <> 0) AS grantees
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_roles o ON o.oid = c.relowner
LEFT JOIN pg_class root ON root.oid = CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid END
LEFT JOIN pg_namespace rn ON rn.oid = root.relnamespace
WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^(pg_|information_schema$|waybill$)' AND ({{user_relation}} OR NOT $1)
ORDER BY 1, 2
