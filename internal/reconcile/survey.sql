-- What pg.Table leaves out: where the rows are, and about how many.
SELECT c.oid, c.relfilenode, size.pages,
  size.pages + coalesce(pg_relation_size(nullif(c.reltoastrelid, 0)), 0) / current_setting('block_size')::int8,
  CASE WHEN c.reltuples > 0 AND c.relpages > 0 THEN (c.reltuples / c.relpages * size.pages)::int8
       ELSE coalesce(nullif(pg_stat_get_live_tuples(c.oid), 0), size.pages * 50) END,
  ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
FROM unnest($1::oid[]) w(oid)
JOIN pg_class c ON c.oid = w.oid,
LATERAL (SELECT coalesce(pg_relation_size(c.oid), 0) / current_setting('block_size')::int8 OFFSET 0) size(pages)
