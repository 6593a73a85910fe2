// Package preflight finds everything that stands in the way of a link, in one
// run, each with the SQL or setting that removes it.
//
// Invariant: a check changes nothing, and what it could not read is an
// obstacle, never a pass.
package preflight

import (
	"context"
	"slices"

	"waybill/internal/cluster"
	"waybill/internal/localpg"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/sequence"
	"waybill/internal/site"
	"waybill/internal/task"
)

// Input is the link to check.
type Input struct {
	From, To  site.Site
	Selection schema.Selection
	Atomic    bool
	Create    bool // sync makes the target's database and roles
	Linked    bool // the link exists already: its target may hold rows, and its slot exists
	Adopt     bool // the target may hold rows, and is made like the source
	Thorough  bool // also look for what would only show after a sync

	Link, HomeKey string // name the link's mirror of the source's home, if it has one
}

// check is one run of Check. A shard that could not be read is in neither list.
type check struct {
	Input
	Report

	sources, targets []*shard
	home             *shard  // the source's home, or nil if it could not be read
	tables           []table // the home's selected tables
	dump             localpg.Install
}

// Check examines both sites. It runs before every first sync, so it asks all
// shards at once and makes few round trips.
func Check(ctx context.Context, in Input) *Report {
	c := &check{Input: in, Report: Report{Plan: []string{}, Findings: []Finding{}}}
	if err := in.Selection.Validate(); err != nil {
		c.failure(Obstacle, "", err)
		return &c.Report
	}
	c.visit(ctx)
	defer c.leave()

	var work task.WaitGroup
	var dumpErr error
	if c.home != nil && !in.Linked {
		work.Go(func() { c.dump, _, dumpErr = schema.FindDump(ctx, c.home.major()) })
	}
	if c.home != nil {
		for _, target := range c.targets {
			work.Go(func() { target.readLacks(ctx, c.needs(target.ignored), in.Linked || in.Adopt) })
		}
	}
	work.Wait()

	c.judgeIdentity()
	for _, source := range c.sources {
		c.judgeSource(source)
		c.judgeCode(ctx, source)
	}
	c.judgePatterns()
	c.judgeTopics()
	for _, target := range c.targets {
		c.judgeTarget(target)
		if c.home != nil {
			c.judgeRoles(ctx, target)
		}
	}
	if dumpErr != nil {
		c.failure(Obstacle, "", dumpErr)
	}
	c.compareDefinitions(ctx)
	c.judgePlacements(ctx)
	c.plan()
	c.sort()
	return &c.Report
}

// visit connects to every shard and reads its facts.
func (c *check) visit(ctx context.Context) {
	var shards []*shard
	for _, endpoint := range c.From.Shards {
		shards = append(shards, &shard{Endpoint: endpoint, isSource: true, ignored: c.From.Ignore})
	}
	for _, endpoint := range c.To.Shards {
		shards = append(shards, &shard{Endpoint: endpoint, ignored: c.To.Ignore})
	}
	var work task.WaitGroup
	for _, s := range shards {
		work.Go(func() { s.err = s.read(ctx) })
		if s.isSource {
			work.Go(func() { s.replicationErr = s.tryReplication(ctx) })
		}
	}
	work.Wait()

	for i, s := range shards {
		switch {
		case c.Create && !s.isSource && cluster.NoDatabase(s.err):
			c.judgeUncreated(ctx, s)
		case s.err != nil:
			c.failure(Obstacle, s.Name, s.err)
			s.close()
		case s.isSource:
			c.sources = append(c.sources, s)
			if i == 0 {
				c.home, c.tables = s, s.selected(c.Selection)
			}
		default:
			c.targets = append(c.targets, s)
		}
	}
}

func (c *check) leave() {
	for _, s := range c.shards() {
		s.close()
	}
}

func (c *check) shards() []*shard {
	return append(c.sources[:len(c.sources):len(c.sources)], c.targets...)
}

func (c *check) judgePlacements(ctx context.Context) {
	if len(c.From.Placements)+len(c.To.Placements) == 0 || len(c.shards()) < len(c.From.Shards)+len(c.To.Shards) {
		return
	}
	obstacles, err := site.Obstacles(ctx, c.From, c.To)
	if err != nil {
		c.failure(Obstacle, "", err)
	}
	for _, o := range obstacles {
		c.add(Obstacle, "", o.What, o.Fix)
	}
	if err == nil && c.Thorough {
		c.judgeFuture(ctx, c.From, c.sources)
		c.judgeFuture(ctx, c.To, c.targets)
	}
}

// judgeFuture names what a sync does not mind, and a later switchover or move would.
func (c *check) judgeFuture(ctx context.Context, s site.Site, shards []*shard) {
	if len(s.Placements) == 0 || len(s.Shards) == 1 {
		return
	}
	for _, sh := range shards {
		if !sh.rights.replicaMode {
			c.add(Warning, sh.Name, "no range can move to or from this shard, since role "+sh.role()+" may not set session_replication_role", sh.allowReplicaMode())
		}
	}
	m, err := s.Plan(ctx, c.home.conn)
	if err != nil {
		return // it is an obstacle already
	}
	hindrances, err := s.Hindrances(ctx, c.home.conn, m, func(table pg.Name) bool { return c.Selection.Includes(table, table) })
	if err != nil {
		c.failure(Obstacle, "", err)
	}
	consequence := "; mend that before a switchover to " + s.Name + ", or a move there"
	for _, o := range hindrances {
		if !slices.ContainsFunc(c.Findings, func(f Finding) bool { return f.What == o.What }) {
			c.add(Warning, "", o.What+consequence, o.Fix)
		}
	}
	if s.IDs != "" {
		return
	}
	var shared []string
	if s.Name == c.From.Name {
		err = sequence.RequireChoice(ctx, s)
	} else {
		var positions []sequence.Position
		positions, err = sequence.ReadShared(ctx, c.home.conn, m, s.IDs)
		for _, p := range positions {
			shared = append(shared, p.Name.String())
		}
	}
	if err != nil {
		c.failure(Warning, "", err)
	}
	if len(shared) > 0 {
		c.add(Warning, "", "every shard would give out the same ids, from sequence "+list(shared)+consequence, sequence.Choice(s))
	}
}
