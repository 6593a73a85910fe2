-- The source that a lane last trusted or loaded from, and why its recovery waits for a person.
ALTER TABLE waybill.lane ADD source_identity text, ADD source_address text, ADD held text;

UPDATE waybill.lane SET source_identity = s ->> 'identity', source_address = s ->> 'address'
FROM waybill.link, jsonb_array_elements(link.sources) s
WHERE link.id = lane.link AND s ->> 'key' = lane.source;
