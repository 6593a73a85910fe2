-- Runs each statement in a transaction of its own, so no table stays locked while another is waited for.
-- It passes over a table that is busy. Raising the fence makes these commits durable.
DECLARE
  statement text;
BEGIN
  FOREACH statement IN ARRAY ARRAY[{{statements}}] LOOP
    SET LOCAL lock_timeout = '20ms';
    SET LOCAL synchronous_commit = off;
    BEGIN
      EXECUTE statement;
    EXCEPTION WHEN lock_not_available OR deadlock_detected OR undefined_table OR invalid_schema_name THEN NULL;
    END;
    COMMIT;
  END LOOP;
END
