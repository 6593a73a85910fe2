-- Tables for the property test. A column's comment is the expression that makes
-- its random values; a column without one takes its default.
CREATE FUNCTION pick(VARIADIC options text[]) RETURNS text LANGUAGE sql VOLATILE
  AS $$ SELECT options[1 + floor(random() * cardinality(options))::int] $$;
CREATE FUNCTION below(n int) RETURNS int LANGUAGE sql VOLATILE AS $$ SELECT floor(random() * n)::int $$;
CREATE FUNCTION toasted() RETURNS text LANGUAGE sql VOLATILE
  AS $$ SELECT public.pick(NULL, 'short', repeat(md5(random()::text), 80), repeat('same', 640)) $$;
CREATE FUNCTION awkward() RETURNS text LANGUAGE sql VOLATILE
  AS $$ SELECT public.pick(NULL, '', ' ', 'NULL', '\N', '\.', E'a\tb\r\nc', '"', '\', '{x,y}', 'it''s', 'größe') $$;
CREATE FUNCTION span() RETURNS int4range LANGUAGE sql VOLATILE
  AS $$ SELECT int4range(n, n + 2) FROM public.below(400) n WHERE n % 2 = 0 OR n < 99 $$;
CREATE FUNCTION attempt(statement text) RETURNS void LANGUAGE plpgsql
  AS $$ BEGIN EXECUTE statement; EXCEPTION WHEN integrity_constraint_violation THEN NULL; END $$;

CREATE TYPE mood AS ENUM ('low', 'High tide', 'NULL');
CREATE DOMAIN temper AS mood NOT NULL;
CREATE DOMAIN brief AS varchar(3) NOT NULL CHECK (VALUE <> 'bad');
CREATE DOMAIN briefer AS brief;
CREATE TYPE pair AS (n int, m mood);
CREATE EXTENSION citext;

CREATE TABLE plain (id int PRIMARY KEY, n bigint, note text);
COMMENT ON COLUMN plain.id IS $$below(400) - 50$$;
COMMENT ON COLUMN plain.n IS $$below(9)$$;
COMMENT ON COLUMN plain.note IS $$awkward()$$;

CREATE TABLE heir (extra int, PRIMARY KEY (id)) INHERITS (plain);
COMMENT ON COLUMN heir.id IS $$below(400) - 50$$;
COMMENT ON COLUMN heir.extra IS $$below(9)$$;

CREATE TABLE toast (a text, id int, b text, n int, tag text, PRIMARY KEY (id, tag));
ALTER TABLE toast ALTER a SET STORAGE EXTERNAL, ALTER b SET STORAGE EXTERNAL, ALTER tag SET STORAGE EXTERNAL;
COMMENT ON COLUMN toast.id IS $$below(200)$$;
COMMENT ON COLUMN toast.tag IS $$pick('x', 'y', repeat('a key out of line ', 120))$$;
COMMENT ON COLUMN toast.a IS $$toasted()$$;
COMMENT ON COLUMN toast.b IS $$toasted()$$;
COMMENT ON COLUMN toast.n IS $$below(9)$$;

CREATE TABLE toast_full (LIKE toast INCLUDING ALL);
ALTER TABLE toast_full REPLICA IDENTITY FULL;

CREATE TABLE toast_keyless (LIKE toast INCLUDING COMMENTS INCLUDING STORAGE);
ALTER TABLE toast_keyless REPLICA IDENTITY FULL;

CREATE TABLE lookalike (amount numeric, word citext, n int, PRIMARY KEY (amount, word));
COMMENT ON COLUMN lookalike.amount IS $$round(below(60), below(3))$$;
COMMENT ON COLUMN lookalike.word IS $$pick('a', 'A', 'b')$$;
COMMENT ON COLUMN lookalike.n IS $$below(9)$$;

CREATE TABLE two_keys (id int PRIMARY KEY, badge int UNIQUE, during int4range, body text, EXCLUDE USING gist (during WITH &&));
ALTER TABLE two_keys ALTER body SET STORAGE EXTERNAL;
COMMENT ON COLUMN two_keys.id IS $$below(200)$$;
COMMENT ON COLUMN two_keys.badge IS $$below(120)$$;
COMMENT ON COLUMN two_keys.during IS $$span()$$;
COMMENT ON COLUMN two_keys.body IS $$toasted()$$;

CREATE TABLE by_index (id int PRIMARY KEY, card int NOT NULL UNIQUE, n int);
ALTER TABLE by_index REPLICA IDENTITY USING INDEX by_index_card_key;
COMMENT ON COLUMN by_index.id IS $$below(200)$$;
COMMENT ON COLUMN by_index.card IS $$below(200)$$;
COMMENT ON COLUMN by_index.n IS $$below(9)$$;

-- The test makes the target's identity differ from this one.
CREATE TABLE other_identity (LIKE by_index INCLUDING ALL);
ALTER TABLE other_identity REPLICA IDENTITY USING INDEX other_identity_card_key;

CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, n int);
ALTER TABLE deferred REPLICA IDENTITY FULL;
COMMENT ON COLUMN deferred.id IS $$below(200)$$;
COMMENT ON COLUMN deferred.n IS $$below(3)$$;

