package test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"waybill/internal/pgtest"
	"waybill/test/harness"
)

// Each of these guides opens with a worked example, on the empty databases $SOURCE, $TARGET and $TARGET_2.
func TestTheGuidesExamplesPrintWhatTheyShow(t *testing.T) {
	t.Parallel()
	for _, guide := range []string{
		"replication", "check", "verification", "schema-changes", "undo", "sharding", "rules", "lifecycle", "timers",
		"runbooks", "operating", "connections",
	} {
		t.Run(guide, func(t *testing.T) {
			text, err := os.ReadFile("../docs/" + guide + ".md")
			pgtest.Must(t, err)
			opening, _, _ := strings.Cut(string(text), "\n## ")
			followExample(t, opening)
		})
	}
}

var codeBlock = regexp.MustCompile("(?s)```(\\w+)\n(.*?)```")

// followExample runs SQL on the source, saves YAML as waybill.yaml, and types what follows a console's prompts.
func followExample(t *testing.T, text string) {
	source, target, dir := pgtest.Source(t), pgtest.Target(t), t.TempDir()
	if strings.Contains(text, "$ waybill switchover") { // which names a server's other roles, and so other tests'
		source = pgtest.NewDB(t, pgtest.NewServer(t, pgtest.SourceInstall(t)))
	}
	path := strings.Join([]string{filepath.Dir(harness.Binary), filepath.Dir(pgtest.TargetInstall(t).Path("psql")), os.Getenv("PATH")}, ":")
	env := append(os.Environ(), "PATH="+path, "SOURCE="+source.URL(), "TARGET="+target.URL())
	if strings.Contains(text, "TARGET_2") {
		env = append(env, "TARGET_2="+pgtest.Target(t).URL())
	}
	typed := 0
	for _, block := range codeBlock.FindAllStringSubmatch(text, -1) {
		switch language, body := block[1], block[2]; language {
		case "sql":
			source.Exec(body)
		case "yaml":
			pgtest.Must(t, os.WriteFile(filepath.Join(dir, "waybill.yaml"), []byte(body), 0o600))
		case "console":
			for _, exchange := range strings.Split("\n"+body, "\n$ ")[1:] {
				command, shown, _ := strings.Cut(exchange, "\n")
				command, inBackground := strings.CutSuffix(command, " &")
				if inBackground {
					command = "exec " + command // so that it ends with the test
				}
				shell := exec.Command("sh", "-c", command)
				shell.Dir, shell.Env = dir, env
				process := harness.Start(t, shell)
				if inBackground {
					continue
				}
				result := process.Wait()
				if result.Status > 1 || !resembling(shown).MatchString(squeezed(result.Stdout)) {
					t.Fatalf("%s exited %d, and printed:\n%s\nThe guide shows:\n%s", command, result.Status, result.Output(), shown)
				}
				typed++
			}
		}
	}
	if typed == 0 {
		t.Error("the guide opens with no example")
	}
}

// varying is what differs from run to run: addresses, ids, times and sizes.
var varying = regexp.MustCompile(`\S+:\d+/\w+|\d{16}|east/\d+|\d{4}-\d\d-\d\d[T ]\d\S+|[\d.]+ (KiB|s\.)`)

func squeezed(text string) string {
	return strings.Join(strings.Fields(varying.ReplaceAllString(text, "?")), " ")
}

// resembling matches the output that a guide shows, in which three dots stand for lines left out.
func resembling(shown string) *regexp.Regexp {
	return regexp.MustCompile("^" + strings.ReplaceAll(regexp.QuoteMeta(squeezed(shown)), `\.\.\.`, ".*") + "$")
}
