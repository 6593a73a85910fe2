-- Makes new sessions read-only, if the role owns the database. The way back is recorded as a function.
DECLARE
  here oid := (SELECT oid FROM pg_database WHERE datname = current_database());
  earlier text := (SELECT split_part(entry, '=', 2) FROM pg_db_role_setting, unnest(setconfig) entry
    WHERE setdatabase = here AND setrole = 0 AND starts_with(entry, '{{setting}}='));
BEGIN
  IF to_regprocedure({{readmit}}) IS NULL THEN
    EXECUTE format('ALTER DATABASE %I SET {{setting}} = on', current_database());
    EXECUTE format('CREATE FUNCTION %s RETURNS void LANGUAGE plpgsql AS %L', {{readmit}},
      format('BEGIN EXECUTE format(%L, current_database()); END -- since %s',
        'ALTER DATABASE %I SET {{setting}} TO ' || coalesce(quote_literal(earlier), 'DEFAULT'), now()));
  END IF;
EXCEPTION WHEN insufficient_privilege THEN NULL;
END
