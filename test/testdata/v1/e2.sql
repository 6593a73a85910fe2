SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA waybill;
CREATE FUNCTION waybill.assert_owner(placement text, key jsonb) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET "TimeZone" TO 'UTC'
    SET "DateStyle" TO 'ISO, MDY'
    AS $$
DECLARE holder waybill.ranges;
BEGIN
  PERFORM pg_advisory_xact_lock_shared(1463900580, 1);
  holder := waybill.range_for(placement, key);
  IF holder.closed OR holder.shard IS DISTINCT FROM (SELECT shard FROM waybill.shard_map) THEN
    RAISE SQLSTATE 'WB001' USING MESSAGE = format('this shard does not own key %s of placement %s', key, placement),
      DETAIL = CASE WHEN holder.closed THEN 'Its range is changing owner.' ELSE format('Shard %s owns it.', holder.shard) END,
      HINT = 'Load the shard map again, and retry on the owner.';
  END IF;
END $$;
CREATE FUNCTION waybill.cancel(topic text, key text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
  t waybill.topic := waybill.usable_topic(topic, key);
BEGIN
  IF key IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = 'the key is NULL', HINT = 'Only messages that were sent with a key can be cancelled.';
  END IF;
  INSERT INTO waybill.topic_cancel VALUES (t.number, key, waybill.next_message_id(t.shard), clock_timestamp());
END $$;
CREATE FUNCTION waybill.ddl_allow_unlogged() RETURNS boolean
    LANGUAGE plpgsql
    AS $_$
DECLARE
  t record;
BEGIN
  FOR t IN
    SELECT DISTINCT c.oid::regclass AS name, p.pubname
    FROM regexp_matches(current_query(),
      '\malter\s+table\s+(?:if\s+exists\s+)?(?:only\s+)?((?:"[^"]*"|[[:alnum:]_.])+)\s[^;]*\mset\s+unlogged\M', 'gi') m,
    parse_ident(m[1]) parts
    JOIN pg_class c ON c.relname = parts[cardinality(parts)]::name JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_publication_rel member ON member.prrelid = c.oid
    JOIN pg_publication_rel log ON log.prpubid = member.prpubid AND log.prrelid = 'waybill.ddl_log'::regclass
    JOIN pg_publication p ON p.oid = member.prpubid
    WHERE n.nspname = coalesce(parts[cardinality(parts) - 1], n.nspname) AND n.nspname !~ '^(pg_|information_schema$|waybill$)' AND pg_has_role(session_user, c.relowner, 'MEMBER')
  LOOP
    EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', t.pubname, t.name);
  END LOOP;
  RETURN FOUND;
END $_$;
CREATE FUNCTION waybill.ddl_describe(oid[], oid[], oid[], oid[], text[]) RETURNS text[]
    LANGUAGE plpgsql
    AS $_$
DECLARE
  descriptions text[];
BEGIN
IF cardinality($1) > 0 THEN descriptions := descriptions || ARRAY(
SELECT (ARRAY[
    'key', concat_ws('.', d.catalog, d.id, d.sub), 'parent', d.parent, 'kind', d.kind, 'name', d.name,
    'owner', CASE WHEN d.kind NOT IN ('identity sequence', 'default privileges') THEN pg_get_userbyid(d.owner)::text END,
    'comment', (SELECT description FROM pg_description WHERE objoid = d.id AND classoid = d.catalog AND objsubid = d.sub),
    'revoked', CASE WHEN d.acl IS NOT NULL AND d.acl_type IS NOT NULL THEN (
      SELECT string_agg(usual.privilege_type, ',' ORDER BY usual.privilege_type)
      FROM aclexplode(acldefault(d.acl_type, d.owner)) usual
      WHERE usual.grantee = d.owner AND NOT EXISTS (
        SELECT FROM aclexplode(d.acl) held WHERE held.grantee = d.owner AND held.privilege_type = usual.privilege_type)) END]
  || CASE WHEN d.acl IS NOT NULL OR d.acl_type IN ('f', 'T') THEN ARRAY(
      SELECT unnest(ARRAY['grant ' || grantee, privileges]) FROM (
        SELECT CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee)::text END,
          string_agg(DISTINCT privilege_type || CASE WHEN is_grantable THEN '*' ELSE '' END, ',')
        FROM aclexplode(coalesce(d.acl, acldefault(d.acl_type, d.owner)))
        WHERE grantee IS DISTINCT FROM d.owner GROUP BY 1) g(grantee, privileges)) END
  || d.attrs)::text
FROM (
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
    'partition_key', CASE c.relkind WHEN 'p' THEN coalesce(pg_get_partkeydef(c.oid), '?') END,
    'partition_of', CASE WHEN c.relispartition THEN above.keys END,
    'bound', CASE WHEN c.relispartition THEN md5(above.keys || c.relpartbound::text) || ' ' || pg_get_expr(c.relpartbound, 0) END,
    'inherits', CASE WHEN NOT c.relispartition THEN above.keys END,
    'of_type', (SELECT '1259.' || typrelid || '.0' FROM pg_type WHERE oid = c.reloftype),
    'access_method', (SELECT amname::text FROM pg_am WHERE oid = c.relam AND amname <> 'heap'),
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
    'contents', CASE WHEN c.relkind = 'm' AND c.relispopulated THEN c.relfilenode::text END,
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
      WHERE u.refclassid = 1259 AND u.refobjid = c.oid AND u.classid = 2604)]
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
    'uses', CASE WHEN t.oid >= 16384 THEN -- The key of the described object behind type t: an array stands for its element, and a row type for its relation.
(SELECT CASE e.typrelid WHEN 0 THEN '1247.' || e.oid ELSE '1259.' || e.typrelid END || '.0'
 FROM pg_type e WHERE e.oid = CASE WHEN t.typelem <> 0 AND t.typlen = -1 THEN t.typelem ELSE t.oid END)
 END,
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
    'no_inherit', CASE WHEN k.connoinherit AND k.contype = 'c' THEN 't' END,
    'inherited', CASE WHEN NOT k.conislocal THEN 't' END,
    'clone', CASE WHEN k.conparentid <> 0 THEN 't' END,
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
  FROM pg_trigger g WHERE g.tgrelid = c.oid AND NOT g.tgisinternal AND g.tgname !~ '^waybill_'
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
WHERE c.oid = ANY ($1) AND c.relkind IN ('r', 'p', 'f', 'v', 'm', 'c', 'S') AND n.nspname !~ '^(pg_|information_schema$|waybill$)'
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype = 'e' AND e.classid = 1259 AND e.objid = c.oid)
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype = 'e' AND e.classid = 1247 AND e.objid = c.reltype)
) d(catalog, id, sub, parent, kind, name, owner, acl, acl_type, w1, w2, w3, attrs)
WHERE waybill.ddl_touched(d.w1) OR waybill.ddl_touched(d.w2) OR waybill.ddl_touched(d.w3)
		OR d.catalog || '.' || d.id || '.' || d.sub = ANY ($5)
); END IF;
IF cardinality($2) > 0 THEN descriptions := descriptions || ARRAY(
SELECT (ARRAY[
    'key', concat_ws('.', d.catalog, d.id, d.sub), 'parent', d.parent, 'kind', d.kind, 'name', d.name,
    'owner', CASE WHEN d.kind NOT IN ('identity sequence', 'default privileges') THEN pg_get_userbyid(d.owner)::text END,
    'comment', (SELECT description FROM pg_description WHERE objoid = d.id AND classoid = d.catalog AND objsubid = d.sub),
    'revoked', CASE WHEN d.acl IS NOT NULL AND d.acl_type IS NOT NULL THEN (
      SELECT string_agg(usual.privilege_type, ',' ORDER BY usual.privilege_type)
      FROM aclexplode(acldefault(d.acl_type, d.owner)) usual
      WHERE usual.grantee = d.owner AND NOT EXISTS (
        SELECT FROM aclexplode(d.acl) held WHERE held.grantee = d.owner AND held.privilege_type = usual.privilege_type)) END]
  || CASE WHEN d.acl IS NOT NULL OR d.acl_type IN ('f', 'T') THEN ARRAY(
      SELECT unnest(ARRAY['grant ' || grantee, privileges]) FROM (
        SELECT CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee)::text END,
          string_agg(DISTINCT privilege_type || CASE WHEN is_grantable THEN '*' ELSE '' END, ',')
        FROM aclexplode(coalesce(d.acl, acldefault(d.acl_type, d.owner)))
        WHERE grantee IS DISTINCT FROM d.owner GROUP BY 1) g(grantee, privileges)) END
  || d.attrs)::text
