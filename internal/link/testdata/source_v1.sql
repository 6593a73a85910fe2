CREATE SCHEMA waybill;
CREATE TABLE public.items (
    id integer NOT NULL,
    name text
);
CREATE TABLE waybill.format (
    component text NOT NULL,
    version integer NOT NULL
);
CREATE TABLE waybill.heartbeat (
    id text NOT NULL,
    link text NOT NULL,
    snapshot text DEFAULT (pg_current_snapshot())::text NOT NULL,
    written_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL
);
CREATE TABLE waybill.identity (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    only_row boolean DEFAULT true NOT NULL,
    CONSTRAINT identity_only_row_check CHECK (only_row)
);
CREATE TABLE waybill.marker (
    pid integer NOT NULL,
    origin text NOT NULL
)
WITH (fillfactor='20');
CREATE TABLE waybill.reader (
    link text NOT NULL,
    name text NOT NULL,
    slot text NOT NULL,
    publication oid,
    targets jsonb NOT NULL
);
INSERT INTO public.items VALUES (1, 'one');
INSERT INTO public.items VALUES (2, 'two');
INSERT INTO public.items VALUES (3, 'three');
INSERT INTO waybill.format VALUES ('core', 1);
INSERT INTO waybill.format VALUES ('reader', 1);
INSERT INTO waybill.heartbeat VALUES ('6ATU7DCWRRBKTN3CCJOXUMYXSM', 'irirlhy4lqyb', '787:787:', '2026-12-25 06:06:31.687027+00');
INSERT INTO waybill.heartbeat VALUES ('6Z2FDL65IGTJNOQ4LTFLCJ2VGD', 'irirlhy4lqyb', '788:788:', '2026-12-25 06:06:31.917619+00');
INSERT INTO waybill.heartbeat VALUES ('6VAZAVQ3RYSJG5SWGH6D3DPXQD', 'irirlhy4lqyb', '789:789:', '2026-12-25 06:06:32.941363+00');
INSERT INTO waybill.heartbeat VALUES ('IVB7MPANWC7QS3OXAH3FH4RJNQ', 'irirlhy4lqyb', '791:791:', '2026-12-25 06:06:34.21159+00');
INSERT INTO waybill.heartbeat VALUES ('QZW2J4AUWFJP5E37O4J74QCTFN', 'irirlhy4lqyb', '792:792:', '2026-12-25 06:06:34.286197+00');
INSERT INTO waybill.identity VALUES ('67843b61-ecd0-41c0-a3fa-97c83d915d97', true);
INSERT INTO waybill.reader VALUES ('irirlhy4lqyb', '', 'waybill_irirlhy4lqyb_67843b61', 16603, '[{"name": "target", "address": "127.0.0.1:6502/shop", "cluster": "7723109757037054671", "identity": "5d4f3819-f84f-446d-8124-69ff96e602f2"}]');
ALTER TABLE ONLY public.items
    ADD CONSTRAINT items_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.format
    ADD CONSTRAINT format_pkey PRIMARY KEY (component);
ALTER TABLE ONLY waybill.heartbeat
    ADD CONSTRAINT heartbeat_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.identity
    ADD CONSTRAINT identity_only_row_key UNIQUE (only_row);
ALTER TABLE ONLY waybill.identity
    ADD CONSTRAINT identity_pkey PRIMARY KEY (id);
ALTER TABLE ONLY waybill.marker
    ADD CONSTRAINT marker_pkey PRIMARY KEY (pid);
ALTER TABLE ONLY waybill.reader
    ADD CONSTRAINT reader_pkey PRIMARY KEY (link);
