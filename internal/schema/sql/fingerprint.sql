-- Any change to a catalog row gives it a new xmin. Temporary relations and Waybill's own are left out.
-- pg_class goes by its contents, so that TRUNCATE does not count. A rewrite by ALTER TABLE shows in pg_attribute.
WITH schemas AS (SELECT n.oid, n.xmin FROM pg_namespace n WHERE {{user_schemas}}),
holders AS (SELECT oid FROM schemas UNION ALL {{system_schemas}}),
here AS (SELECT * FROM pg_database WHERE datname = current_database()),
relations AS (
  SELECT oid, ROW(relname, relnamespace, relowner, relacl, reloptions, relam, reltablespace, relpersistence, relrowsecurity,
    relforcerowsecurity, relreplident, relispartition, reloftype, relispopulated, CASE relkind WHEN 'm' THEN xmin END,
    (SELECT reloptions FROM pg_class toast WHERE toast.oid = c.reltoastrelid))::text AS contents
  FROM pg_class c WHERE oid >= 16384 AND relnamespace IN (TABLE holders))
SELECT count(*) || ':' || coalesce(sum(hashint4extended(id::int4, hashtextextended(version, salt))), 0) FROM (
  SELECT 1, oid, xmin::text FROM schemas
  UNION ALL SELECT 2, oid, contents FROM relations
  UNION ALL SELECT 100 + attnum, attrelid, xmin::text FROM pg_attribute
    WHERE attrelid >= 16384 AND attnum > 0 AND attrelid IN (SELECT oid FROM relations)
  UNION ALL SELECT 3, indexrelid, xmin::text FROM pg_index WHERE indexrelid IN (SELECT oid FROM relations)
  UNION ALL SELECT 4, inhrelid, xmin::text FROM pg_inherits WHERE inhrelid IN (SELECT oid FROM relations)
  UNION ALL SELECT 5, seqrelid, xmin::text FROM pg_sequence WHERE seqrelid IN (SELECT oid FROM relations)
  UNION ALL SELECT 6, oid, xmin::text FROM pg_attrdef WHERE adrelid IN (SELECT oid FROM relations)
  UNION ALL SELECT 7, oid, xmin::text FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM relations) AND {{user_trigger}}
  UNION ALL SELECT 8, oid, xmin::text FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM relations)
  UNION ALL SELECT 9, oid, xmin::text FROM pg_constraint WHERE oid >= 16384 AND connamespace IN (SELECT oid FROM schemas)
  UNION ALL SELECT 10, oid, xmin::text FROM pg_type WHERE oid >= 16384 AND typnamespace IN (TABLE holders)
  UNION ALL SELECT 11, oid, xmin::text FROM pg_proc WHERE oid >= 16384 AND pronamespace IN (TABLE holders)
  UNION ALL SELECT 12, objoid, xmin::text FROM pg_description
    WHERE (objoid >= 16384 OR objoid = 2200) AND (classoid <> 1259 OR objoid IN (SELECT oid FROM relations))
  UNION ALL SELECT 25, objid, xmin::text FROM pg_depend -- OWNED BY
    WHERE classid = 1259 AND objid = ANY (ARRAY(SELECT seqrelid FROM pg_sequence WHERE seqrelid IN (SELECT oid FROM relations)))
  UNION ALL SELECT 50, objid, xmin::text FROM pg_depend -- ALTER EXTENSION ADD
    WHERE refclassid = 3079 AND deptype = 'e'
  UNION ALL SELECT 13, oid, xmin::text FROM pg_enum
  UNION ALL SELECT 14, oid, xmin::text FROM pg_policy
  UNION ALL SELECT 15, oid, xmin::text FROM pg_statistic_ext
  UNION ALL SELECT 16, oid, xmin::text FROM pg_extension
  UNION ALL SELECT 17, oid, xmin::text FROM pg_collation WHERE oid >= 16384
  UNION ALL SELECT 18, oid, xmin::text FROM pg_event_trigger WHERE {{user_event_trigger}}
  UNION ALL SELECT 19, oid, xmin::text FROM pg_default_acl
  UNION ALL SELECT 20, ftrelid, xmin::text FROM pg_foreign_table
  UNION ALL SELECT 21, oid, xmin::text FROM pg_publication
  UNION ALL SELECT 22, oid, xmin::text FROM pg_publication_rel
  UNION ALL SELECT 36, objid, xmin::text FROM pg_depend WHERE classid = 6237 -- pg_publication_namespace, which 14 lacks
  -- Roles belong to the whole cluster, so only those that this schema names count. The two ranges let the index pass over large objects.
  UNION ALL SELECT 23, oid, rolname::text FROM pg_roles WHERE oid < 16384 OR oid IN (
    SELECT refobjid FROM pg_shdepend WHERE dbid = (SELECT oid FROM here)
      AND (classid < 2613 OR classid > 2613) AND (classid <> 1259 OR objid IN (SELECT oid FROM relations)))
  UNION ALL SELECT 24, id, writer::text FROM ({{others}}) other
  UNION ALL SELECT 26, mapcfg, xmin::text FROM pg_ts_config_map
  UNION ALL SELECT 35, oid, xmin::text FROM pg_ts_dict WHERE oid < 16384
  UNION ALL SELECT 27, oid, xmin::text FROM pg_amop WHERE oid >= 16384
  UNION ALL SELECT 28, oid, xmin::text FROM pg_amproc WHERE oid >= 16384
  -- What describe_statements.sql reads besides. Built-in objects count only for their grants.
  UNION ALL SELECT 29, oid, concat(datdba, datacl, datconnlimit, shobj_description(oid, 'pg_database')) FROM here
  UNION ALL SELECT 30, setrole, setting FROM pg_db_role_setting, unnest(setconfig) setting
    WHERE setdatabase = (SELECT oid FROM here) AND (setrole <> 0 OR NOT starts_with(setting, '{{fence_setting}}='))
  UNION ALL SELECT 31, oid, xmin::text FROM pg_proc WHERE proacl IS NOT NULL AND pronamespace = 11 AND proname NOT IN {{fenced_functions}}
  UNION ALL SELECT 32, oid, relacl::text FROM pg_class WHERE oid < 16384 AND relacl IS NOT NULL AND relnamespace = 11
  UNION ALL SELECT 33, objoid, xmin::text FROM pg_seclabel
  UNION ALL SELECT 34, id, concat(name, value) FROM ({{unshared}}) unshared(catalog, id, name, value)
) catalog_row(salt, id, version)
