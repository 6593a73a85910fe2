-- On every shard: what waybill.send and waybill.cancel need.

CREATE TABLE waybill.topic (
  number int PRIMARY KEY,    -- in this database
  name text NOT NULL UNIQUE,
  id uuid NOT NULL,          -- the same on every shard
  shard int NOT NULL CHECK (shard BETWEEN 0 AND 511), -- 0 is the home
  turn regclass NOT NULL,    -- a sequence that names the leaf to write to; unlike a row, an old snapshot sees it move
  senders regrole[],         -- NULL until set-up is complete
  max_payload int NOT NULL DEFAULT 0);

-- Each topic has four leaves, which are filled in turn and then truncated.
CREATE TABLE waybill.outbox (
  id bigint NOT NULL,
  run timestamptz NOT NULL,  -- the server's start: a restored copy repeats ids, but not this
  due timestamptz NOT NULL,
  sent timestamptz NOT NULL,
  leaf int NOT NULL,         -- 4 * topic.number + turn
  key text,
  payload text NOT NULL) PARTITION BY LIST (leaf);

CREATE SEQUENCE waybill.message_number MAXVALUE 17592186044415;

-- Delivery consults this before each attempt, until the cancels are folded into the catalog.
CREATE TABLE waybill.topic_cancel (
  topic int NOT NULL,        -- a foreign key would have every caller lock one row
  key text COLLATE "C" NOT NULL,
  id bigint NOT NULL,
  sent timestamptz NOT NULL);
CREATE INDEX ON waybill.topic_cancel (topic, key);
ALTER TABLE waybill.topic_cancel REPLICA IDENTITY FULL; -- or a publication FOR ALL TABLES would forbid deletes

-- A row whose update, seen in the stream, shows that the stream has got that far.
CREATE TABLE waybill.topic_pulse (
  topic int PRIMARY KEY REFERENCES waybill.topic ON DELETE CASCADE,
  nonce bigint NOT NULL DEFAULT 0) WITH (fillfactor = 10);

-- The shard, the timeline and a number: ids rise, and a promoted standby repeats none.
CREATE FUNCTION waybill.next_message_id(shard int) RETURNS bigint LANGUAGE sql
RETURN shard::bigint << 54
  | ((('x' || left(pg_walfile_name(pg_current_wal_insert_lsn()), 8))::bit(32)::bigint - 1 & 1023) << 44)
  | nextval('waybill.message_number');

-- Returns a topic that the session's role may use with this key. Its callers pin search_path.
CREATE FUNCTION waybill.usable_topic(wanted text, key text) RETURNS waybill.topic LANGUAGE plpgsql AS $$
DECLARE
  t waybill.topic;
  caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
  sender regrole;
BEGIN
  SELECT * INTO t FROM waybill.topic WHERE name = wanted AND senders IS NOT NULL;
  IF NOT FOUND THEN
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

