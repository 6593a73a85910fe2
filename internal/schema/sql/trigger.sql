-- A visible row whose writer is still in progress was written by this transaction. Only such objects are
-- logged: the description of any other could be overtaken by a transaction that commits before this one.
CREATE OR REPLACE FUNCTION waybill.ddl_wrote(writer xid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
  top int8 := pg_current_xact_id()::text::int8;
BEGIN
  RETURN pg_xact_status((top + ((writer::text::int8 - top) & 4294967295))::text::xid8) = 'in progress';
END $$;

-- The same, with a first test that is inlined and rejects nearly every row.
CREATE OR REPLACE FUNCTION waybill.ddl_touched(writer xid) RETURNS boolean LANGUAGE sql STABLE
RETURN CASE WHEN age(writer) BETWEEN -50000000 AND 0 THEN waybill.ddl_wrote(writer) ELSE false END;

-- The objects that this transaction wrote, or whose keys are in $6, among relations, types, routines, containers and others.
CREATE OR REPLACE FUNCTION waybill.ddl_describe(oid[], oid[], oid[], oid[], oid[], text[]) RETURNS text[] LANGUAGE plpgsql AS $describe$
DECLARE
  descriptions text[];
BEGIN
{{families}}
  RETURN descriptions;
END $describe$;

-- Commands name a parent and not its partitions, and say nothing of the sequences and foreign keys that they rebuild.
CREATE OR REPLACE FUNCTION waybill.ddl_reach(named oid[]) RETURNS oid[] LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE tree(id) AS (
      SELECT unnest(named)
      UNION SELECT i.inhrelid FROM tree JOIN pg_inherits i ON i.inhparent = tree.id)
    TABLE tree
    UNION
    SELECT coalesce(k.conrelid, d.objid) FROM tree
    JOIN pg_depend d ON d.refclassid = 1259 AND d.refobjid = tree.id AND d.classid::int8 IN (1259, 2606)
    LEFT JOIN pg_constraint k ON d.classid = 2606 AND k.oid = d.objid
    UNION -- the tables of a composite type
    SELECT d.objid FROM pg_class c JOIN pg_depend d ON d.refclassid = 1247 AND d.refobjid = c.reltype AND d.classid::int8 = 1259
    WHERE c.oid = ANY (named) AND c.relkind = 'c');
END $$;