CREATE TABLE duplicates (n int, amount numeric, note text);
ALTER TABLE duplicates REPLICA IDENTITY FULL;
COMMENT ON COLUMN duplicates.n IS $$pick(NULL, '1', '2')$$;
COMMENT ON COLUMN duplicates.amount IS $$pick('1.0', '1.00')$$;
COMMENT ON COLUMN duplicates.note IS $$pick(NULL, '')$$;

CREATE TABLE no_equality (doc json, spot point, plot box, page xml, f float8, span interval, list int[]);
ALTER TABLE no_equality REPLICA IDENTITY FULL;
COMMENT ON COLUMN no_equality.doc IS $$pick(NULL, 'null', '{"n": 1}', '{"n":1}')$$;
COMMENT ON COLUMN no_equality.spot IS $$pick('(1,1)', '(1,1.0000001)')$$;
COMMENT ON COLUMN no_equality.plot IS $$pick('(2,2),(0,0)', '(4,1),(0,0)')$$;
COMMENT ON COLUMN no_equality.page IS $$pick(NULL, '<a/>', 'loose <b/>')$$;
COMMENT ON COLUMN no_equality.f IS $$pick('0', '-0', 'NaN')$$;
COMMENT ON COLUMN no_equality.span IS $$pick('1 day', '24 hours')$$;
COMMENT ON COLUMN no_equality.list IS $$pick('{1}', '[0:0]={1}')$$;

CREATE TABLE always_key (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int, body text);
ALTER TABLE always_key ALTER body SET STORAGE EXTERNAL;
COMMENT ON COLUMN always_key.n IS $$below(9)$$;
COMMENT ON COLUMN always_key.body IS $$toasted()$$;

CREATE TABLE always_other (code int PRIMARY KEY, serial_no bigint GENERATED ALWAYS AS IDENTITY, body text);
ALTER TABLE always_other ALTER body SET STORAGE EXTERNAL;
COMMENT ON COLUMN always_other.code IS $$below(200)$$;
COMMENT ON COLUMN always_other.body IS $$toasted()$$;

CREATE TABLE always_keyless (serial_no int GENERATED ALWAYS AS IDENTITY, n int);
ALTER TABLE always_keyless REPLICA IDENTITY FULL;
COMMENT ON COLUMN always_keyless.n IS $$below(9)$$;

CREATE TABLE derived (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (n * 2) STORED, n int);
COMMENT ON COLUMN derived.id IS $$below(200)$$;
COMMENT ON COLUMN derived.n IS $$below(9)$$;

CREATE TABLE derived_key (id int GENERATED ALWAYS AS (n + 1) STORED PRIMARY KEY, n int, note text);
ALTER TABLE derived_key REPLICA IDENTITY FULL;
COMMENT ON COLUMN derived_key.n IS $$below(200)$$;
COMMENT ON COLUMN derived_key.note IS $$awkward()$$;

CREATE TABLE no_columns ();
ALTER TABLE no_columns REPLICA IDENTITY FULL;

