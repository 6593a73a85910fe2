package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"waybill/internal/config"
	"waybill/internal/link"
	"waybill/internal/link/state"
	"waybill/internal/pgtest"
	"waybill/internal/progress"
	"waybill/internal/site"
)

// asWaybill makes the test binary act as the command.
const asWaybill = "WAYBILL_TEST_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asWaybill) != "" {
		os.Exit(Main(TakeArguments()))
	}
	pgtest.Main(m)
}

type outcome struct {
	status         int
	stdout, stderr string
}

func waybill(t *testing.T, dir string, arguments ...string) outcome {
	t.Helper()
	var stdout, stderr bytes.Buffer
	self, err := os.Executable()
	pgtest.Must(t, err)
	cmd := exec.CommandContext(t.Context(), self, arguments...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = dir, append(os.Environ(), asWaybill+"=1"), &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func TestMistakesExitTwoWithAHintAndNoPassword(t *testing.T) {
	const url = "postgres://app:hunter2@127.0.0.1:1/shop"
	dir := t.TempDir()
	pgtest.Must(t, os.WriteFile(filepath.Join(dir, "w.yaml"), sampleConfig, 0o600))
	for line, want := range map[string]string{
		"synk":                               "Did you mean this?\n\tsync",
		"status":                             "give --from URL --to URL, or -c FILE",
		"status -c missing.yaml":             "cannot read missing.yaml",
		"status -c w.yaml rd":                `no link "rd"; it has dr`,
		"status -c w.yaml URL":               "no link of that name",
		"status -c URL":                      "-c was given a URL",
		"sync --from URL":                    "needs both --from URL and --to URL",
		"sync --from URL --to=":              "neither may be empty",
		"sync URL URL":                       "give URLs with --from and --to",
		"sync -c w.yaml --from URL --to URL": "not both",
		"sync --from URL --to URL --queue-limit 5": "has no unit",
		"sync --form=URL":                          "unknown flag: --form; see waybill sync --help",
		"sync -from=URL":                           "unknown shorthand flag",
		"wait -c w.yaml --timeout soon":            "is not a duration",
		"resync -c w.yaml --since 01/02/2026":      "write a time such as",
		"init URL":                                 "unknown command",
		"init -c w.yaml":                           "w.yaml exists already",
		"init --log-format xml":                    "must be text or json",
		"run -c w.yaml --listen nowhere":           "write host:port",
	} {
		got := waybill(t, dir, strings.Fields(strings.ReplaceAll(line, "URL", url))...)
		if got.status != exitFailed || got.stdout != "" || !strings.Contains(got.stderr, want) || strings.Contains(got.stderr, "hunter2") {
			t.Errorf("waybill %s: want %q, got %+v", line, want, got)
		}
	}
}

func TestAPasswordLeavesTheProcessListAndASignalStopsCleanly(t *testing.T) {
	self, err := os.Executable()
	pgtest.Must(t, err)
	var output lockedBuffer
	cmd := exec.CommandContext(t.Context(), self, "status", "--watch",
		"--from=postgres://app:hunter2@127.0.0.1:1/shop", "--to", "host=127.0.0.1 port=1 password='hunter2 hunter2' dbname=copy")
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), asWaybill+"=1"), &output, &output
	pgtest.Must(t, cmd.Start())
	pgtest.Eventually(t, func() error {
		if !strings.Contains(output.String(), "unavailable") {
			return fmt.Errorf("it printed %q", output.String())
		}
		return nil
	})
	listed, err := exec.CommandContext(t.Context(), "ps", "-ww", "-o", "args=", "-p", fmt.Sprint(cmd.Process.Pid)).Output()
	if err != nil || !bytes.Contains(listed, []byte("dbname=copy")) || bytes.Contains(listed, []byte("hunter2")) {
		t.Errorf("ps shows %s (%v)", listed, err)
	}
	pgtest.Must(t, cmd.Process.Signal(os.Interrupt))
	pgtest.Must(t, cmd.Wait())
}

func TestJSONEverywhere(t *testing.T) {
	dir := t.TempDir()
	for _, c := range []struct{ line, want string }{{"--version", `"version":`}, {"init", `"file":"waybill.yaml"`}, {"init", `"error":"waybill.yaml exists`}} {
		got := waybill(t, dir, c.line, "--json", "--log-format", "json")
		if !json.Valid([]byte(got.stdout)) || !strings.Contains(got.stdout, c.want) || got.stderr != "" && !json.Valid([]byte(got.stderr)) {
			t.Errorf("waybill %s: %+v", c.line, got)
		}
	}
}

var exampleLine = regexp.MustCompile(`(?m)^( *)# ( *(\w+:|- \{))`)

func TestTheSampleFileLoadsWithItsExamplesSwitchedOn(t *testing.T) {
	for _, name := range []string{"NORTH_2_URL", "HOOK_SECRET", "WAYBILL_TOKEN"} {
		t.Setenv(name, "host=north-2")
	}
	t.Setenv("HOOK_SECRET", "whsec_c2VjcmV0c2VjcmV0c2VjcmV0c2VjcmV0")
	file, err := config.Parse("waybill.yaml", exampleLine.ReplaceAll(sampleConfig, []byte("$1$2")))
	pgtest.Must(t, err)
	if len(file.Sites) != 3 || file.Links[0].QueueLimit != state.DefaultQueueLimit || file.Etcd == nil || file.Console.Token == "" {
		t.Errorf("read %+v", file)
	}
}

