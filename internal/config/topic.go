package config

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"waybill/internal/bucket"
	"waybill/internal/link"
	"waybill/internal/site"
	"waybill/internal/timers"
	"waybill/internal/timers/sink"
)

// sinkKeys lists the keys that belong to each kind of subscription.
var sinkKeys = map[string][]string{
	"webhook": {"secret"},
	"nats":    {"subject", "credentials", "tls_ca", "tls_cert", "tls_key"},
	"kafka":   {"topic", "tls", "tls_ca", "tls_cert", "tls_key", "sasl", "user", "password"},
}

func (f *File) readTopics(section value) {
	for _, v := range section.entries() {
		spec := f.readTopic(v)
		spec.Linked = f.linkedTo(spec.Site)
		if !v.failed() {
			v.check(spec.Validate())
		}
		f.Topics = append(f.Topics, spec)
	}
}

func (f *File) readTopic(v value) timers.Spec {
	keys := v.fields("site", "subscriptions", "senders", "store", "retention", "max_payload", "max_retained_wal",
		"max_buckets", "bucket_entries", "segment_entries", "segment_span")
	spec := timers.Spec{
		Name:           v.name(),
		Site:           f.site(keys.require("site")),
		Senders:        keys.get("senders").texts(),
		Store:          readTopicStore(keys.get("store")),
		Retention:      keys.get("retention").duration(),
		MaxPayload:     keys.get("max_payload").size(),
		MaxRetainedWAL: parsed(keys.get("max_retained_wal"), ParseWALLimit),
		Buckets: bucket.Options{
			MaxBuckets:     atLeastOne(keys.get("max_buckets")),
			SealEntries:    atLeastOne(keys.get("bucket_entries")),
			SegmentEntries: atLeastOne(keys.get("segment_entries")),
			SegmentSpan:    keys.get("segment_span").duration(),
		},
		DataDir: f.DataDir,
		Node:    f.Node,
	}
	for _, entry := range keys.require("subscriptions").entries() {
		sub := readSubscription(entry, spec.Name)
		if !entry.failed() {
			entry.check(sub.Validate())
		}
		spec.Subscriptions = append(spec.Subscriptions, sub)
	}
	return spec
}

func readTopicStore(v value) string {
	if v.place() == timers.InDatabase {
		return timers.InDatabase
	}
	return v.location()
}

// linkedTo lists the other sites that the file's links join to one, at any remove and in either direction.
func (f *File) linkedTo(start site.Site) []site.Site {
	found := []site.Site{start}
	for i := 0; i < len(found); i++ {
		for _, l := range f.Links {
			for _, way := range []link.Spec{l, l.Reversed()} {
				known := slices.ContainsFunc(found, func(s site.Site) bool { return s.Name == way.To.Name })
				if way.From.Name == found[i].Name && !known {
					found = append(found, way.To)
				}
			}
		}
	}
	return found[1:]
}

func readHeaders(section value) sink.Headers {
	var headers sink.Headers
	for _, v := range section.entries() {
		if headers == nil {
			headers = sink.Headers{}
		}
		headers[v.name()] = v.text()
	}
	return headers
}

// atLeastOne reads a count for which 0 would mean nothing, and not the default.
func atLeastOne(v value) int {
	const limit = 10_000_000
	n := v.count()
	if v.present() && (n < 1 || n > limit) {
		v.fail(fmt.Sprintf("%s must be between 1 and %d", v.label(), limit), "change it, or remove the key for the default")
	}
	return int(n)
}

func readSubscription(v value, topic string) timers.Subscription {
	kinds := slices.Sorted(maps.Keys(sinkKeys))
	known := append([]string{"concurrency", "timeout", "max_attempts", "backoff", "max_backoff", "headers"}, kinds...)
	for _, kind := range kinds {
		for _, key := range sinkKeys[kind] {
			if !slices.Contains(known, key) {
				known = append(known, key)
			}
		}
	}
	keys := v.fields(known...)
	sub := timers.Subscription{
		Name:        v.name(),
		Headers:     readHeaders(keys.get("headers")),
		Concurrency: atLeastOne(keys.get("concurrency")),
		Timeout:     keys.get("timeout").duration(),
		MaxAttempts: atLeastOne(keys.get("max_attempts")),
		Backoff:     keys.get("backoff").duration(),
		MaxBackoff:  keys.get("max_backoff").duration(),
	}
	for _, kind := range kinds {
		if keys.has(kind) && sub.Target != nil {
			v.fail("subscription "+sub.Name+" has more than one of webhook, nats and kafka", "make a subscription for each")
		} else if keys.has(kind) {
			sub.Target = readTarget(keys, kind, topic)
		}
	}
	for _, kind := range kinds {
		for _, key := range sinkKeys[kind] {
			usedHere := func(kind string) bool { return keys.has(kind) && slices.Contains(sinkKeys[kind], key) }
			if keys.has(key) && !slices.ContainsFunc(kinds, usedHere) {
				v.fail(key+" belongs to a subscription with "+kind, "add "+kind+", or remove "+key)
			}
		}
	}
	return sub
}

func readTarget(keys fields, kind, topic string) sink.Target {
	address := keys.require(kind)
	switch kind {
	case "nats":
		return sink.NATS{
			Servers: address.texts(), Subject: cmp.Or(keys.get("subject").text(), topic),
			Credentials: keys.get("credentials").path(), Files: readClientTLS(keys),
		}
	case "kafka":
		return sink.Kafka{
			Brokers: address.texts(), Topic: cmp.Or(keys.get("topic").text(), topic), TLS: keys.get("tls").boolean(),
			SASL: keys.get("sasl").text(), User: keys.get("user").text(), Password: keys.get("password").text(),
			Files: readClientTLS(keys),
		}
	}
	secret := keys.get("secret").text()
	if keys.has("secret") && secret == "" {
		address.fail("the webhook's secret is empty", "set it, or remove the key to send unsigned requests")
	}
	return sink.Webhook{URL: address.text(), Secret: secret}
}
