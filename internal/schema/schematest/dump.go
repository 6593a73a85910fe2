// Package schematest makes random schema changes, and compares two databases'
// schemas by pg_dump, which shares no code with Waybill.
package schematest

import (
	"context"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"waybill/internal/localpg"
	"waybill/internal/pgtest"
)

var (
	noise = regexp.MustCompile(`(?m)^(--|\\(un)?restrict|SET |SELECT pg_catalog.set_config).*$`)
	ours  = regexp.MustCompile(`^(CREATE|ALTER) (EVENT TRIGGER|PUBLICATION) "?waybill_`)

	// What differs between versions: 18 names NOT NULL constraints, and 16 leaves out a view's needless qualifiers.
	notNullName = regexp.MustCompile(`CONSTRAINT ("([^"]|"")*"|\S+) NOT NULL`)
	qualifier   = regexp.MustCompile(`\b\w+\.(\w+)`)

	installs = sync.OnceValue(func() []localpg.Install { return localpg.Find(context.Background(), "pg_dump") })
)

// Equal fails the test unless pg_dump --schema-only prints the same statements
// for the source as for each target, apart from Waybill's own objects. The
// targets must be of one version.
func Equal(t testing.TB, source *pgtest.DB, targets ...*pgtest.DB) {
	t.Helper()
	equal(t, source, targets, false)
}

// Alike is Equal for a target that followed by comparing catalogs, which do not
// say whether a parent or its child got a column first. It also ignores REPLICA
// IDENTITY FULL, which dropping a link takes back on the source alone.
func Alike(t testing.TB, source *pgtest.DB, targets ...*pgtest.DB) {
	t.Helper()
	equal(t, source, targets, true)
}

func equal(t testing.TB, source *pgtest.DB, targets []*pgtest.DB, loose bool) {
	t.Helper()
	const major = "SELECT current_setting('server_version_num')::int / 10000"
	exact := source.Value(major) == targets[0].Value(major)
	want := dump(t, source, exact, loose)
	for _, target := range targets {
		t.Log("comparing the schema of", target.Name)
		pgtest.SameLines(t, want, dump(t, target, exact, loose))
	}
}

func dump(t testing.TB, db *pgtest.DB, exact, loose bool) []string {
	t.Helper()
	newest := installs()[len(installs())-1]
	output, err := exec.CommandContext(t.Context(), newest.Path("pg_dump"), "--schema-only", "--exclude-schema=waybill", db.URL()).CombinedOutput()
	if err != nil {
		t.Fatalf("pg_dump: %v\n%s", err, output)
	}
	var statements []string
	for statement := range strings.SplitSeq(noise.ReplaceAllString(string(output), ""), ";\n") {
		if lines := strings.Split(strings.TrimSpace(statement), "\n"); loose && strings.HasPrefix(lines[0], "CREATE TABLE") {
			slices.Sort(lines[1:])
			statement = strings.ReplaceAll(strings.Join(lines, " "), ",", "")
		}
		statement = strings.Join(strings.Fields(statement), " ")
		if !exact {
			statement = notNullName.ReplaceAllString(statement, "NOT NULL")
			if head, query, isView := strings.Cut(statement, " AS SELECT "); isView {
				statement = head + " AS SELECT " + qualifier.ReplaceAllString(query, "$1")
			}
		}
		if statement != "" && !ours.MatchString(statement) && (!loose || !strings.HasSuffix(statement, "REPLICA IDENTITY FULL")) {
			statements = append(statements, statement)
		}
	}
	return statements
}
