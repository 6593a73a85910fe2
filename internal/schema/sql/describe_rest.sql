-- The event triggers and default privileges whose OIDs are in $1. The event trigger leaves these to a comparison of the catalogs.
SELECT 3466::oid, v.oid, 0, NULL::text, 'event trigger', v.evtname::text, v.evtowner, NULL::aclitem[], NULL::"char",
  v.xmin, NULL::xid, NULL::xid, ARRAY[
  'shape', concat_ws('/', v.evtevent, v.evtfoid, v.evttags),
  'definition', format('ON %I %s EXECUTE FUNCTION %s()', v.evtevent,
    'WHEN TAG IN (' || (SELECT string_agg(quote_literal(tag), ', ') FROM unnest(v.evttags) tag) || ')', v.evtfoid::regproc),
  'enabled', nullif(v.evtenabled, 'O')::text]
FROM pg_event_trigger v WHERE v.oid = ANY ($1) AND {{user_event_trigger}}
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype = 'e' AND e.classid = 3466 AND e.objid = v.oid)

UNION ALL
SELECT 826, a.oid, 0, '2615.' || n.oid || '.0', 'default privileges', lower(class) || ' of ' || pg_get_userbyid(a.defaclrole),
  a.defaclrole, a.defaclacl, NULL, a.xmin, NULL, NULL,
  ARRAY['shape', concat_ws('/', a.defaclrole::regrole, n.oid, class), 'role', pg_get_userbyid(a.defaclrole)::text, 'class', class]
FROM pg_default_acl a LEFT JOIN pg_namespace n ON n.oid = a.defaclnamespace,
  LATERAL (SELECT CASE a.defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'FUNCTIONS'
    WHEN 'T' THEN 'TYPES' WHEN 'n' THEN 'SCHEMAS' ELSE 'LARGE OBJECTS' END) o(class)
WHERE a.oid = ANY ($1) AND (n.oid IS NULL OR {{user_schemas}})
