-- A digest of all that decides what the condition $2 means for each of the tables $1: the columns $3, the users'
-- functions, and enum labels. The catalog does not say what a function's body calls, so this goes by the words in it.
WITH RECURSIVE functions AS MATERIALIZED (
  SELECT oid, concat(proisstrict, proconfig) AS manner, regexp_split_to_array(lower(proname), '\W+') AS name FROM pg_proc WHERE oid >= 16384
), reached(oid, manner, body) AS (
  SELECT 0::oid, NULL::text COLLATE "C", $2::text COLLATE "C"
  UNION
  SELECT f.oid, f.manner COLLATE "C", (SELECT coalesce(pg_get_function_sqlbody(oid), prosrc) FROM pg_proc WHERE oid = f.oid)
  FROM reached r, LATERAL (
    SELECT regexp_split_to_array(' ' || lower(r.body COLLATE "default"), '\W+'), ARRAY(
      SELECT oprcode::oid FROM pg_operator WHERE oid >= 16384 AND strpos(r.body, CASE r.oid WHEN 0 THEN '.' ELSE '' END || oprname) > 0
      UNION ALL SELECT castfunc FROM pg_cast WHERE oid >= 16384 AND strpos(r.body, '::' || format_type(casttarget, NULL)) > 0)
    OFFSET 0 -- once for each body, and not for each function
  ) used(words, implied), functions f
  WHERE f.name <@ words OR f.oid = ANY (implied)
), versions(version) AS (
  SELECT concat(oid, manner, md5(body)) FROM reached
  UNION SELECT concat(e.oid, e.enumlabel) FROM pg_enum e JOIN reached r ON strpos(r.body, quote_literal(enumlabel)) > 0
)
SELECT rel, md5(concat(
  ARRAY(SELECT (attnum, atttypid, attcollation) FROM pg_attribute WHERE attrelid = rel AND attname = ANY ($3::name[]) ORDER BY attname),
  ARRAY(SELECT version FROM versions ORDER BY version COLLATE "C")))
FROM unnest($1::oid[]) rel
