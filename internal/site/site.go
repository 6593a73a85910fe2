// Package site describes a set of shards, and keeps the map that says which
// shard owns which keys.
package site

import "waybill/internal/pg"

// Site is one or more shards that together hold a data set.
type Site struct {
	Name       string
	Shards     []pg.Endpoint // in the order of the file; the first is the home
	Placements []Placement
}

// Plain is the site of one database.
func Plain(shard pg.Endpoint) Site { return Site{Name: shard.Name, Shards: []pg.Endpoint{shard}} }

// Home is the shard that supplies the schema and the tables that are on every shard.
func (s Site) Home() pg.Endpoint { return s.Shards[0] }

// Placement spreads tables over shards, by Hash or by Range. A table in no
// placement is on every shard.
type Placement struct {
	Name   string
	Tables []pg.Name
	Hash   []string
	Range  []RangeColumn

	// Starts is a range placement's first map: the key at which each shard's
	// range begins, as text. An empty key is the minimum.
	Starts map[string][]string
}

// RangeColumn is one part of a range placement's key.
type RangeColumn struct {
	Name       string
	Descending bool
}
