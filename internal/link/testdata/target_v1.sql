CREATE SCHEMA waybill;
CREATE FUNCTION waybill.advance(link text, source text, epoch bigint, lsn pg_lsn, xid bigint, commit_time text, ship_time text, rows_applied bigint, decision text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
  UPDATE waybill.cursor c
  SET lsn = advance.lsn, xid = advance.xid, commit_time = nullif(advance.commit_time, '')::timestamptz,
    ship_time = nullif(advance.ship_time, '')::timestamptz, rows_applied = advance.rows_applied, decision = advance.decision
  WHERE c.link = advance.link AND c.source = advance.source AND c.epoch = advance.epoch;
  IF NOT FOUND THEN
    RAISE 'this process no longer owns the lane' USING ERRCODE = 'WB002';
  END IF;
END $$;
CREATE FUNCTION waybill.guard(link text, source text, epoch bigint, lock_key integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
  PERFORM pg_advisory_xact_lock_shared(1463900503, lock_key);
  PERFORM FROM waybill.cursor c WHERE c.link = guard.link AND c.source = guard.source AND c.epoch = guard.epoch;
  IF NOT FOUND THEN
    RAISE 'this process no longer owns the lane' USING ERRCODE = 'WB002';
  END IF;
END $$;
CREATE TABLE public.items (
    id integer NOT NULL,
    name text
);
CREATE TABLE waybill.copied (
    copy text NOT NULL,
    table_schema text NOT NULL,
    table_name text NOT NULL,
    first_page bigint NOT NULL,
    end_page bigint NOT NULL,
    layout text NOT NULL,
    horizon bigint NOT NULL
);
CREATE TABLE waybill.cursor (
    link text NOT NULL,
    source text NOT NULL,
    epoch bigint DEFAULT 1 NOT NULL,
    lsn pg_lsn DEFAULT '0/0'::pg_lsn NOT NULL,
    xid bigint DEFAULT 0 NOT NULL,
    commit_time timestamp with time zone,
    ship_time timestamp with time zone,
    rows_applied bigint DEFAULT 0 NOT NULL,
    decision text DEFAULT ''::text NOT NULL
)
WITH (fillfactor='10');
CREATE TABLE waybill.format (
    component text NOT NULL,
    version integer NOT NULL
);
CREATE TABLE waybill.global_horizon (
    link text NOT NULL,
    source text NOT NULL,
    cluster text NOT NULL,
    timeline bigint NOT NULL,
    heartbeat text NOT NULL,
    horizon bigint NOT NULL
);
CREATE TABLE waybill.identity (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    only_row boolean DEFAULT true NOT NULL,
    CONSTRAINT identity_only_row_check CHECK (only_row)
);
CREATE TABLE waybill.lane (
    link text NOT NULL,
    source text NOT NULL,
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
    placed jsonb
);
CREATE UNLOGGED TABLE waybill.lane_status (
    link text NOT NULL,
    source text NOT NULL,
    owner text NOT NULL,
    state text NOT NULL,
    reason text NOT NULL,
    in_queue bigint NOT NULL,
    since timestamp with time zone NOT NULL,
    seen_at timestamp with time zone NOT NULL
);
CREATE TABLE waybill.link (
    id text NOT NULL,
    name text NOT NULL,
    sources jsonb NOT NULL,
    tables text[],
    exclude_tables text[],
    verify_every_ms bigint NOT NULL,
    paused boolean DEFAULT false NOT NULL,
    dropping boolean DEFAULT false NOT NULL
);
CREATE TABLE waybill.marker (
    pid integer NOT NULL,
    origin text NOT NULL
)
WITH (fillfactor='20');
CREATE TABLE waybill.mirror (
    link text NOT NULL,
    source text NOT NULL,
    phase smallint NOT NULL,
    revision bigint NOT NULL,
    tables text[],
    exclude text[],
    hold boolean NOT NULL,
    hold_security boolean NOT NULL,
    released boolean NOT NULL
);
CREATE TABLE waybill.mirror_object (
    link text NOT NULL,
    source text NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    wanted bytea,
    applied bytea,
    problem bytea,
    needs_rows boolean NOT NULL
);
CREATE TABLE waybill.mirror_queue (
    link text NOT NULL,
    source text NOT NULL,
    events bytea[] NOT NULL
);
CREATE TABLE waybill.reached (
    link text NOT NULL,
    placement text NOT NULL,
    epochs jsonb NOT NULL
);
CREATE UNLOGGED TABLE waybill.request (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    link text NOT NULL,
    source text NOT NULL,
    asker integer DEFAULT pg_backend_pid() NOT NULL,
    asked_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    question json NOT NULL,
    answer json
);
CREATE TABLE waybill.verdict (
    link text NOT NULL,
    source text NOT NULL,
    verified_at timestamp with time zone NOT NULL,
    differences jsonb,
    recoveries bigint NOT NULL,
    rows_drifted bigint NOT NULL,
    ranges_gained bigint NOT NULL
);
INSERT INTO public.items VALUES (1, 'one');
INSERT INTO public.items VALUES (2, 'two');
INSERT INTO public.items VALUES (3, 'three');
INSERT INTO waybill.cursor VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', 3, '0/2092578', 792, '2026-12-25 06:06:34.286287+00', '2026-12-25 06:06:34.286287+00', 3, '');
INSERT INTO waybill.format VALUES ('core', 1);
INSERT INTO waybill.format VALUES ('link', 1);
INSERT INTO waybill.format VALUES ('mirror', 1);
INSERT INTO waybill.format VALUES ('copy', 1);
INSERT INTO waybill.global_horizon VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', '7723109745525815819/16497', 1, 'QZW2J4AUWFJP5E37O4J74QCTFN', 792);
INSERT INTO waybill.identity VALUES ('5d4f3819-f84f-446d-8124-69ff96e602f2', true);
INSERT INTO waybill.lane VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', 'ready', '7723109745525815819/16497', 1, 'QZW2J4AUWFJP5E37O4J74QCTFN', 792, '', 0, '36:47017224383085045916', '{"16498": 16607}', NULL, NULL, NULL, '0/0', '', '', false, 0, 0, 0, 0, 0, 0, '{}');
INSERT INTO waybill.lane_status VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', 'node-1', 'stopped', '', 0, '2026-12-25 06:06:35.266595+00', '2026-12-25 06:06:35.266595+00');
INSERT INTO waybill.link VALUES ('irirlhy4lqyb', '', '[{"key": "67843b61-ecd0-41c0-a3fa-97c83d915d97", "name": "source", "address": "127.0.0.1:6501/shop", "identity": "67843b61-ecd0-41c0-a3fa-97c83d915d97"}]', NULL, NULL, 3600000, false, false);
INSERT INTO waybill.marker VALUES (5576, '67843b61-ecd0-41c0-a3fa-97c83d915d97');
INSERT INTO waybill.marker VALUES (5457, '67843b61-ecd0-41c0-a3fa-97c83d915d97');
INSERT INTO waybill.marker VALUES (5630, '67843b61-ecd0-41c0-a3fa-97c83d915d97');
INSERT INTO waybill.mirror VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', 2, 55377920, NULL, NULL, false, false, false);
INSERT INTO waybill.mirror_object VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', '2615.2200.0', '\x7b6b65792c323631352e323230302e302c706172656e742c302e302e302c6b696e642c736368656d612c6e616d652c7075626c69632c636f6d6d656e742c7374616e64617264207075626c696320736368656d612c6772616e74207075626c69632c55534147452c6f776e65722c70675f64617461626173655f6f776e65727d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', '1259.16498.2', '\x7b6b65792c313235392e31363439382e322c706172656e742c313235392e31363439382e302c6b696e642c636f6c756d6e2c6e616d652c6e616d652c747970652c32352f2d312f31303020746578742c76657273696f6e2c3737367d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', '1259.16498.0', '\x7b6b65792c313235392e31363439382e302c706172656e742c323631352e323230302e302c6b696e642c7461626c652c6e616d652c6974656d732c66696c656e6f64652c31363439382c6f776e65722c706f7374677265737d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', '1259.16498.1', '\x7b6b65792c313235392e31363439382e312c706172656e742c313235392e31363439382e302c6b696e642c636f6c756d6e2c6e616d652c69642c6e6f745f6e756c6c2c6173206974656d735f69645f6e6f745f6e756c6c2c747970652c32332f2d312f3020696e74656765722c76657273696f6e2c3737367d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', '1259.16504.0', '\x7b6b65792c313235392e31363530342e302c706172656e742c313235392e31363439382e302c6b696e642c696e6465782c6e616d652c6974656d735f706b65792c636f6e73747261696e742c5052494d415259204b45592f2c636f6e73747261696e745f646566696e6974696f6e2c5052494d415259204b455920286964292c646566696e6974696f6e2c5553494e4720627472656520286964292c73686170652c38373761313733356239346661393462326231323631643131363961353861662c756e697175652c554e49515545207d', '\x', NULL, false);
INSERT INTO waybill.request VALUES ('530a70dd-d678-4de6-8e96-ffef82f29d4e', 'irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', 5619, '2026-12-25 06:06:33.726836+00', '{"kind":"settle"}', '{}');
INSERT INTO waybill.verdict VALUES ('irirlhy4lqyb', '67843b61-ecd0-41c0-a3fa-97c83d915d97', '2026-12-25 06:06:34.892028+00', 'null', 0, 0, 0);
ALTER TABLE ONLY public.items
    ADD CONSTRAINT items_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.copied
    ADD CONSTRAINT copied_pkey PRIMARY KEY (copy, table_schema, table_name, first_page);
ALTER TABLE ONLY waybill.cursor
    ADD CONSTRAINT cursor_pkey PRIMARY KEY (link, source);
ALTER TABLE ONLY waybill.format
    ADD CONSTRAINT format_pkey PRIMARY KEY (component);
ALTER TABLE ONLY waybill.global_horizon
    ADD CONSTRAINT global_horizon_pkey PRIMARY KEY (link, source);
ALTER TABLE ONLY waybill.identity
    ADD CONSTRAINT identity_only_row_key UNIQUE (only_row);
ALTER TABLE ONLY waybill.identity
    ADD CONSTRAINT identity_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.lane
    ADD CONSTRAINT lane_pkey PRIMARY KEY (link, source);
ALTER TABLE ONLY waybill.lane_status
    ADD CONSTRAINT lane_status_pkey PRIMARY KEY (link, source);
ALTER TABLE ONLY waybill.link
    ADD CONSTRAINT link_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.marker
    ADD CONSTRAINT marker_pkey PRIMARY KEY (pid);
ALTER TABLE ONLY waybill.mirror_object
    ADD CONSTRAINT mirror_object_pkey PRIMARY KEY (link, source, key);
ALTER TABLE ONLY waybill.mirror
    ADD CONSTRAINT mirror_pkey PRIMARY KEY (link, source);
ALTER TABLE ONLY waybill.mirror_queue
    ADD CONSTRAINT mirror_queue_pkey PRIMARY KEY (link, source);
ALTER TABLE ONLY waybill.reached
    ADD CONSTRAINT reached_pkey PRIMARY KEY (link, placement);
ALTER TABLE ONLY waybill.request
    ADD CONSTRAINT request_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.verdict
    ADD CONSTRAINT verdict_pkey PRIMARY KEY (link, source);
CREATE INDEX mirror_object_link_idx ON waybill.mirror_object USING btree (link) WHERE (problem IS NOT NULL);
