-- On the home: the other shards that have the topic, so that one which leaves the file is missed.
CREATE TABLE waybill.topic_shard (
  topic int REFERENCES waybill.topic_state ON DELETE CASCADE,
  shard int,
  name text NOT NULL,             -- in the file that last had it
  mark bigint NOT NULL DEFAULT 0, -- of its latest spare
  PRIMARY KEY (topic, shard)) WITH (fillfactor = 20);

-- Until a file names them, shards go by their numbers.
INSERT INTO waybill.topic_shard
SELECT topic, shard::int, shard
FROM waybill.topic_state, jsonb_object_keys(convert_from(positions, 'UTF8')::jsonb -> 'positions') shard
WHERE shard <> '0';

GRANT SELECT ON waybill.topic_shard TO pg_monitor;
