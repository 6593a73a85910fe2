// Package lifecycle moves the expired segments of time-partitioned tables from
// stage to stage, and archives the rows whose subject is gone.
//
// Invariant: a row leaves its stage only in a transaction that has checked it
// to be unchanged since its copy, or its line in the archive, was read back.
// Until then its part stays open, and the next run repeats that part under the
// same id, replacing whatever an earlier pass left behind.
package lifecycle

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
	_ "time/tzdata" // a group's time zone must not depend on the machine's files
	"unicode/utf8"

	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// Catalog is the kind of data in a group.
type Catalog string

// The catalogs.
const (
	Measure Catalog = "measure"
	Stream  Catalog = "stream"
)

// Spec is one group: time-partitioned tables and the stages that their rows pass through.
type Spec struct {
	Name    string
	Catalog Catalog
	Tables  []pg.Name
	Stages  []Stage
	Time    string // the column that Adopt partitions plain tables by

	Subject *Lookup // nil: each table is a subject
	Series  *Lookup // nil: there is no series index

	// The columns' roles in the archive.
	Fields    []string
	Entity    []string
	Version   string
	ElementID string

	Schedule string         // a cron expression; "" runs only on request
	Zone     *time.Location // nil is UTC
	Epoch    time.Duration  // the unit of an integer time column; 0 infers it
	Premake  int            // how many of the first stage's partitions to create ahead
	View     bool           // keep a view over all PostgreSQL stages on the first stage's home

	Options Options
	File    string // where the group is defined, for the commands that errors suggest; "" is the default file
}

// Lookup says that a Column's values are listed in the Key column of a Table
// on the first stage's site.
type Lookup struct {
	Column string
	Table  pg.Name
	Key    string
}

// Stage is one tier. It has either a Site or a Store.
type Stage struct {
	Name    string
	Site    site.Site
	Store   string // a directory, or s3://bucket/prefix
	Segment segment.Length

	// Writer finds the side of Site's links that takes the writes. It is nil if no link carries the group's tables.
	Writer func(context.Context) (site.Writer, error)

	// The time to live is TTLMonths on the calendar, and TTL. With neither, the rows stay for ever.
	TTL       time.Duration
	TTLMonths int
}

func (s Stage) keepsForEver() bool { return s.TTL == 0 && s.TTLMonths == 0 }

// Cold reports whether the stage holds Parquet files.
func (s Stage) Cold() bool { return s.Store != "" }

// Policy is what becomes of orphans.
type Policy string

// The policies.
const (
	Archive Policy = "archive"
	Discard Policy = "discard"
)

// Options are the settings that all groups share.
type Options struct {
	Policy        Policy
	ArchiveSubdir string
	MeasureRoot   string
	StreamRoot    string
	ReportDir     string
	DryRun        bool

	// Each lets one command past a hold. Only flags set them.
	AcceptOrphans bool   // most subjects are missing from the registry
	AcceptSource  bool   // a stage is not the database that the group has used so far
	AcceptCast    string // a column whose values in the existing files need only a cast to its present type
}

// DefaultOptions keeps archives and reports under dataDir.
func DefaultOptions(dataDir string) Options {
	return Options{
		Policy:        Archive,
		ArchiveSubdir: "archive",
		MeasureRoot:   filepath.Join(dataDir, string(Measure)),
		StreamRoot:    filepath.Join(dataDir, string(Stream)),
		ReportDir:     filepath.Join(dataDir, "reports"),
	}
}

// Validate refuses an unknown policy, and an archive outside its root.
func (o Options) Validate() error {
	switch {
	case o.Policy != Archive && o.Policy != Discard:
		return &pg.UserError{
			What: fmt.Sprintf("%q is not an orphan policy", o.Policy),
			Next: "set --migration-orphan-policy to archive or discard",
		}
	case !filepath.IsLocal(o.ArchiveSubdir) || strings.ContainsAny(o.ArchiveSubdir, "\\\x00"):
		return &pg.UserError{
			What: fmt.Sprintf("the archive's subdirectory %q is not inside its root path", o.ArchiveSubdir),
			Next: "set --migration-orphan-archive-subdir to a relative path that does not escape, such as archive",
		}
	case o.MeasureRoot == "" || o.StreamRoot == "" || o.ReportDir == "":
		return &pg.UserError{
			What: "a lifecycle path is empty",
			Next: "give --measure-root-path, --stream-root-path and --report-dir a directory, or leave them out",
		}
	}
	return nil
}

