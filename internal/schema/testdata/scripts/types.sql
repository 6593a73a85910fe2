CREATE TYPE stage AS ENUM ('booked', 'delivered');
CREATE DOMAIN positive AS int DEFAULT 1 CHECK (VALUE > 0);
CREATE TYPE spot AS (x int, stage stage);
CREATE TABLE shipment (id int PRIMARY KEY, stage stage, size positive, spots spot[]);
INSERT INTO shipment VALUES (1, 'booked', 2, ARRAY[(1, 'booked')::spot]), (2, 'delivered', 3, NULL);
CREATE FUNCTION late(stage) RETURNS boolean LANGUAGE sql AS 'SELECT false';
CREATE FUNCTION late(spot[]) RETURNS boolean LANGUAGE sql AS 'SELECT true';

ALTER TYPE stage ADD VALUE 'afloat' BEFORE 'delivered';
ALTER TYPE stage ADD VALUE 'lost';
ALTER TYPE stage ADD VALUE '' BEFORE 'booked';
ALTER TABLE shipment ADD next stage DEFAULT 'lost';
ALTER TYPE stage RENAME VALUE 'booked' TO 'x'; ALTER TYPE stage RENAME VALUE 'delivered' TO 'booked'; ALTER TYPE stage RENAME VALUE 'x' TO 'delivered';

ALTER TYPE spot ADD ATTRIBUTE y text; ALTER TYPE spot RENAME ATTRIBUTE x TO across;
ALTER DOMAIN positive SET NOT NULL; ALTER DOMAIN positive SET DEFAULT 5; ALTER DOMAIN positive ADD CONSTRAINT small CHECK (VALUE < 100);
ALTER DOMAIN positive RENAME CONSTRAINT positive_check TO above_zero;
COMMENT ON TYPE spot IS 'a place'; COMMENT ON COLUMN spot.y IS 'why'; COMMENT ON CONSTRAINT small ON DOMAIN positive IS 'tiny';
CREATE SCHEMA kinds; ALTER TYPE stage SET SCHEMA kinds; ALTER TYPE spot RENAME TO place;

DROP FUNCTION late(kinds.stage);
ALTER FUNCTION late(place[]) RENAME TO tardy;
ALTER TABLE shipment ADD weight positive;
-- stale: shipment

ALTER TYPE kinds.stage RENAME TO old_stage;
CREATE TYPE kinds.stage AS ENUM ('lost', 'booked', 'delivered');
ALTER TABLE shipment ALTER stage TYPE kinds.stage USING stage::text::kinds.stage, DROP next;
ALTER TYPE place DROP ATTRIBUTE stage;
DROP TYPE kinds.old_stage;
-- stale: shipment

CREATE EXTENSION hstore; CREATE EXTENSION citext SCHEMA kinds;
CREATE TYPE span AS RANGE (subtype = float8, subtype_diff = float8mi);
CREATE COLLATION plain (locale = 'C');
CREATE TYPE pair AS (a int, b text COLLATE plain);
CREATE TABLE pairs OF pair;
CREATE TABLE mixed (h hstore, s span, m span_multirange, c kinds.citext, t text COLLATE plain);
CREATE SEQUENCE countdown AS smallint INCREMENT -1 CYCLE;
-- stale: mixed pairs

ALTER TYPE pair ADD ATTRIBUTE c date CASCADE; ALTER TYPE pair RENAME ATTRIBUTE a TO z CASCADE;
ALTER SEQUENCE countdown AS int INCREMENT 2 MINVALUE 10 MAXVALUE 99 START 10 RESTART OWNED BY mixed.t;
ALTER EXTENSION hstore SET SCHEMA kinds;
ALTER DOMAIN positive DROP CONSTRAINT small; ALTER DOMAIN positive DROP NOT NULL;

DROP EXTENSION citext CASCADE;
DROP TYPE place CASCADE;
DROP DOMAIN positive CASCADE;
