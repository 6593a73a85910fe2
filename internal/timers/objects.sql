ALTER TABLE waybill.topic ADD store jsonb; -- a place; NULL until a node has run a topic from before this column

ALTER TABLE waybill.topic_account ADD causes bytea; -- the errors that go with its failures

-- The ledgers and snapshots of the topics that keep them in the database.
CREATE TABLE waybill.topic_object (
  topic int REFERENCES waybill.topic ON DELETE CASCADE,
  key text COLLATE "C",
  part int,
  data bytea NOT NULL,
  PRIMARY KEY (topic, key, part))
-- Objects come and go at a rate that has nothing to do with the backlog, so vacuum must not wait for a share of that.
WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000,
  toast.autovacuum_vacuum_scale_factor = 0, toast.autovacuum_vacuum_threshold = 5000);

-- They are compressed already, and the server can read a slice only of a value that it has not compressed.
ALTER TABLE waybill.topic_object ALTER data SET STORAGE EXTERNAL;
