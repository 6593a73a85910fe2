package config_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"waybill/internal/config"
)

const groupFile = `
sites:
  east: postgres://app@east/shop
  attic: postgres://app@attic/shop
  twin: postgres://other@east/shop
  split: {shards: {s1: "postgres://app@s1/shop", s2: "postgres://app@s2/shop"}}
links:
  dr: {from: east, to: split}
lifecycle:
  migration_orphan_policy: discard
  migration_orphan_archive_subdir: kept/here
  stream_root_path: logs
groups:
  metrics:
    catalog: measure
    tables: [public.samples]
    subject: {column: metric, registry: public.metrics, key: name}
    series: {column: series_id, index: public.series, key: id}
    fields: [value]
    entity: [host]
    schedule: "@daily"
    time_zone: Europe/Berlin
    epoch: milliseconds
    stages:
      - {name: hot, site: east, segment: 1d, ttl: 7d}
      - {name: warm, site: attic, segment: 7d, ttl: 30d}
      - {name: cold, store: ./cold, segment: 3mo}
`

func TestAGroupIsRead(t *testing.T) {
	g := parseFile(t, groupFile).Groups[0]
	got := fmt.Sprintln(g.Name, g.Catalog, g.Tables, *g.Subject, *g.Series, g.Fields, g.Entity, g.Schedule, g.Zone, g.Epoch, g.Options)
	for _, s := range g.Stages {
		got += fmt.Sprintln(s.Name, s.Site.Name+s.Store, s.Segment, s.TTL)
	}
	const want = `metrics measure [public.samples] {metric public.metrics name} {series_id public.series id} [value] [host] @daily Europe/Berlin 1ms ` +
		`{discard kept/here /etc/waybill/waybill-data/measure /etc/waybill/logs /etc/waybill/waybill-data/reports false false false }
hot east 1d 168h0m0s
warm attic 7d 720h0m0s
cold /etc/waybill/cold 3mo 0s
`
	if got != want {
		t.Errorf("\n got %s\nwant %s", got, want)
	}
}

func TestBadGroupsAreRefused(t *testing.T) {
	const other = "groups:\n  other: {tables: [samples], stages: [{name: a, site: attic, segment: 1d, ttl: 1d}, {name: b, store: b, segment: 1d}]}"
	for _, c := range [][3]string{
		{"discard", "keep", "archive"},
		{"kept/here", "/etc", "not inside its root"},
		{"kept/here", "a/../../b", "not inside its root"},
		{"  metrics:", "  ../metrics:", "cannot be a name"},
		{"catalog: measure", "catalog: stream", "no fields"},
		{"@daily", "often", "cron"},
		{"@daily", "0 0 30 2 *", "never"},
		{"Europe/Berlin", "Berlin", "not a time zone"},
		{", ttl: 7d", "", "needs a ttl"},
		{"segment: 1d", "segment: 90s", "whole minutes"},
		{"site: attic, segment: 7d", "store: x, segment: 7d", "only the last"},
		{"store: ./cold", "store: gs://bucket", "s3://"},
		{"site: attic", "site: east", "overlaps stage"},
		{"site: attic", "site: twin", "overlap in twin"},
		{"to: split", "to: attic", "link dr and stage warm"},
		{"groups:", other, "group other and stage warm"},
	} {
		_, err := config.Parse("waybill.yaml", []byte(strings.Replace(groupFile, c[0], c[1], 1)))
		if err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s: got %v, want %q", c[1], err, c[2])
		}
	}
}

func TestTwoGroupsCannotShareAView(t *testing.T) {
	const group = "  %s: {tables: [%[1]s.samples], view: true, stages: [{name: hot, site: east, segment: 1d, ttl: 1d}, {name: warm, site: attic, segment: 1d}]}\n"
	path := filepath.Join(t.TempDir(), config.DefaultPath)
	text := "sites: {east: postgres://east/db, attic: postgres://attic/db}\ngroups:\n" + fmt.Sprintf(group, "a") + fmt.Sprintf(group, "b")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := config.Load(path); err == nil || !strings.Contains(err.Error(), "views would have one name") {
		t.Fatal(err)
	}
}
