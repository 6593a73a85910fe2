-- Where the functions that role $1 keeps in schemas $2 expect to find names: the search_path that is set for the role
-- or the database, their own schemas, PostgreSQL's default, and the extensions' schemas.
WITH setting AS (
  SELECT substr(entry, length('search_path=') + 1) AS list FROM pg_db_role_setting, unnest(setconfig) entry
  WHERE starts_with(entry, 'search_path=') AND setrole IN (0, $1::oid)
    AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
  ORDER BY setrole DESC, setdatabase DESC LIMIT 1
),
listed(oid, rank) AS (
  SELECT to_regnamespace(CASE name[1] WHEN '"$user"' THEN quote_ident(pg_get_userbyid($1)) ELSE name[1] END)::oid, rank
  FROM setting, regexp_matches(list, '"(?:[^"]|"")+"|\w+', 'g') WITH ORDINALITY m(name, rank)
  UNION ALL SELECT oid, 1000 + rank FROM unnest($2::oid[]) WITH ORDINALITY own(oid, rank)
  UNION ALL SELECT oid, 2000 FROM pg_namespace WHERE nspname = pg_get_userbyid($1)
  UNION ALL SELECT oid, 2001 FROM pg_namespace WHERE nspname = 'public'
  UNION ALL SELECT extnamespace, 2002 FROM pg_extension
),
-- The names that a superuser's session might look up: in statement $4, or in any if that is empty, and in superusers' functions.
called(name) AS (
  SELECT lower(found[1]) FROM (
    SELECT $4::text
    UNION ALL SELECT prosrc FROM pg_proc p JOIN pg_roles r ON r.oid = p.proowner WHERE p.oid >= 16384 AND r.rolsuper
  ) source(text), regexp_matches(text, '(?<![.\w"])"?(\w+)"?\s*\(', 'g') found
  UNION ALL SELECT proname::text FROM pg_proc WHERE oid < 16384 AND $4 = ''
)
-- If $3 asks for it, each schema comes with an ordinary role whose function or operator could answer to such a name.
SELECT n.nspname, CASE WHEN $3 AND current_setting('is_superuser')::boolean THEN (
  SELECT min(r.oid) FROM pg_roles r WHERE NOT r.rolsuper AND r.oid IN (
    SELECT proowner FROM pg_proc p JOIN pg_roles o ON o.oid = p.proowner AND NOT o.rolsuper
    WHERE p.oid >= 16384 AND pronamespace = n.oid AND (proname !~ '^\w+$' OR lower(proname) IN (TABLE called))
    UNION ALL SELECT oprowner FROM pg_operator WHERE oprnamespace = n.oid))::int8 END
FROM listed JOIN pg_namespace n USING (oid) WHERE {{user_schemas}}
GROUP BY n.oid, n.nspname ORDER BY min(rank), n.oid
