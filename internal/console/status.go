package console

import (
	"context"
	"errors"
	"time"

	"waybill/internal/config"
	"waybill/internal/lifecycle"
	"waybill/internal/link/health"
	"waybill/internal/node"
	"waybill/internal/site"
	"waybill/internal/timers"
)

// Status is the answer of /api/status. Links, groups and topics are as their
// status commands print them.
type Status struct {
	GeneratedAt time.Time       `json:"generated_at"`
	Concerns    []Concern       `json:"concerns"`
	Node        node.Status     `json:"node"`
	Links       []health.Status `json:"links"`
	Sites       []Site          `json:"sites"`
	Groups      []Group         `json:"groups"`
	Topics      []timers.Status `json:"topics"`
}

// Group is a group's status, or why it could not be read.
type Group struct {
	lifecycle.Status
	Error string `json:"error,omitempty"`
}

// Site is a site's shards and its map. It has no placements until a map is stored.
type Site struct {
	Name       string      `json:"name"`
	Shards     []Shard     `json:"shards"`
	MapVersion int64       `json:"map_version"`
	Placements []Placement `json:"placements"`
	Error      string      `json:"error,omitempty"`
}

// Shard is one database. Its address holds no user or password.
type Shard struct {
	Name    string `json:"name"`
	Address string `json:"address"`
}

// Placement is one key's ranges, in order.
type Placement struct {
	Name   string  `json:"name"`
	Key    string  `json:"key"`
	Ranges []Range `json:"ranges"`
}

// Range is an interval of keys, as text, and its owner.
type Range struct {
	ID    int64      `json:"id"`
	Start string     `json:"start"`
	End   string     `json:"end"`
	Shard string     `json:"shard"`
	Move  *site.Move `json:"move,omitempty"`
}

// sources reads each part of a Status from where it is stored.
type sources struct {
	node   func() node.Status
	links  []func(context.Context) health.Status
	sites  []func(context.Context) Site
	groups []func(context.Context) Group
	topics []func(context.Context) timers.Status
}

func sourcesOf(file *config.File, n *node.Node) sources {
	s := sources{node: n.Status}
	for _, spec := range file.Links {
		s.links = append(s.links, func(ctx context.Context) health.Status { return health.Of(ctx, spec) })
	}
	for _, name := range file.SiteNames() {
		s.sites = append(s.sites, func(ctx context.Context) Site { return readSite(ctx, file.Sites[name]) })
	}
	for _, spec := range file.Groups {
		s.groups = append(s.groups, func(ctx context.Context) Group {
			status, err := lifecycle.GetStatus(ctx, spec)
			status.Name = spec.Name
			return Group{status, errorText(err)}
		})
	}
	for _, spec := range file.Topics {
		s.topics = append(s.topics, func(ctx context.Context) timers.Status {
			status, _ := timers.GetStatus(ctx, spec) // its state and reason carry the error
			return status
		})
	}
	return s
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func readSite(ctx context.Context, s site.Site) Site {
	status := Site{Name: s.Name, Placements: []Placement{}}
	for _, shard := range s.Shards {
		status.Shards = append(status.Shards, Shard{shard.Name, shard.Address()})
	}
	m, err := s.Load(ctx)
	if err != nil {
		if !errors.Is(err, site.ErrNoMap) {
			status.Error = err.Error()
		}
		return status
	}
	status.MapVersion = m.Version()
	for _, p := range m.Placements() {
		placement := Placement{Name: p.Name, Key: p.Key.String()}
		for _, r := range p.Ranges {
			placement.Ranges = append(placement.Ranges, Range{r.ID, p.Key.Format(r.Start), p.Key.FormatEnd(r.End), r.Shard, r.Move})
		}
		status.Placements = append(status.Placements, placement)
	}
	return status
}
