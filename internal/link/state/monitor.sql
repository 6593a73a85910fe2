-- A lane as a member of pg_monitor may see it. Keys, errors and definitions can quote users' rows,
-- so this lists what may be shown, and of any such text says only that there is one.
CREATE FUNCTION waybill.monitor_lane(link_id text, source_key text, job_name text, mirror_phase int2) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  hidden CONSTANT text := 'the details are hidden from this role';
  unfollowed jsonb;
BEGIN
  IF to_regclass('waybill.mirror_object') IS NOT NULL THEN
    SELECT jsonb_agg(coalesce(convert_from((to_jsonb(o) ->> 'alarm')::bytea, 'UTF8'), '')) INTO unfollowed
    FROM waybill.mirror_object o JOIN waybill.mirror m USING (link, source)
    WHERE link = link_id AND source = source_key AND o.problem IS NOT NULL AND m.phase = mirror_phase;
  END IF;
  RETURN jsonb_build_object(
    'unfollowed', unfollowed,
    'position', (
      SELECT jsonb_build_object('lsn', (lsn - '0/0')::int8, 'ship_time', ship_time, 'rows_applied', rows_applied)
      FROM waybill.cursor WHERE link = link_id AND source = source_key),
    'record', (
      SELECT jsonb_build_object('phase', phase, 'polled', polled, 'recovery', recovery,
        'blocked', CASE WHEN blocked <> '' THEN 'the target rejects a transaction, and ' || hidden END,
        'held', CASE WHEN held <> '' THEN 'a recovery is held, and ' || hidden END,
        'recoveries', recoveries, 'rows_recovered', rows_recovered, 'rows_saved', rows_saved,
        'rows_discarded', rows_discarded, 'rows_drifted', rows_drifted, 'ranges_gained', ranges_gained)
      FROM waybill.lane WHERE link = link_id AND source = source_key),
    'report', (
      SELECT jsonb_build_object('owner', owner, 'state', state, 'backlog', backlog, 'progress', progress,
        'working', working, 'age', extract(epoch FROM clock_timestamp() - seen_at),
        'reason', CASE WHEN reason = '' OR state IN ('copying', 'recovering') THEN reason ELSE hidden END,
        'notes', (SELECT jsonb_object_agg(key, CASE key WHEN 'max_retained_wal' THEN value ELSE hidden END) FROM jsonb_each_text(notes)))
      FROM waybill.job_status WHERE job = job_name),
    'verdict', (
      SELECT jsonb_build_object('verified_at', verified_at, 'age', extract(epoch FROM clock_timestamp() - verified_at),
        'recoveries', recoveries, 'rows_drifted', rows_drifted, 'ranges_gained', ranges_gained,
        'differences', (
          SELECT jsonb_agg(jsonb_strip_nulls(jsonb_build_object('table', d -> 'table', 'missing', d -> 'missing', 'extra', d -> 'extra',
            'changed', d -> 'changed', 'ignore', d -> 'ignore', 'detail', split_part(d ->> 'detail', ':', 1) || ': ' || hidden)))
          FROM jsonb_array_elements(nullif(differences, 'null')) d),
        'remarks', (
          SELECT jsonb_agg(jsonb_strip_nulls(jsonb_build_object('kind', r -> 'kind', 'name', r -> 'name', 'shard', r -> 'shard',
            'ignore', r -> 'ignore', 'detail', hidden)))
          FROM jsonb_array_elements(nullif(remarks, 'null')) r))
      FROM waybill.verdict WHERE link = link_id AND source = source_key));
END $$;

REVOKE ALL ON FUNCTION waybill.monitor_lane FROM PUBLIC;
GRANT EXECUTE ON FUNCTION waybill.monitor_lane TO pg_monitor;
