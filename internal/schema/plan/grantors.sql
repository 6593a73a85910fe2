-- Grantor, grantee and privilege of each grant to a role that gives or gets one past the owner, or NULL. The owner is ''.
CASE WHEN {{acl}} IS NOT NULL THEN nullif(ARRAY(
  WITH item AS (SELECT *, grantor <> {{owner}} AS delegated FROM aclexplode({{acl}}) WHERE grantee <> {{owner}})
  SELECT unnest(parts) FROM (
    SELECT ARRAY[CASE WHEN delegated THEN pg_get_userbyid(grantor)::text ELSE '' END,
      CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee)::text END,
      privilege_type || CASE WHEN is_grantable THEN '*' ELSE '' END] COLLATE "C"
    FROM item WHERE grantee IN (SELECT unnest(ARRAY[grantor, grantee]) FROM item WHERE delegated)
    ORDER BY 1) sorted(parts)), '{}')::text END
