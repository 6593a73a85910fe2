-- The subscriptions and user mappings, with as much of each as is surely no secret: catalog, OID, name and description.
SELECT 6100::oid, oid, subname::text, concat('to ', (SELECT string_agg(name, ', ' ORDER BY name COLLATE "C") FROM unnest(subpublications) name),
  -- A version without this column finds the outer one.
  (SELECT ', of origin ' || nullif(suborigin, 'any') FROM pg_subscription WHERE oid = s.oid))
FROM (SELECT oid, subname, subdbid, subpublications, NULL::text AS suborigin FROM pg_subscription) s
WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())
UNION ALL
SELECT 1418, umid, NULL, coalesce((
  SELECT string_agg(option_name || CASE WHEN option_name IN ('user', 'username') THEN ' ' || quote_literal(option_value) ELSE '' END,
    ', ' ORDER BY option_name COLLATE "C")
  FROM pg_options_to_table(umoptions)), 'none that the role may see')
FROM pg_user_mappings WHERE srvname !~ '^waybill_[0-9a-f]{8}_[0-9a-f]{8}_' -- a lifecycle view's
