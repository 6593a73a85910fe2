package console

import (
	"context"
	"errors"
	"time"

	"waybill/internal/config"
	"waybill/internal/lifecycle"
	"waybill/internal/link/health"
	"waybill/internal/node"
	"waybill/internal/progress"
	"waybill/internal/reshard"
	"waybill/internal/site"
	"waybill/internal/timers"
)

// Status is the answer of /api/status. Links, groups and topics are as their
// status commands print them.
type Status struct {
	GeneratedAt time.Time          `json:"generated_at"`
	Concerns    []Concern          `json:"concerns"`
	Node        node.Status        `json:"node"`
	Links       []health.Status    `json:"links"`
	Sites       []Site             `json:"sites"`
	Groups      []lifecycle.Status `json:"groups"`
	Topics      []timers.Status    `json:"topics"`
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

	Progress *progress.Figures `json:"progress,omitempty"` // of the move's copy
}

// sources reads each part of a Status from where it is stored.
type sources struct {
	node   func() node.Status
	links  []source[health.Status]
	sites  []source[Site]
	groups []source[lifecycle.Status]
	topics []source[timers.Status]

	deadLetters readers[DeadLetters]
	sizes       readers[Sizes]
	large       readers[Large]
}

func sourcesOf(file *config.File, n *node.Node) sources {
	s := sources{node: n.Status, deadLetters: readers[DeadLetters]{}, sizes: readers[Sizes]{}, large: readers[Large]{}}
	for _, spec := range file.Links {
		blank := health.Status{Name: spec.Name, From: spec.From.Name, To: spec.To.Name}
		s.links = append(s.links, source[health.Status]{blank, func(ctx context.Context) health.Status { return health.Of(ctx, spec) }})
		s.large[spec.Name] = func(ctx context.Context) Large { return readLarge(ctx, spec) }
	}
	for _, name := range file.SiteNames() {
		at := file.Sites[name]
		s.sites = append(s.sites, source[Site]{describeSite(at), func(ctx context.Context) Site { return readSite(ctx, at) }})
		if len(at.Placements) > 0 {
			s.sizes[name] = func(ctx context.Context) Sizes { return readSizes(ctx, at) }
		}
	}
	for _, spec := range file.Groups {
		s.groups = append(s.groups, source[lifecycle.Status]{lifecycle.Status{Name: spec.Name}, func(ctx context.Context) lifecycle.Status {
			status, _ := lifecycle.GetStatus(ctx, spec) // it carries the error
			return status
		}})
	}
	for _, spec := range file.Topics {
		s.topics = append(s.topics, source[timers.Status]{timers.Status{Name: spec.Name, Site: spec.Site.Name}, func(ctx context.Context) timers.Status {
			status, _ := timers.GetStatus(ctx, spec) // its state and reason carry the error
			return status
		}})
		s.deadLetters[spec.Name] = func(ctx context.Context) DeadLetters { return readDeadLetters(ctx, spec) }
	}
	return s
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func describeSite(s site.Site) Site {
	status := Site{Name: s.Name, Placements: []Placement{}}
	for _, shard := range s.Shards {
		status.Shards = append(status.Shards, Shard{shard.Name, shard.Address()})
	}
	return status
}

func readSite(ctx context.Context, s site.Site) Site {
	status := describeSite(s)
	if len(s.Shards) == 1 && len(s.Placements) == 0 {
		return status // it has no map, and the jobs that use it report an outage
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
			shown := Range{ID: r.ID, Start: p.Key.Format(r.Start), End: p.Key.FormatEnd(r.End), Shard: r.Shard, Move: r.Move}
			if r.Move != nil && r.Move.Phase == site.Copying {
				shown.Progress, _ = reshard.MoveProgress(ctx, s, p, r) // the page says that it is not known
			}
			placement.Ranges = append(placement.Ranges, shown)
		}
		status.Placements = append(status.Placements, placement)
	}
	return status
}
