-- History lies in tables that expire whole. Each belongs to one lane, which so never waits for another.
CREATE TABLE waybill.history_part (
  name text PRIMARY KEY,
  link text NOT NULL,
  lane text NOT NULL,
  source text NOT NULL,           -- how its transactions' ids begin
  paged boolean NOT NULL,         -- it holds pages; any other holds rows that DDL destroyed
  latest boolean NOT NULL,        -- it has every transaction since it began
  closes_at timestamptz NOT NULL,
  keep interval NOT NULL,
  omissions text[] NOT NULL       -- what the link did not carry at the time, in words
);

-- The tables that a part mentions, as they were then. A dump renumbers tables
-- and columns. It translates rel and not born, so the numbers hold while those are equal.
CREATE TABLE waybill.history_shape (
  part text,
  id bigint,
  rel regclass,
  born oid,
  name text NOT NULL,
  root text NOT NULL,
  columns text[] NOT NULL,
  numbers smallint[] NOT NULL,
  key text[] NOT NULL,
  tree regclass,                  -- the top of its partition tree, which may outlive it
  labels jsonb,                   -- of the enums in its columns
  PRIMARY KEY (part, id)
);

-- Spans whose changes reached the target as a whole, or never.
CREATE TABLE waybill.history_gap (
  link text NOT NULL,
  source text NOT NULL,
  since timestamptz,
  until timestamptz NOT NULL,
  reason text NOT NULL,
  tables text[],
  file text,
  kept text,
  expires_at timestamptz NOT NULL,
  rel regclass                    -- a table that was converted
);

-- Default privileges would open a new part to roles that may not read the tables behind it.
CREATE FUNCTION waybill.history_seal(part text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE grantee text;
BEGIN
  FOR grantee IN SELECT DISTINCT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
    FROM pg_class c, aclexplode(c.relacl) a WHERE c.oid = format('waybill.%I', part)::regclass AND a.grantee <> c.relowner
  LOOP
    EXECUTE format('REVOKE ALL ON waybill.%I FROM %s', part, grantee);
  END LOOP;
END $$;

-- The members of pg_read_all_data can read any part, and so can the database's owner, for its backups.
-- Row security with no policy shuts them out of one that has rows which they might not see in their table.
CREATE FUNCTION waybill.history_protect(parts text[], shape bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE open regclass;
BEGIN
  FOR open IN SELECT DISTINCT p.oid FROM waybill.history_shape s
    JOIN pg_class p ON p.oid = to_regclass(format('waybill.%I', s.part)) AND NOT p.relrowsecurity
    JOIN pg_class c ON c.oid IN (s.rel::oid, pg_partition_root(s.rel)::oid)
    JOIN pg_database d ON d.datname = current_database()
    WHERE s.part = ANY (parts) AND (shape IS NULL OR s.id = shape) AND (c.relrowsecurity
      OR NOT has_table_privilege(d.datdba, c.oid, 'SELECT') OR NOT has_schema_privilege(d.datdba, c.relnamespace, 'USAGE'))
  LOOP
    EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', open);
  END LOOP;
END $$;

CREATE FUNCTION waybill.history_mention(part text, id bigint, quoted text, name text, root text, columns text[],
  numbers smallint[], key text[], labels jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO waybill.history_shape VALUES (part, id, to_regclass(quoted), to_regclass(quoted), name, root, columns, numbers, key,
    pg_partition_root(to_regclass(quoted)), labels)
  ON CONFLICT DO NOTHING;
  PERFORM waybill.history_protect(ARRAY[part], id);
END $$;

REVOKE ALL ON FUNCTION waybill.history_seal, waybill.history_protect, waybill.history_mention FROM PUBLIC;
SELECT waybill.history_seal(name) FROM unnest(ARRAY['history_part', 'history_shape', 'history_gap']) name;