FROM (
SELECT part.*
FROM pg_type y JOIN pg_namespace n ON n.oid = y.typnamespace
CROSS JOIN LATERAL (
  SELECT 1247::oid, y.oid, 0, '2615.' || n.oid || '.0',
    CASE y.typtype WHEN 'e' THEN 'enum' WHEN 'd' THEN 'domain' ELSE 'range type' END,
    y.typname::text, y.typowner, y.typacl, 'T'::"char", y.xmin, NULL::xid, NULL::xid, ARRAY[
    'uses', (SELECT -- The key of the described object behind type t: an array stands for its element, and a row type for its relation.
(SELECT CASE e.typrelid WHEN 0 THEN '1247.' || e.oid ELSE '1259.' || e.typrelid END || '.0'
 FROM pg_type e WHERE e.oid = CASE WHEN t.typelem <> 0 AND t.typlen = -1 THEN t.typelem ELSE t.oid END)
 FROM pg_type t
      WHERE t.oid = coalesce((SELECT rngsubtype FROM pg_range WHERE rngtypid = y.oid), y.typbasetype)),
    'definition', CASE y.typtype
      WHEN 'd' THEN format_type(y.typbasetype, y.typtypmod) || coalesce((
        SELECT ' COLLATE ' || y.typcollation::regcollation FROM pg_type WHERE oid = y.typbasetype AND typcollation <> y.typcollation), '')
      WHEN 'r' THEN (
        SELECT concat_ws(', ', 'subtype = ' || format_type(rngsubtype, NULL),
          'multirange_type_name = ' || format_type(rngmultitypid, NULL),
          (SELECT format('subtype_opclass = %s.%I', opcnamespace::regnamespace, opcname) FROM pg_opclass WHERE oid = rngsubopc AND NOT opcdefault),
          'collation = ' || nullif(nullif(rngcollation, 0), 100)::regcollation,
          'canonical = ' || nullif(rngcanonical::oid, 0)::regproc, 'subtype_diff = ' || nullif(rngsubdiff::oid, 0)::regproc)
        FROM pg_range WHERE rngtypid = y.oid) END,
    'not_null', CASE WHEN y.typnotnull THEN 'as ' END,
    'default', md5(y.typdefaultbin::text) || ' ' || pg_get_expr(y.typdefaultbin, 0)]
  UNION ALL
  SELECT 3501, e.oid, 0, '1247.' || y.oid || '.0', 'enum label', e.enumlabel::text, NULL, NULL, NULL, e.xmin, NULL, NULL,
    ARRAY['order', e.enumsortorder::text]
  FROM pg_enum e WHERE e.enumtypid = y.oid
  UNION ALL
  SELECT 2606, k.oid, 0, '1247.' || y.oid || '.0', 'check constraint', k.conname::text, NULL, NULL, NULL, k.xmin, NULL, NULL, ARRAY[
    'shape', y.oid::text,
    'definition', regexp_replace(pg_get_constraintdef(k.oid), ' NOT VALID$', ''),
    'valid', CASE WHEN k.convalidated THEN 't' END]
  FROM pg_constraint k WHERE k.contypid = y.oid AND k.contype = 'c'
) part
WHERE y.oid = ANY ($2) AND y.typtype IN ('e', 'd', 'r') AND n.nspname !~ '^(pg_|information_schema$|waybill$)'
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype = 'e' AND e.classid = 1247 AND e.objid = y.oid)
) d(catalog, id, sub, parent, kind, name, owner, acl, acl_type, w1, w2, w3, attrs)
WHERE waybill.ddl_touched(d.w1) OR waybill.ddl_touched(d.w2) OR waybill.ddl_touched(d.w3)
		OR d.catalog || '.' || d.id || '.' || d.sub = ANY ($5)
); END IF;
IF cardinality($3) > 0 THEN descriptions := descriptions || ARRAY(
SELECT (ARRAY[
    'key', concat_ws('.', d.catalog, d.id, d.sub), 'parent', d.parent, 'kind', d.kind, 'name', d.name,
    'owner', CASE WHEN d.kind NOT IN ('identity sequence', 'default privileges') THEN pg_get_userbyid(d.owner)::text END,
    'comment', (SELECT description FROM pg_description WHERE objoid = d.id AND classoid = d.catalog AND objsubid = d.sub),
    'revoked', CASE WHEN d.acl IS NOT NULL AND d.acl_type IS NOT NULL THEN (
      SELECT string_agg(usual.privilege_type, ',' ORDER BY usual.privilege_type)
      FROM aclexplode(acldefault(d.acl_type, d.owner)) usual
      WHERE usual.grantee = d.owner AND NOT EXISTS (
        SELECT FROM aclexplode(d.acl) held WHERE held.grantee = d.owner AND held.privilege_type = usual.privilege_type)) END]
  || CASE WHEN d.acl IS NOT NULL OR d.acl_type IN ('f', 'T') THEN ARRAY(
      SELECT unnest(ARRAY['grant ' || grantee, privileges]) FROM (
        SELECT CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee)::text END,
          string_agg(DISTINCT privilege_type || CASE WHEN is_grantable THEN '*' ELSE '' END, ',')
        FROM aclexplode(coalesce(d.acl, acldefault(d.acl_type, d.owner)))
        WHERE grantee IS DISTINCT FROM d.owner GROUP BY 1) g(grantee, privileges)) END
  || d.attrs)::text
