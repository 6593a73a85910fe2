-- The statements that give the new partition $3 of table $1 what PostgreSQL does not hand down: the storage options
-- of its neighbour $2, and the table's replica identity, or else the neighbour's unless $4.
-- Without one, updates of a published table fail.
SELECT coalesce(string_agg(format('ALTER TABLE %s %s', $3::regclass, change), ';'), '') FROM (
  SELECT format('SET (%s%I = %L)', prefix, option_name, option_value)
  FROM pg_class c LEFT JOIN pg_class toast ON toast.oid = c.reltoastrelid,
    LATERAL (VALUES ('', c.reloptions), ('toast.', toast.reloptions)) own(prefix, options), pg_options_to_table(options)
  WHERE c.oid = $2
  UNION ALL (
  SELECT 'REPLICA IDENTITY ' || CASE relreplident WHEN 'n' THEN 'NOTHING' ELSE coalesce((
    SELECT format('USING INDEX %I', i.relname) FROM pg_index model, pg_index mine JOIN pg_class i ON i.oid = mine.indexrelid
    WHERE model.indrelid = c.oid AND model.indisreplident AND mine.indrelid = $3::regclass
      AND pg_partition_root(mine.indexrelid) = pg_partition_root(model.indexrelid)), 'FULL') END
  FROM pg_class c WHERE (oid = $1 OR oid = $2 AND NOT $4) AND relreplident <> 'd' AND relkind <> 'f' ORDER BY oid = $1 DESC LIMIT 1)) changes(change)
