// Package site describes a set of shards, and keeps the map that says which
// shard owns which keys.
//
// Invariant: every shard stores the whole map, and a change reaches the shard
// whose ownership it alters first. So each shard's own copy, in any snapshot,
// is the truth about what that shard owns.
package site

import (
	"fmt"
	"slices"
	"strings"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
)

// Site is one or more shards that together hold a data set.
type Site struct {
	Name       string
	Shards     []pg.Endpoint // in the order of the file; the first is the home
	Placements []Placement
	Reference  []pg.Name // tables that are written on the home, and copied to the other shards
	IDs        IDs
	Ignore     pg.IgnoreList // by every job on the site
	File       string        // that describes it, if one does
	DataDir    string        // where rows that its jobs overwrite are saved
}

// IDs says what keeps two shards from giving out the same id. The zero value is no choice.
type IDs string

// The choices.
const (
	Interleave IDs = "interleave" // each shard's sequences count in steps that the others' never meet
	Keep       IDs = "keep"       // the application sees to it
)

// Plain is the site of one database.
func Plain(shard pg.Endpoint) Site { return Site{Name: shard.Name, Shards: []pg.Endpoint{shard}} }

// Command is a command on the site's file, complete enough to paste.
func (s Site) Command(words ...string) string {
	if s.File != "" {
		words = slices.Concat(words, []string{"-c", s.File})
	}
	return pg.Command(words...)
}

// Home is the shard that supplies the schema and the tables that are on every shard.
func (s Site) Home() pg.Endpoint { return s.Shards[0] }

// Placement spreads tables over shards, by Hash or by Range. A table in no
// placement is on every shard.
type Placement struct {
	Name   string
	Tables []pg.Name
	Hash   []string
	Range  []RangeColumn

	// Keys has the key's columns for each table that calls them otherwise.
	Keys map[pg.Name][]string

	// Starts is a range placement's first map: the key at which each shard's
	// range begins, as text. An empty key is the minimum.
	Starts map[string][]string
}

// RangeColumn is one part of a range placement's key.
type RangeColumn struct {
	Name       string
	Descending bool
}

// Index is the position of the named shard in Shards, or -1.
func (s Site) Index(shard string) int {
	return slices.IndexFunc(s.Shards, func(e pg.Endpoint) bool { return e.Name == shard })
}

// ShardNames lists the shards, home first.
func (s Site) ShardNames() []string {
	names := make([]string, len(s.Shards))
	for i, shard := range s.Shards {
		names[i] = shard.Name
	}
	return names
}

// Validate finds the mistakes that show without a connection.
func (s Site) Validate() error {
	if len(s.Shards) == 0 {
		return &pg.UserError{What: "site " + s.Name + " has no shards", Next: "give it a URL, or list its shards"}
	}
	for i, shard := range s.Shards {
		for _, earlier := range s.Shards[:i] {
			if earlier.Name == shard.Name || shard.Address() != "" && earlier.Address() == shard.Address() {
				return &pg.UserError{
					What: fmt.Sprintf("site %s lists one shard twice, as %s and %s", s.Name, earlier, shard),
					Next: "give each shard a name and a database of its own",
				}
			}
		}
	}
	placed, names := map[pg.Name]string{}, map[string]bool{}
	for _, p := range s.Placements {
		if names[p.Name] {
			return s.refuse(p, "it is defined twice", "remove or rename one")
		}
		names[p.Name] = true
		for _, table := range p.Tables {
			if other, twice := placed[table]; twice {
				return s.refuse(p, fmt.Sprintf("table %s is already in placement %s", table, other), "list each table once")
			}
			placed[table] = p.Name
		}
		if cause, next := s.mistake(p); cause != "" {
			return s.refuse(p, cause, next)
		}
	}
	for _, table := range s.Reference {
		what := fmt.Sprintf("%s cannot be a reference table of site %s", table, s.Name)
		if placement, twice := placed[table]; twice {
			return &pg.UserError{What: what, Cause: "it is in placement " + placement, Next: "list each table once"}
		}
		if len(s.Placements) == 0 {
			return &pg.UserError{What: what, Cause: "the site has no placement", Next: "add one, or remove reference"}
		}
	}
	return s.validateKeys()
}

func (s Site) validateKeys() error {
	for _, p := range s.Placements {
		parts := len(p.key().Parts)
		for table, own := range p.Keys {
			if !slices.Contains(p.Tables, table) {
				return s.refuse(p, fmt.Sprintf("keys names %s, which is not among its tables", table), "list it under tables too")
			}
			if len(own) != parts {
				return s.refuse(p, fmt.Sprintf("keys gives %s %d columns, and the key has %d", table, len(own), parts), "name one for each")
			}
		}
	}
	return nil
}

func (s Site) mistake(p Placement) (cause, next string) {
	columns := p.key().Columns()
	switch {
	case len(p.Tables) == 0:
		return "it has no tables", "list them under tables"
	case (len(p.Hash) == 0) == (len(p.Range) == 0):
		return "it needs exactly one of hash and range", "write hash: [column] or range: [column asc]"
	case len(slices.Compact(slices.Sorted(slices.Values(columns)))) < len(columns):
		return "its key names a column twice", "name each column once"
	case len(p.Hash) > keyspace.MaxHashedParts:
		return fmt.Sprintf("it hashes %d columns", len(p.Hash)), fmt.Sprintf("hash at most %d", keyspace.MaxHashedParts)
	case len(p.Hash) > 0 && len(p.Starts) > 0:
		return "it has both hash and starts", "remove starts: hash ranges begin equal, and can be split and moved later"
	case len(p.Hash) > 0 || len(p.Starts) == 0 && len(s.Shards) == 1:
		return "", ""
	}
	atMinimum := 0
	for shard, start := range p.Starts {
		switch {
		case s.Index(shard) < 0:
			return "starts names " + shard + ", which is not a shard", "use one of " + strings.Join(s.ShardNames(), ", ")
		case len(start) > len(columns):
			return fmt.Sprintf("the start of %s has %d values, and the key is %s", shard, len(start), p.key()), "give at most one value for each column"
		case len(start) == 0:
			atMinimum++
		}
	}
	if atMinimum != 1 {
		return fmt.Sprintf("%d shards start at min", atMinimum), "list exactly one under starts as min, so that every key has one owner"
	}
	return "", ""
}

func (s Site) refuse(p Placement, cause, next string) *pg.UserError {
	return &pg.UserError{What: fmt.Sprintf("placement %s of site %s cannot be routed", p.Name, s.Name), Cause: cause, Next: next}
}

// ColumnsOf names the key's columns as one of the placement's tables calls them.
func (p Placement) ColumnsOf(table pg.Name) []string {
	if own := p.Keys[table]; own != nil {
		return own
	}
	return p.key().Columns()
}

// key is the placement's key, as yet without types.
func (p Placement) key() keyspace.Key {
	key := keyspace.Key{Hashed: len(p.Hash) > 0}
	for _, column := range p.Hash {
		key.Parts = append(key.Parts, keyspace.Part{Column: column})
	}
	for _, column := range p.Range {
		key.Parts = append(key.Parts, keyspace.Part{Column: column.Name, Descending: column.Descending})
	}
	return key
}
