-- PostgreSQL's deparsing functions print the present names, whatever the snapshot. This finds out whether
-- any name in the snapshot is no longer the present one. Only a row with an xmax can have been replaced.
SELECT EXISTS (
  SELECT FROM (
    SELECT tableoid, oid, 0, oid, ARRAY[nspname::text] FROM pg_namespace WHERE xmax <> '0'
    UNION ALL
    SELECT tableoid, oid, 0, relnamespace, ARRAY[relname::text] FROM pg_class WHERE xmax <> '0'
    UNION ALL
    SELECT tableoid, oid, 0, typnamespace, NULL FROM pg_type WHERE xmax <> '0' AND oid >= 16384 AND typtype IN ('e', 'd', 'r')
    UNION ALL
    SELECT c.tableoid, c.oid, a.attnum, c.relnamespace, ARRAY[c.relname::text, a.attname::text]
    FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
    WHERE a.xmax <> '0' AND a.attrelid >= 16384 AND a.attnum > 0 AND NOT a.attisdropped AND c.relkind NOT IN ('i', 'I')
  ) o(catalog, id, sub, schema, names) JOIN pg_namespace n ON n.oid = o.schema
  WHERE {{user_schemas}} AND CASE o.catalog
    WHEN 2615 THEN (pg_identify_object_as_address(o.catalog, o.id, 0)).object_names <> o.names
    WHEN 1247 THEN format_type(o.id, NULL) <> (SELECT format('%I.%I', n.nspname, typname) FROM pg_type WHERE oid = o.id)
    ELSE (pg_identify_object_as_address(o.catalog, o.id, o.sub)).object_names <> n.nspname::text || o.names END)
