// Package test checks the built binary from outside, on real servers. Whether
// two databases are equal is judged by plain SQL, never by Waybill.
package test

import (
	"strings"
	"testing"

	"waybill/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func requireText(t *testing.T, output string, wanted ...string) {
	t.Helper()
	for _, text := range wanted {
		if !strings.Contains(output, text) {
			t.Fatalf("%q is missing from:\n%s", text, output)
		}
	}
}

func TestVersion(t *testing.T) {
	requireText(t, harness.New(t).Must("--version").Stdout, "waybill ")
}
