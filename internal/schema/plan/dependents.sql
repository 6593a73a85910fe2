-- Statements that drop what depends on a column, in a table and those below it.
-- The blanks are a condition on the dependents, a query for the table's OID, and the column's name.
WITH RECURSIVE tree(id) AS ((%[2]s) UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = id)
SELECT string_agg(DISTINCT CASE
    WHEN k.oid IS NOT NULL THEN format('ALTER TABLE %%s DROP CONSTRAINT IF EXISTS %%I CASCADE', k.conrelid::regclass, k.conname)
    ELSE format('DROP %%s IF EXISTS %%s CASCADE', o.type, o.identity) END, '; ')
FROM tree JOIN pg_attribute a ON a.attrelid = tree.id AND a.attname = %[3]s
JOIN pg_depend d ON d.refclassid = 1259 AND d.refobjid = a.attrelid AND d.refobjsubid = a.attnum
LEFT JOIN pg_constraint k ON d.classid = 2606 AND k.oid = d.objid
LEFT JOIN pg_class x ON d.classid = 1259 AND x.oid = d.objid
LEFT JOIN pg_trigger g ON d.classid = 2620 AND g.oid = d.objid
LEFT JOIN pg_rewrite view ON d.classid = 2618 AND view.oid = d.objid AND view.rulename = '_RETURN'
CROSS JOIN pg_identify_object(CASE WHEN view.oid IS NULL THEN d.classid ELSE 1259 END, coalesce(view.ev_class, d.objid), 0) o
WHERE (%[1]s) AND coalesce(k.coninhcount = 0, NOT x.relispartition, g.tgparentid = 0, true)
