-- The statements that give the database's owner what its pg_dump needs of schema waybill, and no more.
-- pg_dump must read every table that it meets. Some of Waybill's quote users' rows, as keys, errors or
-- messages, so those are open only to an owner who may read all rows anyway. Any other cannot dump them all.
WITH owner AS MATERIALIZED ( -- or every table would be judged again for each of Waybill's
  SELECT r.rolsuper OR NOT EXISTS (
    SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^(pg_|information_schema$|waybill$)'
      AND (NOT has_table_privilege(r.oid, c.oid, 'SELECT') OR NOT has_schema_privilege(r.oid, n.oid, 'USAGE')
        OR c.relrowsecurity AND NOT r.rolbypassrls
          AND (c.relforcerowsecurity OR NOT pg_has_role(r.oid, c.relowner, 'USAGE')))
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
  ) AS reads_all
  FROM pg_database d JOIN pg_roles r ON r.oid = d.datdba WHERE d.datname = current_database()
)
SELECT 'GRANT USAGE ON SCHEMA waybill TO pg_database_owner'
FROM pg_namespace
WHERE nspname = 'waybill' AND pg_has_role(nspowner, 'USAGE') AND NOT pg_is_in_recovery()
  AND NOT has_schema_privilege('pg_database_owner', oid, 'USAGE')
UNION ALL
SELECT format(CASE WHEN due THEN 'GRANT SELECT ON %s TO %s' ELSE 'REVOKE SELECT ON %s FROM %s' END,
  c.oid::regclass, 'pg_database_owner')
FROM owner, pg_class c, LATERAL (
  SELECT owner.reads_all OR c.relkind = 'S' OR c.relname IN (
    'format', 'identity', 'marker', 'job', 'reader', 'heartbeat', 'ddl_log', 'full_identity', 'publishing', 'handover')
) wanted(due)
WHERE c.relnamespace = to_regnamespace('waybill') AND c.relkind IN ('r', 'p', 'S')
  AND pg_has_role(c.relowner, 'USAGE') AND NOT pg_is_in_recovery()
  AND due <> EXISTS (SELECT FROM aclexplode(c.relacl) WHERE grantee = 'pg_database_owner'::regrole)
UNION ALL
-- A member of pg_monitor may read what status needs and no user's row can reach. The rest it gets through functions.
SELECT 'GRANT USAGE ON SCHEMA waybill TO pg_monitor'
FROM pg_namespace
WHERE nspname = 'waybill' AND pg_has_role(nspowner, 'USAGE') AND NOT pg_is_in_recovery()
  AND NOT has_schema_privilege('pg_monitor', oid, 'USAGE')
UNION ALL
SELECT format('GRANT SELECT ON %s TO pg_monitor', oid::regclass)
FROM pg_class
WHERE relnamespace = to_regnamespace('waybill') AND pg_has_role(relowner, 'USAGE') AND NOT pg_is_in_recovery()
  AND relname IN ('format', 'identity', 'link', 'reader', 'handover', 'topic')
  AND NOT has_table_privilege('pg_monitor', oid, 'SELECT')
