-- The schemas, extensions and collations whose OIDs are in $1.
SELECT 2615::oid, n.oid, 0, NULL::text, 'schema', n.nspname::text, n.nspowner, n.nspacl, 'n'::"char",
  n.xmin, NULL::xid, NULL::xid, ARRAY[
  'from_extension', (SELECT '3079.' || refobjid || '.0' FROM pg_depend WHERE (classid, objid, deptype) = (2615, n.oid, 'e')),
  -- Since 15, the database's owner has what the first superuser had.
  'owner', CASE WHEN (n.oid, n.nspowner) = (2200, 10) AND current_setting('server_version_num')::int < 150000 THEN 'pg_database_owner' END]
FROM pg_namespace n WHERE n.oid = ANY ($1) AND {{user_schemas}}

UNION ALL
SELECT 3079, x.oid, 0, CASE WHEN {{user_schemas}} THEN '2615.' || n.oid || '.0' END, 'extension', x.extname::text, NULL, NULL, NULL,
  x.xmin, NULL, NULL, ARRAY['release', x.extversion, 'schema', n.nspname::text]
FROM pg_extension x JOIN pg_namespace n ON n.oid = x.extnamespace WHERE x.oid = ANY ($1) AND x.oid >= 16384

UNION ALL
SELECT 3456, l.oid, 0, '2615.' || n.oid || '.0', 'collation', l.collname::text, l.collowner, NULL, NULL, l.xmin, NULL, NULL, ARRAY[
  'definition', concat_ws(', ', 'provider = ' || CASE l.collprovider WHEN 'i' THEN 'icu' WHEN 'b' THEN 'builtin' ELSE 'libc' END,
    'deterministic = ' || l.collisdeterministic, 'rules = ' || quote_literal(to_jsonb(l) ->> 'collicurules'),
    coalesce('locale = ' || quote_literal(coalesce(to_jsonb(l) ->> 'colllocale', to_jsonb(l) ->> 'colliculocale',
        CASE l.collprovider WHEN 'i' THEN l.collcollate::text END)),
      format('lc_collate = %L, lc_ctype = %L', l.collcollate, l.collctype)))]
FROM pg_collation l JOIN pg_namespace n ON n.oid = l.collnamespace
WHERE l.oid = ANY ($1) AND {{user_schemas}}
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype = 'e' AND e.classid = 3456 AND e.objid = l.oid)
