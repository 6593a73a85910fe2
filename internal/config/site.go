package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"waybill/internal/pg"
	"waybill/internal/site"
)

func (f *File) readSites(section value) {
	f.Sites = map[string]site.Site{}
	for _, v := range section.entries() {
		s := readSite(v)
		s.File, s.DataDir = f.Path, f.DataDir
		f.Sites[v.name()] = s
	}
}

// Site returns the site that a command names.
func (f *File) Site(name string) (site.Site, error) {
	s, ok := f.Sites[name]
	if !ok {
		return s, fmt.Errorf("%s has no site %s; %s", f.Path, show(name, "of that name"), Suggest(name, f.SiteNames(), "its sites are"))
	}
	return s, nil
}

// SiteNames lists the sites in alphabetical order.
func (f *File) SiteNames() []string { return slices.Sorted(maps.Keys(f.Sites)) }

// site returns the site that v names.
func (f *File) site(v value) site.Site {
	name := v.text()
	s, ok := f.Sites[name]
	switch {
	case ok:
	case strings.ContainsAny(name, "=/"):
		v.fail(v.label()+" must name a site, not an address", "give the address a name under sites, and use that name here")
	default:
		v.fail("unknown site "+show(name, "in "+v.label()), Suggest(name, f.SiteNames(), "the sites are"))
	}
	return s
}

func readSite(v value) site.Site {
	if v.kind != mapping {
		return site.Plain(readAddress(v.name(), v))
	}
	keys := v.fields("url", "shards", "password_command", "placements", "reference", "ids", "ignore")
	s := site.Site{Name: v.key, Ignore: keys.get("ignore").ignoreList(), Reference: keys.get("reference").tables()}
	if keys.has("ids") {
		s.IDs = site.IDs(keys.get("ids").oneOf(string(site.Interleave), string(site.Keep)))
	}
	if keys.has("url") {
		s.Shards = append(s.Shards, withPasswordCommand(readAddress(v.name(), keys.get("url")), keys))
	}
	for _, shard := range keys.get("shards").entries() {
		s.Shards = append(s.Shards, readShard(shard, keys))
	}
	switch {
	case keys.has("url") && keys.has("shards"):
		v.fail("site "+v.label()+" has both url and shards", "keep url for one database, or shards for several")
	case len(s.Shards) == 0:
		v.fail("site "+v.label()+" has no shards",
			`give it a url, or list them under shards, as "name: postgres://user@host/database"`)
	}
	for _, placement := range keys.get("placements").entries() {
		s.Placements = append(s.Placements, readPlacement(placement, s.Shards))
	}
	return s
}

// readShard reads an address, or the long form, whose password_command overrides the site's.
func readShard(v value, ofSite fields) pg.Endpoint {
	if v.kind != mapping {
		return withPasswordCommand(readAddress(v.name(), v), ofSite)
	}
	keys := v.fields("url", "password_command")
	return withPasswordCommand(withPasswordCommand(readAddress(v.name(), keys.require("url")), ofSite), keys)
}

func withPasswordCommand(shard pg.Endpoint, keys fields) pg.Endpoint {
	if !keys.has("password_command") {
		return shard
	}
	v := keys.get("password_command")
	arguments := v.texts()
	if len(arguments) == 0 || arguments[0] == "" || v.kind == scalar && strings.Contains(arguments[0], " ") {
		v.fail("password_command must be a list of a program and its arguments, since no shell reads it",
			"write it as [vault, read, -field=password, db/east]")
		return shard
	}
	if strings.HasPrefix(arguments[0], "~/") {
		arguments[0] = v.items()[0].path()
	}
	return shard.WithPasswordCommand(pg.PasswordCommand{Arguments: arguments, Folder: v.doc.dir})
}

func readAddress(name string, v value) pg.Endpoint {
	address := strings.TrimSpace(v.text())
	if address == "" {
		// To libpq, an empty address is the local default database.
		v.fail(v.label()+" has no address", "write it as postgres://user@host:5432/database")
	}
	endpoint, err := pg.ParseEndpoint(name, address)
	if err != nil {
		v.fail(err.Error(), "")
	}
	return endpoint
}

func readPlacement(v value, shards []pg.Endpoint) site.Placement {
	keys := v.fields("tables", "hash", "range", "keys", "starts")
	p := site.Placement{Name: v.name(), Tables: keys.require("tables").tables(), Hash: keys.get("hash").texts()}
	for _, column := range keys.get("range").texts() {
		p.Range = append(p.Range, rangeColumn(column))
	}
	if (len(p.Hash) == 0) == (len(p.Range) == 0) {
		v.fail("placement "+v.label()+" needs either hash or range", "write hash: [column], or range: [column asc]")
	}
	for _, own := range keys.get("keys").entries() {
		table, err := pg.ParseName(own.key)
		own.check(err)
		if p.Keys == nil {
			p.Keys = map[pg.Name][]string{}
		}
		p.Keys[table] = own.texts()
	}
	if starts := keys.get("starts"); starts.present() {
		p.Starts = readStarts(starts, shards)
	}
	return p
}

func rangeColumn(text string) site.RangeColumn {
	text = strings.TrimSpace(text)
	if at := strings.LastIndexByte(text, ' '); at > 0 {
		if direction := strings.ToLower(text[at+1:]); direction == "asc" || direction == "desc" {
			return site.RangeColumn{Name: strings.TrimSpace(text[:at]), Descending: direction == "desc"}
		}
	}
	return site.RangeColumn{Name: text}
}

func readStarts(v value, shards []pg.Endpoint) map[string][]string {
	var names []string
	for _, shard := range shards {
		names = append(names, shard.Name)
	}
	starts := map[string][]string{}
	for _, start := range v.entries() {
		switch {
		case !slices.Contains(names, start.key):
			start.fail("unknown shard "+show(start.key, "in starts"), Suggest(start.key, names, "the site's shards are"))
		case len(start.items()) == 0:
			start.fail("the start of "+start.label()+" is empty", "write min, or a key such as [100]")
		case start.kind == scalar && strings.EqualFold(start.text(), "min"):
			starts[start.key] = []string{}
		default:
			starts[start.key] = start.texts()
		}
	}
	return starts
}

// table reads a table's name as SQL would. An absent value gives the zero Name.
func (v value) table() pg.Name { return parsed(v, pg.ParseName) }

func (v value) tables() []pg.Name {
	var names []pg.Name
	for _, text := range v.texts() {
		name, err := pg.ParseName(text)
		v.check(err)
		names = append(names, name)
	}
	return names
}
