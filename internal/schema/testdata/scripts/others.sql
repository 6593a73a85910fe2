CREATE TABLE note (id int PRIMARY KEY, body text);
INSERT INTO note VALUES (1, 'Running dogs');
CREATE SCHEMA attic;
CREATE EXTENSION pgcrypto; REVOKE EXECUTE ON FUNCTION gen_salt(text) FROM PUBLIC;
CREATE FOREIGN DATA WRAPPER far OPTIONS (debug 'on');
CREATE SERVER there TYPE 'shop' VERSION '1' FOREIGN DATA WRAPPER far OPTIONS (host 'a', port '1');

-- A table that needs what came just before it.
-- stale: found
CREATE TEXT SEARCH DICTIONARY stems (TEMPLATE = snowball, language = english, stopwords = english);
CREATE TEXT SEARCH CONFIGURATION words (COPY = simple);
ALTER TEXT SEARCH CONFIGURATION words ALTER MAPPING FOR asciiword WITH stems;
CREATE FUNCTION abs_cmp(int, int) RETURNS int LANGUAGE sql IMMUTABLE RETURN btint4cmp(abs($1), abs($2));
CREATE FUNCTION abs_lt(int, int) RETURNS boolean LANGUAGE sql IMMUTABLE RETURN abs($1) < abs($2);
CREATE FUNCTION abs_gt(int, int) RETURNS boolean LANGUAGE sql IMMUTABLE RETURN abs($1) > abs($2);
CREATE FUNCTION abs_eq(int, int) RETURNS boolean LANGUAGE sql IMMUTABLE RETURN abs($1) = abs($2);
CREATE OPERATOR |=| (function = abs_eq, leftarg = int, rightarg = int);
CREATE OPERATOR |<| (function = abs_lt, leftarg = int, rightarg = int, commutator = |>|, restrict = scalarltsel);
CREATE OPERATOR |>| (function = abs_gt, leftarg = int, rightarg = int, commutator = |<|);
CREATE OPERATOR CLASS abs_ops FOR TYPE int USING btree AS OPERATOR 1 |<|, OPERATOR 3 |=|, OPERATOR 5 |>|, FUNCTION 1 abs_cmp(int, int), FUNCTION 4 btequalimage(oid);
CREATE TABLE found (id int PRIMARY KEY CHECK (id |<| 99), body text, terms tsvector GENERATED ALWAYS AS (to_tsvector('words', body)) STORED);
CREATE INDEX ON found (id abs_ops);

CREATE TYPE mood AS ENUM ('low', 'high');
CREATE FUNCTION rank(mood) RETURNS int LANGUAGE sql IMMUTABLE RETURN 1;
CREATE CAST (mood AS int) WITH FUNCTION rank(mood) AS ASSIGNMENT;
CREATE CAST (mood AS varchar) WITH INOUT;
CREATE CAST (mood AS json) WITH INOUT;
CREATE CONVERSION latin FOR 'LATIN1' TO 'UTF8' FROM iso8859_1_to_utf8;
CREATE TRUSTED LANGUAGE plain HANDLER plpgsql_call_handler INLINE plpgsql_inline_handler VALIDATOR plpgsql_validator;
CREATE ACCESS METHOD tree TYPE INDEX HANDLER bthandler;
CREATE TEXT SEARCH TEMPLATE bare (INIT = dsimple_init, LEXIZE = dsimple_lexize);
CREATE TEXT SEARCH PARSER split (START = prsd_start, GETTOKEN = prsd_nexttoken, END = prsd_end, LEXTYPES = prsd_lextype);
CREATE TRANSFORM FOR mood LANGUAGE plain (FROM SQL WITH FUNCTION prsd_lextype(internal));
CREATE FOREIGN TABLE remote (id int) SERVER there OPTIONS (name 'r');

ALTER SERVER there VERSION '2' OPTIONS (SET host 'b''c', DROP port, ADD dbname 'shop');
ALTER SERVER there RENAME TO yonder;
ALTER OPERATOR |<| (int, int) SET (RESTRICT = NONE, JOIN = scalarltjoinsel);
ALTER OPERATOR FAMILY abs_ops USING btree ADD OPERATOR 3 = (int, bigint);
ALTER OPERATOR CLASS abs_ops USING btree RENAME TO absolute;
ALTER OPERATOR CLASS absolute USING btree SET SCHEMA attic;
ALTER TEXT SEARCH DICTIONARY stems (stopwords);
ALTER TEXT SEARCH CONFIGURATION words DROP MAPPING FOR url;
ALTER TEXT SEARCH CONFIGURATION words OWNER TO clerk;
COMMENT ON CAST (mood AS int) IS 'by rank';
DROP CAST (mood AS varchar);

-- stale: (doubt)
GRANT USAGE ON FOREIGN SERVER yonder TO clerk;
REVOKE USAGE ON LANGUAGE plain FROM PUBLIC;
ALTER TYPE mood RENAME TO temper;
GRANT EXECUTE ON FUNCTION gen_salt(text) TO PUBLIC;
REVOKE EXECUTE ON FUNCTION crypt(text, text) FROM PUBLIC;
GRANT EXECUTE ON FUNCTION crypt(text, text), pg_reload_conf() TO clerk;
ALTER FOREIGN TABLE remote ALTER id OPTIONS (name '100%');
CREATE INDEX by_length ON note (length(body));
ALTER INDEX by_length ALTER 1 SET STATISTICS 50;
ALTER FUNCTION rank(temper) DEPENDS ON EXTENSION pgcrypto;
