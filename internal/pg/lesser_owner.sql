-- The schema waybill, or else an object in it, if its owner lacks some right of this session's role.
SELECT json_build_object('object', pg_describe_object(part.catalog, part.id, 0), 'owner', quote_ident(owner.rolname),
  'role', quote_ident(me.rolname), 'database', quote_ident(current_database()))
FROM pg_namespace n, LATERAL (
  SELECT n.tableoid, n.oid, n.nspowner
  UNION ALL
  SELECT d.classid, d.objid, CASE d.classid
    -- Waybill never reads a lifecycle view, so a user may give one away.
    WHEN 'pg_class'::regclass THEN (SELECT relowner FROM pg_class WHERE oid = d.objid AND NOT (relkind = 'v' AND relname ~ '_all$'))
    WHEN 'pg_proc'::regclass THEN (SELECT proowner FROM pg_proc WHERE oid = d.objid)
    WHEN 'pg_type'::regclass THEN (SELECT typowner FROM pg_type WHERE oid = d.objid) END
  FROM pg_depend d WHERE d.refclassid = n.tableoid AND d.refobjid = n.oid
) part(catalog, id, owner)
JOIN pg_roles owner ON owner.oid = part.owner
JOIN pg_roles me ON me.rolname = current_user
WHERE n.nspname = 'waybill' AND NOT pg_has_role(owner.oid, me.oid, 'MEMBER') AND (
  me.rolsuper OR me.rolreplication > owner.rolreplication OR me.rolbypassrls > owner.rolbypassrls
  OR me.rolcreaterole > owner.rolcreaterole OR me.rolcreatedb > owner.rolcreatedb
  OR EXISTS (SELECT FROM pg_auth_members m WHERE m.member = me.oid AND NOT pg_has_role(owner.oid, m.roleid, 'MEMBER')))
ORDER BY part.catalog <> n.tableoid, part.id
LIMIT 1
