package reconcile

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"waybill/internal/pgtest"
)

func fixture(t *testing.T, name string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join("testdata", name))
	pgtest.Must(t, err)
	return string(content)
}

func TestReportFormat(t *testing.T) {
	var report Report
	var want bytes.Buffer
	pgtest.Must(t, json.Compact(&want, []byte(fixture(t, "report-v1.json"))))
	pgtest.Must(t, json.Unmarshal(want.Bytes(), &report))
	report.Unchecked = nil
	got, err := json.Marshal(&report)
	expect(t, strings.Replace(string(got), `"remarks":[],"mended":[],`, "", 1), want.String(), err) // fields may be added

	expect(t, text(t, &report), `table public.account (east -> west): 1 missing, 0 extra, 2 changed
  missing (id)=(2)
  changed (id)=(1\n\x1b) in balance, note
  and 1 more
table public.loose (east -> west): 0 missing, 1 extra, 0 changed
  extra   (b,2)
index public.account_pkey on west: is corrupt
Repaired 3 rows: 1 inserted, 0 updated, 2 deleted; 2 saved first.
Compared 6000 rows in 2 tables: 5 differences.
`, nil)
	expect(t, report.Tables[0].Complete() || report.Tables[1].Complete(), false, nil)

	var merged Report
	merged.Merge(&report)
	merged.Merge(&report)
	expect(t, fmt.Sprint(len(merged.Tables), len(merged.Objects), merged.RowsCompared), "4 1 12000", nil)
}
