-- The objects of plan/others.sql whose OIDs are in $1. One with no definition cannot be created from here.
-- A part is what ALTER can set on its own: the clauses that add it, change it and remove it.
SELECT o.catalog, o.id, 0, NULL::text, 'object', {{other_name}}, x.owner, x.acl,
  CASE o.catalog WHEN 2328 THEN 'F' WHEN 1417 THEN 'S' WHEN 1247 THEN 'T' WHEN 2612 THEN 'l' END::"char",
  o.writer, NULL::xid, NULL::xid,
  ARRAY['class', i.type, 'qualifier', i.schema, 'short_name', x.name::text, 'definition', x.definition]
    || ARRAY(SELECT unnest(x.parts))
FROM ({{others}}) o, pg_identify_object(o.catalog, o.id, 0) i, LATERAL (
  SELECT oprname, oprowner, NULL::aclitem[],
    format('CREATE OPERATOR %s.%s (%s)', i.schema, oprname, concat_ws(', ', 'FUNCTION = ' || oprcode,
      'LEFTARG = ' || format_type(nullif(oprleft, 0), NULL), 'RIGHTARG = ' || format_type(oprright, NULL),
      (SELECT format('COMMUTATOR = OPERATOR(%s.%s)', c.oprnamespace::regnamespace, c.oprname) FROM pg_operator c WHERE c.oid = p.oprcom),
      (SELECT format('NEGATOR = OPERATOR(%s.%s)', c.oprnamespace::regnamespace, c.oprname) FROM pg_operator c WHERE c.oid = p.oprnegate),
      CASE WHEN oprcanhash THEN 'HASHES' END, CASE WHEN oprcanmerge THEN 'MERGES' END)),
    ARRAY['part restriction', CASE WHEN oprrest::oid <> 0 THEN ARRAY[format('SET (RESTRICT = %s)', oprrest), '', 'SET (RESTRICT = NONE)']::text END,
      'part join', CASE WHEN oprjoin::oid <> 0 THEN ARRAY[format('SET (JOIN = %s)', oprjoin), '', 'SET (JOIN = NONE)']::text END]
  FROM pg_operator p WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  -- A member belongs either to a class, which is created with it, or loosely to the family.
  SELECT coalesce(c.opcname, f.opfname), coalesce(c.opcowner, f.opfowner), NULL,
    CASE WHEN c.oid IS NULL THEN 'CREATE OPERATOR FAMILY ' || i.identity ELSE
      format('CREATE OPERATOR CLASS %s.%I %sFOR TYPE %s USING %I FAMILY %s.%I AS %s', i.schema, c.opcname,
        CASE WHEN c.opcdefault THEN 'DEFAULT ' END, format_type(c.opcintype, NULL), am.amname, f.opfnamespace::regnamespace, f.opfname,
        concat_ws(', ', members.clauses, 'STORAGE ' || format_type(coalesce(nullif(c.opckeytype, 0), c.opcintype), NULL))) END,
    CASE WHEN c.oid IS NULL THEN members.parts END
  FROM pg_opfamily f JOIN pg_am am ON am.oid = f.opfmethod
  LEFT JOIN pg_opclass c ON (c.tableoid, c.oid) = (o.catalog, o.id), LATERAL (
    SELECT string_agg(clause, ', ' ORDER BY place COLLATE "C"), array_agg(ARRAY['part ' || place, ARRAY['ADD ' || clause, '', 'DROP ' || place]::text])
    FROM pg_depend d, LATERAL (
      SELECT format('OPERATOR %s (%s, %s)', amopstrategy, format_type(amoplefttype, NULL), format_type(amoprighttype, NULL)),
        format('OPERATOR %s %s', amopstrategy, amopopr::regoperator) || coalesce((
          SELECT format(' FOR ORDER BY %s.%I', opfnamespace::regnamespace, opfname) FROM pg_opfamily WHERE oid = amopsortfamily), '')
      FROM pg_amop WHERE (tableoid, oid) = (d.classid, d.objid)
      UNION ALL
      SELECT place, place || ' ' || amproc::regprocedure FROM pg_amproc,
        format('FUNCTION %s (%s, %s)', amprocnum, format_type(amproclefttype, NULL), format_type(amprocrighttype, NULL)) place
      WHERE (tableoid, oid) = (d.classid, d.objid)) member(place, clause)
    WHERE (d.refclassid, d.refobjid) = (o.catalog, o.id)) members(clauses, parts)
  WHERE o.catalog IN (2616, 2753) AND f.oid = coalesce(c.opcfamily, o.id)

  UNION ALL
  SELECT NULL, NULL, NULL, format('CREATE CAST %s %s%s', substr({{other_name}}, length('cast ') + 1),
    CASE castmethod WHEN 'b' THEN 'WITHOUT FUNCTION' WHEN 'i' THEN 'WITH INOUT' ELSE 'WITH FUNCTION ' || castfunc::regprocedure END,
    CASE castcontext WHEN 'a' THEN ' AS ASSIGNMENT' WHEN 'i' THEN ' AS IMPLICIT' END), NULL
  FROM pg_cast WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  SELECT conname, conowner, NULL, format('CREATE %sCONVERSION %s FOR %L TO %L FROM %s', CASE WHEN condefault THEN 'DEFAULT ' END,
    i.identity, pg_encoding_to_char(conforencoding), pg_encoding_to_char(contoencoding), conproc), NULL
  FROM pg_conversion WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  SELECT lanname, lanowner, lanacl, concat('CREATE ', CASE WHEN lanpltrusted THEN 'TRUSTED ' END, 'LANGUAGE ', i.identity,
    ' HANDLER ', lanplcallfoid::regproc, ' INLINE ' || nullif(laninline, 0)::regproc, ' VALIDATOR ' || nullif(lanvalidator, 0)::regproc), NULL
  FROM pg_language WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  SELECT NULL, NULL, NULL, format('CREATE TRANSFORM FOR %s LANGUAGE %I (%s)', format_type(trftype, NULL),
    (SELECT lanname FROM pg_language WHERE oid = trflang), concat_ws(', ',
      'FROM SQL WITH FUNCTION ' || nullif(trffromsql::oid, 0)::regprocedure, 'TO SQL WITH FUNCTION ' || nullif(trftosql::oid, 0)::regprocedure)), NULL
  FROM pg_transform WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  SELECT amname, NULL, NULL, format('CREATE ACCESS METHOD %I TYPE %s HANDLER %s', amname,
    CASE amtype WHEN 'i' THEN 'INDEX' ELSE 'TABLE' END, amhandler), NULL
  FROM pg_am WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  SELECT cfgname, cfgowner, NULL,
    format('CREATE TEXT SEARCH CONFIGURATION %s (PARSER = %s)', i.identity, (pg_identify_object(3601, cfgparser, 0)).identity), (
    SELECT array_agg(ARRAY['part mapping for ' || token,
      ARRAY['ADD MAPPING FOR ' || token || dictionaries, 'ALTER MAPPING FOR ' || token || dictionaries, 'DROP MAPPING FOR ' || token]::text])
    FROM (
      SELECT quote_ident(t.alias), ' WITH ' || string_agg(m.mapdict::regdictionary::text, ', ' ORDER BY m.mapseqno)
      FROM pg_ts_config_map m JOIN ts_token_type(cfgparser) t ON t.tokid = m.maptokentype
      WHERE m.mapcfg = o.id GROUP BY t.alias) mapping(token, dictionaries))
  FROM pg_ts_config WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  SELECT dictname, dictowner, NULL, format('CREATE TEXT SEARCH DICTIONARY %s (%s)', i.identity,
    concat_ws(', ', 'TEMPLATE = ' || (pg_identify_object(3764, dicttemplate, 0)).identity, dictinitoption)), (
    SELECT array_agg(ARRAY['part option ' || option[2], ARRAY['(' || option[1] || ')', '', '(' || option[2] || ')']::text])
    FROM regexp_matches(dictinitoption, '(("(?:[^"]|"")*"|\w+) = (?:E?''(?:[^'']|'''')*''|[^,]*))', 'g') option)
  FROM pg_ts_dict WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  SELECT prsname, NULL, NULL, format('CREATE TEXT SEARCH PARSER %s (START = %s, GETTOKEN = %s, END = %s, LEXTYPES = %s%s)',
    i.identity, prsstart, prstoken, prsend, prslextype, ', HEADLINE = ' || nullif(prsheadline::oid, 0)::regproc), NULL
  FROM pg_ts_parser WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  SELECT tmplname, NULL, NULL, format('CREATE TEXT SEARCH TEMPLATE %s (LEXIZE = %s%s)',
    i.identity, tmpllexize, ', INIT = ' || nullif(tmplinit::oid, 0)::regproc), NULL
  FROM pg_ts_template WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  -- A validator may insist on some options from the start.
  SELECT w.name, w.owner, w.acl, w.head || coalesce(' OPTIONS (' || options.list || ')', ''), w.parts || options.parts
  FROM (
    SELECT fdwname, fdwowner, fdwacl, fdwoptions, 'CREATE FOREIGN DATA WRAPPER ' || i.identity, ARRAY[
      ['part handler', CASE WHEN fdwhandler <> 0 THEN ARRAY['HANDLER ' || fdwhandler::regproc, '', 'NO HANDLER']::text END],
      ['part validator', CASE WHEN fdwvalidator <> 0 THEN ARRAY['VALIDATOR ' || fdwvalidator::regproc, '', 'NO VALIDATOR']::text END]]
    FROM pg_foreign_data_wrapper WHERE (tableoid, oid) = (o.catalog, o.id)
    UNION ALL
    SELECT srvname, srvowner, srvacl, srvoptions, concat('CREATE SERVER ', i.identity, ' TYPE ' || quote_literal(srvtype),
      ' FOREIGN DATA WRAPPER ', (pg_identify_object(2328, srvfdw, 0)).identity), ARRAY[
      ['part version', CASE WHEN srvversion <> '' THEN ARRAY['VERSION ' || quote_literal(srvversion), '', 'VERSION NULL']::text END]]
    FROM pg_foreign_server WHERE (tableoid, oid) = (o.catalog, o.id)
  ) w(name, owner, acl, options, head, parts), LATERAL (
    SELECT string_agg(option, ', ' ORDER BY option COLLATE "C"), array_agg(ARRAY['part option ' || option_name,
      ARRAY['OPTIONS (ADD ' || option || ')', 'OPTIONS (SET ' || option || ')', format('OPTIONS (DROP %I)', option_name)]::text])
    FROM pg_options_to_table(w.options), format('%I %L', option_name, option_value) option) options(list, parts)

  UNION ALL
  SELECT typname, typowner, typacl, NULL, ARRAY[['value', concat_ws(' ', typinput, typoutput, typreceive, typsend, typmodin, typmodout,
    typanalyze, typsubscript, typlen, typbyval, typalign, typstorage, typcategory, typispreferred, typdelim, typdefault)]]
  FROM pg_type WHERE (tableoid, oid) = (o.catalog, o.id)

  UNION ALL
  SELECT NULL, NULL, NULL, NULL, NULL WHERE o.catalog = 1418 -- a user mapping, which holds a password
) x(name, owner, acl, definition, parts)
WHERE o.id = ANY ($1) AND coalesce(i.schema, '') !~ '^(pg_|information_schema$|waybill$)'
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype IN ('e', 'i') AND e.classid = o.catalog AND e.objid = o.id)