FROM (
SELECT 1255::oid, p.oid, 0, '2615.' || n.oid || '.0', 'function', p.proname::text, p.proowner, p.proacl, 'f'::"char",
  p.xmin, NULL::xid, NULL::xid, ARRAY[
  'shape', concat_ws('/', p.prokind, p.proargtypes, p.prorettype, p.proretset, p.proallargtypes),
  'arguments', ARRAY(
    SELECT -- The key of the described object behind type t: an array stands for its element, and a row type for its relation.
(SELECT CASE e.typrelid WHEN 0 THEN '1247.' || e.oid ELSE '1259.' || e.typrelid END || '.0'
 FROM pg_type e WHERE e.oid = CASE WHEN t.typelem <> 0 AND t.typlen = -1 THEN t.typelem ELSE t.oid END)
 || ' ' || format_type(t.oid, NULL)
    FROM unnest(p.proargtypes) WITH ORDINALITY a(type, position) JOIN pg_type t ON t.oid = a.type ORDER BY a.position)::text,
  'needs', (
    SELECT string_agg(DISTINCT '1259.' || coalesce(e.typrelid, x.refobjid) || '.0', ' ')
    FROM pg_depend x LEFT JOIN pg_type t ON x.refclassid = 1247 AND t.oid = x.refobjid
    LEFT JOIN pg_type e ON e.oid = coalesce(nullif(t.typelem, 0), t.oid)
    WHERE x.classid = 1255 AND x.objid = p.oid AND (x.refclassid = 1259 OR e.typrelid <> 0)),
  'body', md5(concat(to_jsonb(p) - '{oid,proname,pronamespace,proowner,proacl}'::text[], g.*)) || ' ' ||
    CASE WHEN p.prokind <> 'a' THEN pg_get_functiondef(p.oid) ELSE
      format('CREATE OR REPLACE AGGREGATE %I.%I(%s) (%s)', n.nspname, p.proname, coalesce(nullif(pg_get_function_arguments(p.oid), ''), '*'),
        concat_ws(', ', 'sfunc = ' || g.aggtransfn, 'stype = ' || format_type(g.aggtranstype, NULL), 'sspace = ' || nullif(g.aggtransspace, 0),
          'initcond = ' || quote_literal(g.agginitval), 'finalfunc = ' || nullif(g.aggfinalfn::oid, 0)::regproc,
          CASE WHEN g.aggfinalextra THEN 'finalfunc_extra' END,
          'finalfunc_modify = ' || CASE g.aggfinalmodify WHEN 'r' THEN 'read_only' WHEN 's' THEN 'shareable' ELSE 'read_write' END,
          'combinefunc = ' || nullif(g.aggcombinefn::oid, 0)::regproc, 'serialfunc = ' || nullif(g.aggserialfn::oid, 0)::regproc,
          'deserialfunc = ' || nullif(g.aggdeserialfn::oid, 0)::regproc, 'msfunc = ' || nullif(g.aggmtransfn::oid, 0)::regproc,
          'minvfunc = ' || nullif(g.aggminvtransfn::oid, 0)::regproc, 'mstype = ' || format_type(nullif(g.aggmtranstype, 0), NULL),
          'msspace = ' || nullif(g.aggmtransspace, 0), 'minitcond = ' || quote_literal(g.aggminitval),
          'mfinalfunc = ' || nullif(g.aggmfinalfn::oid, 0)::regproc, CASE WHEN g.aggmfinalextra THEN 'mfinalfunc_extra' END,
          'mfinalfunc_modify = ' || CASE g.aggmfinalmodify WHEN 'r' THEN 'read_only' WHEN 's' THEN 'shareable' ELSE 'read_write' END,
          (SELECT format('sortop = OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator WHERE oid = g.aggsortop),
          CASE g.aggkind WHEN 'h' THEN 'hypothetical' END,
          'parallel = ' || CASE p.proparallel WHEN 's' THEN 'safe' WHEN 'r' THEN 'restricted' ELSE 'unsafe' END)) END]
FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace LEFT JOIN pg_aggregate g ON g.aggfnoid = p.oid
WHERE p.oid = ANY ($3) AND n.nspname !~ '^(pg_|information_schema$|waybill$)'
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype IN ('e', 'i') AND e.classid = 1255 AND e.objid = p.oid)
) d(catalog, id, sub, parent, kind, name, owner, acl, acl_type, w1, w2, w3, attrs)
WHERE waybill.ddl_touched(d.w1) OR waybill.ddl_touched(d.w2) OR waybill.ddl_touched(d.w3)
		OR d.catalog || '.' || d.id || '.' || d.sub = ANY ($5)
); END IF;
IF cardinality($4) > 0 THEN descriptions := descriptions || ARRAY(
SELECT (ARRAY[
    'key', concat_ws('.', d.catalog, d.id, d.sub), 'parent', d.parent, 'kind', d.kind, 'name', d.name,
    'owner', CASE WHEN d.kind NOT IN ('identity sequence', 'default privileges') THEN pg_get_userbyid(d.owner)::text END,
    'comment', (SELECT description FROM pg_description WHERE objoid = d.id AND classoid = d.catalog AND objsubid = d.sub),
    'revoked', CASE WHEN d.acl IS NOT NULL AND d.acl_type IS NOT NULL THEN (
      SELECT string_agg(usual.privilege_type, ',' ORDER BY usual.privilege_type)
      FROM aclexplode(acldefault(d.acl_type, d.owner)) usual
      WHERE usual.grantee = d.owner AND NOT EXISTS (
        SELECT FROM aclexplode(d.acl) held WHERE held.grantee = d.owner AND held.privilege_type = usual.privilege_type)) END]
  || CASE WHEN d.acl IS NOT NULL OR d.acl_type IN ('f', 'T') THEN ARRAY(
      SELECT unnest(ARRAY['grant ' || grantee, privileges]) FROM (
        SELECT CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee)::text END,
          string_agg(DISTINCT privilege_type || CASE WHEN is_grantable THEN '*' ELSE '' END, ',')
        FROM aclexplode(coalesce(d.acl, acldefault(d.acl_type, d.owner)))
        WHERE grantee IS DISTINCT FROM d.owner GROUP BY 1) g(grantee, privileges)) END
  || d.attrs)::text
FROM (
SELECT 2615::oid, n.oid, 0, NULL::text, 'schema', n.nspname::text, n.nspowner, n.nspacl, 'n'::"char",
  n.xmin, NULL::xid, NULL::xid, NULL::text[]
FROM pg_namespace n WHERE n.oid = ANY ($4) AND n.nspname !~ '^(pg_|information_schema$|waybill$)'
UNION ALL
SELECT 3079, x.oid, 0, CASE WHEN n.nspname !~ '^(pg_|information_schema$|waybill$)' THEN '2615.' || n.oid || '.0' END, 'extension', x.extname::text, NULL, NULL, NULL,
  x.xmin, NULL, NULL, ARRAY['release', x.extversion, 'schema', n.nspname::text]
FROM pg_extension x JOIN pg_namespace n ON n.oid = x.extnamespace WHERE x.oid = ANY ($4) AND x.oid >= 16384
UNION ALL
SELECT 3456, l.oid, 0, '2615.' || n.oid || '.0', 'collation', l.collname::text, l.collowner, NULL, NULL, l.xmin, NULL, NULL, ARRAY[
  'definition', concat_ws(', ', 'provider = ' || CASE l.collprovider WHEN 'i' THEN 'icu' WHEN 'b' THEN 'builtin' ELSE 'libc' END,
    'deterministic = ' || l.collisdeterministic, 'rules = ' || quote_literal(to_jsonb(l) ->> 'collicurules'),
    coalesce('locale = ' || quote_literal(coalesce(to_jsonb(l) ->> 'colllocale', to_jsonb(l) ->> 'colliculocale')),
      format('lc_collate = %L, lc_ctype = %L', l.collcollate, l.collctype)))]
FROM pg_collation l JOIN pg_namespace n ON n.oid = l.collnamespace
WHERE l.oid = ANY ($4) AND n.nspname !~ '^(pg_|information_schema$|waybill$)'
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype = 'e' AND e.classid = 3456 AND e.objid = l.oid)
) d(catalog, id, sub, parent, kind, name, owner, acl, acl_type, w1, w2, w3, attrs)
WHERE waybill.ddl_touched(d.w1) OR waybill.ddl_touched(d.w2) OR waybill.ddl_touched(d.w3)
		OR d.catalog || '.' || d.id || '.' || d.sub = ANY ($5)
); END IF;
  RETURN descriptions;
END $_$;
CREATE FUNCTION waybill.ddl_dropped(OUT event text[], OUT tables oid[]) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
  dropped text[];
  lost_index boolean;
BEGIN
  -- An index goes by name as well, because REINDEX CONCURRENTLY changes its OID and may log nothing.
  SELECT array_agg(concat_ws('.', classid, objid, objsubid) || CASE object_type WHEN 'index' THEN ' ' || address_names::text ELSE '' END),
    array_agg(to_regclass(format('%I.%I', address_names[1], address_names[2]))::oid)
      FILTER (WHERE object_type IN ('table constraint', 'table column', 'default value')),
    bool_or(object_type = 'index' AND (original OR normal))
  INTO dropped, tables, lost_index
  FROM pg_event_trigger_dropped_objects()
  WHERE NOT is_temporary AND coalesce(schema_name, '') NOT IN ('waybill', 'pg_toast') AND object_type !~ '^publication';
  IF dropped IS NOT NULL THEN
    tables := array_remove(tables, NULL);
    event := ARRAY['dropped', dropped::text, 'objects', waybill.ddl_describe(tables, NULL, NULL, NULL, NULL)::text];
  END IF;
  IF lost_index THEN
    tables := tables || ARRAY(SELECT oid FROM pg_class WHERE relreplident = 'i');
  END IF;
