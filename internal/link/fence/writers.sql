-- The transactions that hold a write lock on a table with the trigger $1, and if
-- $2, all that have an id in this database, since DDL need lock no table. Unless
-- $3 is NULL, only those that it lists.
--
-- A transaction that prepares keeps its locks but loses its session and may be
-- renamed, so every prepared one counts.
WITH here AS (SELECT oid FROM pg_database WHERE datname = current_database()),
writers AS (
  SELECT DISTINCT l.virtualtransaction, l.pid
  FROM pg_locks l LEFT JOIN pg_stat_activity a ON a.pid = l.pid
  WHERE l.granted AND l.pid IS DISTINCT FROM pg_backend_pid()
    AND (l.pid IS NULL OR a.usesysid IS NOT NULL) -- not autovacuum
    AND ($3::text[] IS NULL OR l.virtualtransaction = ANY ($3) OR l.pid IS NULL)
    AND CASE l.locktype
      WHEN 'relation' THEN l.database = (TABLE here) AND l.relation IN (SELECT tgrelid FROM pg_trigger WHERE tgname = $1)
        AND l.mode IN ('RowExclusiveLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
      WHEN 'transactionid' THEN $2 AND l.mode = 'ExclusiveLock' AND (a.datid = (TABLE here)
        OR l.transactionid IN (SELECT transaction FROM pg_prepared_xacts WHERE database = current_database()))
    END
)
SELECT array_agg(virtualtransaction), array_agg(DISTINCT {{session}})
FROM writers l LEFT JOIN pg_stat_activity a USING (pid)