CREATE TABLE key_only (m temper, id int, PRIMARY KEY (m, id));
COMMENT ON COLUMN key_only.m IS $$pick('low', 'High tide', 'NULL')$$;
COMMENT ON COLUMN key_only.id IS $$below(80)$$;

CREATE TABLE scalars (id uuid PRIMARY KEY, code char(3), bits bit(4), name briefer, price numeric(6, 2), p pair, m mood,
  during tstzrange, raw bytea, c "char", doc jsonb);
COMMENT ON COLUMN scalars.id IS $$md5(below(200)::text)$$;
COMMENT ON COLUMN scalars.code IS $$pick(NULL, 'a', 'abc')$$;
COMMENT ON COLUMN scalars.bits IS $$pick('0101', '1110')$$;
COMMENT ON COLUMN scalars.name IS $$pick('', 'abc')$$;
COMMENT ON COLUMN scalars.price IS $$pick('1.5', 'NaN')$$;
COMMENT ON COLUMN scalars.p IS $$pick(NULL, '(,)', '(1,"High tide")')$$;
COMMENT ON COLUMN scalars.m IS $$pick(NULL, 'NULL', 'low')$$;
COMMENT ON COLUMN scalars.during IS $$pick('empty', '[2020-01-01,infinity)')$$;
COMMENT ON COLUMN scalars.raw IS $$pick(NULL, '', '\x005c22ff')$$;
COMMENT ON COLUMN scalars.c IS $$pick('', 'x', '\')$$;
COMMENT ON COLUMN scalars.doc IS $$to_jsonb(awkward())$$;

CREATE TABLE arrays (id int[] PRIMARY KEY, grid int[], moods mood[], pairs pair[], notes text[], plot box);
COMMENT ON COLUMN arrays.id IS $$ARRAY[below(20), below(20)]$$;
COMMENT ON COLUMN arrays.grid IS $$pick(NULL, '{}', '{{1,2},{3,NULL}}', '[0:1]={7,8}')$$;
COMMENT ON COLUMN arrays.moods IS $$pick('{low,NULL,"NULL"}', '{}')$$;
COMMENT ON COLUMN arrays.pairs IS $$pick(NULL, '{"(1,low)",NULL}')$$;
COMMENT ON COLUMN arrays.notes IS $$ARRAY[awkward(), awkward()]$$;
COMMENT ON COLUMN arrays.plot IS $$pick(NULL, '(4,1),(0,0)')$$;

-- aclitem has no binary form, so a binary stream sends it as text among binary values.
CREATE TABLE mixed (id int PRIMARY KEY, rights aclitem, note text);
COMMENT ON COLUMN mixed.id IS $$below(400)$$;
COMMENT ON COLUMN mixed.rights IS $$pick(NULL, '=r/postgres', 'postgres=rw/postgres')$$;
COMMENT ON COLUMN mixed.note IS $$awkward()$$;

CREATE TABLE "it's ""odd"" $1 %s" ("t" int PRIMARY KEY, "u.n" text, "found" int, "n" int, "$2" text, " " int);
COMMENT ON COLUMN "it's ""odd"" $1 %s"."t" IS $$below(200)$$;
COMMENT ON COLUMN "it's ""odd"" $1 %s"."u.n" IS $$awkward()$$;
COMMENT ON COLUMN "it's ""odd"" $1 %s"."n" IS $$below(9)$$;

CREATE TABLE odd_keyless (t int, place int, copies int, image text, nth int, w int, u int);
ALTER TABLE odd_keyless REPLICA IDENTITY FULL;
COMMENT ON COLUMN odd_keyless.t IS $$below(4)$$;
COMMENT ON COLUMN odd_keyless.image IS $$awkward()$$;

CREATE TABLE pair_key (id pair PRIMARY KEY, n int);
COMMENT ON COLUMN pair_key.id IS $$ROW(below(80), pick(NULL, 'low'))$$;
COMMENT ON COLUMN pair_key.n IS $$below(9)$$;

CREATE TABLE word_key (id varchar(8) COLLATE "POSIX" PRIMARY KEY, n int);
COMMENT ON COLUMN word_key.id IS $$awkward() || below(20)$$;
COMMENT ON COLUMN word_key.n IS $$below(9)$$;