END $$;
CREATE FUNCTION waybill.ddl_ended(tag text, OUT event text[], OUT tables oid[]) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
  command record;
  part record;
  named text[];
  types oid[];
  routines oid[];
  containers oid[];
  doubt boolean := false;
  objects text[];
BEGIN
  FOR command IN
    SELECT classid, objid, objsubid, object_type FROM pg_event_trigger_ddl_commands()
    WHERE NOT in_extension AND coalesce(schema_name, '') NOT IN ('pg_temp', 'waybill')
  LOOP
    named := named || concat_ws('.', command.classid, command.objid, command.objsubid);
    CASE command.classid::regclass::text
    WHEN 'pg_class' THEN
      tables := tables || coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = command.objid), command.objid);
      IF tag = 'ALTER TABLE' AND (SELECT relkind FROM pg_class WHERE oid = command.objid) = 'p' THEN
        -- Nothing leads to a partition that has just been detached. CONCURRENTLY gave it a check in an earlier transaction.
        FOR part IN SELECT oid FROM pg_class WHERE waybill.ddl_touched(xmin) AND NOT relispartition AND relkind IN ('r', 'p', 'f') LOOP
          tables := tables || part.oid;
          named := named || ARRAY(SELECT '2606.' || oid || '.0' FROM pg_constraint WHERE conrelid = part.oid AND contype = 'c');
        END LOOP;
      ELSIF tag = 'REFRESH MATERIALIZED VIEW' THEN
        event := ARRAY['refreshed', command.objid::text];
      END IF;
    WHEN 'pg_type' THEN
      SELECT typrelid, typtype INTO part FROM pg_type WHERE oid = command.objid;
      types := types || command.objid;
      tables := tables || part.typrelid;
      named := named || ('1259.' || part.typrelid || '.0');
      doubt := doubt OR part.typtype = 'b';
    WHEN 'pg_constraint' THEN
      SELECT conrelid, contypid, conindid INTO part FROM pg_constraint WHERE oid = command.objid;
      tables := tables || part.conrelid;
      types := types || part.contypid;
      named := named || ('1259.' || part.conindid || '.0');
    WHEN 'pg_trigger' THEN tables := tables || (SELECT tgrelid FROM pg_trigger WHERE oid = command.objid);
    WHEN 'pg_rewrite' THEN tables := tables || (SELECT ev_class FROM pg_rewrite WHERE oid = command.objid);
    WHEN 'pg_policy' THEN tables := tables || (SELECT polrelid FROM pg_policy WHERE oid = command.objid);
    WHEN 'pg_statistic_ext' THEN tables := tables || (SELECT stxrelid FROM pg_statistic_ext WHERE oid = command.objid);
    WHEN 'pg_proc' THEN routines := routines || command.objid;
    WHEN 'pg_namespace', 'pg_collation' THEN containers := containers || command.objid;
    WHEN 'pg_extension' THEN
      containers := containers || command.objid || ARRAY(SELECT oid FROM pg_namespace WHERE waybill.ddl_touched(xmin));
    WHEN 'pg_publication', 'pg_publication_rel', 'pg_publication_namespace', 'pg_subscription' THEN NULL;
    ELSE -- GRANT and REVOKE do not say what they changed.
      CASE command.object_type
      WHEN 'TABLE', 'SEQUENCE' THEN
        tables := tables || ARRAY(SELECT oid FROM pg_class WHERE waybill.ddl_touched(xmin));
        IF tag = 'REVOKE' OR strpos(current_query(), '(') > 0 THEN
          tables := tables || ARRAY(SELECT DISTINCT attrelid FROM pg_attribute WHERE waybill.ddl_touched(xmin));
        END IF;
      WHEN 'FUNCTION', 'PROCEDURE', 'ROUTINE' THEN routines := routines || ARRAY(SELECT oid FROM pg_proc WHERE waybill.ddl_touched(xmin));
      WHEN 'TYPE', 'DOMAIN' THEN
        SELECT types || array_agg(oid), tables || array_agg(typrelid) INTO types, tables FROM pg_type WHERE waybill.ddl_touched(xmin);
      WHEN 'SCHEMA' THEN containers := containers || ARRAY(SELECT oid FROM pg_namespace WHERE waybill.ddl_touched(xmin));
      ELSE doubt := true;
      END CASE;
    END CASE;
  END LOOP;
  IF named IS NOT NULL THEN
    tables := waybill.ddl_reach(tables);
    objects := waybill.ddl_describe(tables, types, routines, containers, named);
  END IF;
  IF cardinality(objects) > 0 OR doubt THEN
    -- An older snapshot shows catalog rows that have since been replaced.
    doubt := doubt OR current_setting('transaction_isolation') <> 'read committed';
    event := event || ARRAY['objects', objects::text, 'doubt', CASE WHEN doubt THEN 't' END];
  END IF;
END $$;
CREATE FUNCTION waybill.ddl_keep_updatable(tables oid[]) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
  t record;
  withdrawn boolean := false;
BEGIN
  FOR t IN
    SELECT c.oid::regclass AS name, c.relreplident, virtual.identity AS hopeless, array_agg(p.pubname) AS publications
    FROM pg_class c JOIN pg_publication_rel member ON member.prrelid = c.oid
    JOIN pg_publication_rel log ON log.prpubid = member.prpubid AND log.prrelid = 'waybill.ddl_log'::regclass
    JOIN pg_publication p ON p.oid = member.prpubid
    -- Continues a FROM clause that has pg_class c: what stands between that table and a publication of its updates.
CROSS JOIN LATERAL (
  SELECT c.relreplident <> 'f' AND NOT EXISTS (
    SELECT FROM pg_index i
    WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
      AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident ELSE false END
      -- Before 18 a generated column is never sent, so it identifies nothing.
      AND (current_setting('server_version_num')::int >= 180000 OR NOT EXISTS (
        SELECT FROM pg_attribute a
        WHERE a.attrelid = c.oid AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1]) AND a.attgenerated <> '')))
) lacks(identity)
CROSS JOIN LATERAL (
  -- A full identity takes in virtual columns, which cannot be published: every update would fail.
  SELECT (lacks.identity OR c.relreplident = 'f') AND EXISTS (
    SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attgenerated = 'v' AND NOT a.attisdropped)
) virtual(identity)
    WHERE c.oid = ANY (tables) AND (lacks.identity OR virtual.identity) GROUP BY 1, 2, 3
  LOOP
    IF t.hopeless THEN
      FOR i IN 1 .. cardinality(t.publications) LOOP
        EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', t.publications[i], t.name);
      END LOOP;
      withdrawn := true;
    ELSE
      INSERT INTO waybill.full_identity VALUES (t.name, t.relreplident) ON CONFLICT DO NOTHING;
      EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', t.name);
    END IF;
  END LOOP;
  RETURN withdrawn;
END $$;
CREATE FUNCTION waybill.ddl_log() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET "DateStyle" TO 'ISO, MDY'
    SET "IntervalStyle" TO 'postgres'
    SET "TimeZone" TO 'UTC'
    SET extra_float_digits TO '3'
    SET bytea_output TO 'hex'
    SET lc_monetary TO 'C'
    SET standard_conforming_strings TO 'on'
    SET quote_all_identifiers TO 'off'
    SET array_nulls TO 'on'
    SET transform_null_equals TO 'off'
    SET lock_timeout TO '250ms'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET enable_nestloop TO 'on'
    SET enable_indexscan TO 'on'
    SET max_parallel_workers_per_gather TO '0'
    AS $_$
DECLARE
  logged text[];
  tables oid[];
