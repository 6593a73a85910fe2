-- The users' objects that only pg_dump can recreate: catalog, OID and owner.
SELECT * FROM (
  SELECT tableoid, oid, oprowner FROM pg_operator
  UNION ALL SELECT tableoid, oid, opcowner FROM pg_opclass
  UNION ALL SELECT tableoid, oid, opfowner FROM pg_opfamily
  UNION ALL SELECT tableoid, oid, NULL FROM pg_cast
  UNION ALL SELECT tableoid, oid, conowner FROM pg_conversion
  UNION ALL SELECT tableoid, oid, lanowner FROM pg_language
  UNION ALL SELECT tableoid, oid, NULL FROM pg_transform
  UNION ALL SELECT tableoid, oid, NULL FROM pg_am
  UNION ALL SELECT tableoid, oid, cfgowner FROM pg_ts_config
  UNION ALL SELECT tableoid, oid, dictowner FROM pg_ts_dict
  UNION ALL SELECT tableoid, oid, NULL FROM pg_ts_parser
  UNION ALL SELECT tableoid, oid, NULL FROM pg_ts_template
  UNION ALL SELECT tableoid, oid, fdwowner FROM pg_foreign_data_wrapper
  UNION ALL SELECT tableoid, oid, srvowner FROM pg_foreign_server WHERE srvname !~ '^waybill_'
  UNION ALL SELECT tableoid, oid, typowner FROM pg_type WHERE typtype = 'b' AND typarray <> 0
) other WHERE oid >= 16384
