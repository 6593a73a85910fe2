-- The foreign keys from or to some tables. Each end has its rows as a FROM item, and the tables that hold them.
WITH ends AS (
  SELECT k.oid AS id, side, c.oid::regclass::text AS name,
    CASE c.relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || c.oid::regclass AS rows,
    ARRAY(SELECT c.oid UNION SELECT relid::oid FROM pg_partition_tree(c.oid)) AS leaves,
    (SELECT json_agg(json_build_object('name', a.attname, 'base', format_type((
        WITH RECURSIVE under(type, base) AS (SELECT oid, typbasetype FROM pg_type WHERE oid = a.atttypid
          UNION ALL SELECT d.oid, d.typbasetype FROM under JOIN pg_type d ON d.oid = under.base)
        SELECT type FROM under WHERE base = 0), -1)) ORDER BY n)
      FROM unnest(numbers) WITH ORDINALITY u(number, n) JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = number) AS columns
  FROM pg_constraint k, LATERAL (VALUES ('child', k.conrelid, k.conkey), ('parent', k.confrelid, k.confkey)) e(side, rel, numbers)
  JOIN pg_class c ON c.oid = e.rel
  WHERE k.contype = 'f' AND k.conparentid = 0 AND coalesce((to_jsonb(k) ->> 'conenforced')::boolean, true)
    AND ARRAY[k.conrelid, k.confrelid] && ARRAY(SELECT id FROM unnest($1::oid[]) id UNION SELECT pg_partition_ancestors(id)::oid FROM unnest($1::oid[]) id))
SELECT jsonb_build_object('name', k.conname, 'temporal', coalesce((to_jsonb(k) ->> 'conperiod')::boolean, false),
  'equals', (SELECT json_agg(format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname) ORDER BY n)
    FROM unnest(k.conpfeqop) WITH ORDINALITY u(operator, n) JOIN pg_operator o ON o.oid = u.operator))
  || (SELECT jsonb_object_agg(side, jsonb_build_object('name', name, 'rows', rows, 'leaves', leaves::int8[], 'columns', columns))
    FROM ends WHERE id = k.oid)
FROM pg_constraint k WHERE k.oid IN (SELECT id FROM ends)
ORDER BY k.conname, k.oid
