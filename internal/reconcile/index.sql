-- The indexes of the tables in $1, with what it takes to read each in its own order.
SELECT i.indrelid, c.relname, am.amname, i.indisvalid AND i.indisready,
  CASE WHEN i.indisvalid THEN false ELSE EXISTS (
    SELECT FROM pg_locks l JOIN pg_database d ON d.oid = l.database
    WHERE d.datname = current_database() AND l.relation = i.indrelid AND l.mode = 'ShareUpdateExclusiveLock') END,
  coalesce(pg_get_expr(i.indpred, i.indrelid), 'true'),
  CASE WHEN i.indexprs IS NULL THEN ARRAY(
    SELECT attname::text FROM pg_attribute WHERE attrelid = i.indrelid AND attnum = ANY (i.indkey) ORDER BY attnum) END,
  (SELECT json_agg(json_build_object(
      'value', '(' || pg_get_indexdef(i.indexrelid, k + 1, false) || ')'
        || CASE WHEN i.indcollation[k] <> 0 THEN ' COLLATE ' || i.indcollation[k]::regcollation ELSE '' END,
      'operator', (SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
                   FROM pg_opclass oc
                   JOIN pg_amop m ON m.amopfamily = oc.opcfamily AND m.amoplefttype = oc.opcintype AND m.amoprighttype = oc.opcintype
                   JOIN pg_operator o ON o.oid = m.amopopr
                   -- A B-tree's strategies 1 and 5 are < and >. A hash index has only 1, which is =.
                   WHERE oc.oid = i.indclass[k] AND m.amoppurpose = 's'
                     AND m.amopstrategy = CASE WHEN i.indoption[k] & 1 = 1 THEN 5 ELSE 1 END),
      'type', (SELECT opcintype::regtype FROM pg_opclass WHERE oid = i.indclass[k]),
      'nulls_first', i.indoption[k] & 2 = 2,
      'not_null', EXISTS (SELECT FROM pg_attribute WHERE attrelid = i.indrelid AND attnum = i.indkey[k] AND attnotnull)) ORDER BY k)
   FROM generate_series(0, i.indnkeyatts - 1) k)
FROM pg_index i
JOIN pg_class c ON c.oid = i.indexrelid AND c.relkind = 'i'
JOIN pg_am am ON am.oid = c.relam
WHERE i.indrelid = ANY ($1) AND i.indislive
ORDER BY i.indrelid, c.relname
