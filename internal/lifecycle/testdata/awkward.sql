CREATE EXTENSION hstore;
CREATE SCHEMA kinds;
CREATE TYPE kinds.mood AS ENUM ('sad', 'it''s fine');
CREATE DOMAIN kinds.positive AS int CHECK (VALUE > 0);
CREATE TYPE kinds.pair AS (mood kinds.mood, note text);
CREATE TYPE kinds.span AS RANGE (subtype = float8);
CREATE TABLE metrics (name text);
INSERT INTO metrics VALUES ('m');

CREATE TABLE samples (
  ts timestamptz, metric text, id int, b bool, i2 int2, i8 int8, f4 float4, f8 float8, small numeric(9, 2), big numeric(38, 10),
  "Odd ""name""" text, bytes bytea, u uuid, d date, t time, local timestamp, j json, jb jsonb, ints int[], texts varchar(5)[],
  positive kinds.positive, n numeric,
  padded char(4), bits bit(3), varbits varbit, cash money, span interval, zoned timetz, address inet, mac macaddr, shape polygon,
  document xml, words tsvector, query tsquery, path jsonpath, during tstzrange, several int4multirange, class regclass, lsn pg_lsn,
  letter "char", right_ aclitem, moods kinds.mood[], pair kinds.pair, spans kinds.span_multirange, store hstore, stamps timestamptz[]
) PARTITION BY RANGE (ts);
CREATE TABLE day1 PARTITION OF samples FOR VALUES FROM ('2020-06-01') TO ('2020-06-02');
CREATE TABLE day2 PARTITION OF samples FOR VALUES FROM ('2020-06-02') TO ('2020-06-03');

INSERT INTO samples VALUES
('2020-06-01 00:00:00.000001', 'm', 1, true, -32768, -9223372036854775808, 'NaN', 5e-324, -0.05, -9999999999999999999999999999.9999999999,
 E'\n\\🐐', '\x00ff', 'ffffffff-0000-4000-8000-000000000001', '-infinity', '24:00', 'infinity', '{"a": 1,  "a": "\u0000\ud83d\udc10", "b": 1e999}', '{"a": 1.00}',
 '{1,NULL,3}', '{"",NULL}', 7, 1.500,
 'a', '101', '', -92233720368547758.08, '1 mon -24:00:00.000001', '12:00+05:45', '10.0.0.1', '08:00:2b:01:02:03', '((0,0),(0.1,1e-300))',
 '<a b="&lt;"/>text', 'a:1A b', 'a & !b', '$.a[*] ? (@ > 1)', '(,2020-06-01]', '{[1,2),[5,)}', 'pg_class', 'FF/1',
 'x', '=r/postgres', '{{sad},{"it''s fine"}}', '(,)', '{[0.1,0.2]}', 'a=>NULL', '{infinity,2020-06-01}'),
('2020-06-01', 'm', 2, false, 32767, 9223372036854775807, '-Infinity', '-0', 9999999.99, 0.0000000001,
 '', '', '00000000-0000-0000-0000-000000000000', '0044-03-15 BC', '00:00:00.000001', '1969-12-31 23:59:59.999999', '""', 'null',
 '{}', '{}', 1, 'NaN',
 '', '000', '1', 0, '0', '00:00+00', '::1/64', '00:00:00:00:00:00', '((1,1))',
 '', '', '', '$', 'empty', '{}', 'pg_type', '0/0',
 '', 'postgres=a*/postgres', '{}', '(sad,"")', '{}', '', '{}');
INSERT INTO samples (ts, metric, id) VALUES ('2020-06-01', 'm', 3);
INSERT INTO samples (ts, metric, id, small, local, d, ints, texts, j, jb)
VALUES ('2020-06-02', 'm', 4, 'NaN', '294276-12-31 23:59:59.999999', '5874897-12-31', '[0:1]={1,2}', '{{a},{b}}', '"\ud800"', '1e999');
