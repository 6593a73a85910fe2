-- Stops DDL and large objects, as far as the role's rights allow.
DECLARE
  writers text;
BEGIN
  BEGIN
    {{define}}
    DROP EVENT TRIGGER IF EXISTS {{trigger}};
    CREATE EVENT TRIGGER {{trigger}} ON ddl_command_start EXECUTE FUNCTION {{on_ddl}};
  EXCEPTION WHEN insufficient_privilege THEN NULL;
  END;

  -- No trigger fires for a large object. The rights that are taken here are recorded as a function that gives them back.
  SELECT string_agg(oid::regprocedure::text, ', ') INTO writers FROM pg_proc
  WHERE proname IN {{functions}}
    AND pronamespace = 'pg_catalog'::regnamespace AND pg_has_role(proowner, 'USAGE')
    AND has_function_privilege('public', oid, 'EXECUTE');
  IF writers IS NOT NULL AND to_regprocedure({{regrant}}) IS NULL THEN
    EXECUTE format('CREATE FUNCTION %s RETURNS void LANGUAGE sql AS %L', {{regrant}},
      format('GRANT EXECUTE ON FUNCTION %s TO PUBLIC', writers));
    EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', writers);
  END IF;
END
