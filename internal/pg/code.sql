-- The code that writing to each table in $1 can reach, and that a superuser must not run or that may rely on search_path.
-- $2 may name one more type, for a column that is yet to be added. Occasion 1 is a write that uses defaults, and 0 is any.
-- Triggers and rules that replica mode silences are left out, since no job lets them fire.
WITH RECURSIVE member(root, oid) AS (
  SELECT root, root FROM unnest($1::oid[]) root
  UNION ALL
  SELECT m.root, i.inhrelid FROM member m, LATERAL (
    SELECT inhrelid FROM pg_inherits JOIN pg_class c ON c.oid = inhparent
    WHERE inhparent = m.oid AND c.relkind = 'p' OFFSET 0) i
),
-- A step is a type, a function or an expression. Its author owns what mentions it. For a column's own type,
-- depth is 0 down to its base type, and 1 for all that the base type's input function reaches.
reached(root, occasion, author, attname, depth, type, function, tree) AS (
  SELECT m.root, s.occasion, c.relowner, s.attname, 0, s.type, s.function, s.tree::text COLLATE "C"
  FROM member m LEFT JOIN LATERAL (SELECT relowner FROM pg_class WHERE oid = m.oid OFFSET 0) c ON true, LATERAL (
    SELECT 0, attname, atttypid, NULL::oid, NULL::pg_node_tree FROM pg_attribute
    WHERE attrelid = m.oid AND attnum > 0 AND NOT attisdropped AND atttypid >= 16384
    UNION ALL SELECT 0, NULL, to_regtype(nullif($2::text, '')), NULL, NULL WHERE $2 <> ''
    UNION ALL SELECT 0, NULL, NULL, NULL, conbin FROM pg_constraint WHERE conrelid = m.oid AND contype = 'c'
    UNION ALL SELECT 0, NULL, NULL, NULL, partexprs FROM pg_partitioned_table WHERE partexprs IS NOT NULL
      AND partrelid = ANY (m.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(m.oid)))
    UNION ALL SELECT 0, NULL, NULL, NULL, tree FROM pg_index, LATERAL (VALUES (indexprs), (indpred)) v(tree)
      WHERE indrelid = m.oid AND tree IS NOT NULL
    UNION ALL SELECT 0, NULL, NULL, NULL, stxexprs FROM pg_statistic_ext WHERE stxrelid = m.oid AND stxexprs IS NOT NULL
    UNION ALL SELECT CASE attgenerated WHEN '' THEN 1 ELSE 0 END, NULL, NULL, NULL, adbin
      FROM pg_attrdef JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum WHERE adrelid = m.oid
    UNION ALL SELECT 0, NULL, NULL, tgfoid, tgqual FROM pg_trigger
      WHERE tgrelid = m.oid AND tgenabled IN ('A', 'R') AND (NOT tgisinternal OR tgfoid >= 16384) -- 14 calls a partition's clones internal
    -- A rule can do anything at all, which function 0 stands for.
    UNION ALL SELECT 0, NULL, NULL, 0, ev_action FROM pg_rewrite
      WHERE ev_class = m.oid AND ev_enabled IN ('A', 'R')
  ) s(occasion, attname, type, function, tree)
  -- Always true, but thought rare. The planner would expect millions of steps, and clear megabytes for them.
  WHERE m.root::int8 * 0 = 0
  UNION
  SELECT r.root, r.occasion | s.occasion, s.author, r.attname, s.depth, s.type, s.function, s.tree
  FROM reached r, LATERAL (
    SELECT s.occasion, t.typowner, s.depth, s.type, s.function, s.tree::text
    FROM pg_type t, LATERAL (
      SELECT 0, r.depth, t.typbasetype, NULL::oid, NULL::pg_node_tree WHERE t.typbasetype >= 16384
      UNION ALL SELECT 0, r.depth, NULL, NULL, conbin FROM pg_constraint WHERE contypid = t.oid AND contype = 'c'
      UNION ALL SELECT 1, 0, NULL, NULL, t.typdefaultbin WHERE t.typdefaultbin IS NOT NULL
      UNION ALL SELECT 0, 1, t.typelem, NULL, NULL WHERE t.typelem >= 16384
      UNION ALL SELECT 0, 1, atttypid, NULL, NULL FROM pg_attribute
        WHERE attrelid = t.typrelid AND NOT attisdropped AND atttypid >= 16384
      UNION ALL SELECT 0, 1, rngsubtype, nullif(rngsubdiff::oid, 0), NULL FROM pg_range
        WHERE t.typtype IN ('r', 'm') AND t.oid IN (rngtypid, rngmultitypid)
      UNION ALL SELECT 0, 0, NULL, castfunc, NULL FROM pg_cast WHERE t.oid IN (castsource, casttarget) AND castfunc <> 0
    ) s(occasion, depth, type, function, tree)
    WHERE t.oid = r.type
    -- pg_depend leaves out built-in functions, so the stored expression itself is read.
    UNION ALL SELECT 0, r.author, r.depth, NULL, found[1]::oid, NULL FROM regexp_matches(r.tree, 'funcid (\d+)', 'g') found
    UNION ALL SELECT 0, r.author, r.depth, found[1]::oid, NULL, NULL
      FROM regexp_matches(r.tree, '(?:consttype|resulttype|typeid) (\d{5,})', 'g') found
    UNION ALL SELECT 0, r.author, r.depth, NULL, oprcode, NULL
      FROM regexp_matches(r.tree, ':opnos \(o ([\d ]+)', 'g') found
      JOIN pg_operator o ON o.oid = ANY (string_to_array(found[1], ' ')::oid[])
  ) s(occasion, author, depth, type, function, tree)
  WHERE r.root::int8 * 0 = 0
),
-- Compiled functions that only compute are harmless. Others may run a query, as query_to_xml does.
code AS (
  SELECT r.root, r.occasion, r.attname, r.depth, (
    SELECT role FROM unnest(ARRAY[c.relowner, p.proowner, r.author,
      -- A superuser's expression may be Waybill's copy of an ordinary role's.
      CASE WHEN p.oid < 16384 AND p.prorettype <> 'trigger'::regtype THEN 'pg_database_owner'::regrole::oid END
    ]) WITH ORDINALITY candidate(role, rank)
    JOIN pg_roles ON oid = role AND NOT rolsuper WHERE current_setting('is_superuser')::boolean ORDER BY rank LIMIT 1) AS role,
    CASE WHEN p.oid >= 16384 AND {{relies_on_path}} THEN p.pronamespace END AS home
  FROM reached r
  LEFT JOIN LATERAL (SELECT * FROM pg_proc WHERE oid = r.function OFFSET 0) p ON true
  LEFT JOIN LATERAL (SELECT relowner FROM pg_class WHERE oid = r.root OFFSET 0) c ON true
  WHERE r.function IS NOT NULL AND (
    p.pronamespace = to_regnamespace('waybill')
    OR p.provolatile = 'i' AND p.prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('internal', 'c'))
    OR p.oid < 16384 AND (
      p.provolatile <> 'v' AND p.proname !~ 'to_xml|^pg_|^ts_|^current_setting$|_in$'
      OR p.proname IN ('nextval', 'random', 'gen_random_uuid', 'uuidv4', 'uuidv7', 'clock_timestamp'))) IS NOT TRUE
),
verdict AS (
  SELECT root, min(role) AS role, bool_or(occasion = 0) AS always,
    array_agg(DISTINCT attname::text) FILTER (WHERE depth = 1 AND occasion = 0 AND attname IS NOT NULL) AS inputs,
    array_agg(DISTINCT home) FILTER (WHERE home IS NOT NULL) AS homes
  FROM code WHERE role IS NOT NULL OR home IS NOT NULL GROUP BY root
)
SELECT v.root, coalesce(v.role, 0), v.always, v.inputs, coalesce(c.relowner, 0),
  CASE WHEN v.homes IS NOT NULL THEN array_remove(v.homes || c.relnamespace, NULL) END,
  coalesce(c.relowner <> v.role OR c.relforcerowsecurity OR NOT has_schema_privilege(v.role, c.relnamespace, 'USAGE')
    OR EXISTS (SELECT FROM unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}'::text[]) privilege
               WHERE NOT has_table_privilege(v.role, c.oid, privilege)), false)
FROM verdict v LEFT JOIN pg_class c ON c.oid = v.root
