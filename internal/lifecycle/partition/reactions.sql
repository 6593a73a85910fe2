-- The triggers and rules that the events $3 set off in a parent $1 and in partitions $2.
-- Row triggers fire in leaves; statement triggers and rules only in the table that a statement names.
WITH named AS (SELECT $1::oid AS relid UNION SELECT unnest($2::oid[]) WHERE $1::oid = 0),
leaves AS (
  SELECT c.oid AS relid FROM pg_class c WHERE c.relkind = 'r'
  AND c.oid IN (SELECT unnest($2::oid[]) UNION SELECT (pg_partition_tree(top)).relid FROM unnest($2::oid[]) top))
SELECT tgrelid::regclass::text, format('TRIGGER %I', tgname), tgenabled::text,
  p.pronamespace = 'waybill'::regnamespace OR coalesce(c.contype <> 't', false)
FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid LEFT JOIN pg_constraint c ON c.oid = tgconstraint
WHERE tgenabled <> 'D' AND tgtype & $3::int <> 0
  AND (tgtype & 1 = 1 AND tgrelid IN (TABLE leaves) OR tgtype & 1 = 0 AND tgrelid IN (TABLE named))
UNION ALL
SELECT ev_class::regclass::text, format('RULE %I', rulename), ev_enabled::text, false
FROM pg_rewrite -- COPY, which makes the plain inserts, ignores rules
WHERE ev_enabled <> 'D' AND ev_class IN (TABLE named) AND $3::int & 8 <> 0 AND (ev_type = '4' OR ev_type = '3' AND $3::int & 4 <> 0)
