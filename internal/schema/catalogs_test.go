package schema

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"waybill/internal/localpg"
	"waybill/internal/pgtest"
)

// readClasses maps catalog.column, or catalog.*, to its class.
func readClasses(t *testing.T) map[string]string {
	text, err := os.ReadFile("testdata/catalogs.txt")
	pgtest.Must(t, err)
	classes := map[string]string{}
	for line := range strings.Lines(string(text)) {
		fields := strings.Fields(line)
		if len(fields) == 0 || fields[0] == "#" {
			continue
		}
		for _, column := range fields[2:] {
			name := fields[0] + "." + column
			if classes[name]+classes[fields[0]+".*"] != "" {
				t.Errorf("%s is in two classes", name)
			}
			classes[name] = fields[1]
		}
	}
	return classes
}

func TestEveryColumnOfEveryCatalogIsCarriedOrNamed(t *testing.T) {
	classes := readClasses(t)
	for _, install := range localpg.Find(t.Context(), "initdb") {
		role := "target"
		if install.Major == pgtest.SourceInstall(t).Major {
			role = "source"
		}
		db := pgtest.Open(t, pgtest.Shared(t, role, install), "postgres")
		for _, name := range db.Query(`SELECT relname || '.' || attname FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
			WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind = 'r' AND attnum > 0`) {
			catalog, _, _ := strings.Cut(name, ".")
			if classes[name]+classes[catalog+".*"] == "" {
				t.Errorf("PostgreSQL %d has %s, which is in no class", install.Major, name)
			}
		}
	}
}

func TestTheQueriesReadWhatTheirClassesSay(t *testing.T) {
	words := map[string]bool{}
	for _, word := range regexp.MustCompile(`\w+`).FindAllString(fmt.Sprint(slices.Collect(maps.Values(describeSQL))), -1) {
		words[word] = true
	}
	// These are read through a view, or through pg_depend.
	words["pg_user_mapping"] = words["pg_user_mappings"]
	words["pg_publication_namespace"] = words["6237"]
	for name, class := range readClasses(t) {
		catalog, needed, _ := strings.Cut(name, ".")
		switch {
		case class == "implied" || class == "outside" || class == "rows":
			continue
		case class != "read" && class != "named":
			needed = class
		case needed == "*":
			needed = catalog
		}
		if !words[needed] {
			t.Errorf("%s is %s, but no query has %s", name, class, needed)
		}
	}
}
