-- nextval would change what lastval() returns to the application that sends. setval does not, and needs a lock instead.

ALTER SEQUENCE waybill.message_number CACHE 1; -- waits for the transactions that have called nextval

-- Only a lock: no ordinary role can take it, and neither vacuum nor pg_dump conflicts with it.
CREATE VIEW waybill.message_number_lock AS SELECT;

CREATE OR REPLACE FUNCTION waybill.next_message_id(shard int) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE number bigint;
BEGIN
  BEGIN
    LOCK waybill.message_number_lock IN EXCLUSIVE MODE;
    number := setval('waybill.message_number', coalesce(pg_sequence_last_value('waybill.message_number'), 0) + 1);
    RAISE SQLSTATE 'WB000'; -- a rollback frees the lock at once, and takes no setval back
  EXCEPTION WHEN SQLSTATE 'WB000' THEN NULL;
  END;
  RETURN shard::bigint << 54
    | ((('x' || left(pg_walfile_name(pg_current_wal_insert_lsn()), 8))::bit(32)::bigint - 1 & 1023) << 44)
    | number;
END $$;

REVOKE ALL ON FUNCTION waybill.next_message_id FROM PUBLIC;
