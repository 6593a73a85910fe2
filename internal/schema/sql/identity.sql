-- Continues a FROM clause that has pg_class c: what stands between that table and a publication of its updates.
CROSS JOIN LATERAL (
  SELECT c.relreplident <> 'f' AND NOT EXISTS (
    SELECT FROM pg_index i
    WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
      AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident ELSE false END
      -- Before 18 a generated column is never sent, so it identifies nothing.
      AND (current_setting('server_version_num')::int >= 180000 OR NOT EXISTS (
        SELECT FROM pg_attribute a
        WHERE a.attrelid = c.oid AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1]) AND a.attgenerated <> '')))
) lacks(identity)
CROSS JOIN LATERAL (
  -- A full identity takes in virtual columns, which cannot be published: every update would fail.
  SELECT (lacks.identity OR c.relreplident = 'f') AND EXISTS (
    SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attgenerated = 'v' AND NOT a.attisdropped)
) virtual(identity)
