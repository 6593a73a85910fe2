-- Which of the roles $1, collations $2, extensions $3 and schemas $4 a target lacks, or may not use, and whether it has any relation $5.
SELECT json_build_object(
  'roles', ARRAY(SELECT name FROM unnest($1::name[]) name WHERE NOT EXISTS (SELECT FROM pg_roles WHERE rolname = name)),
  'collations', ARRAY(SELECT name FROM unnest($2::name[]) name WHERE to_regcollation(format('pg_catalog.%I', name)) IS NULL),
  'extensions', ARRAY(SELECT name FROM unnest($3::name[]) name WHERE NOT EXISTS (SELECT FROM pg_extension WHERE extname = name)),
  'names_taken', EXISTS (SELECT FROM unnest($5::text[]) name CROSS JOIN parse_ident(name) part
    JOIN pg_namespace n ON nspname = part[1]::name JOIN pg_class ON relnamespace = n.oid AND relname = part[2]::name),
  'schemas', ARRAY(SELECT nspname FROM pg_namespace WHERE nspname = ANY ($4::name[])
    AND NOT (has_schema_privilege(oid, 'CREATE') AND has_schema_privilege(oid, 'USAGE'))))
