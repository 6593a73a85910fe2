-- The columns of the table $1, the files of its partitions, and its enums' labels. A partition keeps the
-- default that a column was added with, for its rows that lack the column, until it is rewritten.
WITH RECURSIVE tree(relid) AS (
  SELECT $1::oid UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = relid),
used(number, type) AS (
  SELECT attnum, atttypid FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
  UNION
  SELECT number, inner_type.oid FROM used JOIN pg_type t ON t.oid = type, LATERAL (
    SELECT t.typbasetype UNION ALL SELECT t.typelem
    UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
    UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) inner_type(oid))
SELECT
  (SELECT json_agg(json_build_object(
     'name', a.attname, 'number', a.attnum, 'type', format_type(a.atttypid, a.atttypmod),
     'default', pg_get_expr(d.adbin, d.adrelid), 'generated', a.attgenerated <> '', 'identity', a.attidentity <> '',
     'enums', (SELECT json_agg(type::regtype::text) FROM used WHERE number = a.attnum AND type IN (SELECT enumtypid FROM pg_enum)),
     'older', (SELECT array_to_string(leaf.attmissingval, '') FROM tree JOIN pg_attribute leaf ON leaf.attrelid = relid
               WHERE leaf.attname = a.attname AND leaf.atthasmissing ORDER BY relid LIMIT 1),
     'expression', CASE WHEN a.attgenerated <> '' AND NOT EXISTS (
         SELECT FROM pg_depend WHERE refclassid <> 'pg_class'::regclass AND (classid, objid, objsubid) IN (
           ('pg_attrdef'::regclass, d.oid, 0), ('pg_class'::regclass, a.attrelid, a.attnum)))
       THEN pg_get_expr(d.adbin, d.adrelid) END) ORDER BY a.attnum)
   FROM pg_attribute a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
   WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped),
  ARRAY(SELECT relfilenode::int8 FROM tree JOIN pg_class ON oid = relid WHERE relkind = 'r' ORDER BY 1),
  (SELECT json_object_agg(enumtypid::regtype::text, labels) FROM (
     SELECT enumtypid, json_agg(json_build_object('oid', oid::int8, 'name', enumlabel) ORDER BY enumsortorder) AS labels
     FROM pg_enum WHERE enumtypid IN (SELECT type FROM used) GROUP BY 1) enums)
