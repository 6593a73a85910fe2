-- The functions, procedures and aggregates whose OIDs are in $1.
SELECT 1255::oid, p.oid, 0, '2615.' || n.oid || '.0', 'function', p.proname::text, p.proowner, p.proacl, 'f'::"char",
  p.xmin, NULL::xid, NULL::xid, ARRAY[
  'shape', concat_ws('/', p.prokind, p.proargtypes, p.prorettype, p.proretset, p.proallargtypes),
  'arguments', ARRAY(
    SELECT {{type_key}} || ' ' || format_type(t.oid, NULL)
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
WHERE p.oid = ANY ($1) AND {{user_schemas}}
  AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.deptype IN ('e', 'i') AND e.classid = 1255 AND e.objid = p.oid)
