-- What a link keeps on each target shard. "source" is a source shard's key in link.sources.

CREATE TABLE waybill.link (
  id text PRIMARY KEY,
  name text NOT NULL,
  sources jsonb NOT NULL,
  tables text[],
  exclude_tables text[],
  verify_every_ms bigint NOT NULL,
  paused boolean NOT NULL DEFAULT false,
  dropping boolean NOT NULL DEFAULT false
);

-- Written with every batch, so it is narrow. Only the holder of the epoch may move it.
CREATE TABLE waybill.cursor (
  link text,
  source text,
  epoch bigint NOT NULL DEFAULT 1,
  lsn pg_lsn NOT NULL DEFAULT '0/0',
  xid bigint NOT NULL DEFAULT 0,
  commit_time timestamptz,
  ship_time timestamptz,
  rows_applied bigint NOT NULL DEFAULT 0,
  decision text NOT NULL DEFAULT '',
  PRIMARY KEY (link, source)
) WITH (fillfactor = 10);

-- The rest of a lane's position. It commits with the cursor, but only when it changes.
CREATE TABLE waybill.lane (
  link text,
  source text,
  phase text NOT NULL,
  cluster text,
  timeline bigint,
  heartbeat text,
  horizon bigint,
  snapshot text,
  snapshot_until bigint,
  fingerprint text,
  published jsonb,
  polled text[],
  stale bigint[],
  drift jsonb,
  careful_until pg_lsn,
  blocked text,
  recovery text,
  forked boolean,
  recoveries bigint,
  rows_recovered bigint,
  rows_saved bigint,
  rows_discarded bigint,
  rows_drifted bigint,
  ranges_gained bigint,
  placed jsonb,
  PRIMARY KEY (link, source)
);

-- The oldest position among a source shard's lanes, for a lane whose own record is lost.
CREATE TABLE waybill.global_horizon (
  link text,
  source text,
  cluster text NOT NULL,
  timeline bigint NOT NULL,
  heartbeat text NOT NULL,
  horizon bigint NOT NULL,
  PRIMARY KEY (link, source)
);

-- How far the lanes have come through the epochs of a source placement's ranges. See package serial.
CREATE TABLE waybill.reached (link text, placement text, epochs jsonb NOT NULL, PRIMARY KEY (link, placement));

-- The last verification. The counters are the lane's at its sync point: a later recovery, drift or new range outdates it.
CREATE TABLE waybill.verdict (
  link text,
  source text,
  verified_at timestamptz NOT NULL,
  differences jsonb,
  recoveries bigint NOT NULL,
  rows_drifted bigint NOT NULL,
  ranges_gained bigint NOT NULL,
  PRIMARY KEY (link, source)
);

CREATE UNLOGGED TABLE waybill.lane_status (
  link text,
  source text,
  owner text NOT NULL,
  state text NOT NULL,
  reason text NOT NULL,
  in_queue bigint NOT NULL,
  since timestamptz NOT NULL,
  seen_at timestamptz NOT NULL,
  PRIMARY KEY (link, source)
);

-- A command's question to the lane's owner. It lapses with the session that asked.
CREATE UNLOGGED TABLE waybill.request (
  id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  link text NOT NULL,
  source text NOT NULL,
  asker int NOT NULL DEFAULT pg_backend_pid(),
  asked_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  question json NOT NULL,
  answer json
);

CREATE FUNCTION waybill.advance(
  link text, source text, epoch bigint, lsn pg_lsn, xid bigint, commit_time text, ship_time text,
  rows_applied bigint, decision text
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  UPDATE waybill.cursor c
  SET lsn = advance.lsn, xid = advance.xid, commit_time = nullif(advance.commit_time, '')::timestamptz,
    ship_time = nullif(advance.ship_time, '')::timestamptz, rows_applied = advance.rows_applied, decision = advance.decision
  WHERE c.link = advance.link AND c.source = advance.source AND c.epoch = advance.epoch;
  IF NOT FOUND THEN
    RAISE 'this process no longer owns the lane' USING ERRCODE = 'WB002';
  END IF;
END $$;

-- For writers on other connections than the lane's own. A new owner ends those that hold the lock.
CREATE FUNCTION waybill.guard(link text, source text, epoch bigint, lock_key int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM pg_advisory_xact_lock_shared(1463900503, lock_key);
  PERFORM FROM waybill.cursor c WHERE c.link = guard.link AND c.source = guard.source AND c.epoch = guard.epoch;
  IF NOT FOUND THEN
    RAISE 'this process no longer owns the lane' USING ERRCODE = 'WB002';
  END IF;
END $$;

REVOKE ALL ON FUNCTION waybill.advance, waybill.guard FROM PUBLIC;
