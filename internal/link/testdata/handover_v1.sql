-- Version 1 of the handover table, on the new leader after a failover. Never edit it.
INSERT INTO waybill.format VALUES ('handover', 1);
CREATE TABLE waybill.handover (
  family text PRIMARY KEY, generation bigint NOT NULL, leads boolean NOT NULL, peers jsonb NOT NULL, retired jsonb NOT NULL,
  planned boolean NOT NULL, safe_time timestamptz, covered boolean NOT NULL, finished boolean NOT NULL, joined boolean NOT NULL
);
INSERT INTO waybill.handover VALUES ('abcdefghijkl', 1, true,
  '[{"key": "7d0c3c1e-5b0a-4f0e-9d53-2f6a1c9e8b41", "identity": "7d0c3c1e-5b0a-4f0e-9d53-2f6a1c9e8b41", "name": "east", "address": "east.example:5432/shop"}]',
  '{"id": "abcdefghijkl", "name": "dr", "tables": null, "exclude_tables": null, "verify_every_ms": 3600000, "paused": false, "dropping": false,
    "sources": [{"key": "7d0c3c1e-5b0a-4f0e-9d53-2f6a1c9e8b41", "identity": "7d0c3c1e-5b0a-4f0e-9d53-2f6a1c9e8b41", "name": "east", "address": "east.example:5432/shop"}]}',
  false, '2026-06-01 12:00:00.25+00', true, true, false);
