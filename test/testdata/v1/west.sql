SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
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
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.orders (
    tenant integer NOT NULL,
    id integer NOT NULL,
    note text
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
INSERT INTO public.orders VALUES (1, 1, 'a');
INSERT INTO public.orders VALUES (50, 1, 'b');
INSERT INTO public.orders VALUES (100, 1, 'c');
INSERT INTO waybill.cursor VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', 2, '0/232D838', 953, '2026-12-31 10:25:48.242054+00', '2026-12-31 10:25:48.242054+00', 1, '');
INSERT INTO waybill.cursor VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', 2, '0/232DCA0', 955, '2026-12-31 10:25:48.275191+00', '2026-12-31 10:25:48.275191+00', 2, '');
INSERT INTO waybill.format VALUES ('core', 1);
INSERT INTO waybill.format VALUES ('link', 1);
INSERT INTO waybill.format VALUES ('mirror', 1);
INSERT INTO waybill.format VALUES ('copy', 1);
INSERT INTO waybill.global_horizon VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', '7725412356373139058/16385', 1, 'Z3YL7YKT4Z4IT3ENUA4JVHVJSD', 953);
INSERT INTO waybill.global_horizon VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', '7725412356373139058/16384', 1, 'EREM5SBZ33PCGF6NKKDWAXK6WV', 955);
INSERT INTO waybill.identity VALUES ('49cf2cc9-2b96-444d-b87e-0014e56d5124', true);
INSERT INTO waybill.lane VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', 'ready', '7725412356373139058/16385', 1, 'Z3YL7YKT4Z4IT3ENUA4JVHVJSD', 953, '', 0, '40:41850963460393862987', '{"16394": 16765}', NULL, NULL, NULL, '0/0', '', '', false, 0, 0, 0, 0, 0, 0, '{"\"public\".\"orders\"": "from tenants"}');
INSERT INTO waybill.lane VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', 'ready', '7725412356373139058/16384', 1, 'EREM5SBZ33PCGF6NKKDWAXK6WV', 955, '', 0, '40:-5958425718234350587', '{"16387": 16759}', NULL, NULL, NULL, '0/0', '', '', false, 0, 0, 0, 0, 0, 0, '{"\"public\".\"orders\"": "from tenants"}');
INSERT INTO waybill.lane_status VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', 'old-node', 'stopped', '', 0, '2026-12-31 10:25:49.063598+00', '2026-12-31 10:25:49.063598+00');
INSERT INTO waybill.lane_status VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', 'old-node', 'stopped', '', 0, '2026-12-31 10:25:49.156297+00', '2026-12-31 10:25:49.156297+00');
INSERT INTO waybill.link VALUES ('l6ccmubkx6kw', 'dr', '[{"key": "99b9a539-a1b6-4974-b390-37ac760bebcf", "name": "e1", "address": "127.0.0.1:6615/e1", "identity": "99b9a539-a1b6-4974-b390-37ac760bebcf"}, {"key": "f8d26c67-b919-49eb-8366-cbded4401f1c", "name": "e2", "address": "127.0.0.1:6615/e2", "identity": "f8d26c67-b919-49eb-8366-cbded4401f1c"}]', NULL, NULL, 3600000, false, false);
INSERT INTO waybill.marker VALUES (24688, '99b9a539-a1b6-4974-b390-37ac760bebcf');
INSERT INTO waybill.marker VALUES (24696, 'f8d26c67-b919-49eb-8366-cbded4401f1c');
INSERT INTO waybill.marker VALUES (24572, '99b9a539-a1b6-4974-b390-37ac760bebcf');
INSERT INTO waybill.marker VALUES (24582, 'f8d26c67-b919-49eb-8366-cbded4401f1c');
INSERT INTO waybill.marker VALUES (24798, 'f8d26c67-b919-49eb-8366-cbded4401f1c');
INSERT INTO waybill.marker VALUES (24802, '99b9a539-a1b6-4974-b390-37ac760bebcf');
INSERT INTO waybill.mirror VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', 2, 52494336, NULL, NULL, false, false, false);
INSERT INTO waybill.mirror VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', 2, 52690944, NULL, NULL, false, false, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', '2615.2200.0', '\x7b6b65792c323631352e323230302e302c706172656e742c302e302e302c6b696e642c736368656d612c6e616d652c7075626c69632c636f6d6d656e742c7374616e64617264207075626c696320736368656d612c6772616e74207075626c69632c55534147452c6f776e65722c70675f64617461626173655f6f776e65727d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', '1259.16387.2', '\x7b6b65792c313235392e31363338372e322c706172656e742c313235392e31363338372e302c6b696e642c636f6c756d6e2c6e616d652c69642c6e6f745f6e756c6c2c6173202c747970652c32332f2d312f3020696e74656765722c76657273696f6e2c3732377d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', '1259.16387.1', '\x7b6b65792c313235392e31363338372e312c706172656e742c313235392e31363338372e302c6b696e642c636f6c756d6e2c6e616d652c74656e616e742c6e6f745f6e756c6c2c6173202c747970652c32332f2d312f3020696e74656765722c76657273696f6e2c3732377d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', '1259.16387.3', '\x7b6b65792c313235392e31363338372e332c706172656e742c313235392e31363338372e302c6b696e642c636f6c756d6e2c6e616d652c6e6f74652c747970652c32352f2d312f31303020746578742c76657273696f6e2c3732377d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', '1259.16387.0', '\x7b6b65792c313235392e31363338372e302c706172656e742c323631352e323230302e302c6b696e642c7461626c652c6e616d652c6f72646572732c66696c656e6f64652c31363338372c6f776e65722c706f7374677265737d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', '1259.16394.2', '\x7b6b65792c313235392e31363339342e322c706172656e742c313235392e31363339342e302c6b696e642c636f6c756d6e2c6e616d652c69642c6e6f745f6e756c6c2c6173202c747970652c32332f2d312f3020696e74656765722c76657273696f6e2c3732387d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', '1259.16394.1', '\x7b6b65792c313235392e31363339342e312c706172656e742c313235392e31363339342e302c6b696e642c636f6c756d6e2c6e616d652c74656e616e742c6e6f745f6e756c6c2c6173202c747970652c32332f2d312f3020696e74656765722c76657273696f6e2c3732387d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', '1259.16394.3', '\x7b6b65792c313235392e31363339342e332c706172656e742c313235392e31363339342e302c6b696e642c636f6c756d6e2c6e616d652c6e6f74652c747970652c32352f2d312f31303020746578742c76657273696f6e2c3732387d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', '2615.2200.0', '\x7b6b65792c323631352e323230302e302c706172656e742c302e302e302c6b696e642c736368656d612c6e616d652c7075626c69632c636f6d6d656e742c7374616e64617264207075626c696320736368656d612c6772616e74207075626c69632c55534147452c6f776e65722c70675f64617461626173655f6f776e65727d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', '1259.16394.0', '\x7b6b65792c313235392e31363339342e302c706172656e742c323631352e323230302e302c6b696e642c7461626c652c6e616d652c6f72646572732c66696c656e6f64652c31363339342c6f776e65722c706f7374677265737d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', '1259.16392.0', '\x7b6b65792c313235392e31363339322e302c706172656e742c313235392e31363338372e302c6b696e642c696e6465782c6e616d652c6f72646572735f706b65792c636f6e73747261696e742c5052494d415259204b45592f2c636f6e73747261696e745f646566696e6974696f6e2c225052494d415259204b4559202874656e616e742c20696429222c646566696e6974696f6e2c225553494e47206274726565202874656e616e742c20696429222c73686170652c34363439393731376366346561306432663936316264393332633534346666612c756e697175652c554e49515545207d', '\x', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', '1259.16399.0', '\x7b6b65792c313235392e31363339392e302c706172656e742c313235392e31363339342e302c6b696e642c696e6465782c6e616d652c6f72646572735f706b65792c636f6e73747261696e742c5052494d415259204b45592f2c636f6e73747261696e745f646566696e6974696f6e2c225052494d415259204b4559202874656e616e742c20696429222c646566696e6974696f6e2c225553494e47206274726565202874656e616e742c20696429222c73686170652c64383431316165633439316535633938346435393161353733373037663138632c756e697175652c554e49515545207d', '\x', NULL, false);
INSERT INTO waybill.mirror_queue VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', '{}');
INSERT INTO waybill.reached VALUES ('l6ccmubkx6kw', 'tenants', '{"lanes": {"e1": {"held": [{"start": "", "value": 1}, {"start": "018000000000000064", "value": 0}], "behind": null}, "e2": {"held": [{"start": "018000000000000064", "value": 1}], "behind": null}}, "format": 1, "finished": null}');
INSERT INTO waybill.request VALUES ('274512f6-1181-453f-93f1-8fd2748cef19', 'l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', 24576, '2026-12-31 10:25:33.590176+00', '{"kind":"settle"}', '{}');
INSERT INTO waybill.request VALUES ('7d2c8553-0864-4da5-9734-6b6c3a5c7b82', 'l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', 24456, '2026-12-31 10:25:33.553887+00', '{"kind":"settle"}', '{}');
INSERT INTO waybill.verdict VALUES ('l6ccmubkx6kw', 'f8d26c67-b919-49eb-8366-cbded4401f1c', '2026-12-31 10:25:35.407298+00', 'null', 0, 0, 0);
INSERT INTO waybill.verdict VALUES ('l6ccmubkx6kw', '99b9a539-a1b6-4974-b390-37ac760bebcf', '2026-12-31 10:25:35.424705+00', 'null', 0, 0, 0);
ALTER TABLE ONLY public.orders
    ADD CONSTRAINT orders_pkey PRIMARY KEY (tenant, id);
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
REVOKE ALL ON FUNCTION waybill.advance(link text, source text, epoch bigint, lsn pg_lsn, xid bigint, commit_time text, ship_time text, rows_applied bigint, decision text) FROM PUBLIC;
REVOKE ALL ON FUNCTION waybill.guard(link text, source text, epoch bigint, lock_key integer) FROM PUBLIC;
