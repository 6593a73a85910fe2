-- Puts saved rows back, all or none. Delete the lines of those that you do not want.
-- Run it on the database that takes the writes, so that a link carries the rows to the other.
BEGIN;
SET LOCAL client_encoding = 'UTF8';
SET LOCAL standard_conforming_strings = on;
SET LOCAL lc_monetary = 'C';
CREATE TEMPORARY TABLE saved_row (action text, tbl regclass, saved jsonb, old_key jsonb, line serial PRIMARY KEY) ON COMMIT DROP;

-- rows

DO $$
DECLARE
  r saved_row;
  columns text; literals text; assignments text; same_key text; same_row text; one_row text;
  changed int8;
  progress boolean := true;
  last_try boolean;
BEGIN
  -- A large object comes in pieces.
  FOR r IN DELETE FROM saved_row WHERE tbl = 'pg_largeobject'::regclass RETURNING * LOOP
    IF r.saved ->> 'offset' = '0' THEN
      PERFORM lo_unlink(oid) FROM pg_largeobject_metadata WHERE oid = (r.saved ->> 'loid')::oid;
      EXECUTE format('ALTER LARGE OBJECT %s OWNER TO %I', lo_create((r.saved ->> 'loid')::oid), r.saved ->> 'owner');
    END IF;
    PERFORM lo_put((r.saved ->> 'loid')::oid, (r.saved ->> 'offset')::int8, (r.saved ->> 'data')::bytea);
  END LOOP;

  -- A row may have to wait for its parent, or for another to give up a unique value.
  WHILE EXISTS (SELECT FROM saved_row) LOOP
    last_try := NOT progress;
    progress := false;
    -- If a row was saved twice, its first state stays.
    FOR r IN SELECT * FROM saved_row ORDER BY CASE action WHEN 'put back' THEN -line ELSE line END LOOP
      SELECT string_agg(quote_ident(key), ', '), string_agg(quote_nullable(value), ', '),
        string_agg(format('%I = %L', key, value), ', ') FILTER (WHERE attidentity IS DISTINCT FROM 'a')
      INTO columns, literals, assignments
      FROM jsonb_each_text(r.saved) LEFT JOIN pg_attribute ON (attrelid, attname) = (r.tbl, key::name)
      WHERE coalesce(attgenerated, '') = '';

      SELECT string_agg(format('%I = %L', attname, value), ' AND ') FILTER (WHERE attnum = ANY (identity.columns)),
        string_agg(format('%I::text IS NOT DISTINCT FROM %L::%s::text', attname, value, format_type(atttypid, atttypmod)), ' AND ')
      INTO same_key, same_row
      FROM jsonb_each_text(coalesce(r.old_key, r.saved)) JOIN pg_attribute ON (attrelid, attname) = (r.tbl, key::name)
      LEFT JOIN (
        SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index WHERE indrelid = r.tbl AND (indisprimary OR indisreplident)
        ORDER BY indisreplident DESC LIMIT 1) identity(columns) ON true;
      one_row := format('ctid = (SELECT ctid FROM ONLY %s WHERE %s LIMIT 1)', r.tbl, coalesce(same_key, same_row));

      BEGIN
        changed := 0;
        IF r.action = 'truncate' THEN
          EXECUTE format('DELETE FROM ONLY %s', r.tbl);
        ELSIF r.action = 'delete' THEN
          EXECUTE format('DELETE FROM ONLY %s WHERE %s', r.tbl, one_row);
        ELSE
          IF r.action = 'update' OR same_key IS NOT NULL THEN
            EXECUTE CASE WHEN assignments IS NULL THEN format('SELECT FROM ONLY %s WHERE %s', r.tbl, one_row)
              ELSE format('UPDATE ONLY %s SET %s WHERE %s', r.tbl, assignments, one_row) END;
            GET DIAGNOSTICS changed = ROW_COUNT;
          END IF;
          IF changed = 0 THEN
            EXECUTE format('INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE VALUES (%s)', r.tbl, columns, literals);
          END IF;
        END IF;
        DELETE FROM saved_row WHERE line = r.line;
        progress := true;
      EXCEPTION WHEN foreign_key_violation OR unique_violation THEN
        IF last_try OR r.action <> 'put back' THEN RAISE; END IF;
      END;
    END LOOP;
  END LOOP;
END $$;
COMMIT;
