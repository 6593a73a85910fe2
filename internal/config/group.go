package config

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"waybill/internal/lifecycle"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/link"
	"waybill/internal/pg"
	"waybill/internal/site"
)

func (f *File) readGroups(section, shared value) {
	options := f.readLifecycleOptions(shared)
	for _, v := range section.entries() {
		spec := f.readGroup(v)
		if spec.Options = options; v.failed() {
			return
		}
		if err := spec.Validate(); err != nil {
			v.fail(err.Error(), "")
		}
		f.checkStagesApart(v, spec)
		f.checkViewsApart(v, spec)
		f.Groups = append(f.Groups, spec)
	}
}

// checkViewsApart refuses two groups whose views, which are named without a schema, would replace each other.
func (f *File) checkViewsApart(v value, spec lifecycle.Spec) {
	for _, other := range f.Groups {
		if v.failed() || !spec.View || !other.View || other.Stages[0].Site.Home().Address() != spec.Stages[0].Site.Home().Address() {
			continue
		}
		for _, table := range spec.Tables {
			if slices.ContainsFunc(other.Tables, func(t pg.Name) bool { return t.Name == table.Name }) {
				v.fail(fmt.Sprintf("group %s also has a table called %s, so their views would have one name", other.Name, table.Name), "set view: false in one of them")
			}
		}
	}
}

func (f *File) readLifecycleOptions(v value) lifecycle.Options {
	keys := v.fields("migration_orphan_policy", "migration_orphan_archive_subdir", "measure_root_path", "stream_root_path", "report_dir", "dry_run")
	defaults := lifecycle.DefaultOptions(f.DataDir)
	options := lifecycle.Options{
		Policy:        lifecycle.Policy(keys.get("migration_orphan_policy").oneOf(string(lifecycle.Archive), string(lifecycle.Discard))),
		ArchiveSubdir: cmp.Or(keys.get("migration_orphan_archive_subdir").text(), defaults.ArchiveSubdir),
		MeasureRoot:   cmp.Or(keys.get("measure_root_path").location(), defaults.MeasureRoot),
		StreamRoot:    cmp.Or(keys.get("stream_root_path").location(), defaults.StreamRoot),
		ReportDir:     cmp.Or(keys.get("report_dir").location(), defaults.ReportDir),
		DryRun:        keys.get("dry_run").boolean(),
	}
	v.check(options.Validate())
	return options
}

var epochUnits = map[string]time.Duration{
	"seconds": time.Second, "milliseconds": time.Millisecond, "microseconds": time.Microsecond, "nanoseconds": time.Nanosecond,
}

func (f *File) readGroup(v value) lifecycle.Spec {
	keys := v.fields("catalog", "tables", "time", "subject", "series", "fields", "entity", "version", "element_id",
		"schedule", "time_zone", "epoch", "premake", "view", "stages")
	spec := lifecycle.Spec{
		Name:      v.name(),
		Catalog:   lifecycle.Catalog(keys.get("catalog").oneOf(string(lifecycle.Measure), string(lifecycle.Stream))),
		Tables:    keys.require("tables").tables(),
		Time:      keys.get("time").text(),
		Subject:   readLookup(keys.get("subject"), "registry"),
		Series:    readLookup(keys.get("series"), "index"),
		Fields:    keys.get("fields").texts(),
		Entity:    keys.get("entity").texts(),
		Version:   keys.get("version").text(),
		ElementID: keys.get("element_id").text(),
		Schedule:  keys.get("schedule").text(),
		Zone:      parsed(keys.get("time_zone"), parseZone),
		Epoch:     epochUnits[keys.get("epoch").oneOf("auto", "seconds", "milliseconds", "microseconds", "nanoseconds")],
		Premake:   int(keys.get("premake").count()),
		View:      keys.get("view").boolean(),
	}
	if f.Path != DefaultPath {
		spec.File = f.Path
	}
	stages := keys.require("stages").items()
	for i, stage := range stages {
		spec.Stages = append(spec.Stages, f.readStage(stage, i == len(stages)-1))
	}
	links := slices.DeleteFunc(slices.Clone(f.Links), func(l link.Spec) bool {
		return !slices.ContainsFunc(spec.Tables, func(table pg.Name) bool { return carries(l, table) })
	})
	for i, stage := range spec.Stages {
		if slices.ContainsFunc(links, func(l link.Spec) bool { _, shared := sharedShard(l.From, stage.Site); return shared }) {
			spec.Stages[i].Writer = func(ctx context.Context) (site.Writer, error) { return link.Writer(ctx, links, stage.Site) }
		}
	}
	return spec
}

