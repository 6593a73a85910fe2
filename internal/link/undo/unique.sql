-- The unique and exclusion indexes of some tables. A part is a column, or an expression over bare column names.
SELECT json_build_object('table', i.indrelid::int8, 'name', c.relname, 'deferrable', NOT i.indimmediate, 'exclusion', i.indisexclusion,
  'nulls_equal', to_jsonb(i) -> 'indnullsnotdistinct', 'predicate', pg_get_expr(i.indpred, i.indrelid),
  'parts', (SELECT json_agg(json_build_object('column', a.attname, 'expression', pg_get_indexdef(i.indexrelid, k + 1, false),
      'equals', format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)) ORDER BY k)
    FROM generate_series(0, i.indnkeyatts - 1) k
    LEFT JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[k]
    JOIN pg_opclass oc ON oc.oid = i.indclass[k]
    JOIN pg_amop m ON m.amopfamily = oc.opcfamily AND m.amoplefttype = oc.opcintype AND m.amoprighttype = oc.opcintype AND m.amopstrategy = 3
    JOIN pg_operator o ON o.oid = m.amopopr))
FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
WHERE i.indrelid = ANY ($1) AND (i.indisunique OR i.indisexclusion) AND i.indisready
ORDER BY i.indisprimary DESC, c.relname
