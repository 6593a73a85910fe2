package config

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"waybill/internal/link"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/rows"
	"waybill/internal/schema"
	"waybill/internal/timers"
)

func (f *File) readLinks(section value) {
	for _, v := range section.entries() {
		spec := f.readLink(v)
		if v.failed() {
			return
		}
		if shard, shared := sharedShard(spec.From, spec.To); shared {
			v.fail(fmt.Sprintf("link %s leads from %s back to the same database", spec.Name, shard), "correct from or to")
		}
		for _, earlier := range f.Links {
			checkApart(v, earlier, spec)
		}
		f.Links = append(f.Links, spec)
	}
}

func (f *File) readLink(v value) link.Spec {
	keys := v.fields("from", "to", "tables", "exclude_tables", "rules", "ignore", "create", "consistency",
		"max_retained_wal", "queue_limit", "max_rows_per_second", "verify_every", "auto_repair", "history")
	tables := keys.get("tables")
	if tables.present() && len(tables.items()) == 0 {
		tables.fail("tables is an empty list", "name some tables, or remove the key to replicate them all")
	}
	if !tables.present() && keys.has("tables") {
		tables.fail("tables has no value", "name some tables, or remove the key to replicate them all")
	}
	return link.Spec{
		Name:             v.name(),
		File:             f.Path,
		Topics:           timers.Carrier{},
		From:             f.site(keys.require("from")),
		To:               f.site(keys.require("to")),
		Tables:           tables.patterns(),
		ExcludeTables:    keys.get("exclude_tables").patterns(),
		Rules:            keys.get("rules").rules(),
		Ignore:           keys.get("ignore").ignoreList(),
		Create:           keys.get("create").boolean(),
		Consistency:      state.Consistency(keys.get("consistency").oneOf(string(state.PerShard), string(state.Atomic))),
		MaxRetainedWAL:   parsed(keys.get("max_retained_wal"), ParseWALLimit),
		QueueLimit:       keys.get("queue_limit").size(),
		MaxRowsPerSecond: keys.get("max_rows_per_second").count(),
		VerifyEvery:      keys.get("verify_every").duration(),
		AutoRepair:       keys.get("auto_repair").boolean(),
		History:          parsed(keys.get("history"), ParseHistory),
		DataDir:          f.DataDir,
		Node:             f.Node,
	}
}

// ParseHistory reads how long a link keeps old rows: a duration, or off.
func ParseHistory(text string) (time.Duration, error) {
	if text == "off" || text == "none" {
		return state.HistoryOff, nil
	}
	return ParseDuration(text)
}

func (v value) patterns() []string {
	patterns := v.texts()
	v.check(schema.Selection{Tables: patterns}.Validate())
	return patterns
}

func (v value) rules() (rules rows.Rules) {
	for _, entry := range v.entries() {
		table, err := pg.ParseName(entry.key)
		entry.check(err)
		keys := entry.fields("where", "omit", "keep")
		rule := rows.Rule{
			Schema: table.Schema, Table: table.Name,
			Where: strings.TrimSpace(keys.get("where").text()), Omit: keys.get("omit").texts(), Keep: keys.get("keep").texts(),
		}
		switch {
		case keys.has("where") && rule.Where == "", !rule.Active():
			entry.fail("the rule for "+entry.label()+" is incomplete", "give it a condition under where, columns under omit, or both")
		case len(rule.Keep) > 0 && !rule.Omits():
			entry.fail("the rule for "+entry.label()+" has keep without omit", "remove keep: with no omit, every column is carried")
		case slices.ContainsFunc(rule.Keep, func(column string) bool { return slices.Contains(rule.Omit, column) }):
			entry.fail("the rule for "+entry.label()+" both omits and keeps a column", "list each column once")
		case rules.For(rule.Schema, rule.Table) != nil:
			entry.fail("table "+entry.label()+" has two rules", "make them one")
		}
		rules = append(rules, rule)
	}
	return rules
}

func (v value) ignoreList() (list pg.IgnoreList) {
	for _, text := range v.texts() {
		entry, err := pg.ParseIgnore(text)
		v.check(err)
		list = append(list, entry)
	}
	return list
}

// Select returns the item that a command's argument names, or all of them if
// there is no argument. kind is what the file calls an item, such as "link".
func Select[T any](f *File, kind string, items []T, nameOf func(T) string, arguments []string) ([]T, error) {
	if len(items) == 0 {
		return nil, fmt.Errorf("%s has no %ss; add one under \"%[2]ss:\"", f.Path, kind)
	}
	if len(arguments) == 0 {
		return items, nil
	}
	var names []string
	for _, item := range items {
		if nameOf(item) == arguments[0] {
			return []T{item}, nil
		}
		names = append(names, nameOf(item))
	}
	return nil, fmt.Errorf("%s has no %s %s; %s", f.Path, kind, show(arguments[0], "of that name"), Suggest(arguments[0], names, "it has"))
}
