-- A parcel service: customers, their parcels, and the scans along each parcel's way.
CREATE TYPE stage AS ENUM ('booked', 'in transit', 'delivered');

CREATE TABLE customer (
  id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  name text NOT NULL,
  city text NOT NULL
);

CREATE TABLE parcel (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  sender int NOT NULL REFERENCES customer,
  stage stage NOT NULL DEFAULT 'booked',
  weight_kg numeric(6, 2) NOT NULL,
  label jsonb NOT NULL DEFAULT '{}'
);

-- It has no key, and still replicates.
CREATE TABLE scan (parcel bigint NOT NULL, depot text NOT NULL, at timestamptz NOT NULL DEFAULT now());

INSERT INTO customer (name, city)
SELECT 'Customer ' || i, (ARRAY['Lisbon', 'Oslo', 'Quito', 'Osaka'])[1 + i % 4] FROM generate_series(1, 2000) i;

INSERT INTO parcel (sender, weight_kg, label)
SELECT 1 + i % 2000, i % 3000 / 100.0, jsonb_build_object('fragile', i % 7 = 0) FROM generate_series(1, 50000) i;

GRANT SELECT, INSERT, UPDATE ON customer, parcel, scan TO clerk;
CREATE INDEX ON parcel (sender);
ANALYZE;
