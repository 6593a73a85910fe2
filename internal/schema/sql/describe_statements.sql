-- What the database whose OID is in $1 has that is no object of its own, and that one statement would make.
-- "class" and "subject" are its entry in an ignore list. In a statement, %d is the database and %% a percent sign.
-- One with "by_hand" is never run, and only advised. One with "meant" may differ without making a link unhealthy.
WITH here AS (SELECT d.*, to_jsonb(d) AS fields FROM pg_database d WHERE oid = ANY ($1)),

-- Objects that exist before any of the user's DDL, with the privileges that they started with.
given(catalog, id, keyword, acl, usual, owner, extension) AS (
  SELECT o.catalog, o.id, o.keyword, o.acl, coalesce(p.initprivs, acldefault(o.acl_type, o.owner)), o.owner, e.refobjid
  FROM (
    SELECT tableoid, oid, 'ROUTINE', proacl, 'f'::"char", proowner, pronamespace FROM pg_proc
      WHERE proacl IS NOT NULL AND (pronamespace <> 11 OR proname NOT IN {{fenced_functions}})
    UNION ALL SELECT tableoid, oid, 'TABLE', relacl, CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner, relnamespace
      FROM pg_class WHERE relacl IS NOT NULL
    UNION ALL SELECT tableoid, oid, 'TYPE', typacl, 'T', typowner, typnamespace FROM pg_type WHERE typacl IS NOT NULL
    UNION ALL SELECT tableoid, oid, 'SCHEMA', nspacl, 'n', nspowner, oid FROM pg_namespace WHERE oid = 11
    UNION ALL SELECT tableoid, oid, 'LANGUAGE', lanacl, 'l', lanowner, CASE WHEN oid < 16384 THEN 11 END::oid FROM pg_language
    UNION ALL SELECT tableoid, oid, 'FOREIGN DATA WRAPPER', fdwacl, 'F', fdwowner, NULL FROM pg_foreign_data_wrapper
    UNION ALL SELECT tableoid, oid, 'FOREIGN SERVER', srvacl, 'S', srvowner, NULL FROM pg_foreign_server
  ) o(catalog, id, keyword, acl, acl_type, owner, schema)
  LEFT JOIN pg_init_privs p ON (p.classoid, p.objoid, p.objsubid) = (o.catalog, o.id, 0)
  LEFT JOIN pg_depend e ON (e.classid, e.objid, e.deptype) = (o.catalog, o.id, 'e') AND o.id >= 16384
  WHERE o.acl IS NOT NULL AND o.acl IS DISTINCT FROM p.initprivs AND (e.refobjid IS NOT NULL OR o.schema = 11)
  UNION ALL
  SELECT 1262, oid, 'DATABASE', datacl, acldefault('d', datdba), datdba, NULL FROM here WHERE datacl IS NOT NULL
),

publication AS (
  SELECT * FROM pg_publication p
  -- Waybill's own get one of its tables before any other.
  WHERE puballtables OR pubname !~ '^waybill_' OR NOT coalesce((
    SELECT bool_or(n.nspname = 'waybill') FROM pg_publication_rel r JOIN pg_class c ON c.oid = r.prrelid
    JOIN pg_namespace n ON n.oid = c.relnamespace WHERE r.prpubid = p.oid), pubname ~ '^waybill_[a-z0-9]{12}$')
),

-- Version 14 has neither column lists nor row filters, and so finds the outer NULLs.
-- Names go without quotes, which depend on each version's keywords.
published(publication, name, relation, label, columns, filter) AS (
  SELECT p.oid, p.pubname, r.* FROM publication p, (SELECT NULL::int2vector AS prattrs, NULL::pg_node_tree AS prqual) absent, LATERAL (
    SELECT prrelid, n.nspname || '.' || c.relname, (
      SELECT string_agg(attname, ', ' ORDER BY attname) FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY (prattrs)),
      pg_get_expr(prqual, prrelid)
    FROM pg_publication_rel JOIN pg_class c ON c.oid = prrelid JOIN pg_namespace n ON n.oid = c.relnamespace WHERE prpubid = p.oid) r
),

unshared(catalog, id, name, value) AS ({{unshared}}),

