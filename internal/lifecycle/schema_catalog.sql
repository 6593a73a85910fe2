-- On the first stage's home: every file of the cold stage and the archive. A row
-- is written after its file has been read back, and deleted before the file changes.
CREATE TABLE waybill.lifecycle_files (
  group_name text,
  archived boolean,          -- it is in the archive, and not in the cold stage
  key text,
  location text NOT NULL,    -- the archive's root and subdirectory, which flags can change; '' in the cold stage
  subdir text NOT NULL,
  root text NOT NULL,        -- the table, as it was called then
  segment text NOT NULL,
  id int8 NOT NULL,
  ancestors int8[],          -- the ids of the files that it was made from
  starts int8 NOT NULL,
  ends int8 NOT NULL,
  rows int8 NOT NULL,
  bytes int8 NOT NULL,
  sha256 text NOT NULL,      -- '' for a file that was found, until it has been read whole
  damage text NOT NULL,      -- what the last reading found wrong
  checked timestamptz,       -- when that was
  PRIMARY KEY (group_name, archived, key));

-- On the first stage's home: each table's columns, with their former names and their values in older rows.
CREATE TABLE waybill.lifecycle_columns (group_name text, root text, history jsonb NOT NULL, PRIMARY KEY (group_name, root));

ALTER TABLE waybill.lifecycle_groups
  ADD followed int8 NOT NULL DEFAULT 0,     -- the id of the last renaming of columns that this shard has made too
  ADD turns int8 NOT NULL DEFAULT 0,        -- the handovers that this shard's rows are settled for; -1 after a restore
  ADD source_turns int8 NOT NULL DEFAULT 0; -- those that had led to source

ALTER TABLE waybill.lifecycle_holds DROP CONSTRAINT lifecycle_holds_pkey, ADD PRIMARY KEY (group_name, id),
  ADD condition text NOT NULL DEFAULT '',
  ADD inherited boolean NOT NULL DEFAULT false, -- its rows were loaded in another database, so no receipt finds them
  ADD keeping boolean NOT NULL DEFAULT false,   -- some of its rows may have left their files
  ADD kept int8 NOT NULL DEFAULT 0;             -- it has ended, and its rows in archive files up to this id are live again

-- Where each shard of each stage was last found, as a trust.Seat by site and shard.
ALTER TABLE waybill.lifecycle_groups ADD seats jsonb;