BEGIN
  BEGIN
    CASE TG_EVENT
    WHEN 'ddl_command_end' THEN SELECT * INTO logged, tables FROM waybill.ddl_ended(TG_TAG);
    WHEN 'ddl_command_start' THEN
      IF current_query() ~* 'unlogged' AND waybill.ddl_allow_unlogged() THEN
        logged := '{doubt,t}';
      END IF;
    WHEN 'sql_drop' THEN SELECT * INTO logged, tables FROM waybill.ddl_dropped();
    ELSE
      SELECT ARRAY['rewritten', c.oid::text] INTO logged FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
      WHERE c.oid = pg_event_trigger_table_rewrite_oid() AND n.nspname !~ '^(pg_|information_schema$|waybill$)';
    END CASE;
    IF logged IS NOT NULL THEN
      INSERT INTO waybill.ddl_log (event) VALUES ((ARRAY['version', '1'] || logged)::text);
    END IF;
    IF cardinality(tables) > 0 AND waybill.ddl_keep_updatable(tables) THEN
      INSERT INTO waybill.ddl_log (event) VALUES ('{version,1,doubt,t}');
    END IF;
  EXCEPTION WHEN OTHERS THEN
    RAISE LOG 'waybill could not describe this %: %', TG_TAG, SQLERRM;
    BEGIN
      INSERT INTO waybill.ddl_log (event) VALUES ('{version,1,doubt,t}');
    EXCEPTION WHEN OTHERS THEN NULL; -- the periodic comparison still finds the change
    END;
  END;
END $_$;
COMMENT ON FUNCTION waybill.ddl_log() IS 'Waybill''s DDL log, release a43e5ef391d5a444';
CREATE FUNCTION waybill.ddl_reach(named oid[]) RETURNS oid[]
    LANGUAGE plpgsql
    AS $$
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE tree(id) AS (
      SELECT unnest(named)
      UNION SELECT i.inhrelid FROM tree JOIN pg_inherits i ON i.inhparent = tree.id)
    TABLE tree
    UNION
    SELECT coalesce(k.conrelid, d.objid) FROM tree
    JOIN pg_depend d ON d.refclassid = 1259 AND d.refobjid = tree.id AND d.classid IN (1259, 2606)
    LEFT JOIN pg_constraint k ON d.classid = 2606 AND k.oid = d.objid
    UNION -- the tables of a composite type
    SELECT d.objid FROM pg_class c JOIN pg_depend d ON d.refclassid = 1247 AND d.refobjid = c.reltype AND d.classid = 1259
    WHERE c.oid = ANY (named) AND c.relkind = 'c');
END $$;
CREATE FUNCTION waybill.ddl_wrote(writer xid) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
  top int8 := pg_current_xact_id()::text::int8;
BEGIN
  RETURN pg_xact_status((top + ((writer::text::int8 - top) & 4294967295))::text::xid8) = 'in progress';
END $$;
CREATE FUNCTION waybill.ddl_touched(writer xid) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN CASE WHEN ((age(writer) >= '-50000000'::integer) AND (age(writer) <= 0)) THEN waybill.ddl_wrote(writer) ELSE false END;
CREATE FUNCTION waybill.encode_part(type text, value text) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE data bytea;
BEGIN
  IF value IS NULL THEN RETURN '02'; END IF;
  CASE type
    WHEN 'int8' THEN data := int8send(value::int8);
    WHEN 'bool' THEN data := int8send(value::bool::int);
    WHEN 'date' THEN data := int8send(('x' || encode(date_send(value::date), 'hex'))::bit(32)::int);
    WHEN 'timestamp' THEN data := timestamp_send(value::timestamp);
    WHEN 'timestamptz' THEN data := timestamptz_send(value::timestamptz);
    ELSE
      data := CASE type WHEN 'uuid' THEN uuid_send(value::uuid) WHEN 'bytea' THEN value::bytea
        ELSE convert_to(CASE type WHEN 'bpchar' THEN rtrim(value, ' ') ELSE value END, getdatabaseencoding()) END;
      RETURN '01' || replace(regexp_replace(encode(data, 'hex'), '..', E'\\& ', 'g'), '00 ', '00ff') || '0001';
  END CASE;
  RETURN '01' || encode(set_byte(data, 0, get_byte(data, 0) # 128), 'hex');
END $$;
CREATE FUNCTION waybill.gained_since(version bigint, placement text, key jsonb) RETURNS boolean
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET "TimeZone" TO 'UTC'
    SET "DateStyle" TO 'ISO, MDY'
    AS $$
BEGIN
  RETURN EXISTS (SELECT FROM waybill.shard_map m, waybill.range_for(placement, key) r
    WHERE m.version > gained_since.version AND r.shard = m.shard AND NOT r.closed);
END $$;
CREATE FUNCTION waybill.hash_part(type text, value text) RETURNS bigint
    LANGUAGE plpgsql STABLE STRICT
    AS $$
DECLARE seed CONSTANT int8 := 8816678312871386365;
BEGIN
  CASE type
    WHEN 'int8' THEN RETURN hashint8extended(value::int8, seed);
    WHEN 'text' THEN RETURN hashtextextended(value COLLATE "C", seed);
    WHEN 'bpchar' THEN RETURN hashbpcharextended(value::bpchar COLLATE "C", seed);
    WHEN 'uuid' THEN RETURN uuid_hash_extended(value::uuid, seed);
    WHEN 'bool' THEN RETURN hash_record_extended(ROW(value::bool), seed);
    WHEN 'date' THEN RETURN hash_record_extended(ROW(value::date), seed);
    WHEN 'timestamp' THEN RETURN hash_record_extended(ROW(value::timestamp), seed);
    WHEN 'timestamptz' THEN RETURN hash_record_extended(ROW(value::timestamptz), seed);
    WHEN 'bytea' THEN RETURN hash_record_extended(ROW(value::bytea), seed);
  END CASE;
END $$;
CREATE FUNCTION waybill.hold_topic(number integer, held bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
  PERFORM FROM waybill.topic_state WHERE topic = number AND epoch = held FOR SHARE;
  IF NOT FOUND THEN
    RAISE object_not_in_prerequisite_state USING MESSAGE = 'another node has taken the topic over';
  END IF;
END $$;
CREATE SEQUENCE waybill.message_number
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    MAXVALUE 17592186044415
    CACHE 1;
CREATE FUNCTION waybill.next_message_id(shard integer) RETURNS bigint
    LANGUAGE sql
    RETURN ((((shard)::bigint << 54) | (((((('x'::text || "left"(pg_walfile_name(pg_current_wal_insert_lsn()), 8)))::bit(32))::bigint - 1) & (1023)::bigint) << 44)) | nextval('waybill.message_number'::regclass));
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE waybill.ranges (
    placement text NOT NULL,
    start bytea NOT NULL,
    shard text NOT NULL,
    epoch bigint NOT NULL,
    closed boolean NOT NULL
);
CREATE FUNCTION waybill.range_for(name text, key jsonb) RETURNS waybill.ranges
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
  p waybill.placements;
  part text;
  place bytea := '';
  hash int8 := 0;
  holder waybill.ranges;
BEGIN
  SELECT * INTO p FROM waybill.placements t WHERE t.name = range_for.name;
  IF NOT FOUND THEN
    RAISE undefined_object USING MESSAGE = format('this site has no placement %L', name), HINT = 'waybill range list shows the placements.';
  END IF;
  IF (CASE jsonb_typeof(key) WHEN 'array' THEN jsonb_array_length(key) END) IS DISTINCT FROM cardinality(p.types) THEN
    RAISE invalid_parameter_value USING MESSAGE = format('a key of placement %s is a JSON array of %s values', name, cardinality(p.types));
  END IF;
  FOR i IN 1 .. cardinality(p.types) LOOP
    IF p.hashed THEN
      hash := hash # coalesce(((waybill.hash_part(p.types[i], key ->> (i - 1))::numeric + 5305509591434766563
        + (hash << 54) + ((hash >> 7) & 144115188075855871) + 46116860184273879040)
        % 18446744073709551616 - 9223372036854775808)::int8, 0);
      place := int8send(hash);
    ELSE
      part := waybill.encode_part(p.types[i], key ->> (i - 1));
      place := place || decode(CASE WHEN p.descending[i] THEN translate(part, '0123456789abcdef', 'fedcba9876543210') ELSE part END, 'hex');
    END IF;
  END LOOP;
  SELECT * INTO STRICT holder FROM waybill.ranges r WHERE r.placement = p.name AND r.start <= place ORDER BY r.start DESC LIMIT 1;
  RETURN holder;
