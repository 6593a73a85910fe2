package demo

import "strings"

const (
	samplesSQL = `
CREATE TABLE metrics (name text PRIMARY KEY);
INSERT INTO metrics VALUES ('van_speed'), ('fax_queue');
CREATE TABLE samples (at timestamptz, metric text, van int, value float8) PARTITION BY RANGE (at);
DO $$ DECLARE day timestamptz; BEGIN
  FOR day IN SELECT date_trunc('day', now(), 'UTC') - age * interval '24 hours' FROM unnest('{0, 10, 60}'::int[]) age LOOP
    EXECUTE format('CREATE TABLE %I PARTITION OF samples FOR VALUES FROM (%L) TO (%L)',
      to_char(day, '"samples_"YYYYMMDD'), day, day + interval '24 hours');
    INSERT INTO samples SELECT day + i * interval '8 s', name, i % 50, i % 90 FROM metrics, generate_series(1, 10000) i;
  END LOOP;
END $$`

	tiersFile = `sites: {hot: "${HOT}", warm: "${WARM}"}
groups:
  fleet:
    tables: [public.samples]
    subject: {column: metric, registry: public.metrics, key: name}
    fields: [value]
    entity: [van]
    stages:
      - {name: hot, site: hot, segment: 1d, ttl: 7d}
      - {name: warm, site: warm, segment: 7d, ttl: 30d}
      - {name: cold, store: ./cold, segment: 30d}
`
)

func ageOut(s *stage) {
	hot, warm := s.create(s.east, "hot"), s.create(s.west, "warm")
	s.exec(hot, samplesSQL)
	s.file("tiers.yaml", tiersFile)
	old := s.digest(hot, "(SELECT * FROM samples WHERE at < now() - interval '7 days')")
	s.say("Hot has samples from today, 10 days ago and 60 days ago. Rows stay 7 days there, then 30 in warm, then become Parquet.")
	s.sql(hot, "DELETE FROM metrics WHERE name = 'fax_queue'")
	report := s.waybill(0, "lifecycle run -c tiers.yaml")
	s.check(strings.Contains(report, "fax_queue 20000") && s.value(warm, "SELECT count(*) FROM samples") == "10000",
		"the deleted metric's rows were archived, and the other metric moved on")
	s.waybill(0, "lifecycle restore -c tiers.yaml --since 2000-01-01")
	s.unseen(0, "lifecycle restore -c tiers.yaml --subject fax_queue")
	s.check(s.digest(warm, "samples") == old && s.value(hot, "SELECT count(*) FROM samples") == "20000",
		"with the archive restored too, warm holds exactly the rows that left hot")
}
