package config_test

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/config"
)

const topicFile = `sites: {east: "postgres://app@east/shop"}
topics:
  reminders:
    site: east
    %s
    subscriptions:
      %s
`

func TestTopicsAreRead(t *testing.T) {
	spec := parseFile(t, fmt.Sprintf(topicFile, "max_buckets: 7\n    retention: 90d\n    senders: app\n    store: ./ledgers", `
      a: {webhook: "http://127.0.0.1:9000/hook", secret: whsec_YQ==, concurrency: 3, timeout: 2s, max_attempts: 4, backoff: 1m}
      b: {nats: ["nats://n1:4222", "nats://n2:4222"]}
      c: {kafka: ["k1:9092", "k2:9092"], topic: events, tls: true, tls_ca: ca.crt, sasl: plain, user: u, password: p}`)).Topics[0]
	got := fmt.Sprint(spec.Buckets.MaxBuckets, spec.Retention, spec.Senders, spec.Store)
	for _, sub := range spec.Subscriptions {
		got += fmt.Sprintf("\n%s %d %s %d %s %#v", sub.Name, sub.Concurrency, sub.Timeout, sub.MaxAttempts, sub.Backoff, sub.Target)
	}
	const want = `7 2160h0m0s [app]/etc/waybill/ledgers
a 3 2s 4 1m0s sink.Webhook{URL:"http://127.0.0.1:9000/hook", Secret:"whsec_YQ=="}
b 0 0s 0 0s sink.NATS{Servers:[]string{"nats://n1:4222", "nats://n2:4222"}, Subject:"reminders", Credentials:"", Files:certs.Files{CA:"", Cert:"", Key:""}}
c 0 0s 0 0s sink.Kafka{Brokers:[]string{"k1:9092", "k2:9092"}, Topic:"events", TLS:true, Files:certs.Files{CA:"/etc/waybill/ca.crt", Cert:"", Key:""}, SASL:"plain", User:"u", Password:"p"}`
	if got != want {
		t.Errorf("got %s", got)
	}
}

func TestFaultsInTopicsAreNamed(t *testing.T) {
	const hook = `a: {webhook: "http://h/"}`
	for _, c := range []struct{ key, subscription, want string }{
		{"max_buckets: 0", hook, "must be between 1 and"},
		{"max_payload: 1GiB", hook, "over the limit of 16 MiB"},
		{"store: gs://bucket", hook, "s3://bucket/prefix"},
		{"", "{}", "has no subscription"},
		{"", "a: {concurrency: 2}", "it leads nowhere"},
		{"", `a: {webhook: "ftp://u:hunter2@h/"}`, "not an HTTP address"},
		{"", `a: {webhook: "http://h/", secret: ""}`, "secret is empty"},
		{"", `a: {webhook: "http://h/", secret: "whsec_hunter2!"}`, "not base64"},
		{"", `a: {webhook: "http://h/", nats: "nats://n"}`, "more than one of"},
		{"", `a: {webhook: "http://h/", subject: s}`, "subject belongs to a subscription with nats"},
		{"", `a: {webhook: "http://h/", backoff: 1m, max_backoff: 1s}`, "shorter than backoff"},
		{"", `a: {nats: "nats://n", subject: "a.*"}`, "no wildcard"},
		{"", `a: {webhook: "http://h/", tls_ca: ca.crt}`, "tls_ca belongs to a subscription with"},
		{"", `a: {kafka: "k:9092", tls_cert: a.crt}`, "has no tls_key"},
		{"", `a: {kafka: "k:9092", password: hunter2}`, "go together"},
	} {
		_, err := config.Parse("waybill.yaml", fmt.Appendf(nil, topicFile, c.key, c.subscription))
		if text := fmt.Sprint(err); !strings.Contains(text, c.want) || strings.Contains(text, "hunter2") {
			t.Errorf("%s %s: got %s, want %q", c.key, c.subscription, text, c.want)
		}
	}
}
