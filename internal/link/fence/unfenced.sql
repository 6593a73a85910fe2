-- Each table that applications write to, and its partition root, beside each table through which it can
-- be written (itself and its ancestors) that lacks an enabled trigger named $1.
WITH RECURSIVE entrances(tab, entrance) AS (
  SELECT c.oid, c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.relkind IN ('r', 'p') AND (%s OR n.nspname = 'waybill' AND c.relname IN ('outbox', 'topic_cancel'))
  UNION
  SELECT e.tab, i.inhparent FROM entrances e JOIN pg_inherits i ON i.inhrelid = e.entrance
)
SELECT cn.nspname, c.relname, rn.nspname, r.relname, en.nspname, e.relname
FROM entrances
JOIN pg_class c ON c.oid = tab JOIN pg_namespace cn ON cn.oid = c.relnamespace
JOIN pg_class r ON r.oid = coalesce(pg_partition_root(tab), tab) JOIN pg_namespace rn ON rn.oid = r.relnamespace
JOIN pg_class e ON e.oid = entrance JOIN pg_namespace en ON en.oid = e.relnamespace
WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = entrance AND tgname = $1 AND tgenabled IN ('O', 'A'))
ORDER BY entrance
