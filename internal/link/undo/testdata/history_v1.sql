-- Version 1 of the history of table item: an update, and then a deletion of both rows.
CREATE TABLE waybill.history_pages_kl7q3nwui2 (
    number bigint NOT NULL,
    first_lsn pg_lsn NOT NULL,
    last_lsn pg_lsn NOT NULL,
    first_time timestamp with time zone NOT NULL,
    last_time timestamp with time zone NOT NULL,
    terms integer[] NOT NULL,
    summary bytea,
    changes bytea NOT NULL
);
INSERT INTO waybill.history_pages_kl7q3nwui2 VALUES (1, '1/7DE94250', '1/7DE94300', '2026-12-31 10:28:19.570535+00', '2026-12-31 10:28:19.57121+00', '{27837,284040,175792,106087}', '\x0128b52ffd04000102008dc455d084a5ef17e796badbb7fd9803019cd8daeb038cb50a000100000000008ec4558086a5ef178a9cbadbb7fd9803019cd8daeb038cb50a00000200000000244c1d85', '\x0128b52ffd0400ad02004404428dc455d084a5ef17e796badbb7fd9803559cd8daeb038cb50a00027400000001326e740000000374776f428ec4558086a5ef178a9c443174000000036f6e653274776f050040103c91b3aadf568d3012850c27c536ab');
INSERT INTO waybill.history_part VALUES ('history_pages_kl7q3nwui2', (SELECT id FROM waybill.link), 'c2891488-10bf-494f-b162-0fc13a942ba2', 'east', true, false, '2039-06-28 22:28:19.030181+00', '876000:00:00', '{}');
INSERT INTO waybill.history_shape VALUES ('history_pages_kl7q3nwui2', -7144720105911569142, 'public.item', 17563, 'public.item', 'public.item', '{id,name}', '{1,2}', '{id}');
