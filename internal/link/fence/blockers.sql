-- The transactions that block Waybill's sessions in the databases $1, and those in $2 that are still open.
-- pg_blocking_pids gives 0 for any prepared transaction.
WITH blocking AS (
  SELECT unnest(pg_blocking_pids(pid)) AS pid FROM pg_stat_activity
  WHERE datname = ANY ($1) AND wait_event_type = 'Lock' AND pid IN ({{own}}))
SELECT DISTINCT ON (l.virtualtransaction) l.virtualtransaction, {{session}}
FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
WHERE l.granted AND (l.virtualtransaction = ANY ($2) OR coalesce(l.pid, 0) IN (TABLE blocking))
  AND (l.pid IS NULL OR a.usesysid IS NOT NULL AND l.pid NOT IN ({{own}})) -- not autovacuum, which gives way
