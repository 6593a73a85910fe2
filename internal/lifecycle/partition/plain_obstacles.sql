-- What keeps the table $1 from being partitioned by its column $2, each with its cure. $3 is the names that it will need.
WITH t AS (
  SELECT c.*, c.oid::regclass AS name, attnum AS time FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attname = $2
  WHERE c.oid = $1::regclass),
-- The names as regular expressions, with or without their quotes.
spelled AS (
  SELECT names[1] AS in_schema, names[2] AS the_table, names[3] AS the_column FROM (
    SELECT array_agg('"?' || regexp_replace(replace(word, '"', '""'), '([^[:alnum:]_])', '\\\1', 'g') || '"?' ORDER BY n) AS names
    FROM t JOIN pg_namespace s ON s.oid = relnamespace, unnest(ARRAY[nspname, relname, $2]) WITH ORDINALITY words(word, n)) escaped),
users AS (
  SELECT classid, objid FROM t JOIN pg_depend ON (refclassid, refobjid) = ('pg_class'::regclass, t.oid)),
code(object, text) AS (
  SELECT CASE rulename WHEN '_RETURN' THEN pg_describe_object('pg_class'::regclass, ev_class, 0) ELSE pg_describe_object(tableoid, oid, 0) END,
    pg_get_ruledef(oid) FROM pg_rewrite WHERE (tableoid, oid) IN (TABLE users)
  UNION ALL
  SELECT pg_describe_object(tableoid, oid, 0), concat(pg_get_expr(polqual, polrelid), ' ', pg_get_expr(polwithcheck, polrelid))
  FROM pg_policy WHERE (tableoid, oid) IN (TABLE users)
  UNION ALL
  SELECT pg_describe_object(tableoid, oid, 0), coalesce(pg_get_function_sqlbody(oid), prosrc)
  FROM pg_proc WHERE (tableoid, oid) IN (TABLE users) OR oid >= 16384 AND prosrc ~* 'only' AND pronamespace::regnamespace::text <> 'waybill')
SELECT format('%s names it with ONLY, and would find no rows in a partitioned table; remove that word', object) FROM code, spelled
WHERE text ~* format('(\m(from|join|update|into|using|table|truncate)|,)[\s(]*only[\s(]+(%s\.)?%s(?![\w$."])', in_schema, the_table)
UNION ALL -- No catalog says what a function assigns, so this goes by its text, and by the trigger's arguments.
SELECT format('the trigger %I sets the time column before an insert, when the row''s partition has been chosen; '
  'give the column a DEFAULT, and take the assignment out of the trigger', tgname)
FROM spelled, t JOIN pg_trigger ON tgrelid = t.oid JOIN pg_proc p ON p.oid = tgfoid
WHERE tgtype & 7 = 7 AND tgenabled IN ('O', 'A') AND (
  prosrc ~* format('\mnew\.%s\s*:=|(;|\*/|--[^\n]*\n|\m(begin|then|else|loop))\s*new\.%1$s\s*=|\minto\s+(strict\s+)?([\w."]+\s*,\s*)*new\.%1$s(?![\w$])', the_column)
  OR p.prolang = (SELECT oid FROM pg_language WHERE lanname = 'c') AND $2 = ANY (string_to_array(encode(tgargs, 'escape'), '\000')))
UNION ALL
SELECT format('the %s %I lacks the time column; replace it with one on (%s, %I), which CREATE UNIQUE INDEX CONCURRENTLY can prepare',
  CASE WHEN indisprimary THEN 'primary key' ELSE 'unique key' END, i.relname,
  (SELECT string_agg(pg_get_indexdef(indexrelid, n, true), ', ') FROM generate_series(1, indnkeyatts) n), $2::name)
