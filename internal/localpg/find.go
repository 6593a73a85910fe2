// Package localpg finds PostgreSQL's programs on this machine, and runs
// throwaway servers for the demo, the tests and the benchmarks.
package localpg

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
)

// SearchVariable lists further folders of PostgreSQL programs, like PATH.
const SearchVariable = "WAYBILL_PG_BIN"

var usualFolders = []string{
	"/usr/lib/postgresql/*/bin",
	"/usr/pgsql-*/bin",
	"/usr/libexec/postgresql*",
	"/usr/local/pgsql/bin",
	"/opt/waybill-pg/*/bin",
	"/opt/homebrew/opt/postgresql@*/bin",
	"/opt/homebrew/opt/libpq/bin",
	"/usr/local/opt/postgresql@*/bin",
	"/usr/local/opt/libpq/bin",
	"/Applications/Postgres.app/Contents/Versions/*/bin",
}

// Install is one version's folder of programs.
type Install struct {
	Major int
	Bin   string
}

// Path is where the install keeps a program.
func (i Install) Path(program string) string { return filepath.Join(i.Bin, program) }

var versionLine = regexp.MustCompile(`\(PostgreSQL\) (\d+)`)

// Find returns one install of each major version that has the program, oldest first.
func Find(ctx context.Context, program string) []Install {
	folders := filepath.SplitList(os.Getenv(SearchVariable))
	for _, pattern := range usualFolders {
		matches, _ := filepath.Glob(pattern) // the patterns are well formed
		folders = append(folders, matches...)
	}
	folders = append(folders, filepath.SplitList(os.Getenv("PATH"))...)

	var installs []Install
	seen := map[string]bool{}
	for _, folder := range folders {
		path, err := filepath.EvalSymlinks(filepath.Join(folder, program))
		// Debian's wrapper only picks among the folders already searched, and is slow to start.
		if err != nil || !filepath.IsAbs(folder) || seen[path] || filepath.Base(path) == "pg_wrapper" {
			continue
		}
		seen[path] = true
		output, err := exec.CommandContext(ctx, path, "--version").Output()
		match := versionLine.FindSubmatch(output)
		if err != nil || match == nil {
			continue
		}
		major, _ := strconv.Atoi(string(match[1])) // digits, by the pattern
		if !slices.ContainsFunc(installs, func(i Install) bool { return i.Major == major }) {
			installs = append(installs, Install{Major: major, Bin: folder})
		}
	}
	slices.SortFunc(installs, func(a, b Install) int { return cmp.Compare(a.Major, b.Major) })
	return installs
}
