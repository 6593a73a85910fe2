-- The longest that the cold stage's segments have been, in seconds. It bounds a file whose footer cannot be read.
ALTER TABLE waybill.lifecycle_groups ADD longest_cold_segment int8 NOT NULL DEFAULT 0;
