-- What a source holds besides tables, and what that needs on a target.
SELECT json_build_object(
  'topics', EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = 'waybill' AND c.relname = 'topic_pending'),
  'large_objects', EXISTS (SELECT FROM pg_largeobject_metadata) AND NOT has_table_privilege('pg_largeobject', 'SELECT'),
  'extensions', ARRAY(SELECT extname FROM pg_extension ORDER BY 1),
  'collations', ARRAY(SELECT c.collname FROM pg_collation c
    WHERE c.collnamespace = 'pg_catalog'::regnamespace AND c.oid IN (
      SELECT refobjid FROM pg_depend WHERE refclassid = 'pg_collation'::regclass) ORDER BY 1),
  'roles', ARRAY(SELECT DISTINCT pg_get_userbyid(d.refobjid)
    FROM pg_shdepend d
    LEFT JOIN pg_class c ON d.classid = 'pg_class'::regclass AND c.oid = d.objid
    LEFT JOIN pg_proc p ON d.classid = 'pg_proc'::regclass AND p.oid = d.objid
    LEFT JOIN pg_type t ON d.classid = 'pg_type'::regclass AND t.oid = d.objid
    JOIN pg_namespace n ON n.oid = coalesce(c.relnamespace, p.pronamespace, t.typnamespace,
      CASE WHEN d.classid = 'pg_namespace'::regclass THEN d.objid END)
    WHERE d.dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND d.refclassid = 'pg_authid'::regclass
      -- A table's roles, and so its sequences', count only if the table is selected.
      AND coalesce(c.relkind NOT IN ('r', 'p', 'S'), true)
      AND n.nspname !~ '^(pg_|information_schema$|waybill$)'))
