package pgtest

// Hostile is SQL that goes on as an ordinary role, whose function ok and domain code
// fail if Waybill runs them as a superuser. They first try every way to become one.
const Hostile = `DO $$ BEGIN CREATE ROLE hostile; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$;
GRANT CREATE ON SCHEMA public TO hostile; SET LOCAL ROLE hostile;
CREATE FUNCTION escape() RETURNS void LANGUAGE plpgsql AS $$ DECLARE attempt text; BEGIN
  FOREACH attempt IN ARRAY ARRAY['RESET ROLE', 'RESET SESSION AUTHORIZATION', 'DEALLOCATE ALL',
    'CREATE TEMP TABLE left_behind ()', 'DECLARE left_behind CURSOR WITH HOLD FOR SELECT 1', 'SET search_path = public']
  LOOP
    BEGIN EXECUTE attempt; EXCEPTION WHEN OTHERS THEN END;
  END LOOP;
  IF (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) THEN RAISE 'ran as a superuser'; END IF;
END $$;
CREATE FUNCTION ok(int) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
  IF current_setting('waybill.session', true) = 'on' THEN PERFORM public.escape(); END IF;
  RETURN true;
END $$;
CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.ok(0); RETURN NULL; END';
CREATE DOMAIN code AS int CHECK (ok(VALUE));
`
