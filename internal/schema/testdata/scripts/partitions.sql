CREATE TABLE log (id int, day date, line text CHECK (line <> ''), PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
CREATE TABLE log_2020 PARTITION OF log FOR VALUES FROM ('2020-01-01') TO ('2021-01-01');
CREATE TABLE log_2021 PARTITION OF log FOR VALUES FROM ('2021-01-01') TO ('2022-01-01');
INSERT INTO log VALUES (1, '2020-05-05', 'old'), (2, '2021-05-05', 'recent');
CREATE TABLE author (id int PRIMARY KEY);
INSERT INTO author VALUES (1), (2);
CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TRIGGER pass BEFORE INSERT ON log FOR EACH ROW EXECUTE FUNCTION pass();
CREATE TABLE vehicle (id int PRIMARY KEY, name text DEFAULT 'cart' CHECK (name <> ''));
CREATE TABLE barge (draught int) INHERITS (vehicle);
INSERT INTO vehicle VALUES (1); INSERT INTO barge VALUES (1, 'Otter', 2);

CREATE TABLE log_2022 PARTITION OF log FOR VALUES FROM ('2022-01-01') TO ('2023-01-01') PARTITION BY HASH (id);
CREATE TABLE log_2022_a PARTITION OF log_2022 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE log_2022_b PARTITION OF log_2022 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
INSERT INTO log VALUES (1, '2022-03-03', 'new');
-- stale: log_2022_a log_2022_b

ALTER TABLE log ADD level int NOT NULL DEFAULT 3;
CREATE INDEX log_level ON log (level);
ALTER TABLE log ADD CONSTRAINT by_author FOREIGN KEY (id) REFERENCES author, ADD CONSTRAINT sane CHECK (level > 0);
ALTER TABLE log RENAME line TO words;
ALTER TRIGGER pass ON log RENAME TO let_pass;
ALTER TABLE log_2021 DISABLE TRIGGER let_pass;
ALTER INDEX log_2021_level_idx RENAME TO odd_name;

CREATE TABLE log_rest (level int NOT NULL, words text, day date NOT NULL, id int NOT NULL, CONSTRAINT sane CHECK (level > 0), CONSTRAINT log_line_check CHECK (words <> ''));
INSERT INTO log_rest VALUES (1, 'far', '2030-01-01', 2);
ALTER TABLE log ATTACH PARTITION log_rest DEFAULT;
-- stale: log_rest

ALTER TABLE log ALTER level TYPE bigint USING level * 2;
-- stale: log_2020 log_2021 log_2022_a log_2022_b log_rest

ALTER TABLE log DETACH PARTITION log_2020;
ALTER TABLE log ALTER level DROP NOT NULL, DROP CONSTRAINT sane;
ALTER TABLE log_2021 ALTER level SET NOT NULL;
DROP TABLE log_rest;
-- stale: log_2020

ALTER TABLE log DETACH PARTITION log_2021 CONCURRENTLY;
DROP INDEX log_level;
ALTER TABLE log DROP words;
CREATE TABLE remark (id int, day date, FOREIGN KEY (id, day) REFERENCES log);
-- stale: log_2021 remark

CREATE TABLE ferry (decks int) INHERITS (barge);
-- stale: ferry

ALTER TABLE vehicle ADD wheels int DEFAULT 4;
ALTER TABLE ONLY barge ALTER wheels SET DEFAULT 0;
ALTER TABLE vehicle RENAME name TO label;
ALTER TABLE vehicle ADD CONSTRAINT few CHECK (wheels < 9), ADD CONSTRAINT mine CHECK (id > 0) NO INHERIT;

ALTER TABLE vehicle RENAME CONSTRAINT few TO not_many;
ALTER TABLE ONLY vehicle DROP CONSTRAINT not_many, DROP wheels;
ALTER TABLE ferry NO INHERIT barge;
ALTER TABLE vehicle DROP label;

DROP TABLE log CASCADE;
