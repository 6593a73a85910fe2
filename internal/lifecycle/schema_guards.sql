-- On the first stage's home and on every shard of the later stages: the trust.Seat
-- of the home whose rows the group moves.
ALTER TABLE waybill.lifecycle_groups ADD source jsonb;

-- The table that had the name at the last run. A former name stays, because files carry it.
ALTER TABLE waybill.lifecycle_tables ADD relation regclass, ADD renamed_to text;

-- A view reads with its owner's rights, but calls this with its reader's, at each query.
CREATE FUNCTION waybill.lifecycle_may_read_all(guarded regclass) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF row_security_active(guarded) THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('row security limits what role %I sees of %s, and this view would show every row', current_user, guarded),
      HINT = 'Read the table itself, or use a role with BYPASSRLS.';
  END IF;
  RETURN true;
END $$;
GRANT EXECUTE ON FUNCTION waybill.lifecycle_may_read_all TO PUBLIC;
