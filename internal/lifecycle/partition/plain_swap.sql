-- The statements that rename the table $1 to $2, and put in its place one that is partitioned by $3 and has the
-- default partition $4: those before the old table is attached, and those after. Definitions are
-- printed now, with the table's present name, and so refer to the new table when they run. $5 leaves out its replica identity.
WITH t AS (
  SELECT c.*, c.oid::regclass::text AS name, format('%s.%I', relnamespace::regnamespace, $2::text) AS old
  FROM pg_class c WHERE oid = $1),
users AS (
  SELECT DISTINCT classid::regclass::text AS catalog, objid FROM pg_depend WHERE (refclassid, refobjid) = ('pg_class'::regclass, $1)),
sequences AS (
  SELECT s.*, seqrelid::regclass::text AS seq, c.relnamespace::regnamespace AS schema, c.relacl AS acl, attname, attidentity
  FROM pg_depend JOIN pg_sequence s ON (classid, objid) = ('pg_class'::regclass, seqrelid) JOIN pg_class c ON c.oid = seqrelid
  JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
  WHERE (refclassid, refobjid) = ('pg_class'::regclass, $1) AND deptype IN ('a', 'i')),
firing(mode, words) AS (VALUES ('O', 'ENABLE'), ('D', 'DISABLE'), ('R', 'ENABLE REPLICA'), ('A', 'ENABLE ALWAYS')),
steps(rank, sql) AS (
  SELECT 1, format('ALTER TABLE %s RENAME TO %I', name, $2::text) FROM t
  UNION ALL
  SELECT 2, format('ALTER INDEX %s RENAME TO %I', indexrelid::regclass, left(relname, 12) || '_adopted_' || indexrelid)
  FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = $1
  UNION ALL
  SELECT 3, format('CREATE TABLE %s (LIKE %s INCLUDING ALL EXCLUDING INDEXES EXCLUDING IDENTITY) PARTITION BY RANGE (%I);
    ALTER TABLE %1$s DROP CONSTRAINT waybill_adoption; ALTER TABLE %1$s OWNER TO %4$s; COMMENT ON TABLE %1$s IS %5$L',
    name, old, $3::text, relowner::regrole, obj_description(oid, 'pg_class')) FROM t
  UNION ALL -- The attachment finds the old table's equal indexes and foreign keys, and so checks no row.
  SELECT 4, pg_get_indexdef(indexrelid) FROM pg_index
  WHERE indrelid = $1 AND indisvalid AND NOT EXISTS (SELECT FROM pg_constraint WHERE (conrelid, conindid) = ($1, indexrelid))
  UNION ALL
  SELECT 4, format('ALTER TABLE %s ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(c.oid))
  FROM t JOIN pg_constraint c ON conrelid = t.oid WHERE contype IN ('p', 'u', 'f') AND conparentid = 0
  UNION ALL
  SELECT 5, format('ALTER SEQUENCE %s OWNED BY %s.%I', seq, name, attname) FROM t, sequences WHERE attidentity = ''
  UNION ALL -- An identity's sequence cannot change tables, so a new one takes its name and position.
  SELECT 5, format('ALTER SEQUENCE %1$s RENAME TO waybill_identity;
    ALTER TABLE %2$s ALTER %3$I ADD GENERATED %4$s AS IDENTITY (SEQUENCE NAME %1$s START %5$s INCREMENT %6$s MINVALUE %7$s MAXVALUE %8$s CACHE %9$s %10$s);
    SELECT setval(%1$L, last_value, is_called) FROM %11$s.waybill_identity; ALTER TABLE %12$s ALTER %3$I DROP IDENTITY',
    seq, name, attname, CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END,
    seqstart, seqincrement, seqmin, seqmax, seqcache, CASE WHEN seqcycle THEN 'CYCLE' END, schema, old)
  FROM t, sequences WHERE attidentity <> ''
  UNION ALL -- A row trigger comes back to the old table from its parent. Waybill's statement triggers belong on both.
  SELECT 6, CASE WHEN tgtype & 1 = 1 OR pronamespace <> 'waybill'::regnamespace THEN format('DROP TRIGGER %I ON %s;', tgname, old) ELSE '' END
    || format('%s; ALTER TABLE %s %s TRIGGER %I', pg_get_triggerdef(g.oid), name, words, tgname)
  FROM t JOIN pg_trigger g ON tgrelid = t.oid AND NOT tgisinternal JOIN pg_proc p ON p.oid = tgfoid JOIN firing ON mode = tgenabled::text

  UNION ALL
  SELECT 11, format('ALTER TABLE %s DROP CONSTRAINT waybill_adoption; CREATE TABLE %s PARTITION OF %s DEFAULT; ALTER TABLE %2$s OWNER TO %4$s',
    old, $4::text, name, relowner::regrole) FROM t
  UNION ALL -- Default privileges must add nothing, and no partition may be a way around the table's grants.
  SELECT 12, format('REVOKE ALL ON %s, %s, %s FROM %s CASCADE', name, old, $4::text, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
  FROM t, LATERAL (
    SELECT grantee FROM aclexplode(relacl)
    UNION SELECT grantee FROM pg_attribute, aclexplode(attacl) WHERE attrelid = t.oid
    UNION SELECT grantee FROM pg_default_acl, aclexplode(defaclacl)) roles WHERE grantee <> relowner
  UNION ALL
  SELECT 13, format('GRANT %s %s ON %s TO %s %s', privilege_type, columns, object,
    CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
  FROM t, LATERAL (
    SELECT name, '', relacl
    UNION ALL SELECT name, format('(%I)', attname), attacl FROM pg_attribute WHERE attrelid = t.oid AND NOT attisdropped
    UNION ALL SELECT 'SEQUENCE ' || seq, '', acl FROM sequences WHERE attidentity <> '') granted(object, columns, acl), aclexplode(acl)
  WHERE grantee <> relowner
  UNION ALL
  SELECT 14, format('ALTER TABLE %s REPLICA IDENTITY %s', name, CASE relreplident WHEN 'n' THEN 'NOTHING' ELSE coalesce((
    SELECT format('USING INDEX %I', i.relname) FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = $1 AND indisreplident), 'FULL') END)
  FROM t WHERE relreplident <> 'd' AND NOT $5
  UNION ALL
  SELECT 14, format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', name) FROM t WHERE relrowsecurity
  UNION ALL
  SELECT 14, format('ALTER TABLE %s FORCE ROW LEVEL SECURITY; ALTER TABLE %s NO FORCE ROW LEVEL SECURITY', name, old) FROM t WHERE relforcerowsecurity
  UNION ALL
  SELECT 15, CASE WHEN polrelid <> t.oid THEN format('ALTER POLICY %I ON %s', polname, polrelid::regclass) ELSE
      format('DROP POLICY %I ON %s; CREATE POLICY %1$I ON %3$s AS %4$s FOR %5$s TO %6$s', polname, old, name,
        CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
        CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
        (SELECT string_agg(CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END, ', ') FROM unnest(polroles) role)) END
    || concat(' USING (' || pg_get_expr(polqual, polrelid) || ')', ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')')
  FROM t, users JOIN pg_policy p ON (catalog, objid) = ('pg_policy', p.oid)
  UNION ALL
  SELECT 16, CASE
    WHEN rulename = '_RETURN' THEN format('CREATE OR REPLACE VIEW %s %s AS %s',
      ev_class::regclass, 'WITH (' || array_to_string(v.reloptions, ', ') || ')', pg_get_viewdef(ev_class))
    WHEN ev_class = t.oid THEN format('DROP RULE %I ON %s; %s ALTER TABLE %s %s RULE %1$I', rulename, old, pg_get_ruledef(r.oid), name, words)
    ELSE regexp_replace(pg_get_ruledef(r.oid), '^CREATE', 'CREATE OR REPLACE') END
  FROM t, users JOIN pg_rewrite r ON (catalog, objid) = ('pg_rewrite', r.oid) JOIN pg_class v ON v.oid = ev_class
  JOIN firing ON mode = ev_enabled::text
  UNION ALL
  SELECT 17, pg_get_functiondef(objid) FROM users WHERE catalog = 'pg_proc'
  UNION ALL
  SELECT 18, format('ALTER PUBLICATION %I DROP TABLE %s; ALTER PUBLICATION %1$I ADD TABLE %3$s %4$s %5$s', pubname, old, name,
    CASE WHEN to_jsonb(r) ->> 'prattrs' IS NOT NULL THEN
      (SELECT '(' || string_agg(quote_ident(c), ', ') || ')' FROM jsonb_array_elements_text(to_jsonb(shown) -> 'attnames') c) END,
    'WHERE (' || (to_jsonb(shown) ->> 'rowfilter') || ')')
  FROM t JOIN pg_publication_rel r ON prrelid = t.oid JOIN pg_publication p ON p.oid = prpubid JOIN pg_publication_tables shown USING (pubname)
  WHERE pubname !~ '^waybill_[a-z0-9]{12}$' AND format('%I.%I', schemaname, tablename) = name)
SELECT string_agg(sql, ';' ORDER BY rank) FILTER (WHERE rank < 10), string_agg(sql, ';' ORDER BY rank) FILTER (WHERE rank > 10) FROM steps
