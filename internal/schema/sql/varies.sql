-- Whether check constraint k may judge one row differently at another time: it reads the clock, or calls what can read anything.
CASE WHEN k.conbin::text ~ 'SQLVALUEFUNCTION' OR EXISTS (
  SELECT FROM regexp_matches(k.conbin::text, 'funcid (\d+)', 'g') called JOIN pg_proc f ON f.oid = called[1]::oid
  WHERE f.provolatile <> 'i' OR f.oid >= 16384 AND f.prolang NOT IN (12, 13)) THEN 't' END
