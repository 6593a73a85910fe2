-- What both ends of a link are judged by. It waits for no lock on a user's table.
SELECT json_build_object(
  'pid', pg_backend_pid(),
  'cluster', concat(pg_postmaster_start_time(), ' ', current_setting('port')),
  'database', current_database(),
  'role', current_user,
  'version', current_setting('server_version_num')::int,
  'encoding', current_setting('server_encoding'),
  'standby', pg_is_in_recovery(),
  'superuser', r.rolsuper,
  'bypass_rls', r.rolsuper OR r.rolbypassrls,
  'replication', r.rolsuper OR r.rolreplication,
  'wal_level', current_setting('wal_level'),
  'max_slots', current_setting('max_replication_slots')::int,
  'used_slots', (SELECT count(*) FROM pg_get_replication_slots()),
  'max_senders', current_setting('max_wal_senders')::int,
  'max_prepared', current_setting('max_prepared_transactions')::int,
  'max_locks', current_setting('max_locks_per_transaction')::int,
  'max_connections', current_setting('max_connections')::int,
  'wal_unbounded', current_setting('max_slot_wal_keep_size') = '-1',
  'hollow', EXISTS (SELECT FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
                    WHERE (nspname, relname) = ('waybill', 'format') AND pg_relation_size(pg_class.oid) = 0),
  'foreign_owner', (SELECT pg_get_userbyid(nspowner) FROM pg_namespace
                    WHERE nspname = 'waybill' AND NOT pg_has_role(nspowner, 'USAGE')))
FROM pg_roles r WHERE r.rolname = current_user
