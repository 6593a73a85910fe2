CREATE TABLE waybill.lifecycle_groups (
  name text PRIMARY KEY,
  pass int8 NOT NULL DEFAULT 1,
  last_id int8 NOT NULL DEFAULT 0,
  last_report jsonb);
CREATE TABLE waybill.lifecycle_holds (
  id int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  group_name text NOT NULL,
  stage text NOT NULL,
  subject text,
  starts int8 NOT NULL,
  ends int8 NOT NULL,
  held_starts int8,
  held_ends int8);
CREATE TABLE waybill.lifecycle_tables (name text PRIMARY KEY, group_name text NOT NULL);
CREATE TABLE waybill.lifecycle_parts (
  id int8 PRIMARY KEY,
  group_name text NOT NULL,
  segment text NOT NULL,
  root text NOT NULL,
  relation regclass NOT NULL,
  clause text NOT NULL,
  starts int8 NOT NULL,
  ends int8 NOT NULL,
  detached boolean NOT NULL DEFAULT false,
  archived boolean NOT NULL DEFAULT false,
  copies text[] NOT NULL DEFAULT '{}',
  pass int8 NOT NULL DEFAULT 0,
  orphans jsonb NOT NULL DEFAULT '{}');
CREATE TABLE waybill.lifecycle_settled (part int8 PRIMARY KEY, moved int8 NOT NULL, dropped boolean NOT NULL);
CREATE VIEW waybill.lifecycle_open_parts AS
SELECT * FROM waybill.lifecycle_parts p WHERE NOT EXISTS (SELECT FROM waybill.lifecycle_settled WHERE part = p.id);
CREATE TABLE waybill.lifecycle_receipts (
  group_name text,
  load text,
  xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
  root text NOT NULL,
  starts int8 NOT NULL,
  ends int8 NOT NULL,
  loaded int8 NOT NULL,
  others int8 NOT NULL,
  PRIMARY KEY (group_name, load));
-- hot
ALTER TABLE samples DETACH PARTITION day1;
INSERT INTO waybill.lifecycle_groups VALUES ('metrics', 1, 59, NULL);
INSERT INTO waybill.lifecycle_parts VALUES (59, 'metrics', '20200601', 'public.samples', 'day1',
  $$FOR VALUES FROM ('2020-06-01 00:00:00+00') TO ('2020-06-02 00:00:00+00')$$, 1590969600, 1591056000, true, false, '{a0/700}', 1, '{}');
-- warm
CREATE TABLE samples (ts timestamptz NOT NULL, metric text, series_id int8, host text, value float8) PARTITION BY RANGE (ts);
CREATE TABLE samples_p20200528 PARTITION OF samples FOR VALUES FROM ('2020-05-28') TO ('2020-06-04');
INSERT INTO samples VALUES ('2020-06-01', 'cpu', 0, 'since updated', 0);
INSERT INTO waybill.lifecycle_receipts (group_name, load, root, starts, ends, loaded, others)
VALUES ('metrics', 'part 000000000000003b', 'public.samples', 1590969600, 1591056000, 1, 0);
