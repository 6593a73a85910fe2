-- A group as a member of pg_monitor may see it: counts, and no subject, condition or error, which could quote a row.
CREATE FUNCTION waybill.monitor_group(wanted text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN coalesce((
    SELECT jsonb_build_object('last_run', last_report -> 'generated_at', 'summary', last_report -> 'summary',
      'errors', jsonb_array_length(nullif(last_report -> 'errors', 'null')),
      'damaged', (SELECT count(*) FROM waybill.lifecycle_files WHERE group_name = wanted AND damage <> ''))
    FROM waybill.lifecycle_groups WHERE name = wanted), '{}');
END $$;

REVOKE ALL ON FUNCTION waybill.monitor_group FROM PUBLIC;
GRANT EXECUTE ON FUNCTION waybill.monitor_group TO pg_monitor;
