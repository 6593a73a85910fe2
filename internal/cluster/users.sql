-- The roles that a database names, or that are connected to it. If $1, a table's roles come with the table and its root.
WITH here AS (SELECT oid, datdba FROM pg_database WHERE datname = current_database()),
named(role, catalog, id) AS (
  -- The two ranges let the index pass over large objects.
  SELECT refobjid, classid, objid FROM pg_shdepend
  WHERE dbid = (SELECT oid FROM here) AND (classid < 2613 OR classid > 2613) AND refclassid = 'pg_authid'::regclass
  UNION ALL -- the first superuser is in no such list
  SELECT relowner, tableoid, oid FROM pg_class WHERE relowner = 10 AND oid >= 16384 AND relkind IN ('r', 'p'))
SELECT DISTINCT pg_get_userbyid(role), coalesce(tn.nspname, ''), coalesce(t.relname, ''), coalesce(rn.nspname, ''), coalesce(r.relname, '')
FROM (
  SELECT d.role, CASE WHEN $1 AND c.relkind IN ('r', 'p') THEN c.oid END
  FROM named d
  LEFT JOIN pg_class c ON c.oid = CASE d.catalog
    WHEN 'pg_class'::regclass THEN d.id WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid = d.id) END
  JOIN pg_namespace n ON n.oid = CASE d.catalog
    WHEN 'pg_proc'::regclass THEN (SELECT pronamespace FROM pg_proc WHERE oid = d.id)
    WHEN 'pg_type'::regclass THEN (SELECT typnamespace FROM pg_type WHERE oid = d.id)
    WHEN 'pg_namespace'::regclass THEN d.id ELSE c.relnamespace END
  WHERE {{user_schemas}} AND ($1 AND c.relkind = 'S') IS NOT TRUE
  UNION ALL SELECT role, NULL FROM named WHERE catalog = 'pg_default_acl'::regclass
  UNION ALL SELECT datdba, NULL FROM here WHERE datdba <> 10
  UNION ALL SELECT refobjid, NULL FROM pg_shdepend WHERE (dbid, classid, objid) = (0, 1262, (SELECT oid FROM here))
  UNION ALL SELECT setrole, NULL FROM pg_db_role_setting WHERE setdatabase = (SELECT oid FROM here) AND setrole <> 0
  UNION ALL SELECT usesysid, NULL FROM pg_stat_activity
    WHERE datid = (SELECT oid FROM here) AND usesysid <> 10 AND usename <> session_user
  UNION ALL SELECT oid, NULL FROM pg_roles WHERE rolname IN ('pg_read_all_data', 'pg_write_all_data')
) used(role, tab)
LEFT JOIN pg_class t ON t.oid = tab LEFT JOIN pg_namespace tn ON tn.oid = t.relnamespace
LEFT JOIN pg_class r ON r.oid = coalesce(pg_partition_root(tab), tab) LEFT JOIN pg_namespace rn ON rn.oid = r.relnamespace