CREATE FUNCTION waybill.send(topic text, payload jsonb, deliver_at timestamptz DEFAULT NULL, key text DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  t waybill.topic := waybill.usable_topic(topic, key);
  body text := payload::text;
  id bigint := waybill.next_message_id(t.shard);
  sent timestamptz := clock_timestamp();
BEGIN
  IF body IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = 'the payload is NULL', HINT = 'Send ''null'' or ''{}'' for an empty message.';
  ELSIF octet_length(body) > t.max_payload THEN
    RAISE program_limit_exceeded USING
      MESSAGE = format('the payload is %s bytes, and the limit of topic %L is %s bytes', octet_length(body), topic, t.max_payload),
      HINT = 'Send a reference to the data, or raise the topic''s max_payload.';
  ELSIF deliver_at NOT BETWEEN '0001-01-01 00:00+00' AND '9999-12-31 23:59+00' THEN
    RAISE datetime_field_overflow USING MESSAGE = format('deliver_at is %s, and must be in the years 1 to 9999', deliver_at);
  END IF;
  INSERT INTO waybill.outbox VALUES (id, pg_postmaster_start_time(), coalesce(deliver_at, sent), sent,
    4 * t.number + coalesce(pg_sequence_last_value(t.turn), 0), key, body);
  RETURN id;
END $$;

CREATE FUNCTION waybill.cancel(topic text, key text)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  t waybill.topic := waybill.usable_topic(topic, key);
BEGIN
  IF key IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = 'the key is NULL', HINT = 'Only messages that were sent with a key can be cancelled.';
  END IF;
  INSERT INTO waybill.topic_cancel VALUES (t.number, key, waybill.next_message_id(t.shard), clock_timestamp());
END $$;

GRANT EXECUTE ON FUNCTION waybill.send, waybill.cancel TO PUBLIC;

-- On the home shard only: the catalog.

CREATE TABLE waybill.topic_state (
  topic int PRIMARY KEY REFERENCES waybill.topic ON DELETE CASCADE,
  epoch bigint NOT NULL DEFAULT 0,
  restored_epoch bigint NOT NULL DEFAULT 0, -- of the last owner that squared this with the store
  owner text NOT NULL DEFAULT '',
  last_shard int NOT NULL DEFAULT 0,
  next_ledger bigint NOT NULL DEFAULT 1,
  positions bytea,           -- how far each shard's outbox is in the ledgers
  problems text[] NOT NULL DEFAULT '{}') WITH (fillfactor = 20);

CREATE TABLE waybill.topic_ledger (
  topic int REFERENCES waybill.topic_state ON DELETE CASCADE,
  id bigint,
  epoch bigint NOT NULL,
  sealed timestamptz NOT NULL,
  messages int NOT NULL,
  bytes bigint NOT NULL,     -- in the store
  largest int NOT NULL,      -- message
  keyed boolean NOT NULL,
  dues bigint[] NOT NULL,    -- at even steps from the first message to the last, in microseconds since 1970
  cancelled bytea NOT NULL,  -- a set of its messages
  damage text NOT NULL,
  PRIMARY KEY (topic, id));

CREATE TABLE waybill.topic_subscription (
  topic int REFERENCES waybill.topic_state ON DELETE CASCADE,
  name text,
  totals jsonb NOT NULL DEFAULT '{}',
  PRIMARY KEY (topic, name)) WITH (fillfactor = 20);

-- What one subscription has yet to settle in one ledger.
CREATE TABLE waybill.topic_account (
  topic int REFERENCES waybill.topic_state ON DELETE CASCADE,
  subscription text,
  ledger bigint,
  pending int NOT NULL CHECK (pending >= 0),
  dead int NOT NULL CHECK (dead >= 0),
  messages bytea NOT NULL,   -- which they are
  failures bytea,            -- their attempts so far, which may be out of date
  PRIMARY KEY (topic, subscription, ledger)) WITH (fillfactor = 50);

-- A command waiting for the topic's owner. It lapses with the session that made it.
CREATE TABLE waybill.topic_request (
  topic int REFERENCES waybill.topic_state ON DELETE CASCADE,
  pid int DEFAULT pg_backend_pid(),
  asked timestamptz NOT NULL DEFAULT now(),
  action text NOT NULL,
  subscription text NOT NULL,
  messages bigint,           -- NULL until it is answered
  failure text,
  PRIMARY KEY (topic, pid));

-- The first statement of each of an owner's transactions.
CREATE FUNCTION waybill.hold_topic(number int, held bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM FROM waybill.topic_state WHERE topic = number AND epoch = held FOR SHARE;
  IF NOT FOUND THEN
    RAISE object_not_in_prerequisite_state USING MESSAGE = 'another node has taken the topic over';
  END IF;
END $$;

-- For programs that only need to know what a database holds. Rows stay in the
-- outbox for a moment after they are in a ledger, so the two counts can overlap.
CREATE VIEW waybill.topic_pending AS
SELECT t.name AS topic,
  (SELECT coalesce(max(n), 0) FROM (
     SELECT sum(pending + dead) n FROM waybill.topic_account a WHERE a.topic = t.number GROUP BY subscription) s)::bigint AS in_ledgers,
  (SELECT count(*) FROM waybill.outbox WHERE leaf BETWEEN 4 * t.number AND 4 * t.number + 3) AS in_outbox
FROM waybill.topic t;
