-- Every role of a server, and what else says how to treat them. Passwords come from {{catalog}}, if that has them.
WITH feeders AS (SELECT datoid FROM pg_replication_slots WHERE slot_name ~ $1),
fenced AS (SELECT setdatabase FROM pg_db_role_setting WHERE setrole = 0 AND $2 || '=on' = ANY (setconfig)),
-- Each value as SET wants it. A few settings are stored as lists of quoted names.
settings(role, list) AS NOT MATERIALIZED (
  SELECT setrole, (
    SELECT json_object_agg(lower(option_name), coalesce((
        SELECT string_agg(quote_literal(coalesce(replace(item[1], '""', '"'), lower(item[2]))), ', ')
        FROM regexp_matches(option_value, '"((?:[^"]|"")*)"|([^,\s]+)', 'g') item
        WHERE option_name ~* '^(search_path|temp_tablespaces|[a-z_]*_libraries)$'), quote_literal(option_value)))
    FROM pg_options_to_table(setconfig))
  FROM pg_db_role_setting WHERE setdatabase = 0),
-- The first superuser owns every parameter.
parameters(role, list) AS (
  SELECT grantee, json_object_agg(privilege, grantable) FROM (
    SELECT grantee, format('%s ON PARAMETER %I', privilege_type, parname), bool_or(is_grantable)
    FROM {{parameters}} p, aclexplode(paracl) WHERE grantee <> 10 GROUP BY 1, 2) held(grantee, privilege, grantable)
  GROUP BY 1)
SELECT json_build_object(
  'databases', ARRAY(SELECT datname FROM pg_database WHERE NOT datistemplate AND datname <> current_database()),
  'half_switched', (SELECT oid FROM pg_database WHERE datname = current_database()) IN (TABLE fenced)
    AND EXISTS (TABLE feeders EXCEPT TABLE fenced),
  'everyone', json_build_object(
    'settings', (SELECT list FROM settings WHERE role = 0), 'parameters', (SELECT list FROM parameters WHERE role = 0)),
  'roles', json_object_agg(r.rolname, json_build_object(
    'own', r.rolname = session_user,
    'first', r.oid = 10,
    'connects', r.rolcanlogin AND has_database_privilege(r.oid, current_database(), 'CONNECT'),
    'password', coalesce(r.rolpassword, ''),
    'attributes', ARRAY[
      CASE WHEN r.rolcanlogin THEN 'LOGIN' ELSE 'NOLOGIN' END,
      CASE WHEN r.rolinherit THEN 'INHERIT' ELSE 'NOINHERIT' END,
      'CONNECTION LIMIT ' || r.rolconnlimit,
      format('VALID UNTIL %L', coalesce(r.rolvaliduntil, 'infinity')),
      CASE WHEN r.rolcreatedb THEN 'CREATEDB' ELSE 'NOCREATEDB' END,
      CASE WHEN r.rolcreaterole THEN 'CREATEROLE' ELSE 'NOCREATEROLE' END,
      CASE WHEN r.rolreplication THEN 'REPLICATION' ELSE 'NOREPLICATION' END,
      CASE WHEN r.rolbypassrls THEN 'BYPASSRLS' ELSE 'NOBYPASSRLS' END,
      CASE WHEN r.rolsuper THEN 'SUPERUSER' ELSE 'NOSUPERUSER' END],
    -- Before 16, a membership has only the first of these options.
    'groups', (
      SELECT json_object_agg(pg_get_userbyid(roleid), json_build_object('admin', admin, 'inherit', inherit, 'set', settable))
      FROM (SELECT roleid, bool_or(admin_option), bool_or(coalesce((to_jsonb(m) ->> 'inherit_option')::bool, r.rolinherit)),
          bool_or(coalesce((to_jsonb(m) ->> 'set_option')::bool, true))
        FROM pg_auth_members m WHERE m.member = r.oid GROUP BY 1) m(roleid, admin, inherit, settable)),
    'settings', (SELECT list FROM settings WHERE role = r.oid),
    'parameters', (SELECT list FROM parameters WHERE role = r.oid))))
FROM {{catalog}} r
