-- The users' operators, casts, text search objects, foreign servers and the like: catalog, OID and last writer.
SELECT * FROM (
  SELECT tableoid, oid, xmin FROM pg_operator WHERE oprcode::oid <> 0
  UNION ALL SELECT tableoid, oid, xmin FROM pg_opclass
  UNION ALL SELECT tableoid, oid, xmin FROM pg_opfamily
  UNION ALL SELECT tableoid, oid, xmin FROM pg_cast
  UNION ALL SELECT tableoid, oid, xmin FROM pg_conversion
  UNION ALL SELECT tableoid, oid, xmin FROM pg_language
  UNION ALL SELECT tableoid, oid, xmin FROM pg_transform
  UNION ALL SELECT tableoid, oid, xmin FROM pg_am
  UNION ALL SELECT tableoid, oid, xmin FROM pg_ts_config
  UNION ALL SELECT tableoid, oid, xmin FROM pg_ts_dict
  UNION ALL SELECT tableoid, oid, xmin FROM pg_ts_parser
  UNION ALL SELECT tableoid, oid, xmin FROM pg_ts_template
  UNION ALL SELECT tableoid, oid, xmin FROM pg_foreign_data_wrapper
  UNION ALL SELECT tableoid, oid, xmin FROM pg_foreign_server WHERE srvname !~ '^waybill_[0-9a-f]{8}_[0-9a-f]{8}_' -- a lifecycle view's
  UNION ALL SELECT 1418, umid, NULL FROM pg_user_mappings WHERE srvname !~ '^waybill_[0-9a-f]{8}_[0-9a-f]{8}_'
  UNION ALL SELECT tableoid, oid, xmin FROM pg_type WHERE typtype = 'b' AND typarray <> 0
) other(catalog, id, writer) WHERE id >= 16384
