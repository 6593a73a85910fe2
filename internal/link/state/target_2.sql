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
