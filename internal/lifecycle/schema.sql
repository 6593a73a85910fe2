-- Windows are Unix seconds, from starts up to but not including ends.

-- On the first stage's home. A pass is a run together with the runs that resume it.
CREATE TABLE waybill.lifecycle_groups (
  name text PRIMARY KEY,
  pass int8 NOT NULL DEFAULT 1,
  last_id int8 NOT NULL DEFAULT 0,
  last_report jsonb);

-- On the first stage's home: restored rows, which must not age out.
CREATE TABLE waybill.lifecycle_holds (
  id int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  group_name text NOT NULL,
  stage text NOT NULL,
  subject text,            -- NULL for rows from the cold stage
  starts int8 NOT NULL,    -- what was asked for
  ends int8 NOT NULL,
  held_starts int8,        -- what was found
  held_ends int8);

-- On every shard: the one group that moves each table.
CREATE TABLE waybill.lifecycle_tables (name text PRIMARY KEY, group_name text NOT NULL);

-- On the shard that a part leaves.
CREATE TABLE waybill.lifecycle_parts (
  id int8 PRIMARY KEY,
  group_name text NOT NULL,
  segment text NOT NULL,
  root text NOT NULL,
  relation regclass NOT NULL,
  clause text NOT NULL,    -- its bounds, for attaching it again
  starts int8 NOT NULL,
  ends int8 NOT NULL,
  detached boolean NOT NULL DEFAULT false,
  -- Each of these two is written before what it announces.
  archived boolean NOT NULL DEFAULT false,
  copies text[] NOT NULL DEFAULT '{}',  -- files, or shard/xid for loads
  pass int8 NOT NULL DEFAULT 0,
  orphans jsonb NOT NULL DEFAULT '{}');

-- Written by the transaction that removes a part's rows. It is a table of its
-- own because that transaction's snapshot can be older than the part's row.
CREATE TABLE waybill.lifecycle_settled (part int8 PRIMARY KEY, moved int8 NOT NULL, dropped boolean NOT NULL);

CREATE VIEW waybill.lifecycle_open_parts AS
SELECT * FROM waybill.lifecycle_parts p WHERE NOT EXISTS (SELECT FROM waybill.lifecycle_settled WHERE part = p.id);

-- On the shard that rows arrive at, written by the transaction that loads them.
-- That transaction's id is the rows' xmin, which is how they are found again.
CREATE TABLE waybill.lifecycle_receipts (
  group_name text,
  load text,
  xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
  root text NOT NULL,
  starts int8 NOT NULL,
  ends int8 NOT NULL,
  loaded int8 NOT NULL,
  others int8 NOT NULL,    -- rows that were in the window already
  PRIMARY KEY (group_name, load));