func TestOddNamesReachNoTerminalRaw(t *testing.T) {
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(`CREATE TABLE U&"a\001B[2J\009B\202Eb" (id text PRIMARY KEY); INSERT INTO U&"a\001B[2J\009B\202Eb" VALUES (E'\x07\r')`)
	dir := t.TempDir()
	run := func(status int, arguments ...string) outcome {
		t.Helper()
		got := waybill(t, dir, append(arguments, "--from", source.URL(), "--to", target.URL())...)
		if got.status != status || strings.ContainsAny(got.stdout+got.stderr, "\x1b\u009b\u202e\a\r") {
			t.Fatalf("waybill %v: %#v", arguments, got)
		}
		return got
	}
	run(exitDone, "check")
	run(exitDone, "sync", "--once", "--verbose")
	target.Exec(`DELETE FROM U&"a\001B[2J\009B\202Eb"`)
	if got := run(exitFound, "verify"); !strings.Contains(got.stdout, `[2J`) {
		t.Errorf("verify does not name the table: %s", got.stdout)
	}
	var verified struct {
		Links []struct {
			Equal  bool
			Tables []struct{ Table string }
		}
	}
	pgtest.Must(t, json.Unmarshal([]byte(run(exitFound, "verify", "--json").stdout), &verified))
	if l := verified.Links[0]; l.Equal || l.Tables[0].Table != "public.\"a\x1b[2J\u009b\u202eb\"" {
		t.Errorf("JSON does not carry the exact name: %#v", l)
	}
	run(exitDone, "status")
	if got := run(exitDone, "verify", "--repair"); got.stdout == "" {
		t.Error("a repair printed nothing")
	}
	source.Exec("CREATE TABLE later (id int)")
	if got := run(exitFailed, "wait", "--timeout", "1"); !strings.Contains(got.stderr, "did not catch up within 1s") {
		t.Errorf("wait with no node: %s", got.stderr)
	}
	run(exitDone, "drop")
}

func TestOneLinksFailureHoldsUpNoOther(t *testing.T) {
	var out bytes.Buffer
	err := eachLinkDone(t.Context(), &app{stdout: &out, json: true}, []link.Spec{{Name: "a"}, {Name: "b"}},
		func(_ context.Context, spec link.Spec) error {
			if spec.Name == "a" {
				return errors.New("no luck")
			}
			return nil
		}, "")
	if want := `{"links":[{"name":"a","error":"no luck"},{"name":"b","done":true}]}` + "\n"; out.String() != want || fmt.Sprint(err) != "link a: no luck" {
		t.Errorf("printed %s, returned %v", &out, err)
	}
}

func TestAChainRunsFromItsStart(t *testing.T) {
	var specs []link.Spec
	for _, name := range []string{"cd", "xy", "yx", "bc", "ab"} {
		specs = append(specs, link.Spec{Name: name, From: site.Site{Name: name[:1]}, To: site.Site{Name: name[1:]}})
	}
	var order []string
	for _, spec := range upstreamFirst(specs) {
		order = append(order, spec.Name)
	}
	if got := strings.Join(order, " "); got != "ab bc cd xy yx" {
		t.Errorf("got %s", got)
	}
}

func TestSinceTakesWhatPeoplePaste(t *testing.T) {
	now := time.Date(2026, 6, 1, 16, 0, 0, 0, time.FixedZone("", 2*3600))
	for _, text := range []string{"2026-06-01T12:00:00Z", "2026-06-01 12:00:00.000+00", "2026-06-01 17:30:00+05:30", "2026-06-01 14:00", "2h", "2 hours ago"} {
		if got, err := parseSince(text, now); err != nil || !got.Equal(now.Add(-2*time.Hour)) {
			t.Errorf("%s: got %v, %v", text, got, err)
		}
	}
	if got, err := parseSince("2026-06-01T16:00:00Z", now); err == nil {
		t.Errorf("the future was read as %v", got)
	}
}

type lockedBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *lockedBuffer) Write(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(data)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func TestBarsShowRateAndTimeLeftAndLoseNoLogLine(t *testing.T) {
	var out lockedBuffer
	s := &screen{out: &out}
	task := s.Start("copy \a", 4<<20, progress.Bytes)
	s.Start("never ends", 0, progress.Rows)
	task.Add(1 << 20)
	pgtest.Eventually(t, func() error {
		if !regexp.MustCompile(`copy \\u0007.*=>.*1.0 MiB  .*B/s  \w+ left`).MatchString(out.String()) {
			return fmt.Errorf("the screen shows %q", out.String())
		}
		return nil
	})
	task.Add(8 << 20) // past its estimate
	task.Done()
	task.Done()
	fmt.Fprintln(s, "last words")
	s.close()
	if !strings.Contains(out.String(), "last words") {
		t.Errorf("the screen shows %q", out.String())
	}
}

func TestCheckNamesTheObstaclesOfGroupsAndTopicsInOneRound(t *testing.T) {
	db, dir := pgtest.Source(t), t.TempDir()
	file := "sites: {main: '" + db.URL() + `'}
groups: {events: {tables: [public.events], stages: [{name: hot, site: main, segment: 1d, ttl: 7d}, {name: cold, store: ./cold, segment: 1d}]}}
topics: {mail: {site: main, senders: [mailer_of_` + db.Name + `], subscriptions: {hook: {webhook: "http://127.0.0.1:1/"}}}}`
	pgtest.Must(t, os.WriteFile(filepath.Join(dir, "waybill.yaml"), []byte(file), 0o600))
	got := waybill(t, dir, "check")
	if got.status != 1 || !strings.Contains(got.stdout, "public.events") || !strings.Contains(got.stdout, "no role") {
		t.Fatalf("%+v", got)
	}
	db.Exec("CREATE TABLE events (at timestamptz) PARTITION BY RANGE (at); CREATE ROLE mailer_of_" + db.Name)
	if got := waybill(t, dir, "check"); got.status != 0 {
		t.Errorf("%+v", got)
	}
	db.Expect("SELECT to_regnamespace('waybill') IS NULL", "t")
}