statement(class, subject, what, value, sql, undo, role, needs, by_hand, meant) AS (
  SELECT 'setting', name, name || coalesce(' of role ' || quote_ident(r.rolname), ''),
    -- An application's own settings, which have a dot, often hold keys.
    CASE WHEN strpos(name, '.') = 0 THEN list ELSE 'a secret' END,
    head || ' SET ' || replace(quote_ident(name) || ' TO ' || list, '%', '%%'), head || ' RESET ' || replace(quote_ident(name), '%', '%%'),
    r.rolname::text, NULL::text,
    -- These could keep everyone out of the target, or change what Waybill's own sessions do there.
    name ~ '^(role|session_authorization|session_replication_role)$|_libraries$' OR name = '{{fence_setting}}' AND s.setrole = 0,
    true
  FROM here JOIN pg_db_role_setting s ON s.setdatabase = here.oid LEFT JOIN pg_roles r ON r.oid = s.setrole,
    pg_options_to_table(s.setconfig) setting, lower(setting.option_name) name,
    concat('ALTER ', 'ROLE ' || replace(quote_ident(r.rolname), '%', '%%') || ' IN ', 'DATABASE %d') head,
    LATERAL (
      SELECT coalesce(string_agg(quote_literal(coalesce(replace(item[1], '""', '"'), lower(item[2]))), ', '),
        quote_literal(setting.option_value))
      FROM regexp_matches(setting.option_value, '"((?:[^"]|"")*)"|([^,\s]+)', 'g') item
      WHERE name ~ '^(search_path|temp_tablespaces)$|^[a-z_]*_libraries$') value(list)
  -- A fence sets this, and keeps a function that takes it back.
  WHERE NOT (name = '{{fence_setting}}' AND s.setrole = 0 AND EXISTS (
    SELECT FROM pg_proc WHERE pronamespace = to_regnamespace('waybill') AND strpos(prosrc, name) > 0))

  UNION ALL
  SELECT 'grant', coalesce(split_part(i.identity, '(', 1), 'database'),
    concat(CASE WHEN held THEN 'GRANT ' ELSE 'REVOKE ' END, privilege_type, ' ON ', g.keyword, ' ' || i.identity,
      CASE WHEN held THEN ' TO ' ELSE ' FROM ' END, grantee.name, option), NULL,
    CASE WHEN held THEN sql.give ELSE sql.take END, CASE WHEN held THEN sql.take ELSE sql.give END,
    nullif(grantee.role, 'public'), '3079.' || g.extension || '.0', false, g.extension IS NULL
  FROM given g LEFT JOIN LATERAL (SELECT identity FROM pg_identify_object(g.catalog, g.id, 0) WHERE g.catalog <> 1262) i ON true,
    LATERAL (
      SELECT grantee, privilege_type, bool_or(held), CASE WHEN bool_or(is_grantable) THEN ' WITH GRANT OPTION' END
      FROM (SELECT true AS held, * FROM aclexplode(g.acl) UNION ALL SELECT false, * FROM aclexplode(g.usual)) both_lists
      WHERE grantee NOT IN (g.owner, grantor) AND privilege_type <> 'MAINTAIN'
      GROUP BY 1, 2 HAVING bool_or(held) = bool_and(held)) changed(grantee_id, privilege_type, held, option),
    LATERAL (SELECT CASE grantee_id WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee_id)::text END,
      CASE grantee_id WHEN 0 THEN 'PUBLIC' ELSE grantee_id::regrole::text END) grantee(role, name),
    concat(privilege_type, ' ON ', g.keyword, ' ', coalesce(replace(i.identity, '%', '%%'), '%d')) privilege,
    LATERAL (SELECT concat('GRANT ', privilege, ' TO ', replace(grantee.name, '%', '%%'), option),
      concat('REVOKE ', privilege, ' FROM ', replace(grantee.name, '%', '%%'))) sql(give, take)

  UNION ALL
  -- The owner makes these grants above, in place of their grantors.
  SELECT 'grantor', coalesce(split_part(i.identity, '(', 1), 'database'), format('the grant of %s to %s by %s', privilege, grantee.name, grantor::regrole),
    NULL, concat(acting, 'GRANT ', granted, ' TO ', holder, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END, '; RESET ROLE',
      CASE WHEN NOT g.acl @> makeaclitem(item.grantee, g.owner, privilege_type, false) THEN '; ' || taking END),
    concat(acting, taking, '; RESET ROLE'), pg_get_userbyid(grantor)::text, '3079.' || g.extension || '.0', true, g.extension IS NULL
  FROM given g LEFT JOIN LATERAL (SELECT identity FROM pg_identify_object(g.catalog, g.id, 0) WHERE g.catalog <> 1262) i ON true,
    aclexplode(g.acl) item, LATERAL (SELECT CASE item.grantee WHEN 0 THEN 'PUBLIC' ELSE item.grantee::regrole::text END) grantee(name),
    concat(privilege_type, ' ON ', g.keyword, ' ' || i.identity) privilege, replace(grantee.name, '%', '%%') holder,
    concat(replace(privilege, '%', '%%'), CASE WHEN g.catalog = 1262 THEN ' %d' END) granted,
    replace(format('SET ROLE %s; ', grantor::regrole), '%', '%%') acting, format('REVOKE %s FROM %s', granted, holder) taking
  WHERE g.owner NOT IN (grantor, item.grantee) AND privilege_type <> 'MAINTAIN'

  UNION ALL
  SELECT class, subject, what, value, sql, undo, NULL, NULL, undo IS NULL, true
  FROM here, shobj_description(here.oid, 'pg_database') comment, LATERAL (VALUES
    ('collation', 'default', 'the encoding and locale', concat_ws(', ', pg_encoding_to_char(encoding),
      CASE coalesce(fields ->> 'datlocprovider', 'c') WHEN 'c' THEN replace(lower(datcollate::text), '-', '')
        ELSE coalesce(fields ->> 'datlocale', fields ->> 'daticulocale') END,
      'ICU' || CASE fields ->> 'datlocprovider' WHEN 'i' THEN coalesce(' ' || (fields ->> 'daticurules'), '') END,
      'characters of ' || nullif(replace(lower(datctype::text), '-', ''), replace(lower(datcollate::text), '-', '')),
      -- One locale sorts differently under different versions of its library.
      'sorting ' || (SELECT string_agg(word, ' ' ORDER BY word COLLATE "default") FROM unnest('{a,B,1-1,11,_c}'::text[]) word)), NULL, NULL),
    ('owner', 'database', 'the owner', datdba::regrole::text,
      'ALTER DATABASE %d OWNER TO ' || replace(datdba::regrole::text, '%', '%%'), NULL),
    ('option', 'database', 'the connection limit', nullif(datconnlimit, -1)::text, 'ALTER DATABASE %d CONNECTION LIMIT ' || datconnlimit, NULL),
    ('option', 'database', 'being a template', nullif(datistemplate, false)::text, 'ALTER DATABASE %d IS_TEMPLATE true', NULL),
    ('option', 'database', 'the tablespace', (SELECT quote_ident(spcname) FROM pg_tablespace WHERE oid = dattablespace AND oid <> 1663), NULL, NULL),
    ('security-label', 'database', 'the security labels', (
      SELECT string_agg(provider || ' ' || label, ', ' ORDER BY provider) FROM pg_shseclabel WHERE (classoid, objoid) = (1262, here.oid)), NULL, NULL),
    ('comment', 'database', 'the comment', CASE WHEN here.oid >= 16384 THEN quote_literal(comment) END,
      'COMMENT ON DATABASE %d IS ' || replace(quote_literal(comment), '%', '%%'), 'COMMENT ON DATABASE %d IS NULL')
  ) property(class, subject, what, value, sql, undo) WHERE value IS NOT NULL

  UNION ALL
  SELECT class, subject, coalesce(what, sql), value, replace(sql, '%', '%%'), replace(undo, '%', '%%'), role, needs, undo IS NULL, false
  FROM (
    SELECT 'owner', split_part(i.identity, '(', 1), NULL, NULL, head || member.owner::regrole, head || 'CURRENT_USER',
      pg_get_userbyid(member.owner)::text, '3079.' || x.oid || '.0'
    FROM pg_extension x JOIN pg_depend e ON (e.refclassid, e.refobjid, e.deptype) = (3079, x.oid, 'e'), LATERAL (
        SELECT proowner FROM pg_proc WHERE (tableoid, oid) = (e.classid, e.objid)
        UNION ALL SELECT relowner FROM pg_class WHERE (tableoid, oid) = (e.classid, e.objid) AND relkind <> 'S'
        UNION ALL SELECT typowner FROM pg_type WHERE (tableoid, oid) = (e.classid, e.objid) AND typrelid = 0 AND typarray <> 0) member(owner),
      pg_identify_object(e.classid, e.objid, 0) i, format('ALTER %s %s OWNER TO ', upper(i.type), i.identity) head
    WHERE x.oid >= 16384 AND member.owner NOT IN (x.extowner, 10)

    UNION ALL
    SELECT 'option', c.oid::regclass::text, NULL, NULL, alteration.*, NULL, '1259.' || c.oid || '.0'
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_attribute a ON a.attrelid = c.oid, LATERAL (
      SELECT head || format('ADD %I %L)', option_name, option_value), head || format('DROP %I)', option_name)
      FROM pg_options_to_table(a.attfdwoptions), format('ALTER FOREIGN TABLE %s ALTER %I OPTIONS (', c.oid::regclass, a.attname) head
      UNION ALL
      SELECT head || a.attstattarget, head || '-1' FROM format('ALTER INDEX %s ALTER %s SET STATISTICS ', c.oid::regclass, a.attnum) head
      WHERE c.relkind <> 'f' AND a.attstattarget >= 0) alteration
    WHERE c.oid >= 16384 AND c.relkind IN ('f', 'i', 'I') AND {{user_schemas}} AND (a.attfdwoptions IS NOT NULL OR a.attstattarget >= 0)

    UNION ALL
    -- An identity's sequence is otherwise logged if its table is. Before 15, it always is.
    SELECT 'option', s.oid::regclass::text, NULL, NULL, head || CASE s.relpersistence WHEN 'u' THEN 'UNLOGGED' ELSE 'LOGGED' END,
      head || CASE s.relpersistence WHEN 'u' THEN 'LOGGED' ELSE 'UNLOGGED' END, NULL, '1259.' || s.oid || '.0'
    FROM pg_class s JOIN pg_namespace n ON n.oid = s.relnamespace, format('ALTER SEQUENCE %s SET ', s.oid::regclass) head
    WHERE s.relkind = 'S' AND {{user_schemas}} AND current_setting('server_version_num')::int >= 150000
      AND EXISTS (SELECT FROM pg_class WHERE relpersistence = 'u') AND s.relpersistence <> (
        SELECT t.relpersistence FROM pg_depend d JOIN pg_class t ON t.oid = d.refobjid
        WHERE (d.classid, d.objid, d.deptype) = (1259, s.oid, 'i'))

    UNION ALL
    -- Where built-in text search is not as initdb made it. To carry that after the rows would leave their indexes wrong.
    SELECT 'object', 'text search configuration ' || name, format('the changed mapping for %s in %s', token.alias, name),
      coalesce(mapped.dictionaries, 'none'), CASE WHEN mapped.dictionaries IS NULL
        THEN format('ALTER TEXT SEARCH CONFIGURATION %s DROP MAPPING FOR %I', name, token.alias)
        ELSE format('ALTER TEXT SEARCH CONFIGURATION %s ALTER MAPPING FOR %I WITH %s', name, token.alias, mapped.dictionaries) END,
      NULL, NULL, NULL
    FROM pg_ts_config c CROSS JOIN format('%s.%I', c.cfgnamespace::regnamespace, c.cfgname) name CROSS JOIN ts_token_type('default') token
    LEFT JOIN (
      SELECT mapcfg, maptokentype, string_agg(mapdict::regdictionary::text, ', ' ORDER BY mapseqno)
      FROM pg_ts_config_map WHERE mapcfg < 16384 GROUP BY 1, 2) mapped(config, token, dictionaries) ON (mapped.config, mapped.token) = (c.oid, token.tokid)
    WHERE c.oid < 16384 AND mapped.dictionaries IS DISTINCT FROM CASE
      WHEN token.alias IN ('blank', 'tag', 'protocol', 'entity') THEN NULL
      WHEN c.cfgname = 'simple' OR token.alias !~ '^(ascii)?h?word$|^hword_(ascii)?part$' THEN 'simple'
      WHEN c.cfgname IN ('hindi', 'russian') AND token.alias ~ 'ascii' THEN 'english_stem'
      ELSE c.cfgname || '_stem' END

    UNION ALL
    SELECT 'object', 'text search dictionary ' || name, 'the changed options of ' || name, coalesce(dictinitoption, 'none'), NULL, NULL, NULL, NULL
    FROM pg_ts_dict, format('%s.%I', dictnamespace::regnamespace, dictname) name, substring(dictname::text, '^(.*)_stem$') tongue
    WHERE oid < 16384 AND dictinitoption IS DISTINCT FROM 'language = ' || quote_literal(tongue) || CASE WHEN tongue = ANY (
      '{danish,dutch,english,finnish,french,german,hungarian,italian,nepali,norwegian,portuguese,russian,spanish,swedish,turkish}')
      THEN ', stopwords = ' || quote_literal(tongue) ELSE '' END

    UNION ALL
    SELECT 'extension', x.extname::text, NULL, NULL, head || ' DEPENDS' || tail, head || ' NO DEPENDS' || tail, NULL,
      e.classid || '.' || e.objid || '.0'
    FROM pg_extension x JOIN pg_depend e ON (e.refclassid, e.refobjid, e.deptype) = (3079, x.oid, 'x'),
      pg_identify_object(e.classid, e.objid, 0) i, format('ALTER %s %s', upper(i.type), i.identity) head, format(' ON EXTENSION %I', x.extname) tail

    UNION ALL
    SELECT 'constraint', format('%s.%I', conrelid::regclass, conname), NULL, NULL,
      format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(oid)), NULL, NULL, '1259.' || conrelid || '.0'
    FROM pg_constraint WHERE oid >= 16384 AND contype = 'n' AND conrelid <> 0 AND conislocal AND (connoinherit OR NOT convalidated)

    UNION ALL
    SELECT 'comment', conrelid::regclass::text, NULL, NULL, head || quote_literal(description), head || 'NULL', NULL, '1259.' || conrelid || '.0'
    FROM pg_constraint k JOIN pg_description ON (classoid, objoid) = (2606, k.oid),
      format('COMMENT ON CONSTRAINT %I ON %s IS ', conname, conrelid::regclass) head
    WHERE k.oid >= 16384 AND contype = 'n' AND conrelid <> 0

    UNION ALL
    SELECT 'tablespace', t.spcname::text, NULL, NULL, format('ALTER %s %s SET TABLESPACE %I',
      CASE WHEN c.relkind IN ('i', 'I') THEN 'INDEX' ELSE 'TABLE' END, c.oid::regclass, t.spcname), NULL, NULL, '1259.' || c.oid || '.0'
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_tablespace t ON t.oid = c.reltablespace
    WHERE c.oid >= 16384 AND c.reltablespace <> 0 AND {{user_schemas}}

    UNION ALL
    SELECT 'security-label', l.provider, NULL, NULL, format('SECURITY LABEL FOR %I ON %s %s IS %L',
      l.provider, upper(replace(i.type, 'table column', 'column')), i.identity, l.label), NULL, NULL, l.classoid || '.' || l.objoid || '.0'
    FROM pg_seclabel l, pg_identify_object(l.classoid, l.objoid, l.objsubid) i
    WHERE (l.objoid >= 16384 OR l.objoid = 2200) AND coalesce(i.schema, i.name, '') !~ '^(pg_|waybill$)'

    UNION ALL
    SELECT 'publication', pubname::text, 'publication ' || pubname,
      concat_ws(' ', 'of', CASE WHEN pubinsert THEN 'inserts' END, CASE WHEN pubupdate THEN 'updates' END,
        CASE WHEN pubdelete THEN 'deletes' END, CASE WHEN pubtruncate THEN 'truncates' END, CASE WHEN pubviaroot THEN 'by root' END,
        CASE to_jsonb(p) ->> 'pubgencols' WHEN 's' THEN 'with generated columns' END, CASE WHEN puballtables THEN 'in all tables' END, (
          SELECT 'in ' || string_agg(member, ', ' ORDER BY member COLLATE "C") FROM (
            SELECT concat(label, ' (' || columns || ')', CASE WHEN filter IS NOT NULL THEN ' with a row filter' END)
            FROM published WHERE publication = p.oid
            UNION ALL
            SELECT 'schema ' || (SELECT nspname FROM pg_namespace WHERE oid = schema.refobjid) -- by way of pg_publication_namespace, which 14 lacks
            FROM pg_depend whole JOIN pg_depend schema USING (classid, objid)
            WHERE (classid, whole.refclassid, whole.refobjid, schema.refclassid) = (6237, 6104, p.oid, 2615)) members(member))),
      NULL, NULL, NULL, NULL
    FROM publication p

    UNION ALL
    SELECT 'subscription', name, 'subscription ' || name, value, NULL, NULL, NULL, NULL FROM unshared WHERE catalog = 6100

    UNION ALL
    SELECT 'object', {{other_name}}, 'the options of ' || {{other_name}}, value, NULL, NULL, NULL, '1418.' || id || '.0'
    FROM (SELECT id, value FROM unshared WHERE catalog = 1418 OFFSET 0) mapping, pg_identify_object(1418, id, 0)
    WHERE identity IS NOT NULL -- or it has been dropped since the snapshot
  ) plain(class, subject, what, value, sql, undo, role, needs)
),

