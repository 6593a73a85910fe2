-- A group as a member of pg_monitor may see it: counts, and no subject, condition or error, which could quote a row.
CREATE FUNCTION waybill.monitor_group(wanted text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN coalesce((
    SELECT jsonb_build_object('last_run', last_report -> 'generated_at', 'summary', last_report -> 'summary',
      'errors', jsonb_array_length(nullif(last_report -> 'errors', 'null')),
      'files', (
        SELECT jsonb_agg(jsonb_build_object('archived', archived, 'root', location, 'subdir', subdir, 'bytes', bytes, 'damaged', damage <> '',
          'digest', encode(sha256(convert_to(key, 'UTF8')), 'hex'))) -- the key of an archive's file names its subject
        FROM waybill.lifecycle_files WHERE group_name = wanted))
    FROM waybill.lifecycle_groups WHERE name = wanted), '{}');
END $$;

REVOKE ALL ON FUNCTION waybill.monitor_group FROM PUBLIC;
GRANT EXECUTE ON FUNCTION waybill.monitor_group TO pg_monitor;
