-- The users' objects that only pg_dump can recreate: catalog, OID, owner, and a digest of what ALTER can change.
SELECT catalog, id, owner, md5(details) FROM (
  SELECT tableoid, oid, oprowner, NULL::text FROM pg_operator
  UNION ALL SELECT tableoid, oid, opcowner, NULL FROM pg_opclass
  UNION ALL SELECT tableoid, oid, opfowner, NULL FROM pg_opfamily
  UNION ALL SELECT tableoid, oid, NULL, NULL FROM pg_cast
  UNION ALL SELECT tableoid, oid, conowner, NULL FROM pg_conversion
  UNION ALL SELECT tableoid, oid, lanowner, NULL FROM pg_language
  UNION ALL SELECT tableoid, oid, NULL, NULL FROM pg_transform
  UNION ALL SELECT tableoid, oid, NULL, NULL FROM pg_am
  UNION ALL SELECT tableoid, oid, cfgowner, (SELECT string_agg(maptokentype || ' ' || mapdict::regdictionary, ' ' ORDER BY maptokentype, mapseqno)
    FROM pg_ts_config_map WHERE mapcfg = oid) FROM pg_ts_config
  UNION ALL SELECT tableoid, oid, dictowner, dictinitoption FROM pg_ts_dict
  UNION ALL SELECT tableoid, oid, NULL, NULL FROM pg_ts_parser
  UNION ALL SELECT tableoid, oid, NULL, NULL FROM pg_ts_template
  UNION ALL SELECT tableoid, oid, fdwowner, fdwoptions::text FROM pg_foreign_data_wrapper
  UNION ALL SELECT tableoid, oid, srvowner, srvoptions::text FROM pg_foreign_server WHERE srvname !~ '^waybill_'
  UNION ALL SELECT 1418, umid, NULL, NULL FROM pg_user_mappings WHERE srvname !~ '^waybill_'
  UNION ALL SELECT tableoid, oid, typowner, NULL FROM pg_type WHERE typtype = 'b' AND typarray <> 0
) other(catalog, id, owner, details) WHERE id >= 16384
