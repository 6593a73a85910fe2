package config_test

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"waybill/internal/config"
)

func TestSlipsThatWouldCostDataAreRefused(t *testing.T) {
	t.Setenv("COLD_DIR", "/mnt")
	t.Setenv("UNEXPANDED", "$HOME/cold")
	for _, c := range [][3]string{ // what is replaced, what is typed, and the complaint if there is one
		{"./cold", "$COLD_DIR/cold", "${COLD_DIR}"},
		{"./cold", "/mnt/$unset/cold", "variable unset"},
		{"./cold", "$(pwd)/cold", "variable pwd"},
		{"./cold", "'%DATA%/cold'", "variable DATA"},
		{"./cold", "${UNEXPANDED}", "variable HOME"},
		{"./cold", "s3://$BUCKET/cold", "variable BUCKET"},
		{"./cold", "~bob/cold", "the ~"},
		{"./cold", "s3:/bucket", "s3://bucket/prefix"},
		{"./cold", "s3:bucket", "s3://bucket/prefix"},
		{"./cold", "s3//bucket", "s3://bucket/prefix"},
		{"./cold", "s3:///cold", "no bucket"},
		{"path: logs", "path: gs://logs", "s3://bucket/prefix"},
		{"app@east", "app:$DB_PASSWORD@east", "write ${NAME}"},
		{"links:", "console: {token: $token}\nlinks:", "write ${NAME}"},
		{"to: split", "to: split, max_retained_wal: 8192", "8192MiB"},
		{"3mo", "3mo, ttl: 12m", "12mo"},
		{"3mo", "1d, ttl: 120m", "120mo"},
		{"3mo", "3mo, ttl: 1h", "would delete"},
		{"3mo", "3mo, ttl: 12mo", ""},
		{"3mo", "3mo, ttl: 1y6mo", ""},
		{"3mo", "3mo, ttl: 1d", ""},
		{"3mo", "5m, ttl: 30m", ""},
		{"ttl: 7d", "ttl: 12m", ""},
		{"./cold", "${COLD_DIR}/cold", ""},
		{"./cold", "~/cold", ""},
		{"./cold", "s3://bucket/a:b", ""},
		{"app@east", "app:pa$$W0RD@east", ""},
		{"public.samples", "public.sam$PLES", ""},
		{"to: split", "to: split, max_retained_wal: 1073741824", ""},
	} {
		_, err := config.Parse("waybill.yaml", []byte(strings.Replace(groupFile, c[0], c[1], 1)))
		if (err == nil) != (c[2] == "") || !strings.Contains(fmt.Sprint(err), c[2]) {
			t.Errorf("%s: got %v, want %q", c[1], err, c[2])
		}
	}
}

func TestNoShapeOfYAMLTakesMuchMemory(t *testing.T) {
	numbered := func(format string, count int) string {
		var text strings.Builder
		for i := range count {
			fmt.Fprintf(&text, format, i+1, i)
		}
		return text.String()
	}
	for _, c := range [][2]string{
		{"d: &d\n" + numbered("  k%d: %d\n", 1000) + "sites: {<<: [" + strings.Repeat("*d,", 3000) + "*d]}", "aliases"},
		{"a0: &a0 [x]\n" + numbered("a%d: &a%[1]d [*a%[2]d, *a%[2]d]\n", 80), "aliases"},
		{"a0: &a0 {k: v}\n" + numbered("a%d: &a%[1]d {<<: *a%[2]d, k%[1]d: v}\n", 1000), "aliases"},
		{"a: &a " + strings.Repeat("x", 500_000) + "\nb: [" + strings.Repeat("*a,", 3000) + "]", "aliases"},
		{"a: " + strings.Repeat(`["]",`, 5000), "nested"},
		{strings.Repeat("-  ", 10_000), "nested"},
		{strings.Repeat("? ", 10_000), "nested"},
		{strings.Repeat("k", 100_000) + ": [" + strings.Repeat("1,", 10_000) + "]", "too long"},
		{strings.Repeat("{"+strings.Repeat("k", 250)+": [1, ", 15) + strings.Repeat("1,", 40_000), "too long"},
		{numbered("k%d: %d\n", 50_000), "too many"},
		{numbered("k%d: %d\n", 16_000), "too many"},
		{"a: [" + strings.Repeat("1,", 500_000) + "]", "too many"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := config.Parse("waybill.yaml", []byte(c[0]))
		runtime.ReadMemStats(&after)
		if used := (after.TotalAlloc - before.TotalAlloc) >> 20; used > 200 || !strings.Contains(fmt.Sprint(err), c[1]) {
			t.Errorf("%.30q took %d MiB: %v", c[0], used, err)
		}
	}
}
