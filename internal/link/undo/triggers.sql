-- What could react to a write to some tables. The server's own triggers, which keep constraints, are left out.
SELECT json_build_object('table', rel::regclass, 'object', format('%s %I', kind, name), 'enabled', enabled, 'guard', guard)
FROM (
  SELECT t.tgrelid, 'TRIGGER', t.tgname, t.tgenabled, p.pronamespace = to_regnamespace('waybill')
  FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
  WHERE (NOT t.tgisinternal OR p.pronamespace <> 'pg_catalog'::regnamespace)
    AND NOT (p.pronamespace = to_regnamespace('waybill') AND starts_with(p.proname, 'fence_'))
  UNION ALL
  SELECT ev_class, 'RULE', rulename, ev_enabled, false FROM pg_rewrite
) reaction(rel, kind, name, enabled, guard)
WHERE rel = ANY ($1) AND enabled <> 'D'