END $$;
CREATE FUNCTION waybill.reject_unowned() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE image jsonb; key jsonb;
BEGIN
  FOREACH image IN ARRAY ARRAY[to_jsonb(OLD), to_jsonb(NEW)] LOOP
    CONTINUE WHEN image IS NULL;
    key := (SELECT jsonb_agg(image -> name ORDER BY n) FROM unnest(TG_ARGV[3:]) WITH ORDINALITY AS c(name, n));
    IF NOT image ?& TG_ARGV[3:] OR NOT waybill.gained_since(TG_ARGV[0]::int8, TG_ARGV[1], key) THEN
      RAISE SQLSTATE 'WB001' USING SCHEMA = TG_TABLE_SCHEMA, TABLE = TG_TABLE_NAME,
        MESSAGE = format('this shard does not own that row of %I.%I', TG_TABLE_SCHEMA, TG_TABLE_NAME),
        HINT = 'Load the shard map again, and retry on the shard that waybill.shard_for() names.';
    END IF;
  END LOOP;
  RETURN NULL;
END $$;
CREATE FUNCTION waybill.send(topic text, payload jsonb, deliver_at timestamp with time zone DEFAULT NULL::timestamp with time zone, key text DEFAULT NULL::text) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
  t waybill.topic := waybill.usable_topic(topic, key);
  body text := payload::text;
  id bigint := waybill.next_message_id(t.shard);
  sent timestamptz := clock_timestamp();
BEGIN
  IF body IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = 'the payload is NULL', HINT = 'Send ''null'' or ''{}'' for an empty message.';
  ELSIF octet_length(body) > t.max_payload THEN
    RAISE program_limit_exceeded USING
      MESSAGE = format('the payload is %s bytes, and the limit of topic %L is %s bytes', octet_length(body), topic, t.max_payload),
      HINT = 'Send a reference to the data, or raise the topic''s max_payload.';
  ELSIF deliver_at NOT BETWEEN '0001-01-01 00:00+00' AND '9999-12-31 23:59+00' THEN
    RAISE datetime_field_overflow USING MESSAGE = format('deliver_at is %s, and must be in the years 1 to 9999', deliver_at);
  END IF;
  INSERT INTO waybill.outbox VALUES (id, pg_postmaster_start_time(), coalesce(deliver_at, sent), sent,
    4 * t.number + coalesce(pg_sequence_last_value(t.turn), 0), key, body);
  RETURN id;
END $$;
CREATE FUNCTION waybill.shard_for(placement text, key jsonb) RETURNS text
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET "TimeZone" TO 'UTC'
    SET "DateStyle" TO 'ISO, MDY'
    AS $$
BEGIN
  RETURN (waybill.range_for(placement, key)).shard;
END $$;
CREATE TABLE waybill.topic (
    number integer NOT NULL,
    name text NOT NULL,
    id uuid NOT NULL,
    shard integer NOT NULL,
    turn regclass NOT NULL,
    senders regrole[],
    max_payload integer DEFAULT 0 NOT NULL,
    CONSTRAINT topic_shard_check CHECK (((shard >= 0) AND (shard <= 511)))
);
CREATE FUNCTION waybill.usable_topic(wanted text, key text) RETURNS waybill.topic
    LANGUAGE plpgsql
    AS $$
DECLARE
  t waybill.topic;
  caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
  sender regrole;
BEGIN
  SELECT * INTO t FROM waybill.topic WHERE name = wanted AND senders IS NOT NULL;
  IF NOT FOUND THEN
    RAISE undefined_object USING MESSAGE = format('unknown topic %L', wanted),
      HINT = 'Add it to waybill.yaml, and run waybill topic setup.';
  ELSIF octet_length(key) > 1024 THEN
    RAISE program_limit_exceeded USING MESSAGE = format('the key is %s bytes, and the limit is 1024 bytes', octet_length(key));
  END IF;
  FOREACH sender IN ARRAY t.senders LOOP
    IF pg_has_role(caller, sender, 'USAGE') THEN
      RETURN t;
    END IF;
  END LOOP;
  RAISE insufficient_privilege USING MESSAGE = format('permission denied for topic %L to role %I', wanted, caller),
    HINT = 'Add the role to the topic''s senders in waybill.yaml, and run waybill topic setup.';
END $$;
CREATE TABLE public.orders (
    tenant integer NOT NULL,
    id integer NOT NULL,
    note text
);
CREATE TABLE waybill.barriers (
    id bigint NOT NULL,
    barrier text NOT NULL,
    written_at pg_lsn DEFAULT pg_current_wal_insert_lsn() NOT NULL
);
ALTER TABLE waybill.barriers ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME waybill.barriers_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE waybill.ddl_log (
    id bigint NOT NULL,
    event text NOT NULL
);
ALTER TABLE waybill.ddl_log ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME waybill.ddl_log_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE waybill.format (
    component text NOT NULL,
    version integer NOT NULL
);
CREATE TABLE waybill.full_identity (
    relation regclass NOT NULL,
    previous "char" NOT NULL
);
CREATE TABLE waybill.heartbeat (
    id text NOT NULL,
    link text NOT NULL,
    snapshot text DEFAULT (pg_current_snapshot())::text NOT NULL,
    written_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL
);
CREATE TABLE waybill.identity (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    only_row boolean DEFAULT true NOT NULL,
    CONSTRAINT identity_only_row_check CHECK (only_row)
);
CREATE TABLE waybill.marker (
    pid integer NOT NULL,
    origin text NOT NULL
)
WITH (fillfactor='20');
CREATE TABLE waybill.move_log (
    move integer NOT NULL,
    leaf oid NOT NULL,
    key text[]
);
ALTER TABLE ONLY waybill.move_log REPLICA IDENTITY FULL;
CREATE TABLE waybill.new_shard (
    only_row boolean DEFAULT true NOT NULL
);
CREATE TABLE waybill.outbox (
    id bigint NOT NULL,
    run timestamp with time zone NOT NULL,
    due timestamp with time zone NOT NULL,
    sent timestamp with time zone NOT NULL,
    leaf integer NOT NULL,
    key text,
    payload text NOT NULL
)
PARTITION BY LIST (leaf);
CREATE TABLE waybill.outbox_1_0 (
    id bigint NOT NULL,
    run timestamp with time zone NOT NULL,
    due timestamp with time zone NOT NULL,
    sent timestamp with time zone NOT NULL,
    leaf integer NOT NULL,
    key text,
    payload text NOT NULL
)
WITH (autovacuum_enabled=off, toast.autovacuum_enabled=off);
CREATE TABLE waybill.outbox_1_1 (
    id bigint NOT NULL,
    run timestamp with time zone NOT NULL,
    due timestamp with time zone NOT NULL,
    sent timestamp with time zone NOT NULL,
    leaf integer NOT NULL,
    key text,
    payload text NOT NULL
)
WITH (autovacuum_enabled=off, toast.autovacuum_enabled=off);
CREATE TABLE waybill.outbox_1_2 (
    id bigint NOT NULL,
    run timestamp with time zone NOT NULL,
    due timestamp with time zone NOT NULL,
    sent timestamp with time zone NOT NULL,
    leaf integer NOT NULL,
    key text,
    payload text NOT NULL
)
WITH (autovacuum_enabled=off, toast.autovacuum_enabled=off);
CREATE TABLE waybill.outbox_1_3 (
    id bigint NOT NULL,
    run timestamp with time zone NOT NULL,
    due timestamp with time zone NOT NULL,
    sent timestamp with time zone NOT NULL,
    leaf integer NOT NULL,
    key text,
    payload text NOT NULL
)
WITH (autovacuum_enabled=off, toast.autovacuum_enabled=off);
CREATE TABLE waybill.placements (
    name text NOT NULL,
    hashed boolean NOT NULL,
    types text[] NOT NULL,
    descending boolean[] NOT NULL
);
CREATE TABLE waybill.publishing (
    publication text NOT NULL,
    relation regclass NOT NULL
);
CREATE TABLE waybill.reader (
    link text NOT NULL,
    name text NOT NULL,
    slot text NOT NULL,
    publication oid,
    targets jsonb NOT NULL
);
CREATE TABLE waybill.shard_map (
    shard text NOT NULL,
    version bigint NOT NULL,
    document jsonb NOT NULL,
    only_row boolean DEFAULT true NOT NULL,
    CONSTRAINT shard_map_only_row_check CHECK (only_row)
);
CREATE TABLE waybill.topic_account (
    topic integer NOT NULL,
    subscription text NOT NULL,
    ledger bigint NOT NULL,
    pending integer NOT NULL,
    dead integer NOT NULL,
    messages bytea NOT NULL,
    failures bytea,
    CONSTRAINT topic_account_dead_check CHECK ((dead >= 0)),
    CONSTRAINT topic_account_pending_check CHECK ((pending >= 0))
)
WITH (fillfactor='50');
CREATE TABLE waybill.topic_cancel (
    topic integer NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    id bigint NOT NULL,
    sent timestamp with time zone NOT NULL
);
ALTER TABLE ONLY waybill.topic_cancel REPLICA IDENTITY FULL;
CREATE TABLE waybill.topic_ledger (
    topic integer NOT NULL,
    id bigint NOT NULL,
    epoch bigint NOT NULL,
    sealed timestamp with time zone NOT NULL,
    messages integer NOT NULL,
    bytes bigint NOT NULL,
    largest integer NOT NULL,
    keyed boolean NOT NULL,
    dues bigint[] NOT NULL,
    cancelled bytea NOT NULL,
    damage text NOT NULL
);
CREATE VIEW waybill.topic_pending AS
 SELECT t.name AS topic,
    ( SELECT COALESCE(max(s.n), (0)::bigint) AS "coalesce"
           FROM ( SELECT sum((a.pending + a.dead)) AS n
                   FROM waybill.topic_account a
                  WHERE (a.topic = t.number)
                  GROUP BY a.subscription) s) AS in_ledgers,
    ( SELECT count(*) AS count
           FROM waybill.outbox
          WHERE ((outbox.leaf >= (4 * t.number)) AND (outbox.leaf <= ((4 * t.number) + 3)))) AS in_outbox
   FROM waybill.topic t;
