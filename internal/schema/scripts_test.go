package schema

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/schema/schematest"
)

// A script in testdata/scripts is paragraphs of statements, one to a line. The
// first paragraph runs before the first copy. In the others, a line "-- stale: a b"
// names the only tables that following the paragraph's events may make stale.
type paragraph struct {
	statements []string
	stale      string
}

func readScript(t *testing.T, path string) []paragraph {
	text, err := os.ReadFile(path)
	pgtest.Must(t, err)
	var paragraphs []paragraph
	for block := range strings.SplitSeq(strings.TrimSpace(string(text)), "\n\n") {
		var p paragraph
		for line := range strings.Lines(block) {
			if names, ok := strings.CutPrefix(line, "-- stale:"); ok {
				p.stale = strings.TrimSpace(names)
			} else if !strings.HasPrefix(line, "--") {
				p.statements = append(p.statements, line)
			}
		}
		paragraphs = append(paragraphs, p)
	}
	return paragraphs
}

// TestScripts follows each script on three targets: by events, by comparing
// catalogs after each paragraph, and by one comparison at the end. A fourth gets
// a first copy of the outcome.
func TestScripts(t *testing.T) {
	paths, err := filepath.Glob("testdata/scripts/*.sql")
	pgtest.Must(t, err)
	for _, path := range paths {
		t.Run(strings.TrimSuffix(filepath.Base(path), ".sql"), func(t *testing.T) {
			server := pgtest.Shared(t, "source", pgtest.SourceInstall(t))
			if strings.Contains(path, "newest") {
				server = pgtest.Shared(t, "target", pgtest.TargetInstall(t))
			}
			source := pgtest.NewDB(t, server)
			paragraphs := readScript(t, path)
			if strings.Contains(path, "newest") && pg.Major(source.Connect().PgConn()) < 18 {
				paragraphs = paragraphs[:1] // the rest is syntax that only 18 has
			}
			followScript(t, source, paragraphs)
		})
	}
}

func followScript(t *testing.T, source *pgtest.DB, paragraphs []paragraph) {
	lanes := make([]*lane, 4)
	for i := range lanes {
		lanes[i] = newLane(t, source, pgtest.Target(t))
	}
	for _, db := range []*pgtest.DB{source, lanes[0].target} {
		db.Exec("DO $$ BEGIN CREATE ROLE clerk; CREATE ROLE auditor; EXCEPTION WHEN duplicate_object THEN END $$")
	}
	source.Exec(strings.Join(paragraphs[0].statements, ""))
	byEvents, bySteps, atEnd, fresh := lanes[0], lanes[1], lanes[2], lanes[3]
	for _, l := range lanes[:3] {
		l.start()
	}
	for _, p := range paragraphs[1:] {
		t.Log(p.statements[0])
		effects := byEvents.apply(p.statements...)
		if effects.Doubt {
			if !strings.Contains(p.stale, "(doubt)") {
				t.Fatal("the events left doubt")
			}
			effects.merge(byEvents.converge())
		}
		if got, want := byEvents.staleNames(effects), strings.TrimSpace(strings.TrimSuffix(p.stale, "(doubt)")); got != want {
			t.Fatalf("stale: %q, want %q", got, want)
		}
		byEvents.reconcile(effects)
		bySteps.reconcile(bySteps.converge())
		want := source.Contents()
		pgtest.SameLines(t, want, byEvents.target.Contents())
		pgtest.SameLines(t, want, bySteps.target.Contents())
	}
	atEnd.reconcile(atEnd.converge())
	fresh.start()
	schematest.Equal(t, source, byEvents.target, bySteps.target, atEnd.target, fresh.target)
	byEvents.requireNoFinding()
	fresh.requireNoFinding()
	for _, l := range lanes {
		pgtest.Equal(t, source, l.target)
		if problems := l.notFollowed(); problems != "" {
			t.Fatal(problems)
		}
		l.open()
		if effects := l.converge(); effects.Changed || len(effects.Stale) > 0 || effects.Unsettled {
			t.Fatalf("a further comparison had effects: %+v", effects)
		}
	}
}
