-- The key of the described object behind type t: an array stands for its element, and a row type for its relation.
(SELECT CASE e.typrelid WHEN 0 THEN '1247.' || e.oid ELSE '1259.' || e.typrelid END || '.0'
 FROM pg_type e WHERE e.oid = CASE WHEN t.typelem <> 0 AND t.typlen = -1 THEN t.typelem ELSE t.oid END)
