-- The tables in $1, and their partitions, whose planning may call an ordinary role's function. That takes a constant
-- in the expression of an index, a partition key or a statistics object, or an SQL function, whose body the planner reads.
-- Equal expressions are planned alike, so one table stands for all that have them.
SELECT DISTINCT ON (tree) root, c.oid::regclass::text, c.relkind = 'p', c.relowner, c.oid, n.nspname, c.relname,
  NOT (has_schema_privilege(c.relowner, n.oid, 'USAGE') AND has_table_privilege(c.relowner, c.oid, 'SELECT'))
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_roles owner ON owner.oid = c.relowner AND NOT owner.rolsuper
JOIN LATERAL (
  SELECT oid FROM unnest(ARRAY[c.oid, CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid END]) oid WHERE oid = ANY ($1) LIMIT 1
) asked(root) ON true
JOIN (
  SELECT indrelid, concat(indexprs, indpred) FROM pg_index WHERE coalesce(indexprs, indpred) IS NOT NULL
  UNION ALL SELECT partrelid, partexprs::text FROM pg_partitioned_table WHERE partexprs IS NOT NULL
  UNION ALL SELECT stxrelid, stxexprs::text FROM pg_statistic_ext WHERE stxexprs IS NOT NULL
) expression(oid, tree) ON expression.oid = c.oid
WHERE EXISTS (
  SELECT FROM regexp_matches(tree, 'funcid (\d{5,})', 'g') found
  JOIN pg_proc p ON p.oid = found[1]::oid
  JOIN pg_roles author ON author.oid = p.proowner AND NOT author.rolsuper
  WHERE tree ~ '\{CONST|:(args|elements) <>' OR p.prolang = (SELECT oid FROM pg_language WHERE lanname = 'sql'))
