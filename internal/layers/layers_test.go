package layers

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"
)

// A package may import those in later rows, and those to its right.
var layers = [][]string{
	{"cmd", "bench", "examples", "route"},
	{"cli", "demo", "console", "node", "config"},
	jobs,
	{"lifecycle/archive", "lifecycle/cold", "lifecycle/partition", "lifecycle/registry", "lifecycle/segment", "timers/sink"},
	{"link/undo", "link/handover", "link/reader", "link/verify", "link/load", "link/lane"},
	{"link/source", "link/health", "link/state", "link/share", "link/fence"},
	{"preflight", "cluster", "reference", "unstreamed", "reconcile", "publish", "sequence", "schema", "schema/plan", "capture", "apply", "history"},
	{"job", "ledger", "bucket", "bucket/frame", "blob", "lease", "site", "localpg", "progress", "pg", "pg/libpq", "certs", "fault"},
	{"cursor", "rows", "serial", "trust", "change", "keyspace", "unknown"},
	{"task"},
}

var (
	// No job imports another, except that a move must tell the links into its shards.
	jobs         = []string{"reshard", "lifecycle", "timers", "link"}
	sharedByJobs = [2]string{"reshard", "link/state"}

	// These may start goroutines as they like: no panic of theirs can end a node's jobs.
	unguarded = []string{"cmd", "bench", "examples", "task"}

	order     = slices.Concat(layers...)
	decisions = layers[len(layers)-2]

	outsideWorld = []string{"os", "net", "syscall", "database/sql", "log", "github.com/jackc", "golang.org/x/sys"}
	clock        = []string{"Now", "Since", "Until", "Sleep", "After", "AfterFunc", "Tick", "NewTimer", "NewTicker"}
)

func TestImportsPointDown(t *testing.T) {
	for _, fault := range faults(t, os.DirFS("../..")) {
		t.Error(fault)
	}
}

func TestEachRuleCatchesABreach(t *testing.T) {
	for _, breach := range []struct{ file, code, want string }{
		{"internal/pg/a.go", `import "waybill/internal/link"`, "points up"},
		{"internal/link/a.go", `import "waybill/internal/timers/sink"`, "another job"},
		{"internal/reshard/a.go", `import "waybill/internal/link/lane"`, "another job"},
		{"internal/link/state/a.go", `import "waybill/internal/link/lane"`, "points up"},
		{"internal/link/novel/a.go", ``, "no layer"},
		{"internal/pg/a.go", `func f() { go f() }`, "through package task"},
		{"internal/pg/a.go", `import "sync"; var _ sync.WaitGroup`, "through package task"},
		{"internal/pg/a.go", `import "golang.org/x/sync/errgroup"`, "through package task"},
		{"internal/link/a.go", `import "waybill/internal/pgtest"`, "only for tests"},
		{"internal/trust/a.go", `import "net/http"`, "no I/O"},
		{"internal/trust/a.go", `import t "time"; var _ = t.Now()`, "no clock"},
		{"internal/novel/a.go", ``, "no layer"},
	} {
		found := faults(t, fstest.MapFS{breach.file: {Data: []byte("package a; " + breach.code)}})
		if len(found) != 1 || !strings.Contains(found[0], breach.want) {
			t.Errorf("%s with %q: got %q, want one fault with %q", breach.file, breach.code, found, breach.want)
		}
	}
}

func faults(t *testing.T, tree fs.FS) (found []string) {
	t.Helper()
	err := fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		if entry.IsDir() && (entry.Name()[0] == '.' || entry.Name() == "testdata" || forTests(name)) {
			return fs.SkipDir
		}
		if !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return nil
		}
		code, err := fs.ReadFile(tree, name)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, code, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for _, fault := range fileFaults(unit(path.Dir(name)), file) {
			found = append(found, name+": "+fault)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return found
}

// unit is the name under which a directory appears in layers.
func unit(dir string) string {
	if name, internal := strings.CutPrefix(dir, "internal/"); internal {
		return name
	}
	return top(dir)
}

func top(dir string) string {
	first, _, _ := strings.Cut(dir, "/")
	return first
}

func crossesJobs(from, to string) bool {
	bothJobs := slices.Contains(jobs, top(from)) && slices.Contains(jobs, top(to))
	return bothJobs && top(from) != top(to) && [2]string{from, to} != sharedByJobs
}

func startsGoroutines(file *ast.File) bool {
	for node := range ast.Preorder(file) {
		switch n := node.(type) {
		case *ast.GoStmt:
			return true
		case *ast.ImportSpec:
			if n.Path.Value == `"golang.org/x/sync/errgroup"` {
				return true
			}
		case *ast.SelectorExpr:
			if ident, ok := n.X.(*ast.Ident); ok && ident.Name == "sync" && n.Sel.Name == "WaitGroup" {
				return true
			}
		}
	}
	return false
}

func forTests(dir string) bool {
	return strings.HasSuffix(path.Base(dir), "test") || unit(dir) == "test" || unit(dir) == "layers"
}

func fileFaults(from string, file *ast.File) (found []string) {
	if !slices.Contains(order, from) {
		return []string{from + " is in no layer; add it to the list"}
	}
	if !slices.Contains(unguarded, from) && startsGoroutines(file) {
		found = append(found, "start goroutines through package task, so that a panic ends only one job")
	}
	for _, spec := range file.Imports {
		imported, _ := strconv.Unquote(spec.Path.Value) // the parser has accepted it
		own, isOwn := strings.CutPrefix(imported, "waybill/")
		switch {
		case isOwn && forTests(own):
			if from != "bench" {
				found = append(found, imported+" is only for tests")
			}
		case isOwn && crossesJobs(from, unit(own)):
			found = append(found, imported+" belongs to another job")
		case isOwn && slices.Index(order, unit(own)) < slices.Index(order, from):
			found = append(found, fmt.Sprintf("the import of %s points up", imported))
		case !slices.Contains(decisions, from):
		case slices.ContainsFunc(outsideWorld, func(banned string) bool { return strings.HasPrefix(imported+"/", banned+"/") }):
			found = append(found, fmt.Sprintf("decisions do no I/O, but this imports %s", imported))
		case imported == "time":
			found = append(found, clockReads(file, spec)...)
		}
	}
	return found
}

func clockReads(file *ast.File, spec *ast.ImportSpec) (found []string) {
	name := "time"
	if spec.Name != nil {
		name = spec.Name.Name
	}
	for node := range ast.Preorder(file) {
		if selector, ok := node.(*ast.SelectorExpr); ok && slices.Contains(clock, selector.Sel.Name) {
			if ident, ok := selector.X.(*ast.Ident); ok && ident.Name == name {
				found = append(found, "decisions read no clock, but this uses time."+selector.Sel.Name)
			}
		}
	}
	return found
}