FROM t JOIN pg_index ON indrelid = t.oid JOIN pg_class i ON i.oid = indexrelid
WHERE indisunique AND time <> ALL ((indkey::int2[])[0:indnkeyatts - 1])
UNION ALL
SELECT CASE
    WHEN confrelid = t.oid THEN format('the foreign key %I of %s refers to it, and would keep its rows from leaving; drop that key', conname, conrelid::regclass)
    WHEN contype = 'x' THEN format('the exclusion constraint %I cannot span partitions; drop it', conname)
    WHEN NOT convalidated THEN format('the constraint %I is not valid; run ALTER TABLE %s VALIDATE CONSTRAINT %1$I', conname, name)
    ELSE format('the constraint %I is NO INHERIT; make it again without that', conname) END
FROM t JOIN pg_constraint ON t.oid IN (conrelid, confrelid)
WHERE conname <> 'waybill_adoption' AND conparentid = 0
  AND (confrelid = t.oid OR contype = 'x' OR NOT convalidated OR contype = 'c' AND connoinherit)
UNION ALL
SELECT format('the row trigger %I has a transition table, which a partition''s cannot; make it a statement trigger', tgname)
FROM t JOIN pg_trigger ON tgrelid = t.oid WHERE tgtype & 1 = 1 AND (tgoldtable IS NOT NULL OR tgnewtable IS NOT NULL)
UNION ALL
SELECT format('%s inherits from %s; end that with ALTER TABLE', inhrelid::regclass, inhparent::regclass)
FROM t JOIN pg_inherits ON t.oid IN (inhrelid, inhparent)
UNION ALL
SELECT format('it is unlogged; run ALTER TABLE %s SET LOGGED', name) FROM t WHERE relpersistence = 'u'
UNION ALL
SELECT format('it belongs to role %s; connect as that role', relowner::regrole) FROM t WHERE NOT pg_has_role(relowner, 'USAGE')
UNION ALL
SELECT format('publication %I sends it, and its subscribers would get rows of tables that they lack; run ALTER PUBLICATION %1$I SET (publish_via_partition_root = true)', pubname)
FROM t JOIN pg_publication_tables ON (quote_ident(schemaname) || '.' || quote_ident(tablename))::regclass = t.oid JOIN pg_publication USING (pubname)
WHERE NOT pubviaroot AND pubname !~ '^waybill_[a-z0-9]{12}$'
UNION ALL
SELECT format('%s depends on it, and would go on reading only the old rows; drop that, and create it again afterwards',
  pg_describe_object('pg_class'::regclass, v.oid, 0))
FROM pg_class v WHERE relkind = 'm' AND v.oid IN (
  SELECT ev_class FROM t JOIN pg_depend ON (refclassid, refobjid, classid) = ('pg_class'::regclass, t.oid, 'pg_rewrite'::regclass)
  JOIN pg_rewrite r ON r.oid = objid)
UNION ALL
SELECT DISTINCT format('%s uses its row type; drop that, and create it again afterwards', pg_describe_object(classid, objid, objsubid))
FROM t JOIN pg_type row ON row.oid = reltype JOIN pg_depend ON refclassid = 'pg_type'::regclass AND refobjid IN (row.oid, typarray)
WHERE deptype = 'n' AND classid IN ('pg_proc'::regclass, 'pg_class'::regclass, 'pg_type'::regclass, 'pg_cast'::regclass)
UNION ALL
SELECT DISTINCT format('the view %s reads it, and belongs to role %s; connect as a member of that role too', v.oid::regclass, v.relowner::regrole)
FROM t JOIN pg_depend ON (refclassid, refobjid, classid) = ('pg_class'::regclass, t.oid, 'pg_rewrite'::regclass)
JOIN pg_rewrite r ON r.oid = objid JOIN pg_class v ON v.oid = ev_class AND v.relkind = 'v' WHERE NOT pg_has_role(v.relowner, 'USAGE')
UNION ALL
SELECT format('the name %s is taken; rename that table', taken) FROM unnest($3::text[]) taken WHERE to_regclass(taken) IS NOT NULL
