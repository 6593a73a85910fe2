-- The map as Waybill and the route package read it, and the name of this shard.
CREATE TABLE waybill.shard_map (
  shard text NOT NULL,
  version int8 NOT NULL,
  document jsonb NOT NULL,
  only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row));

-- The same map, laid out for the functions below.
CREATE TABLE waybill.placements (name text PRIMARY KEY, hashed boolean NOT NULL, types text[] NOT NULL, descending boolean[] NOT NULL);
CREATE TABLE waybill.ranges (
  placement text,
  start bytea,
  shard text NOT NULL,
  epoch int8 NOT NULL,
  closed boolean NOT NULL,
  PRIMARY KEY (placement, start));

-- A row here opens or closes an epoch of this shard. Links read it in their streams.
CREATE TABLE waybill.barriers (
  id int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  barrier text NOT NULL,
  written_at pg_lsn NOT NULL DEFAULT pg_current_wal_insert_lsn());

-- One part of a range key, in hexadecimal. It mirrors package keyspace.
CREATE FUNCTION waybill.encode_part(type text, value text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE data bytea;
BEGIN
  IF value IS NULL THEN RETURN '02'; END IF;
  CASE type
    WHEN 'int8' THEN data := int8send(value::int8);
    WHEN 'bool' THEN data := int8send(value::bool::int);
    WHEN 'date' THEN data := int8send(('x' || encode(date_send(value::date), 'hex'))::bit(32)::int);
    WHEN 'timestamp' THEN data := timestamp_send(value::timestamp);
    WHEN 'timestamptz' THEN data := timestamptz_send(value::timestamptz);
    ELSE
      data := CASE type WHEN 'uuid' THEN uuid_send(value::uuid) WHEN 'bytea' THEN value::bytea
        ELSE convert_to(CASE type WHEN 'bpchar' THEN rtrim(value, ' ') ELSE value END, getdatabaseencoding()) END;
      RETURN '01' || replace(regexp_replace(encode(data, 'hex'), '..', E'\\& ', 'g'), '00 ', '00ff') || '0001';
  END CASE;
  RETURN '01' || encode(set_byte(data, 0, get_byte(data, 0) # 128), 'hex');
END $$;

-- One part's hash, as hash partitioning computes it.
CREATE FUNCTION waybill.hash_part(type text, value text) RETURNS int8
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE seed CONSTANT int8 := 8816678312871386365;
BEGIN
  CASE type
    WHEN 'int8' THEN RETURN hashint8extended(value::int8, seed);
    WHEN 'text' THEN RETURN hashtextextended(value COLLATE "C", seed);
    WHEN 'bpchar' THEN RETURN hashbpcharextended(value::bpchar COLLATE "C", seed);
    WHEN 'uuid' THEN RETURN uuid_hash_extended(value::uuid, seed);
    WHEN 'bool' THEN RETURN hash_record_extended(ROW(value::bool), seed);
    WHEN 'date' THEN RETURN hash_record_extended(ROW(value::date), seed);
    WHEN 'timestamp' THEN RETURN hash_record_extended(ROW(value::timestamp), seed);
    WHEN 'timestamptz' THEN RETURN hash_record_extended(ROW(value::timestamptz), seed);
    WHEN 'bytea' THEN RETURN hash_record_extended(ROW(value::bytea), seed);
  END CASE;
END $$;

CREATE FUNCTION waybill.range_for(name text, key jsonb) RETURNS waybill.ranges
LANGUAGE plpgsql STABLE AS $$
DECLARE
  p waybill.placements;
  part text;
  place bytea := '';
  hash int8 := 0;
  holder waybill.ranges;
BEGIN
  SELECT * INTO p FROM waybill.placements t WHERE t.name = range_for.name;
  IF NOT FOUND THEN
    RAISE undefined_object USING MESSAGE = format('this site has no placement %L', name), HINT = 'waybill range list shows the placements.';
  END IF;
  IF (CASE jsonb_typeof(key) WHEN 'array' THEN jsonb_array_length(key) END) IS DISTINCT FROM cardinality(p.types) THEN
    RAISE invalid_parameter_value USING MESSAGE = format('a key of placement %s is a JSON array of %s values', name, cardinality(p.types));
  END IF;
  FOR i IN 1 .. cardinality(p.types) LOOP
    IF p.hashed THEN
      hash := hash # coalesce(((waybill.hash_part(p.types[i], key ->> (i - 1))::numeric + 5305509591434766563
        + (hash << 54) + ((hash >> 7) & 144115188075855871) + 46116860184273879040)
        % 18446744073709551616 - 9223372036854775808)::int8, 0);
      place := int8send(hash);
    ELSE
      part := waybill.encode_part(p.types[i], key ->> (i - 1));
      place := place || decode(CASE WHEN p.descending[i] THEN translate(part, '0123456789abcdef', 'fedcba9876543210') ELSE part END, 'hex');
    END IF;
  END LOOP;
  SELECT * INTO STRICT holder FROM waybill.ranges r WHERE r.placement = p.name AND r.start <= place ORDER BY r.start DESC LIMIT 1;
  RETURN holder;
