CREATE TABLE waybill.copied (
  copy text, table_schema text, table_name text, first_page bigint, end_page bigint NOT NULL,
  layout text NOT NULL, horizon bigint NOT NULL,
  PRIMARY KEY (copy, table_schema, table_name, first_page));
INSERT INTO waybill.format VALUES ('copy', 1);
INSERT INTO waybill.copied VALUES ('first', 'public', 'account', 0, 8192, '7400000000000000000/00000001 16385 16385 1:23,2:23,3:25 ', 731);
