-- Every table that holds rows, and its place in publication $1.
SELECT c.oid, n.nspname, c.relname, coalesce(rn.nspname, n.nspname), coalesce(r.relname, c.relname),
  n.nspname = 'waybill', coalesce(member.oid, 0), lacks.identity,
  CASE WHEN c.relpersistence = 'u' THEN 'it is unlogged'
    WHEN virtual.identity THEN 'it has a virtual generated column and no usable key'
    WHEN (member.oid IS NULL OR lacks.identity) AND NOT pg_has_role(c.relowner, 'USAGE')
      THEN format('role %I does not own it', current_user)
    ELSE '' END
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_class r ON r.oid = CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid END
LEFT JOIN pg_namespace rn ON rn.oid = r.relnamespace
LEFT JOIN LATERAL (SELECT oid FROM pg_publication_rel
  WHERE prrelid = c.oid AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = $1) LIMIT 1) member ON true
{{identity}}
WHERE c.relkind = 'r' AND (n.nspname = 'waybill' OR {{user_schemas}}) AND {{which}}
  AND {{user_relation}}
ORDER BY c.oid