described(what, attrs) AS (
  SELECT what, ARRAY['class', class, 'subject', subject, 'value', value, 'statement', sql, 'undo', undo, 'role', role, 'needs', needs,
    'by_hand', CASE WHEN by_hand THEN 't' END, 'meant', CASE WHEN meant THEN 't' END]
  FROM statement

  UNION ALL
  -- Two databases may print one filter in two ways, so it is a definition and not a value.
  SELECT format('the row filter of %s in publication %s', label, name),
    ARRAY['class', 'publication', 'subject', name::text, 'definition', '(' || filter || ')', 'needs', '1259.' || relation || '.0', 'by_hand', 't']
  FROM published WHERE filter IS NOT NULL

  UNION ALL
  SELECT label || coalesce(' of extension ' || quote_ident(u.extname), ''), ARRAY['class', class,
    'subject', CASE class WHEN 'object' THEN label ELSE concat(quoted[1], '.' || quoted[2]) END,
    'value', (SELECT 'digest ' || left(md5(pg_get_functiondef(oid)), 8) FROM pg_proc
      WHERE u.extension IS NULL AND (tableoid, oid) = (u.catalog, u.id) AND prokind <> 'a'),
    'stands_for', coalesce('1259.' || nullif(t.typrelid, 0), u.catalog || '.' || u.id) || '.0', 'needs', '3079.' || u.extension || '.0',
    'release', u.extname || ' ' || u.release, 'added', u.added, 'by_hand', 't']
  FROM ({{unfollowed}}) u(catalog, id, extension, extname, release, added)
  LEFT JOIN pg_type t ON u.catalog = 1247 AND t.oid = u.id, pg_identify_object(u.catalog, u.id, 0) i,
  LATERAL (SELECT {{other_name}}, CASE
    WHEN u.catalog = 1255 THEN 'function' WHEN u.catalog = 1247 AND t.typtype <> 'b' THEN 'type' WHEN u.catalog = 3466 THEN 'trigger'
    WHEN u.catalog IN (1259, 3456) THEN regexp_replace(i.type, '.* ', '') ELSE 'object' END,
    -- As findings write names: in quotes only if they have unusual characters.
    ARRAY(SELECT CASE WHEN part ~ '^[a-z0-9_]+$' THEN part ELSE quote_ident(part) END
      FROM unnest(CASE WHEN u.catalog IN (1247, 1255, 1259, 3456, 3466) THEN parse_ident(
        coalesce(i.schema || '.' || i.name, i.identity), false) END) part)) named(label, class, quoted)
  WHERE i.identity IS NOT NULL -- or it has been dropped since the snapshot
)

-- These have no OID, so their key comes from their name.
SELECT 1::oid, ('x' || left(md5(what), 8))::bit(32)::int8::oid, ('x' || right(md5(what), 3))::bit(12)::int, NULL::text,
  'statement', what, NULL::oid, NULL::aclitem[], NULL::"char", NULL::xid, NULL::xid, NULL::xid, attrs
FROM described
