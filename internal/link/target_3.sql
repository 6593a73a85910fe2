-- Patterns for the tables that were renamed out of the link's own, and the ignore list.
ALTER TABLE waybill.link ADD followed text[], ADD ignored text[];
