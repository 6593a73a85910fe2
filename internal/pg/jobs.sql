-- What package job keeps for every kind of job.

-- The epoch of a job that has no row of its own to keep it in.
CREATE TABLE waybill.job (name text PRIMARY KEY, epoch bigint NOT NULL DEFAULT 0);

CREATE UNLOGGED TABLE waybill.job_status (
  job text PRIMARY KEY,
  owner text NOT NULL,
  state text NOT NULL,
  reason text NOT NULL,
  backlog bigint NOT NULL,
  since timestamptz NOT NULL,
  seen_at timestamptz NOT NULL,
  progress jsonb,
  working boolean NOT NULL DEFAULT false,
  notes jsonb NOT NULL DEFAULT '{}' -- unlike the rest, they outlast their owner
);

-- A command's question to a job's owner. It lapses with the session that asked.
CREATE UNLOGGED TABLE waybill.job_request (
  id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  job text NOT NULL,
  kind text NOT NULL,
  asker int NOT NULL DEFAULT pg_backend_pid(),
  asked_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  question json NOT NULL,
  answer json,
  failure text
);

CREATE FUNCTION waybill.require_epoch(is_current boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF NOT is_current THEN
    RAISE 'this process no longer owns the job' USING ERRCODE = 'WB002';
  END IF;
END $$;

REVOKE ALL ON FUNCTION waybill.require_epoch FROM PUBLIC;
