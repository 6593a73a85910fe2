package console

import (
	"encoding/json"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"waybill/internal/config"
	"waybill/internal/pgtest"
)

const packaging = "../../packaging/"

func scrape(t *testing.T) string {
	url, _ := serve(t, config.Console{}, troubled())
	status, body := request{url: url + "/metrics"}.send(t)
	if status != 200 {
		t.Fatalf("%d %s", status, body)
	}
	return body
}

func promtool(t *testing.T, input string, arguments ...string) {
	t.Helper()
	path, err := exec.LookPath("promtool")
	if err != nil {
		path = "/opt/waybill-tools/bin/promtool"
	}
	cmd := exec.CommandContext(t.Context(), path, arguments...)
	cmd.Stdin = strings.NewReader(input)
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("promtool %v: %v\n%s", arguments, err, output)
	}
}

func TestMetricsAreConventionalAndLeaveOutWhatIsUnknown(t *testing.T) {
	metrics := scrape(t)
	promtool(t, metrics, "check", "metrics")
	for _, want := range []string{
		`waybill_link_health{health="diverged",link="dr"} 1`,
		`waybill_link_health{health="healthy",link="dr"} 0`,
		`waybill_link_lag_seconds{link="dr"} 0.02`,
		`waybill_link_rows_recovered_total{link="dr"} 2012`,
		`waybill_link_progress_rows_done{activity="verifying",link="dr"} 1234`,
		`waybill_lane_differing_rows{from="e1",link="dr",to="w2"} 3`,
		`waybill_site_moves{phase="copying",placement="readings",site="west"} 1`,
		`waybill_stage_rows{group="metrics",stage="hot"} 86405`,
		`waybill_group_available{group="logs"} 0`,
		`waybill_subscription_delivered_total{subscription="mailer",topic="reminders"} 812`,
		`waybill_node_job_restarts_total{id="reader/away/w1"} 3`,
	} {
		if !strings.Contains(metrics, "\n"+want+"\n") {
			t.Errorf("no line %s", want)
		}
	}
	if invented := regexp.MustCompile(`.*_(total|seconds|bytes)\{.*"(away|logs)".*`).FindAllString(metrics, -1); invented != nil {
		t.Errorf("figures for what cannot be reached: %q", invented)
	}
}

func TestAlertsAndDashboardUseRealMetrics(t *testing.T) {
	promtool(t, "", "check", "rules", packaging+"alerts.yml")
	promtool(t, "", "test", "rules", packaging+"alerts_test.yml")

	alerts, err := os.ReadFile(packaging + "alerts.yml")
	pgtest.Must(t, err)
	data, err := os.ReadFile(packaging + "dashboard.json")
	pgtest.Must(t, err)
	metrics := scrape(t)
	for _, name := range regexp.MustCompile(`waybill_\w+`).FindAllString(string(alerts)+string(data), -1) {
		if !strings.Contains(metrics, "# TYPE "+name+" ") {
			t.Errorf("no node exports %s", name)
		}
	}

	// promtool parses the dashboard's queries as rules.
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	pgtest.Must(t, json.Unmarshal(data, &dashboard))
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			rules += "  - record: query\n    expr: |\n      " + strings.ReplaceAll(target.Expr, "$__rate_interval", "1m") + "\n"
		}
	}
	path := t.TempDir() + "/dashboard.yml"
	pgtest.Must(t, os.WriteFile(path, []byte(rules), 0o600))
	promtool(t, "", "check", "rules", "--lint=none", path)
}