-- Keeps published tables updatable. It returns true if one had to leave its publications for that.
CREATE OR REPLACE FUNCTION waybill.ddl_keep_updatable(tables oid[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  t record;
  withdrawn boolean := false;
BEGIN
  FOR t IN
    SELECT c.oid::regclass AS name, c.relreplident, virtual.identity AS hopeless, array_agg(p.pubname) AS publications
    FROM pg_class c JOIN pg_publication_rel member ON member.prrelid = c.oid
    JOIN pg_publication_rel log ON log.prpubid = member.prpubid AND log.prrelid = 'waybill.ddl_log'::regclass
    JOIN pg_publication p ON p.oid = member.prpubid
    {{identity}}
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

-- A published table cannot be made unlogged, and only the query's text can warn of that. A table that leaves
-- by mistake is published again and reconciled, and nobody can make another's table leave.
CREATE OR REPLACE FUNCTION waybill.ddl_allow_unlogged() RETURNS boolean LANGUAGE plpgsql AS $$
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
    WHERE n.nspname = coalesce(parts[cardinality(parts) - 1], n.nspname) AND {{user_schemas}} AND pg_has_role(session_user, c.relowner, 'MEMBER')
  LOOP
    EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', t.pubname, t.name);
  END LOOP;
  RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION waybill.ddl_ended(tag text, OUT event text[], OUT tables oid[]) LANGUAGE plpgsql AS $$
DECLARE
  command record;
  part record;
  named text[];
  types oid[];
  routines oid[];
  containers oid[];
  others oid[];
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
    WHEN 'pg_trigger' THEN -- a fence puts one on every table, and no lane should stop for each
      tables := tables || ARRAY(SELECT tgrelid FROM pg_trigger WHERE oid = command.objid AND {{user_trigger}});
    WHEN 'pg_rewrite' THEN tables := tables || (SELECT ev_class FROM pg_rewrite WHERE oid = command.objid);
    WHEN 'pg_policy' THEN tables := tables || (SELECT polrelid FROM pg_policy WHERE oid = command.objid);
    WHEN 'pg_statistic_ext' THEN tables := tables || (SELECT stxrelid FROM pg_statistic_ext WHERE oid = command.objid);
    WHEN 'pg_proc' THEN routines := routines || command.objid;
    WHEN 'pg_namespace', 'pg_collation' THEN containers := containers || command.objid;
    WHEN 'pg_extension' THEN
      containers := containers || command.objid || ARRAY(SELECT oid FROM pg_namespace WHERE waybill.ddl_touched(xmin));
    WHEN 'pg_operator', 'pg_opclass', 'pg_opfamily', 'pg_cast', 'pg_conversion', 'pg_language', 'pg_transform', 'pg_am', 'pg_ts_config',
      'pg_ts_dict', 'pg_ts_parser', 'pg_ts_template', 'pg_foreign_data_wrapper', 'pg_foreign_server' THEN
      -- A new operator class may bring a family, and give it members.
      others := others || command.objid || (SELECT opcfamily FROM pg_opclass WHERE (tableoid, oid) = (command.classid, command.objid));
      named := named || ARRAY(SELECT '2753.' || opcfamily || '.0' FROM pg_opclass WHERE (tableoid, oid) = (command.classid, command.objid));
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
    objects := waybill.ddl_describe(tables, types, routines, containers, others, named);
  END IF;
  IF cardinality(objects) > 0 OR doubt THEN
    -- An older snapshot shows catalog rows that have since been replaced.
    doubt := doubt OR current_setting('transaction_isolation') <> 'read committed';
    event := event || ARRAY['objects', objects::text, 'doubt', CASE WHEN doubt THEN 't' END];
  END IF;
END $$;

CREATE OR REPLACE FUNCTION waybill.ddl_dropped(OUT event text[], OUT tables oid[]) LANGUAGE plpgsql AS $$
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
    event := ARRAY['dropped', dropped::text, 'objects', waybill.ddl_describe(tables, NULL, NULL, NULL, NULL, NULL)::text];
  END IF;
  IF lost_index THEN
    tables := tables || ARRAY(SELECT oid FROM pg_class WHERE relreplident = 'i');
  END IF;
END $$;

-- Whatever goes wrong in here, the user's statement goes on, and the log asks for a comparison of the catalogs.
CREATE OR REPLACE FUNCTION waybill.ddl_log() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET DateStyle = 'ISO, MDY' SET IntervalStyle = postgres SET TimeZone = 'UTC'
SET extra_float_digits = 3 SET bytea_output = hex SET lc_monetary = 'C' SET standard_conforming_strings = on
SET quote_all_identifiers = off SET array_nulls = on SET transform_null_equals = off SET lock_timeout = '250ms'
SET jit = off SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET enable_nestloop = on SET enable_indexscan = on SET max_parallel_workers_per_gather = 0
SET client_min_messages = error
AS $$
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
      WHERE c.oid = pg_event_trigger_table_rewrite_oid() AND {{user_schemas}};
    END CASE;
    IF logged IS NOT NULL THEN
      INSERT INTO waybill.ddl_log (event) VALUES ((ARRAY['version', '{{version}}'] || logged)::text);
    END IF;
    IF cardinality(tables) > 0 AND waybill.ddl_keep_updatable(tables) THEN
      INSERT INTO waybill.ddl_log (event) VALUES ('{version,{{version}},doubt,t}');
    END IF;
  EXCEPTION WHEN OTHERS THEN
    RAISE LOG 'waybill could not describe this %: %', TG_TAG, SQLERRM;
    BEGIN
      INSERT INTO waybill.ddl_log (event) VALUES ('{version,{{version}},doubt,t}');
    EXCEPTION WHEN OTHERS THEN NULL; -- the periodic comparison still finds the change
    END;
  END;
END $$;

REVOKE ALL ON FUNCTION {{functions}} FROM PUBLIC;

CREATE EVENT TRIGGER waybill_ddl_start ON ddl_command_start WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION waybill.ddl_log();
CREATE EVENT TRIGGER waybill_ddl_end ON ddl_command_end EXECUTE FUNCTION waybill.ddl_log();
CREATE EVENT TRIGGER waybill_ddl_drop ON sql_drop EXECUTE FUNCTION waybill.ddl_log();
CREATE EVENT TRIGGER waybill_ddl_rewrite ON table_rewrite EXECUTE FUNCTION waybill.ddl_log();
ALTER EVENT TRIGGER waybill_ddl_start ENABLE ALWAYS;
ALTER EVENT TRIGGER waybill_ddl_end ENABLE ALWAYS;
ALTER EVENT TRIGGER waybill_ddl_drop ENABLE ALWAYS;
ALTER EVENT TRIGGER waybill_ddl_rewrite ENABLE ALWAYS;