// A group's name is part of paths, so it is held to what is safe in all of them.
var namePattern = regexp.MustCompile(`^[\pL\pN_][\pL\pM\pN_.-]*$`)

func validName(name string) bool {
	return namePattern.MatchString(name) && utf8.RuneCountInString(name) <= 63
}

var s3Pattern = regexp.MustCompile(`^s3://[^@]+$`)

// Validate checks what can be checked without a connection.
func (s Spec) Validate() error {
	problem := s.problem()
	if problem == "" {
		problem = s.stagesProblem()
	}
	if problem != "" {
		return &pg.UserError{What: fmt.Sprintf("group %q is not valid", s.Name), Cause: problem}
	}
	return s.Options.Validate()
}

func (s Spec) problem() string {
	switch {
	case !validName(s.Name):
		return "its name must be at most 63 letters, digits, and _ . - after the first"
	case s.Catalog != Measure && s.Catalog != Stream:
		return fmt.Sprintf("catalog is %q; write measure or stream", s.Catalog)
	case len(s.Tables) == 0:
		return "it has no tables; list them, as in tables: [public.samples]"
	case s.Catalog == Stream && (len(s.Fields) > 0 || s.Version != ""):
		return "a stream has no fields and no version; remove them, or write catalog: measure"
	case s.Catalog == Measure && s.ElementID != "":
		return "a measure has no element_id; remove it, or write catalog: stream"
	case s.Subject != nil && !s.Subject.complete():
		return "subject needs column, registry and key"
	case s.Series != nil && !s.Series.complete():
		return "series needs column, index and key"
	case s.Premake < 0 || s.Premake > maxPremake:
		return fmt.Sprintf("premake must be from 0 to %d", maxPremake)
	}
	for i, table := range s.Tables {
		if slices.Contains(s.Tables[:i], table) {
			return fmt.Sprintf("table %s is listed twice", table)
		}
		if s.View && slices.ContainsFunc(s.Tables[:i], func(other pg.Name) bool { return other.Name == table.Name }) {
			return fmt.Sprintf("two tables are called %s, so their views would have one name", table.Name)
		}
	}
	if _, err := s.schedule(); err != nil {
		return fmt.Sprintf("schedule %q: %v; write a cron expression, @daily or @every 1h", s.Schedule, err)
	}
	return ""
}

const maxPremake = 1000

func (l *Lookup) complete() bool { return l.Column != "" && l.Table.Name != "" && l.Key != "" }

func (s Spec) stagesProblem() string {
	if len(s.Stages) < 2 {
		return "it needs at least two stages"
	}
	for i, stage := range s.Stages {
		if problem := s.stageProblem(i); problem != "" {
			return fmt.Sprintf("stage %q %s", stage.Name, problem)
		}
	}
	return ""
}

func (s Spec) stageProblem(i int) string {
	stage, last := s.Stages[i], i == len(s.Stages)-1
	switch {
	case !validName(stage.Name):
		return "needs a name of letters, digits and _ . -"
	case stage.Cold() == (len(stage.Site.Shards) > 0):
		return "needs either a site or a store"
	case stage.Cold() && !last:
		return "is a store, which only the last stage can be"
	case strings.Contains(stage.Store, "://") && !s3Pattern.MatchString(stage.Store):
		return "needs a directory or s3://bucket/prefix as its store, with no credentials in it"
	case !stage.Segment.Valid():
		return "needs a segment length of whole minutes or more, such as segment: 1d"
	case stage.TTL < 0 || stage.keepsForEver() && !last:
		return "needs a ttl, or no row would reach the next stage"
	}
	for _, earlier := range s.Stages[:i] {
		if earlier.Name == stage.Name {
			return "is listed twice"
		}
		if !stage.Cold() && earlier.Site.Name == stage.Site.Name {
			return fmt.Sprintf("overlaps stage %q: both are on site %s", earlier.Name, stage.Site.Name)
		}
	}
	return ""
}

// Command is a lifecycle command on this group, complete enough to paste.
func (s Spec) Command(verb string, flags ...string) string {
	arguments := append([]string{"lifecycle", verb, s.Name}, flags...)
	if s.File != "" {
		arguments = append(arguments, "-c", s.File)
	}
	return pg.Command(arguments...)
}

func (s Spec) zone() *time.Location {
	if s.Zone == nil {
		return time.UTC
	}
	return s.Zone
}