CREATE TABLE waybill.topic_pulse (
    topic integer NOT NULL,
    nonce bigint DEFAULT 0 NOT NULL
)
WITH (fillfactor='10');
CREATE TABLE waybill.topic_request (
    topic integer NOT NULL,
    pid integer DEFAULT pg_backend_pid() NOT NULL,
    asked timestamp with time zone DEFAULT now() NOT NULL,
    action text NOT NULL,
    subscription text NOT NULL,
    messages bigint,
    failure text
);
CREATE TABLE waybill.topic_state (
    topic integer NOT NULL,
    epoch bigint DEFAULT 0 NOT NULL,
    restored_epoch bigint DEFAULT 0 NOT NULL,
    owner text DEFAULT ''::text NOT NULL,
    last_shard integer DEFAULT 0 NOT NULL,
    next_ledger bigint DEFAULT 1 NOT NULL,
    positions bytea,
    problems text[] DEFAULT '{}'::text[] NOT NULL
)
WITH (fillfactor='20');
CREATE TABLE waybill.topic_subscription (
    topic integer NOT NULL,
    name text NOT NULL,
    totals jsonb DEFAULT '{}'::jsonb NOT NULL
)
WITH (fillfactor='20');
CREATE SEQUENCE waybill.topic_turn_1
    START WITH 0
    INCREMENT BY 1
    MINVALUE 0
    MAXVALUE 3
    CACHE 1;
ALTER TABLE ONLY waybill.outbox ATTACH PARTITION waybill.outbox_1_0 FOR VALUES IN (4);
ALTER TABLE ONLY waybill.outbox ATTACH PARTITION waybill.outbox_1_1 FOR VALUES IN (5);
ALTER TABLE ONLY waybill.outbox ATTACH PARTITION waybill.outbox_1_2 FOR VALUES IN (6);
ALTER TABLE ONLY waybill.outbox ATTACH PARTITION waybill.outbox_1_3 FOR VALUES IN (7);
INSERT INTO public.orders VALUES (100, 1, 'c');
INSERT INTO waybill.format VALUES ('core', 1);
INSERT INTO waybill.format VALUES ('reader', 1);
INSERT INTO waybill.format VALUES ('site', 1);
INSERT INTO waybill.format VALUES ('ddl', 1);
INSERT INTO waybill.format VALUES ('timers', 1);
INSERT INTO waybill.format VALUES ('move', 1);
INSERT INTO waybill.identity VALUES ('f8d26c67-b919-49eb-8366-cbded4401f1c', true);
INSERT INTO waybill.outbox_1_0 VALUES (18014398509481985, '2026-12-31 10:25:32.015627+00', '2026-12-31 10:25:49.212754+00', '2026-12-31 10:25:49.212754+00', 4, NULL, '"unread"');
INSERT INTO waybill.placements VALUES ('tenants', false, '{int8}', '{f}');
INSERT INTO waybill.ranges VALUES ('tenants', '\x', 'e1', 1, false);
INSERT INTO waybill.ranges VALUES ('tenants', '\x018000000000000032', 'e1', 1, false);
INSERT INTO waybill.ranges VALUES ('tenants', '\x018000000000000064', 'e2', 1, false);
INSERT INTO waybill.reader VALUES ('l6ccmubkx6kw', 'dr', 'waybill_l6ccmubkx6kw_f8d26c67', 16760, '[{"name": "west", "address": "127.0.0.1:6615/west", "cluster": "7725412356373139058", "identity": "49cf2cc9-2b96-444d-b87e-0014e56d5124"}]');
INSERT INTO waybill.shard_map VALUES ('e2', 3, '{"format": 1, "version": 3, "placements": [{"key": {"parts": [{"type": "int8", "column": "tenant"}], "hashed": false}, "name": "tenants", "ranges": [{"id": 3, "end": "018000000000000032", "epoch": 1, "shard": "e1", "start": "", "parents": [1]}, {"id": 4, "end": "018000000000000064", "move": {"to": "e2", "from": "e1", "phase": "copying"}, "epoch": 1, "shard": "e1", "start": "018000000000000032", "parents": [1]}, {"id": 2, "end": "", "epoch": 1, "shard": "e2", "start": "018000000000000064"}]}]}', true);
INSERT INTO waybill.topic VALUES (1, 'mail', '90c8fdee-d768-47b1-917c-16ecd54cf079', 1, 'waybill.topic_turn_1', '{postgres}', 524288);
INSERT INTO waybill.topic_pulse VALUES (1, 0);
SELECT pg_catalog.setval('waybill.barriers_id_seq', 1, false);
SELECT pg_catalog.setval('waybill.ddl_log_id_seq', 1, false);
SELECT pg_catalog.setval('waybill.message_number', 1, true);
SELECT pg_catalog.setval('waybill.topic_turn_1', 0, false);
ALTER TABLE ONLY public.orders
    ADD CONSTRAINT orders_pkey PRIMARY KEY (tenant, id);
ALTER TABLE ONLY waybill.barriers
    ADD CONSTRAINT barriers_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.ddl_log
    ADD CONSTRAINT ddl_log_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.format
    ADD CONSTRAINT format_pkey PRIMARY KEY (component);
ALTER TABLE ONLY waybill.full_identity
    ADD CONSTRAINT full_identity_pkey PRIMARY KEY (relation);
