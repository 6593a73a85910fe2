-- The columns of the table $1, and the files of its partitions. A partition keeps the
-- default that a column was added with, for its rows that lack the column, until it is rewritten.
WITH RECURSIVE tree(relid) AS (
  SELECT $1::oid UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = relid)
SELECT
  (SELECT json_agg(json_build_object(
     'name', a.attname, 'number', a.attnum, 'type', format_type(a.atttypid, a.atttypmod),
     'default', pg_get_expr(d.adbin, d.adrelid), 'generated', a.attgenerated <> '', 'identity', a.attidentity <> '',
     'older', (SELECT array_to_string(leaf.attmissingval, '') FROM tree JOIN pg_attribute leaf ON leaf.attrelid = relid
               WHERE leaf.attname = a.attname AND leaf.atthasmissing ORDER BY relid LIMIT 1),
     'expression', CASE WHEN a.attgenerated <> '' AND NOT EXISTS (
         SELECT FROM pg_depend WHERE refclassid <> 'pg_class'::regclass AND (classid, objid, objsubid) IN (
           ('pg_attrdef'::regclass, d.oid, 0), ('pg_class'::regclass, a.attrelid, a.attnum)))
       THEN pg_get_expr(d.adbin, d.adrelid) END) ORDER BY a.attnum)
   FROM pg_attribute a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
   WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped),
  ARRAY(SELECT relfilenode::int8 FROM tree JOIN pg_class ON oid = relid WHERE relkind = 'r' ORDER BY 1)
