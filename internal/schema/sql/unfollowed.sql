-- The objects that no other query describes: extensions' members, and what users have put in the system's schemas.
--
-- Only an extension's script makes an object and its membership in one command. "added" is NULL for those, and for
-- members whose rows are carried. It is "surely" for what ALTER EXTENSION ADD has taken in, and "perhaps" where that
-- cannot be told from an object that a script has replaced since, or that pg_upgrade has restored.
WITH member AS MATERIALIZED (
  SELECT e.classid, e.objid, e.refobjid, age(e.xmin) AS age, other.*,
    max(age(e.xmin)) FILTER (WHERE other.together) OVER (PARTITION BY e.refobjid) AS script_age
  FROM pg_depend e, LATERAL (
    SELECT bool_or(d.xmin = e.xmin AND d.cmin = e.cmin), bool_or(age(d.xmin) > age(e.xmin)),
      bool_or(d.xmin = e.xmin AND d.cmin::text::int8 < e.cmin::text::int8), bool_or(d.deptype = 'i' AND d.classid <> 1259)
    FROM pg_depend d WHERE (d.classid, d.objid) = (e.classid, e.objid) AND d.deptype <> 'e'
  ) other(together, in_older_transaction, in_earlier_command, is_part)
  WHERE e.refclassid = 3079 AND e.deptype = 'e' AND e.objid >= 16384 AND e.classid <> 2615)
SELECT m.classid, m.objid, x.oid, x.extname, x.extversion, CASE
  WHEN m.together OR EXISTS (
    SELECT FROM pg_class c WHERE (c.tableoid, c.oid) = (m.classid, m.objid) AND ({{user_relation}} OR c.oid = ANY (x.extconfig)
      OR EXISTS (SELECT FROM pg_depend o WHERE (o.classid, o.objid, o.refclassid) = (1259, c.oid, 1259) AND c.relkind = 'S'
        AND o.refobjid = ANY (x.extconfig)))) THEN NULL
  WHEN m.in_older_transaction OR m.age <= m.script_age AND (m.in_earlier_command OR m.age < age(x.xmin)) THEN 'surely'
  ELSE 'perhaps' END
FROM member m JOIN pg_extension x ON x.oid = m.refobjid WHERE m.is_part IS NOT true

UNION ALL
SELECT o.catalog, o.id, NULL, NULL, NULL, NULL
FROM (
  SELECT tableoid, oid, pronamespace FROM pg_proc
  UNION ALL SELECT tableoid, oid, typnamespace FROM pg_type
  UNION ALL SELECT tableoid, oid, relnamespace FROM pg_class WHERE relkind NOT IN ('i', 'I')
  UNION ALL SELECT tableoid, oid, collnamespace FROM pg_collation -- but not those of pg_import_system_collations
    WHERE collname !~ '-x-icu$' AND starts_with(collcollate::text, collname::text) IS NOT true
  UNION ALL SELECT tableoid, oid, oprnamespace FROM pg_operator
  UNION ALL SELECT tableoid, oid, opcnamespace FROM pg_opclass
  UNION ALL SELECT tableoid, oid, opfnamespace FROM pg_opfamily
  UNION ALL SELECT tableoid, oid, connamespace FROM pg_conversion
  UNION ALL SELECT tableoid, oid, cfgnamespace FROM pg_ts_config
  UNION ALL SELECT tableoid, oid, dictnamespace FROM pg_ts_dict
  UNION ALL SELECT tableoid, oid, prsnamespace FROM pg_ts_parser
  UNION ALL SELECT tableoid, oid, tmplnamespace FROM pg_ts_template
) o(catalog, id, schema)
WHERE o.id >= 16384 AND o.schema = ANY (ARRAY({{system_schemas}}))
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE (e.classid, e.objid, e.objsubid) = (o.catalog, o.id, 0) AND e.deptype IN ('e', 'i'))
