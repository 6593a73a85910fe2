-- The key, the partitions and the collations of the table $1. The key is NULL unless the
-- table is partitioned by the range of one column. Nothing here takes a lock.
SELECT
  (SELECT a.attname FROM pg_partitioned_table p
   JOIN pg_attribute a ON a.attrelid = p.partrelid AND a.attnum = p.partattrs[0]
   WHERE p.partrelid = $1 AND p.partstrat = 'r' AND p.partnatts = 1),
  (SELECT coalesce(json_agg(json_build_object(
      'OID', c.oid::int8, 'Name', format('%I.%I', n.nspname, c.relname), 'Clause', pg_get_expr(c.relpartbound, 0),
      'Unmovable', c.relkind = 'f' OR i.inhdetachpending) ORDER BY c.oid), '[]')
   FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhrelid JOIN pg_namespace n ON n.oid = c.relnamespace
   WHERE i.inhparent = $1 AND c.relispartition),
  (SELECT coalesce(json_object_agg(attname, json_build_object('Name', c.oid::regcollation::text, 'Loose', NOT collisdeterministic)), '{}')
   FROM pg_attribute JOIN pg_collation c ON c.oid = attcollation WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND collprovider <> 'd')
