-- Where a lane last found its source, and why its recovery waits for a person.
ALTER TABLE waybill.lane ADD seat jsonb, ADD held text;

UPDATE waybill.lane SET seat = jsonb_build_object('identity', s -> 'identity', 'addresses', jsonb_build_array(s -> 'address'))
FROM waybill.link, jsonb_array_elements(link.sources) s
WHERE link.id = lane.link AND s ->> 'key' = lane.source;

-- Patterns for the tables that were renamed out of the link's own, and the ignore list.
ALTER TABLE waybill.link ADD followed text[], ADD ignored text[];

-- Whether the link keeps the target's roles in step, and which it has kept.
ALTER TABLE waybill.link ADD creates boolean, ADD roles text[];

-- Whether a new lane may find rows on the target, and whether a handover made the link.
ALTER TABLE waybill.link ADD adopts boolean, ADD reverses boolean;

-- The tables of which the link carries only a part.
ALTER TABLE waybill.link ADD rules jsonb;

-- How long the target keeps old rows. It is negative once history has been turned off.
ALTER TABLE waybill.link ADD history_ms bigint;

-- What a verification named that is no difference.
ALTER TABLE waybill.verdict ADD remarks jsonb;

-- These held nothing lasting. Every job now has the same ones.
DROP TABLE waybill.lane_status, waybill.request;
DROP FUNCTION waybill.guard;

-- Whether some range has changes that its last owner's lane has given up, and that no other lane has taken on yet.
ALTER TABLE waybill.reached ADD abandoned boolean NOT NULL DEFAULT false;

-- While that is so, no ship time moves forward.
CREATE OR REPLACE FUNCTION waybill.advance(
  link text, source text, epoch bigint, lsn pg_lsn, xid bigint, commit_time text, ship_time text,
  rows_applied bigint, decision text
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  shipped timestamptz := nullif(advance.ship_time, '')::timestamptz;
BEGIN
  UPDATE waybill.cursor c
  SET lsn = advance.lsn, xid = advance.xid, commit_time = nullif(advance.commit_time, '')::timestamptz,
    ship_time = CASE WHEN shipped IS NULL OR shipped < c.ship_time THEN shipped
      WHEN EXISTS (SELECT FROM waybill.reached r WHERE r.link = advance.link AND r.abandoned) THEN c.ship_time ELSE shipped END,
    rows_applied = advance.rows_applied, decision = advance.decision
  WHERE c.link = advance.link AND c.source = advance.source AND c.epoch = advance.epoch;
  IF NOT FOUND THEN
    RAISE 'this process no longer owns the lane' USING ERRCODE = 'WB002';
  END IF;
END $$;
