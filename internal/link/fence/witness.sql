-- The state of the triggers named $1; and if $2, the number of tables and the large objects' catalog.
SELECT
  (SELECT concat(count(*), ' ', sum(xmin::text::int8)) FROM pg_trigger WHERE tgname = $1) || ' ' ||
    (SELECT count(*) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE $2 AND c.relkind IN ('r', 'p') AND %s),
  (SELECT coalesce(count(*) || ' ' || sum(xmin::text::int8), '') FROM pg_largeobject_metadata WHERE $2)
