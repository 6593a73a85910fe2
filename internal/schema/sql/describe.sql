-- Turns the rows of a describe_*.sql file into descriptions: lists of alternating names and values.
-- A key is catalog.oid.column. w1 to w3 are the writers of the catalog rows that the object is made of.
-- "shape" is what cannot be altered in place, by OIDs. A value that starts with an md5 is stamped: see object.text.
SELECT (ARRAY[
    'key', concat_ws('.', d.catalog, d.id, d.sub), 'parent', d.parent, 'kind', d.kind, 'name', d.name,
    'owner', CASE WHEN d.kind NOT IN ('identity sequence', 'default privileges') THEN pg_get_userbyid(d.owner)::text END,
    'comment', (SELECT description FROM pg_description WHERE objoid = d.id AND classoid = d.catalog AND objsubid = d.sub),
    'grantors', {{grantors}},
    'revoked', CASE WHEN d.acl IS NOT NULL AND d.acl_type IS NOT NULL THEN (
      SELECT string_agg(usual.privilege_type, ',' ORDER BY usual.privilege_type)
      FROM aclexplode(acldefault(d.acl_type, d.owner)) usual
      WHERE usual.grantee = d.owner AND NOT EXISTS (
        SELECT FROM aclexplode(d.acl) held WHERE held.grantee = d.owner AND held.privilege_type = usual.privilege_type)) END]
  || CASE WHEN d.acl IS NOT NULL OR d.acl_type IN ('f', 'T', 'l') THEN ARRAY(
      SELECT unnest(ARRAY['grant ' || grantee, privileges]) FROM (
        SELECT CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee)::text END,
          string_agg(privilege_type || CASE WHEN grantable THEN '*' ELSE '' END, ',' ORDER BY privilege_type)
        FROM (
          SELECT grantee, privilege_type, bool_or(is_grantable) AS grantable FROM aclexplode(coalesce(d.acl, acldefault(d.acl_type, d.owner)))
          WHERE grantee IS DISTINCT FROM d.owner GROUP BY 1, 2) held
        GROUP BY 1) g(grantee, privileges)) END
  || d.attrs)::text
FROM (
{{objects}}
) d(catalog, id, sub, parent, kind, name, owner, acl, acl_type, w1, w2, w3, attrs)
WHERE {{filter}}
