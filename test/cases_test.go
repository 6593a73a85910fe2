package test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"waybill/internal/localpg"
	"waybill/internal/pgtest"
	"waybill/test/harness"
)

// TestCases runs the directories that cases/README.md describes.
func TestCases(t *testing.T) {
	t.Parallel()
	abouts, err := filepath.Glob("cases/*/about.txt")
	if err != nil || len(abouts) == 0 {
		t.Fatal("found no cases:", err)
	}
	from, to := pgtest.SourceInstall(t), pgtest.TargetInstall(t)
	source, target := pgtest.NewServer(t, from), pgtest.NewServer(t, to)
	for _, about := range abouts {
		dir := filepath.Dir(about)
		t.Run(filepath.Base(dir), func(t *testing.T) {
			t.Parallel()
			regression{t, dir}.run(source, target)
		})
	}
	recordVersions(t, from, to)
}

// recordVersions lets make test say which pairs it ran.
func recordVersions(t *testing.T, from, to localpg.Install) {
	if path := os.Getenv("WAYBILL_TEST_RECORD"); path != "" {
		file, err := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
		pgtest.Must(t, err)
		_, err = fmt.Fprintf(file, "%d to %d\n", from.Major, to.Major)
		pgtest.Must(t, errors.Join(err, file.Close()))
	}
}

type regression struct {
	t   *testing.T
	dir string
}

func (c regression) run(sourceServer, targetServer *localpg.Server) {
	t := c.t
	source := pgtest.NewDB(t, sourceServer, c.text("createdb-source.txt", "createdb.txt"))
	target := pgtest.NewDB(t, targetServer, c.text("createdb-target.txt", "createdb.txt"))
	from := source.URL()
	if role := c.text("source-role.txt"); role != "" {
		from = source.URLAs(role)
	}
	w := harness.Link(t, from, target.URL())
	c.psqlAll(target, "target.sql")

	var want []string
	for _, file := range slices.Concat([]string{"before.sql"}, c.files("after*.sql")) {
		c.psql(source, file)
		want = source.Contents()
		if refusal := c.text(strings.TrimSuffix(file, ".sql") + ".refuse"); refusal != "" {
			c.requireRefusal(w, refusal)
			return
		}
		w.Must("sync", "--once")
		pgtest.SameLines(t, want, target.Contents())
	}
	w.Must("verify")

	for _, file := range c.files("damage*.sql") {
		c.psql(target, file)
		w.Expect(1, "verify")
		if slices.Equal(want, target.Contents()) {
			t.Fatal("the damage is gone without a repair")
		}
		w.Must("verify", "--repair")
		pgtest.SameLines(t, want, target.Contents())
		w.Must("verify")
	}

	c.psqlAll(target, "check.sql")
	w.Must("drop")
	source.Expect(slotCount, "0")
	pgtest.SameLines(t, want, source.Contents())
}

func (c regression) requireRefusal(w *harness.Waybill, pattern string) {
	sync := w.Run("sync", "--once")
	if sync.Status <= 0 || !regexp.MustCompile("(?i)"+pattern).MatchString(sync.Stderr) {
		c.t.Fatalf("sync exited %d, want a refusal that matches %q:\n%s", sync.Status, pattern, sync.Output())
	}
	if w.Run("verify").Status == 0 {
		c.t.Fatal("verify exits 0 after a refused sync")
	}
}

// text is the first of the files that exists, or "".
func (c regression) text(files ...string) string {
	for _, file := range files {
		text, err := os.ReadFile(filepath.Join(c.dir, file))
		if !errors.Is(err, fs.ErrNotExist) {
			pgtest.Must(c.t, err)
			return strings.TrimSpace(string(text))
		}
	}
	return ""
}

func (c regression) files(pattern string) []string {
	files, err := fs.Glob(os.DirFS(c.dir), pattern)
	pgtest.Must(c.t, err)
	return files
}

func (c regression) psqlAll(db *pgtest.DB, pattern string) {
	for _, file := range c.files(pattern) {
		c.psql(db, file)
	}
}

// pinnedOptions override whatever a case sets on its databases.
const pinnedOptions = "-c DateStyle=ISO,MDY -c IntervalStyle=postgres -c TimeZone=UTC -c extra_float_digits=3 " +
	"-c bytea_output=hex -c search_path=public -c standard_conforming_strings=on -c client_min_messages=warning " +
	"-c statement_timeout=120s -c idle_in_transaction_session_timeout=0 -c idle_session_timeout=0"

func (c regression) psql(db *pgtest.DB, file string) {
	c.t.Log(file)
	cmd := exec.Command(db.Server.Install.Path("psql"), "-XqAt", "-v", "ON_ERROR_STOP=1", "-f", filepath.Join(c.dir, file), db.URL())
	cmd.Env = append(os.Environ(), "LC_ALL=C", "PGOPTIONS="+pinnedOptions)
	if result := harness.Start(c.t, cmd).Wait(); result.Status != 0 {
		c.t.Fatalf("%s: %s", file, result.Output())
	}
}
