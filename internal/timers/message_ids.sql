-- nextval would change what lastval() returns to the application that sends. setval does not, and needs a lock instead.

ALTER SEQUENCE waybill.message_number CACHE 1; -- waits for the transactions that have called nextval

-- Only a lock: no ordinary role can take it, and neither vacuum nor pg_dump conflicts with it.
CREATE VIEW waybill.message_number_lock AS SELECT;

DROP FUNCTION waybill.next_message_id;

-- Ids count up from a point that is chosen afresh for each start of a server, each promotion, and each database, be it
-- new, restored or cloned. No stored value could do that, since a copy has its original's. The ids have 53 bits, which
-- a JSON number keeps exactly.
CREATE FUNCTION waybill.next_message_id() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
  span CONSTANT bigint := 1::bigint << 52;
  start bigint := hashtextextended(
    pg_relation_filepath('waybill.message_number') || left(pg_walfile_name(pg_current_wal_insert_lsn()), 8),
    (date_part('epoch', pg_postmaster_start_time()) * 1e6)::bigint) & (span - 1);
  number bigint;
BEGIN
  BEGIN
    LOCK waybill.message_number_lock IN EXCLUSIVE MODE;
    number := setval('waybill.message_number', coalesce(pg_sequence_last_value('waybill.message_number'), 0) + 1);
    RAISE SQLSTATE 'WB000'; -- a rollback frees the lock at once, and takes no setval back
  EXCEPTION WHEN SQLSTATE 'WB000' THEN NULL;
  END;
  RETURN span + (start + number) % span;
END $$;

REVOKE ALL ON FUNCTION waybill.next_message_id FROM PUBLIC;