ALTER TABLE ONLY waybill.heartbeat
    ADD CONSTRAINT heartbeat_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.identity
    ADD CONSTRAINT identity_only_row_key UNIQUE (only_row);
ALTER TABLE ONLY waybill.identity
    ADD CONSTRAINT identity_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.marker
    ADD CONSTRAINT marker_pkey PRIMARY KEY (pid);
ALTER TABLE ONLY waybill.new_shard
    ADD CONSTRAINT new_shard_pkey PRIMARY KEY (only_row);
ALTER TABLE ONLY waybill.placements
    ADD CONSTRAINT placements_pkey PRIMARY KEY (name);
ALTER TABLE ONLY waybill.publishing
    ADD CONSTRAINT publishing_pkey PRIMARY KEY (publication, relation);
ALTER TABLE ONLY waybill.ranges
    ADD CONSTRAINT ranges_pkey PRIMARY KEY (placement, start);
ALTER TABLE ONLY waybill.reader
    ADD CONSTRAINT reader_pkey PRIMARY KEY (link);
ALTER TABLE ONLY waybill.shard_map
    ADD CONSTRAINT shard_map_pkey PRIMARY KEY (only_row);
ALTER TABLE ONLY waybill.topic_account
    ADD CONSTRAINT topic_account_pkey PRIMARY KEY (topic, subscription, ledger);
ALTER TABLE ONLY waybill.topic_ledger
    ADD CONSTRAINT topic_ledger_pkey PRIMARY KEY (topic, id);
ALTER TABLE ONLY waybill.topic
    ADD CONSTRAINT topic_name_key UNIQUE (name);
ALTER TABLE ONLY waybill.topic
    ADD CONSTRAINT topic_pkey PRIMARY KEY (number);
ALTER TABLE ONLY waybill.topic_pulse
    ADD CONSTRAINT topic_pulse_pkey PRIMARY KEY (topic);
ALTER TABLE ONLY waybill.topic_request
    ADD CONSTRAINT topic_request_pkey PRIMARY KEY (topic, pid);
ALTER TABLE ONLY waybill.topic_state
    ADD CONSTRAINT topic_state_pkey PRIMARY KEY (topic);
ALTER TABLE ONLY waybill.topic_subscription
    ADD CONSTRAINT topic_subscription_pkey PRIMARY KEY (topic, name);
CREATE INDEX topic_cancel_topic_key_idx ON waybill.topic_cancel USING btree (topic, key);
CREATE TRIGGER waybill_range_delete AFTER DELETE ON public.orders FOR EACH ROW WHEN ((NOT ((old.tenant >= '100'::bigint) OR (old.tenant IS NULL)))) EXECUTE FUNCTION waybill.reject_unowned('1', 'tenants', '619500b6569c5765094956cb', 'tenant');
CREATE TRIGGER waybill_range_insert AFTER INSERT ON public.orders FOR EACH ROW WHEN ((NOT ((new.tenant >= '100'::bigint) OR (new.tenant IS NULL)))) EXECUTE FUNCTION waybill.reject_unowned('1', 'tenants', '619500b6569c5765094956cb', 'tenant');
CREATE TRIGGER waybill_range_update AFTER UPDATE ON public.orders FOR EACH ROW WHEN ((NOT (((old.tenant >= '100'::bigint) OR (old.tenant IS NULL)) AND ((new.tenant >= '100'::bigint) OR (new.tenant IS NULL))))) EXECUTE FUNCTION waybill.reject_unowned('1', 'tenants', '619500b6569c5765094956cb', 'tenant');
ALTER TABLE ONLY waybill.topic_account
    ADD CONSTRAINT topic_account_topic_fkey FOREIGN KEY (topic) REFERENCES waybill.topic_state(topic) ON DELETE CASCADE;
ALTER TABLE ONLY waybill.topic_ledger
    ADD CONSTRAINT topic_ledger_topic_fkey FOREIGN KEY (topic) REFERENCES waybill.topic_state(topic) ON DELETE CASCADE;
ALTER TABLE ONLY waybill.topic_pulse
    ADD CONSTRAINT topic_pulse_topic_fkey FOREIGN KEY (topic) REFERENCES waybill.topic(number) ON DELETE CASCADE;
ALTER TABLE ONLY waybill.topic_request
    ADD CONSTRAINT topic_request_topic_fkey FOREIGN KEY (topic) REFERENCES waybill.topic_state(topic) ON DELETE CASCADE;
ALTER TABLE ONLY waybill.topic_state
    ADD CONSTRAINT topic_state_topic_fkey FOREIGN KEY (topic) REFERENCES waybill.topic(number) ON DELETE CASCADE;
ALTER TABLE ONLY waybill.topic_subscription
    ADD CONSTRAINT topic_subscription_topic_fkey FOREIGN KEY (topic) REFERENCES waybill.topic_state(topic) ON DELETE CASCADE;
CREATE PUBLICATION waybill_l6ccmubkx6kw WITH (publish = 'insert, update, delete, truncate');
CREATE PUBLICATION waybill_topic_1 WITH (publish = 'insert, update');
ALTER PUBLICATION waybill_l6ccmubkx6kw ADD TABLE ONLY public.orders;
ALTER PUBLICATION waybill_l6ccmubkx6kw ADD TABLE ONLY waybill.barriers;
ALTER PUBLICATION waybill_l6ccmubkx6kw ADD TABLE ONLY waybill.ddl_log;
ALTER PUBLICATION waybill_l6ccmubkx6kw ADD TABLE ONLY waybill.heartbeat;
ALTER PUBLICATION waybill_l6ccmubkx6kw ADD TABLE ONLY waybill.marker;
ALTER PUBLICATION waybill_topic_1 ADD TABLE ONLY waybill.outbox_1_0;
ALTER PUBLICATION waybill_topic_1 ADD TABLE ONLY waybill.outbox_1_1;
ALTER PUBLICATION waybill_topic_1 ADD TABLE ONLY waybill.outbox_1_2;
ALTER PUBLICATION waybill_topic_1 ADD TABLE ONLY waybill.outbox_1_3;
ALTER PUBLICATION waybill_topic_1 ADD TABLE ONLY waybill.topic_pulse;
GRANT USAGE ON SCHEMA waybill TO PUBLIC;
REVOKE ALL ON FUNCTION waybill.ddl_allow_unlogged() FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.ddl_describe(oid[], oid[], oid[], oid[], text[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.ddl_dropped(OUT event text[], OUT tables oid[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.ddl_ended(tag text, OUT event text[], OUT tables oid[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.ddl_keep_updatable(tables oid[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.ddl_log() FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.ddl_reach(named oid[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.ddl_wrote(writer xid) FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.ddl_touched(writer xid) FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.encode_part(type text, value text) FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.hash_part(type text, value text) FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.range_for(name text, key jsonb) FROM PUBLIC;
GRANT SELECT ON TABLE waybill.shard_map TO PUBLIC;
CREATE EVENT TRIGGER waybill_ddl_drop ON sql_drop
   EXECUTE FUNCTION waybill.ddl_log();
ALTER EVENT TRIGGER waybill_ddl_drop ENABLE ALWAYS;
CREATE EVENT TRIGGER waybill_ddl_end ON ddl_command_end
   EXECUTE FUNCTION waybill.ddl_log();
ALTER EVENT TRIGGER waybill_ddl_end ENABLE ALWAYS;
CREATE EVENT TRIGGER waybill_ddl_rewrite ON table_rewrite
   EXECUTE FUNCTION waybill.ddl_log();
ALTER EVENT TRIGGER waybill_ddl_rewrite ENABLE ALWAYS;
CREATE EVENT TRIGGER waybill_ddl_start ON ddl_command_start
         WHEN TAG IN ('ALTER TABLE')
   EXECUTE FUNCTION waybill.ddl_log();
ALTER EVENT TRIGGER waybill_ddl_start ENABLE ALWAYS;
