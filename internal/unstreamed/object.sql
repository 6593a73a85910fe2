-- Each large object. Unless the query needs them, nothing reads its contents.
SELECT m.oid AS id, m.xmin AS writer, m.lomowner, m.lomacl, may.read AS readable,
  CASE WHEN may.read THEN (
    WITH RECURSIVE piece(start, length, hash) AS (
      SELECT -{{piece}}::int8, {{piece}}, 0::int8
      UNION ALL
      SELECT next, length(data), hash_record_extended(ROW(data), next)
      FROM piece, LATERAL (SELECT start + {{piece}}, lo_get(m.oid, start + {{piece}}, {{piece}}) OFFSET 0) got(next, data)
      WHERE piece.length = {{piece}})
    SELECT bit_xor(hash) FROM piece) ELSE 0 END AS digest
FROM pg_largeobject_metadata m, LATERAL (
  SELECT (SELECT current_setting('is_superuser')::boolean OR current_setting('lo_compat_privileges')::boolean)
    OR CASE WHEN m.lomacl IS NULL THEN pg_has_role(m.lomowner, 'USAGE') ELSE EXISTS (
      SELECT FROM aclexplode(m.lomacl) WHERE privilege_type = 'SELECT' AND (grantee = 0 OR pg_has_role(grantee, 'USAGE'))) END
) may(read)
