-- What links keep on each source shard.

-- It names each slot's target, so that the slot can be guarded or dropped while that is away.
CREATE TABLE waybill.reader (
  link text PRIMARY KEY,
  name text NOT NULL,
  slot text NOT NULL,
  publication oid,
  targets jsonb NOT NULL
);

-- Heartbeats carry a horizon into the stream. Their random ids tell this history from a restored copy's.
CREATE TABLE waybill.heartbeat (
  id text PRIMARY KEY,
  link text NOT NULL,
  snapshot text NOT NULL DEFAULT pg_current_snapshot()::text,
  written_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
