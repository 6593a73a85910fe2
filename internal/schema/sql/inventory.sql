-- The OIDs to pass to each describe_*.sql file, in the order of the Go variable families.
WITH schemas AS (SELECT n.oid FROM pg_namespace n WHERE {{user_schemas}})
SELECT
  ARRAY(SELECT oid FROM pg_class WHERE relkind IN ('r', 'p', 'f', 'v', 'm', 'c', 'S') AND relnamespace IN (TABLE schemas)),
  ARRAY(SELECT oid FROM pg_type WHERE oid >= 16384 AND typtype IN ('e', 'd', 'r') AND typnamespace IN (TABLE schemas)),
  ARRAY(SELECT oid FROM pg_proc WHERE oid >= 16384 AND pronamespace IN (TABLE schemas)),
  ARRAY(TABLE schemas UNION ALL SELECT oid FROM pg_extension UNION ALL SELECT oid FROM pg_collation WHERE oid >= 16384),
  ARRAY(SELECT id FROM ({{others}}) other),
  ARRAY(SELECT oid FROM pg_event_trigger WHERE {{user_event_trigger}} UNION ALL SELECT oid FROM pg_default_acl),
  ARRAY(SELECT oid FROM pg_database WHERE datname = current_database())
