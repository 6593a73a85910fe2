-- Foreign keys, their cascades and a trigger, beside the tables of apply's zoo.
CREATE TABLE parent (id int PRIMARY KEY, boss int REFERENCES parent ON DELETE SET NULL ON UPDATE CASCADE, note text);
COMMENT ON COLUMN parent.id IS $$below(60)$$;
COMMENT ON COLUMN parent.boss IS $$(SELECT max(id) FROM parent WHERE id < below(60))$$;
COMMENT ON COLUMN parent.note IS $$awkward()$$;

CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES parent ON DELETE CASCADE ON UPDATE CASCADE) PARTITION BY RANGE (id);
CREATE TABLE child_low PARTITION OF child FOR VALUES FROM (0) TO (100);
CREATE TABLE child_high PARTITION OF child DEFAULT;
COMMENT ON COLUMN child.id IS $$below(200)$$;
COMMENT ON COLUMN child.parent IS $$(SELECT max(id) FROM parent WHERE id < below(60))$$;

CREATE TABLE audit (n bigserial PRIMARY KEY, what text);
CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO public.audit (what) VALUES (TG_OP); RETURN NULL; END $$;
CREATE TRIGGER log AFTER INSERT OR UPDATE OR DELETE ON parent FOR EACH ROW EXECUTE FUNCTION log();

-- shake runs random statements on random tables.
CREATE FUNCTION shake(statements int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE rel regclass; names text; expressions text; assignments text; dice int;
BEGIN
  FOR i IN 1..statements LOOP
    SELECT oid INTO rel FROM pg_class WHERE relkind IN ('r', 'p') AND oid IN (SELECT objoid FROM pg_description WHERE objsubid > 0)
      AND relnamespace = 'public'::regnamespace ORDER BY random() * CASE WHEN relname IN ('parent', 'child') THEN 0.2 ELSE 1 END LIMIT 1;
    SELECT string_agg(quote_ident(attname), ', '), string_agg(value, ', '),
      string_agg(format('%I = %s', attname, value), ', ') FILTER (WHERE random() < 0.4)
    INTO names, expressions, assignments
    FROM pg_attribute, format('(%s)::text::%s', col_description(rel, attnum), format_type(atttypid, atttypmod)) value
    WHERE attrelid = rel AND col_description(rel, attnum) IS NOT NULL AND attnum > 0;
    dice := below(100);
    IF dice < 40 THEN
      FOR j IN 0..below(12) LOOP
        PERFORM attempt(format('INSERT INTO %s (%s) VALUES (%s)', rel, names, expressions));
      END LOOP;
    ELSIF dice < 80 AND assignments IS NOT NULL THEN
      PERFORM attempt(format('UPDATE %s SET %s WHERE random() < 0.3', rel, assignments));
    ELSIF dice < 98 THEN
      PERFORM attempt(format('DELETE FROM %s WHERE random() < 0.3', rel));
    ELSE
      EXECUTE format('TRUNCATE %s CASCADE', rel);
    END IF;
  END LOOP;
END $$;