END $$;

CREATE FUNCTION waybill.shard_for(placement text, key jsonb) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY' AS $$
BEGIN
  RETURN (waybill.range_for(placement, key)).shard;
END $$;

-- A move deletes its leftovers only after it has held this lock exclusively. So
-- until the caller's transaction ends, its writes still meet rows, and with them the fence.
CREATE FUNCTION waybill.assert_owner(placement text, key jsonb) RETURNS void
LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY' AS $$
DECLARE holder waybill.ranges;
BEGIN
  PERFORM pg_advisory_xact_lock_shared(1463900580, 1);
  holder := waybill.range_for(placement, key);
  IF holder.closed OR holder.shard IS DISTINCT FROM (SELECT shard FROM waybill.shard_map) THEN
    RAISE SQLSTATE 'WB001' USING MESSAGE = format('this shard does not own key %s of placement %s', key, placement),
      DETAIL = CASE WHEN holder.closed THEN 'Its range is changing owner.' ELSE format('Shard %s owns it.', holder.shard) END,
      HINT = 'Load the shard map again, and retry on the owner.';
  END IF;
END $$;

-- Whether a map that is newer than the given version makes this shard the key's owner.
CREATE FUNCTION waybill.gained_since(version int8, placement text, key jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY' AS $$
BEGIN
  RETURN EXISTS (SELECT FROM waybill.shard_map m, waybill.range_for(placement, key) r
    WHERE m.version > gained_since.version AND r.shard = m.shard AND NOT r.closed);
END $$;

-- The fence. Its WHEN clause holds the bounds as literals, which bind even an old snapshot, so this
-- runs only for rows that the shard did not own at that version of the map. It lets through
-- what the shard has gained since: taking a range over then needs no lock on a table.
-- Arguments: the version, the placement, a digest of the bounds, and the key's columns.
CREATE FUNCTION waybill.reject_unowned() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE image jsonb; key jsonb;
BEGIN
  FOREACH image IN ARRAY ARRAY[to_jsonb(OLD), to_jsonb(NEW)] LOOP
    CONTINUE WHEN image IS NULL;
    key := (SELECT jsonb_agg(image -> name ORDER BY n) FROM unnest(TG_ARGV[3:]) WITH ORDINALITY AS c(name, n));
    IF NOT image ?& TG_ARGV[3:] OR NOT waybill.gained_since(TG_ARGV[0]::int8, TG_ARGV[1], key) THEN
      RAISE SQLSTATE 'WB001' USING SCHEMA = TG_TABLE_SCHEMA, TABLE = TG_TABLE_NAME,
        MESSAGE = format('this shard does not own that row of %I.%I', TG_TABLE_SCHEMA, TG_TABLE_NAME),
        HINT = 'Load the shard map again, and retry on the shard that waybill.shard_for() names.';
    END IF;
  END LOOP;
  RETURN NULL;
END $$;

GRANT USAGE ON SCHEMA waybill TO PUBLIC;
GRANT SELECT ON waybill.shard_map TO PUBLIC;
REVOKE ALL ON FUNCTION waybill.encode_part, waybill.hash_part, waybill.range_for FROM PUBLIC;
GRANT EXECUTE ON FUNCTION waybill.shard_for, waybill.assert_owner, waybill.gained_since TO PUBLIC;
