-- The relations whose OIDs are in $1, and their parts.
SELECT part.*
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
CROSS JOIN LATERAL (SELECT '1259.' || c.oid || '.0') self(key)
CROSS JOIN LATERAL (
  SELECT 1259::oid, c.oid, 0, '2615.' || n.oid || '.0',
    CASE c.relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized view' WHEN 'c' THEN 'composite type'
      WHEN 'f' THEN 'foreign table' ELSE 'table' END,
    c.relname::text, c.relowner,
    CASE c.relkind WHEN 'c' THEN t.typacl ELSE c.relacl END, CASE c.relkind WHEN 'c' THEN 'T' ELSE 'r' END::"char",
    c.xmin, t.xmin, NULL::xid, ARRAY[
    'comment', CASE c.relkind WHEN 'c' THEN obj_description(t.oid, 'pg_type') END,
    'filenode', CASE c.relkind WHEN 'r' THEN c.relfilenode::text END,
    'unlogged', CASE WHEN c.relpersistence = 'u' AND c.relkind = 'r' THEN 't' END,
    'joined', (SELECT extname::text FROM pg_depend e JOIN pg_extension x ON x.oid = e.refobjid
      WHERE e.deptype = 'e' AND e.classid = 1259 AND e.objid = c.oid),
    'partition_key', CASE c.relkind WHEN 'p' THEN coalesce(pg_get_partkeydef(c.oid), '?') END,
    'partition_of', CASE WHEN c.relispartition THEN above.keys END,
    'bound', CASE WHEN c.relispartition THEN md5(above.keys || c.relpartbound::text) || ' ' || pg_get_expr(c.relpartbound, 0) END,
    'inherits', CASE WHEN NOT c.relispartition THEN above.keys END,
    'of_type', (SELECT '1259.' || typrelid || '.0' FROM pg_type WHERE oid = c.reloftype),
    'access_method', (SELECT amname::text FROM pg_am WHERE oid = c.relam AND (amname <> 'heap' OR c.relkind = 'p')),
    'options', nullif(c.reloptions || ARRAY(SELECT 'toast.' || unnest(reloptions) FROM pg_class WHERE oid = c.reltoastrelid), '{}')::text,
    'row_security', CASE WHEN c.relrowsecurity THEN 't' END,
    'force_row_security', CASE WHEN c.relforcerowsecurity THEN 't' END,
    'replica_identity', CASE WHEN c.relkind IN ('r', 'p') THEN nullif(c.relreplident, 'd')::text END,
    'body', CASE c.relkind WHEN 'v' THEN
      (SELECT md5(ev_action::text) FROM pg_rewrite WHERE ev_class = c.oid AND rulename = '_RETURN') || ' ' || rtrim(pg_get_viewdef(c.oid), ';') END,
    'definition', CASE c.relkind WHEN 'm' THEN rtrim(pg_get_viewdef(c.oid), ';') WHEN 'f' THEN (
      SELECT 'SERVER ' || quote_ident(s.srvname) || coalesce(' OPTIONS (' || (
        SELECT string_agg(format('%I %L', option_name, option_value), ', ') FROM pg_options_to_table(f.ftoptions)) || ')', '')
      FROM pg_foreign_table f JOIN pg_foreign_server s ON s.oid = f.ftserver WHERE f.ftrelid = c.oid) END,
    'contents', CASE WHEN c.relkind = 'm' AND c.relispopulated THEN {{contents_mark}} END,
    'needs', CASE WHEN c.relkind IN ('v', 'm') THEN (
      SELECT string_agg(DISTINCT x.refclassid || '.' || x.refobjid || '.0', ' ')
      FROM pg_rewrite r JOIN pg_depend x ON x.classid = 2618 AND x.objid = r.oid
      WHERE r.ev_class = c.oid AND r.rulename = '_RETURN' AND x.refclassid IN (1259, 1255) AND x.refobjid <> c.oid) END]
  FROM pg_type t, LATERAL (
    SELECT string_agg('1259.' || inhparent || '.0', ' ' ORDER BY inhseqno) FROM pg_inherits WHERE inhrelid = c.oid) above(keys)
  WHERE t.oid = c.reltype

  UNION ALL
  SELECT 1259, c.oid, 0, CASE x.deptype WHEN 'i' THEN owning.key ELSE '2615.' || n.oid || '.0' END,
    CASE x.deptype WHEN 'i' THEN 'identity sequence' ELSE 'sequence' END, c.relname::text, c.relowner, c.relacl, 's',
    c.xmin, s.xmin, a.xmin, ARRAY[
    'parameters', format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s',
      s.seqincrement, s.seqmin, s.seqmax, s.seqstart, s.seqcache, CASE WHEN s.seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END)
      || CASE WHEN x.deptype IS DISTINCT FROM 'i' THEN ' AS ' || format_type(s.seqtypid, NULL) ELSE '' END,
    'unlogged', CASE WHEN c.relpersistence = 'u' AND x.deptype IS DISTINCT FROM 'i' THEN 't' END,
    'generation', CASE WHEN x.deptype = 'i' THEN CASE a.attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END END,
    'owned_by', CASE x.deptype WHEN 'a' THEN owning.key END,
    'used_by', (SELECT string_agg(DISTINCT '1259.' || f.adrelid || '.0', ' ') FROM pg_depend u JOIN pg_attrdef f ON f.oid = u.objid
      -- The cast keeps the planner from an index that starts with classid, which it picks before the catalogs are analyzed.
      WHERE u.refclassid = 1259 AND u.refobjid = c.oid AND u.classid::int8 = 2604)]
  FROM pg_sequence s
  LEFT JOIN pg_depend x ON x.classid = 1259 AND x.objid = s.seqrelid AND x.refclassid = 1259 AND x.deptype IN ('a', 'i')
  LEFT JOIN pg_attribute a ON a.attrelid = x.refobjid AND a.attnum = x.refobjsubid
  CROSS JOIN LATERAL (SELECT '1259.' || x.refobjid || '.' || x.refobjsubid) owning(key)
  WHERE c.relkind = 'S' AND s.seqrelid = c.oid

  UNION ALL
  SELECT 1259, c.oid, a.attnum, self.key, 'column', a.attname::text, NULL, a.attacl, NULL, a.xmin, required.xmin, NULL, ARRAY[
    'version', a.xmin::text,
    'type', concat_ws('/', a.atttypid, a.atttypmod, a.attcollation) || ' ' || format_type(a.atttypid, a.atttypmod),
    'collation', CASE WHEN a.attcollation NOT IN (0, t.typcollation) THEN ' COLLATE ' || a.attcollation::regcollation END,
    'uses', CASE WHEN t.oid >= 16384 THEN {{type_key}} END,
    'inherited', CASE WHEN NOT a.attislocal THEN 't' END,
    'not_null', CASE WHEN a.attnotnull AND required.convalidated IS NOT false THEN 'as ' || coalesce(required.conname, '') END,
    CASE a.attgenerated WHEN '' THEN 'default' ELSE 'generated' END, CASE WHEN a.atthasdef THEN (
      SELECT md5(adbin::text) || ' ' || coalesce(pg_get_expr(adbin, adrelid), 'NULL') FROM pg_attrdef WHERE adrelid = c.oid AND adnum = a.attnum) END,
    'virtual', CASE a.attgenerated WHEN 'v' THEN 't' END,
    'is_identity', CASE WHEN a.attidentity <> '' THEN 't' END,
    'missing', CASE WHEN a.atthasmissing THEN quote_literal(array_to_string(a.attmissingval, '')) END,
    'storage', CASE WHEN c.relkind IN ('r', 'p', 'm') THEN nullif(a.attstorage, t.typstorage)::text END,
    'compression', CASE a.attcompression WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' END,
    'statistics', nullif(a.attstattarget, -1)::text,
    'options', a.attoptions::text]
  FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
  LEFT JOIN pg_constraint required ON a.attnotnull AND required.conrelid = c.oid AND required.contype = 'n' AND required.conkey[1] = a.attnum
  WHERE c.relkind <> 'S' AND a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped

  UNION ALL
  SELECT 1259, i.indexrelid, 0, self.key, 'index', x.relname::text, NULL, NULL, NULL, x.xmin, i.xmin, k.xmin, ARRAY[
    'shape', md5(concat_ws('/', c.oid, x.relam, i.indisunique, i.indkey, i.indoption)),
    'unique', CASE WHEN i.indisunique THEN 'UNIQUE ' END,
    -- From USING on, so that it holds neither its own name nor its table's.
    'definition', substr(pg_get_indexdef(i.indexrelid), 1 + length(format('CREATE %sINDEX %I ON %s%s ',
      CASE WHEN i.indisunique THEN 'UNIQUE ' END, x.relname, CASE x.relkind WHEN 'I' THEN 'ONLY ' END, c.oid::regclass))),
    'constraint', CASE WHEN k.oid IS NOT NULL THEN CASE k.contype WHEN 'p' THEN 'PRIMARY KEY' WHEN 'u' THEN 'UNIQUE' ELSE 'EXCLUDE' END
      || '/' || CASE WHEN k.condeferred THEN 'INITIALLY DEFERRED' WHEN k.condeferrable THEN 'DEFERRABLE' ELSE '' END END,
    'constraint_definition', pg_get_constraintdef(k.oid),
    'constraint_comment', obj_description(k.oid, 'pg_constraint'),
    'options', x.reloptions::text,
    'identifies', CASE WHEN i.indisreplident THEN 't' END,
    'clustered', CASE WHEN i.indisclustered THEN 't' END,
    'attached_to', (SELECT '1259.' || inhparent || '.0' FROM pg_inherits WHERE inhrelid = i.indexrelid)]
  FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid
  LEFT JOIN pg_constraint k ON k.conrelid = c.oid AND k.conindid = i.indexrelid AND k.contype IN ('p', 'u', 'x')
  WHERE i.indrelid = c.oid AND (i.indisvalid OR x.relkind = 'I')

  UNION ALL
  SELECT 2606, k.oid, 0, self.key, CASE k.contype WHEN 'c' THEN 'check constraint' ELSE 'foreign key' END, k.conname::text,
    NULL, NULL, NULL, k.xmin, NULL, NULL, ARRAY[
    'shape', md5(concat_ws('/', c.oid, k.conkey, k.confrelid, k.confkey, k.condeferrable, k.condeferred, to_jsonb(k) -> 'conenforced')),
    'definition', regexp_replace(pg_get_constraintdef(k.oid), ' NOT VALID$', ''),
    'valid', CASE WHEN k.convalidated THEN 't' END,
    'varies', {{varies}},
    'no_inherit', CASE WHEN k.connoinherit AND k.contype = 'c' THEN 't' END,
    'inherited', CASE WHEN NOT k.conislocal THEN 't' END,
    'clone', CASE WHEN k.conparentid <> 0 THEN 't' END,
    'disabled', CASE k.contype WHEN 'f' THEN (SELECT 't' FROM pg_trigger WHERE tgconstraint = k.oid AND tgenabled = 'D' LIMIT 1) END,
    'needs', '1259.' || nullif(k.confrelid, 0) || '.0']
  FROM pg_constraint k
  -- A foreign key to a partitioned table has a row for each partition, which nobody can address.
  WHERE k.conrelid = c.oid AND k.contype IN ('c', 'f')
    AND NOT EXISTS (SELECT FROM pg_constraint whole WHERE whole.oid = k.conparentid AND whole.conrelid = c.oid)

  UNION ALL
  SELECT 2620, g.oid, 0, self.key, 'trigger', g.tgname::text, NULL, NULL, NULL, g.xmin, NULL, NULL, ARRAY[
    'shape', concat_ws('/', c.oid, g.tgconstraint),
    CASE WHEN g.tgconstraint = 0 AND g.tgparentid = 0 THEN 'body' ELSE 'fixed_body' END,
      md5(concat_ws('/', g.tgfoid, g.tgtype, g.tgattr, g.tgargs, g.tgqual, g.tgoldtable, g.tgnewtable)) || ' ' || pg_get_triggerdef(g.oid),
    'enabled', nullif(g.tgenabled, 'O')::text,
    'clone', CASE WHEN g.tgparentid <> 0 THEN 't' END,
    'needs', CASE WHEN g.tgfoid >= 16384 THEN '1255.' || g.tgfoid || '.0' END]
  FROM pg_trigger g WHERE g.tgrelid = c.oid AND {{user_trigger}}
    -- Version 14 calls a partition's clone of a user's trigger internal.
    AND (NOT g.tgisinternal OR g.tgparentid <> 0 AND current_setting('server_version_num')::int < 150000)

  UNION ALL
  SELECT 2618, r.oid, 0, self.key, 'rule', r.rulename::text, NULL, NULL, NULL, r.xmin, NULL, NULL, ARRAY[
    'shape', c.oid::text,
    'body', md5(concat_ws('/', r.ev_type, r.is_instead, r.ev_qual, r.ev_action)) || ' ' || rtrim(pg_get_ruledef(r.oid), ';'),
    'enabled', nullif(r.ev_enabled, 'O')::text]
  FROM pg_rewrite r WHERE r.ev_class = c.oid AND r.rulename <> '_RETURN'

  UNION ALL
  SELECT 3256, p.oid, 0, self.key, 'policy', p.polname::text, NULL, NULL, NULL, p.xmin, NULL, NULL, ARRAY[
    'shape', concat_ws('/', c.oid, p.polcmd, p.polpermissive),
    'definition', CASE WHEN p.polpermissive THEN 'AS PERMISSIVE' ELSE 'AS RESTRICTIVE' END || ' FOR ' ||
      CASE p.polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
    'body', md5(concat(p.polroles, p.polqual, '/', p.polwithcheck)) || ' TO ' || (
      SELECT string_agg(CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END, ', ') FROM unnest(p.polroles) role)
      || coalesce(' USING (' || pg_get_expr(p.polqual, c.oid) || ')', '')
      || coalesce(' WITH CHECK (' || pg_get_expr(p.polwithcheck, c.oid) || ')', '')]
  FROM pg_policy p WHERE p.polrelid = c.oid

  UNION ALL
  SELECT 3381, s.oid, 0, '2615.' || s.stxnamespace || '.0', 'statistics object', s.stxname::text, s.stxowner, NULL, NULL,
    s.xmin, NULL, NULL, ARRAY[
    'shape', concat_ws('/', c.oid, s.stxkeys, s.stxkind),
    'definition', pg_get_statisticsobjdef(s.oid),
    'statistics', nullif(s.stxstattarget, -1)::text,
    'needs', self.key]
  FROM pg_statistic_ext s WHERE s.stxrelid = c.oid
) part
WHERE c.oid = ANY ($1) AND c.relkind IN ('r', 'p', 'f', 'v', 'm', 'c', 'S') AND {{user_schemas}}
  AND {{user_relation}}
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype = 'e' AND e.classid = 1247 AND e.objid = c.reltype AND c.relkind = 'c')
