-- A link's target has a standby of each of its source's topics: the same tables, with nobody sending or delivering.
ALTER TABLE waybill.topic
  ADD standby_for text,      -- the link's id; NULL on the side that writes
  ADD generation bigint NOT NULL DEFAULT 0, -- counts the topic's handovers
  ADD carried_senders text[], -- by name, since the roles may come later
  ADD carried_digest text NOT NULL DEFAULT ''; -- of the catalog as it was last copied

-- The source's sends and cancels that the standby's catalog may lack. Each commits with the rows of its transaction.
-- It has no key, so that a lane never waits for another writer. A takeover drops the repeats.
CREATE TABLE waybill.topic_inbox (
  topic text NOT NULL,       -- its id
  id bigint NOT NULL,
  sent timestamptz NOT NULL,
  key text,
  run timestamptz,           -- these three are NULL for a cancel
  due timestamptz,
  payload text) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
ALTER TABLE waybill.topic_inbox REPLICA IDENTITY FULL;