func carries(l link.Spec, table pg.Name) bool {
	name := table.Schema + "." + table.Name
	return !excluded(name, l) && slices.ContainsFunc(included(l), func(p string) bool { return intersect([]rune(p), []rune(name)) })
}

func readLookup(v value, tableKey string) *lifecycle.Lookup {
	if !v.present() {
		return nil
	}
	keys := v.fields("column", tableKey, "key")
	return &lifecycle.Lookup{Column: keys.require("column").text(), Table: keys.require(tableKey).table(), Key: keys.require("key").text()}
}

func (f *File) readStage(v value, last bool) lifecycle.Stage {
	keys := v.fields("name", "site", "store", "segment", "ttl")
	stage := lifecycle.Stage{
		Name:    keys.require("name").text(),
		Store:   keys.get("store").location(),
		Segment: parsed(keys.require("segment"), parseLength),
	}
	ttl := parsed(keys.get("ttl"), parseLength)
	stage.TTL, stage.TTLMonths = ttl.Span, ttl.Months
	if last {
		checkDeletingTTL(keys.get("ttl"), stage)
	}
	if named := keys.get("site"); named.present() {
		stage.Site = f.site(named)
	}
	return stage
}

var inMinutes = regexp.MustCompile(`^(\d+) *m$`)

// checkDeletingTTL refuses a last stage's ttl that would delete a segment almost as soon as it is complete.
func checkDeletingTTL(v value, stage lifecycle.Stage) {
	length := stage.Segment.Span + time.Duration(stage.Segment.Months)*durationUnits["mo"]
	if stage.TTL == 0 || stage.TTL >= min(length, day) {
		return
	}
	problem := fmt.Sprintf("this ttl would delete each segment of %s for good, %s after it reaches the last stage",
		stage.Segment, segment.Length{Span: stage.TTL})
	if minutes := inMinutes.FindStringSubmatch(v.text()); minutes != nil {
		v.fail(problem, "m is minutes; write "+minutes[1]+"mo for months")
	} else if stage.TTL < length/24 {
		v.fail(problem, "write a longer ttl, or a shorter segment")
	}
}

func parseZone(name string) (*time.Location, error) {
	zone, err := time.LoadLocation(strings.TrimSpace(name))
	if err != nil || zone == time.Local { // nodes must agree on a segment's boundaries
		return nil, fmt.Errorf("%s is not a time zone; write a name such as Europe/Berlin", show(name, "this"))
	}
	return zone, nil
}

var calendarLength = regexp.MustCompile(`^([1-9]\d{0,2}) *(mo|months?|y|years?)$`)

func parseLength(text string) (segment.Length, error) {
	match := calendarLength.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if match == nil {
		span, err := ParseDuration(text)
		return segment.Length{Span: span}, err
	}
	months, err := strconv.Atoi(match[1])
	if strings.HasPrefix(match[2], "y") {
		months *= 12
	}
	return segment.Length{Months: months}, err
}

// checkStagesApart gives each table in each database one writer. A second would
// take the first one's rows for damage, or move them twice.
func (f *File) checkStagesApart(v value, spec lifecycle.Spec) {
	for i, stage := range spec.Stages {
		for _, earlier := range spec.Stages[:i] {
			if shard, shared := sharedShard(earlier.Site, stage.Site); shared {
				v.fail(fmt.Sprintf("stages %s and %s of group %s overlap in %s", earlier.Name, stage.Name, spec.Name, shard), "give each stage its own databases")
			}
		}
		for _, table := range spec.Tables {
			if other := f.writerOf(stage.Site, table); other != "" {
				v.fail(fmt.Sprintf("%s and stage %s of group %s overlap: both write %s in site %s", other, stage.Name, spec.Name, table, stage.Site.Name),
					"leave the table out of one of them")
			}
		}
	}
}

// writerOf names a link or a group that writes a table in a site, or is "".
func (f *File) writerOf(s site.Site, table pg.Name) string {
	for _, l := range f.Links {
		if _, shared := sharedShard(l.To, s); shared && carries(l, table) {
			return "link " + l.Name
		}
	}
	for _, group := range f.Groups {
		for _, stage := range group.Stages {
			if _, shared := sharedShard(stage.Site, s); shared && slices.Contains(group.Tables, table) {
				return "group " + group.Name
			}
		}
	}
	return ""
}
