-- The new send has one more argument, so it cannot replace the old one in place.
ALTER FUNCTION waybill.send RENAME TO earlier_send;

CREATE FUNCTION waybill.send(topic text, payload jsonb, deliver_at timestamptz DEFAULT clock_timestamp(),
  key text DEFAULT NULL, replace boolean DEFAULT false)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  t waybill.topic := waybill.usable_topic(topic, key);
  body text := payload::text;
  id bigint := waybill.next_message_id();
  sent timestamptz := clock_timestamp();
BEGIN
  IF body IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = 'the payload is NULL', HINT = 'Send ''null'' or ''{}'' for an empty message.';
  ELSIF octet_length(body) > t.max_payload THEN
    RAISE program_limit_exceeded USING
      MESSAGE = format('the payload is %s bytes, and the limit of topic %L is %s bytes', octet_length(body), topic, t.max_payload),
      HINT = 'Send a reference to the data, or raise the topic''s max_payload.';
  ELSIF deliver_at IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = 'deliver_at is NULL', HINT = 'Leave it out, or pass now(), to deliver at once.';
  ELSIF deliver_at NOT BETWEEN '0001-01-01 00:00+00' AND '9999-12-31 23:59+00' THEN
    RAISE datetime_field_overflow USING MESSAGE = format('deliver_at is %s, and must be in the years 1 to 9999', deliver_at);
  ELSIF replace IS NOT FALSE THEN
    IF replace IS NULL THEN
      RAISE null_value_not_allowed USING MESSAGE = 'replace is NULL', HINT = 'Pass true or false.';
    ELSIF key IS NULL THEN
      RAISE null_value_not_allowed USING MESSAGE = 'the key is NULL', HINT = 'Only messages with a key can be replaced.';
    END IF;
    -- With the message's own id, so that of two such calls at once exactly one message stands.
    INSERT INTO waybill.topic_cancel VALUES (t.number, key, id, sent);
  END IF;
  INSERT INTO waybill.outbox VALUES (id, pg_postmaster_start_time(), deliver_at, sent,
    4 * t.number + coalesce(pg_sequence_last_value(t.turn), 0), key, body);
  RETURN id;
END $$;

GRANT EXECUTE ON FUNCTION waybill.send TO PUBLIC;

-- A user's view, or a function with a standard SQL body, is bound to the old one. It goes on working.
DO $do$ BEGIN
  DROP FUNCTION waybill.earlier_send;
EXCEPTION WHEN dependent_objects_still_exist THEN
  CREATE OR REPLACE FUNCTION waybill.earlier_send(topic text, payload jsonb, deliver_at timestamptz DEFAULT clock_timestamp(),
    key text DEFAULT NULL) RETURNS bigint LANGUAGE sql AS 'SELECT waybill.send(topic, payload, deliver_at, key)';
END $do$;

CREATE OR REPLACE FUNCTION waybill.cancel(topic text, key text)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  t waybill.topic := waybill.usable_topic(topic, key);
BEGIN
  IF key IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = 'the key is NULL', HINT = 'Only messages that were sent with a key can be cancelled.';
  END IF;
  INSERT INTO waybill.topic_cancel VALUES (t.number, key, waybill.next_message_id(), clock_timestamp());
END $$;

-- Returns a topic that the session's role may use with this key. Its callers pin search_path.
CREATE OR REPLACE FUNCTION waybill.usable_topic(wanted text, key text) RETURNS waybill.topic LANGUAGE plpgsql AS $$
DECLARE
  t waybill.topic;
  caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
  sender regrole;
BEGIN
  SELECT * INTO t FROM waybill.topic WHERE name = wanted;
  IF t.standby_for IS NOT NULL THEN
    RAISE read_only_sql_transaction USING MESSAGE = format('this database has only a standby of topic %L', wanted),
      HINT = 'Connect to the side of the link that takes the writes.';
  ELSIF t.senders IS NULL THEN
    RAISE undefined_object USING MESSAGE = format('unknown topic %L', wanted),
      HINT = 'Add it to waybill.yaml, and run waybill topic setup.';
  ELSIF octet_length(key) > 1024 THEN
    RAISE program_limit_exceeded USING MESSAGE = format('the key is %s bytes, and the limit is 1024 bytes', octet_length(key));
  END IF;
  FOREACH sender IN ARRAY t.senders LOOP
    IF pg_has_role(caller, sender, 'USAGE') THEN
      RETURN t;
    END IF;
  END LOOP;
  RAISE insufficient_privilege USING MESSAGE = format('permission denied for topic %L to role %I', wanted, caller),
    HINT = 'Add the role to the topic''s senders in waybill.yaml, and run waybill topic setup.';
END $$;
