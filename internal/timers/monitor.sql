-- A topic as a member of pg_monitor may see it: counts, and no key, payload or error, which could quote a message.
CREATE FUNCTION waybill.monitor_topic(topic_number int, job_name text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN jsonb_build_object(
    'outbox_rows', (SELECT count(*) FROM waybill.outbox WHERE leaf BETWEEN 4 * topic_number AND 4 * topic_number + 3),
    'problems', (SELECT cardinality(problems) FROM waybill.topic_state WHERE topic = topic_number),
    'report', (
      SELECT jsonb_build_object('owner', owner, 'age', extract(epoch FROM clock_timestamp() - seen_at))
      FROM waybill.job_status WHERE job = job_name),
    'ledgers', (
      SELECT jsonb_build_object('ledgers', count(*), 'ledger_bytes', sum(bytes), 'damaged_ledgers', count(*) FILTER (WHERE damage <> ''),
        'first_ledger', coalesce(min(id), (SELECT next_ledger FROM waybill.topic_state WHERE topic = topic_number)))
      FROM waybill.topic_ledger WHERE topic = topic_number),
    'subscriptions', (
      SELECT jsonb_object_agg(name, (
        SELECT (totals - 'last_error') || jsonb_build_object('pending', sum(pending), 'dead', sum(dead))
        FROM waybill.topic_account a WHERE a.topic = s.topic AND a.subscription = s.name))
      FROM waybill.topic_subscription s WHERE topic = topic_number));
END $$;

REVOKE ALL ON FUNCTION waybill.monitor_topic FROM PUBLIC;
GRANT EXECUTE ON FUNCTION waybill.monitor_topic TO pg_monitor;
