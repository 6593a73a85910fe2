package state

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/cluster"
	"waybill/internal/pg"
	"waybill/internal/preflight"
	"waybill/internal/schema"
	"waybill/internal/task"
)

// Peer is how one side of a link recognises a shard of the other.
type Peer struct {
	Key      string `json:"key,omitempty"` // a source shard's first identity, which never changes
	Identity string `json:"identity"`
	Name     string `json:"name"`
	Address  string `json:"address"`
	Cluster  string `json:"cluster,omitempty"` // a target's system identifier, if the role may read it
}

// SameIdentity reports two peers that are one database, or physical copies of one.
func SameIdentity(a, b Peer) bool { return a.Identity != "" && a.Identity == b.Identity }

func sameAddress(a, b Peer) bool { return a.Address == b.Address }
func sameName(a, b Peer) bool    { return a.Name == b.Name }

func anyPair(ours, theirs []Peer, same func(a, b Peer) bool) bool {
	return slices.ContainsFunc(ours, func(a Peer) bool {
		return slices.ContainsFunc(theirs, func(b Peer) bool { return same(a, b) })
	})
}

// meet reports that two lists of shards have one in common, by identity or by address.
func meet(ours, theirs []Peer) bool {
	return anyPair(ours, theirs, SameIdentity) || anyPair(ours, theirs, sameAddress)
}

// identify describes the shards that answer, and the others by address alone.
func identify(ctx context.Context, shards []pg.Endpoint) []Peer {
	peers, _ := identifyAnd(ctx, shards, nil)
	return peers
}

// identifyAnd also reads more from each shard in the same round trips, and returns each shard's error.
func identifyAnd(ctx context.Context, shards []pg.Endpoint, also func(context.Context, int, pg.Querier) error) (peers []Peer, failures []error) {
	peers = make([]Peer, len(shards))
	for i, shard := range shards {
		peers[i].Name, peers[i].Address = shard.Name, shard.Address()
	}
	failures = Glance(ctx, shards, func(ctx context.Context, i int, conn *pgx.Conn) error {
		steps := []pg.Step{pg.Into(ctx, &peers[i].Identity, pg.Identity)}
		if also != nil {
			steps = append(steps, func(q pg.Querier) error { return also(ctx, i, q) })
		}
		return pg.Together(ctx, conn, steps...)
	})
	return peers, failures
}

// sides is what one look has found of the two sides of a Spec.
type sides struct {
	sources  []Peer
	links    [][]Row // by target shard
	failures []error // of the target shards

	untouched bool // every shard has answered, and none has Waybill's tables
}

// Find looks for the link that a Spec means. One reachable target shard is enough.
func Find(ctx context.Context, spec Spec) (*Link, error) {
	seen := sides{links: make([][]Row, len(spec.To.Shards))}
	var identifying task.WaitGroup
	identifying.Go(func() { seen.sources = identify(ctx, spec.From.Shards) })
	seen.failures = Glance(ctx, spec.To.Shards, func(ctx context.Context, i int, conn *pgx.Conn) (err error) {
		seen.links[i], err = ReadRows(ctx, conn)
		return err
	})
	identifying.Wait()
	return seen.find(spec)
}

// Find is the function of that name. For a link that was never reversed, Orient has read all that it needs.
func (d Direction) Find(ctx context.Context) (*Link, error) {
	if d.Last != nil {
		return Find(ctx, d.Spec)
	}
	return d.seen.find(d.Spec)
}

func (s sides) find(spec Spec) (*Link, error) {
	for _, candidates := range s.links {
		if row, ok := choose(spec, s.sources, candidates); ok {
			return New(spec, row, s.sources), nil
		}
	}
	if err := errors.Join(s.failures...); err != nil {
		return nil, err
	}
	return nil, &pg.UserError{
		What: fmt.Sprintf("cannot find a link from %s to %s", spec.From.Home(), spec.To.Home()),
		Next: "check the addresses, or start one with " + spec.Command("sync"), Err: ErrNoLink,
	}
}

// choose picks the link from these sources. Names and patterns matter only
// because two links may join the same databases with different tables.
func choose(spec Spec, sources []Peer, candidates []Row) (Row, bool) {
	keep := func(same func(ours, theirs Peer) bool) []Row {
		return slices.DeleteFunc(slices.Clone(candidates), func(c Row) bool { return !anyPair(sources, c.Sources, same) })
	}
	related := keep(SameIdentity)
	if len(related) == 0 {
		related = keep(sameAddress)
	}
	for _, fits := range []func(Row) bool{
		func(c Row) bool { return spec.Name != "" && c.Label == spec.Name },
		func(c Row) bool {
			return slices.Equal(c.Included, spec.Tables) && slices.Equal(c.Excluded, spec.ExcludeTables)
		},
		func(c Row) bool { return len(related) == 1 && (spec.Name == "" || c.Label == "") },
	} {
		if i := slices.IndexFunc(related, fits); i >= 0 {
			return related[i], true
		}
	}
	return Row{}, false
}

// FindCurrent is Find for the link as it runs now.
func FindCurrent(ctx context.Context, spec Spec) (*Link, error) {
	d := Orient(ctx, spec)
	if err := d.RequireLink(); err != nil {
		return nil, err
	}
	return d.Find(ctx)
}

// FindWhole is FindCurrent for commands that change no patterns, and need every source shard to have joined.
func FindWhole(ctx context.Context, spec Spec) (*Link, error) {
	l, err := FindCurrent(ctx, spec)
	if err != nil {
		return nil, err
	}
	l.KeepSelection()
	return l, l.RequireSources()
}

// FindOrCreate also registers source shards that are new to the link.
func FindOrCreate(ctx context.Context, spec Spec) (*Link, error) {
	l, err := Find(ctx, spec)
	return createIfNeeded(ctx, spec, l, err)
}

// FindOrCreate is to the function of that name what Direction.Find is to Find.
func (d Direction) FindOrCreate(ctx context.Context) (*Link, error) {
	l, err := d.Find(ctx)
	return createIfNeeded(ctx, d.Spec, l, err)
}

func createIfNeeded(ctx context.Context, spec Spec, l *Link, err error) (*Link, error) {
	if err == nil && l.RequireSources() == nil {
		return l, l.LearnRules(ctx)
	}
	if spec.Create && cluster.NoDatabase(err) {
		err = New(spec, Row{}, nil).provide(ctx)
	}
	if err != nil && !errors.Is(err, ErrNoLink) {
		return nil, err
	}
	err = spec.To.Home().Briefly(ctx, func(conn *pgx.Conn) error {
		return pg.LockLinks.Holding(ctx, conn, func() error {
			d := Orient(ctx, spec)
			if d.Turned {
				l, err = Find(ctx, spec)
			} else {
				l, err = d.Find(ctx)
			}
			if errors.Is(err, ErrNoLink) {
				l, err = propose(ctx, spec, d)
			}
			if err != nil {
				return err
			}
			if err := l.LearnRules(ctx); err != nil {
				return err
			}
			enrolling := task.Go(func() error { return l.EnrolSources(ctx) })
			err := pg.Migrate(ctx, conn, TargetComponents...)
			if err := cmp.Or(enrolling.Wait(), err); err != nil {
				return err
			}
			l.stored = l.Row
			return l.Write(ctx, conn)
		})
	})
	return l, err
}

func propose(ctx context.Context, spec Spec, d Direction) (*Link, error) {
	row := Row{ID: strings.ToLower(rand.Text()[:12])}
	switch {
	case d.Turned, d.Ended():
		return nil, Refusal{d.HandedOver()}
	case d.Last != nil:
		row = d.Last.Successor() // to a database that has replaced the old source
		row.Paused = false
	}
	l := New(spec, row, nil)
	err := cmp.Or(l.Selection().Validate(), l.LearnRules(ctx))
	if err == nil && !d.seen.untouched { // which leaves no link or handover to be mistaken about
		err = cmp.Or(refuseTwinTarget(ctx, spec), RefuseToWriteSource(ctx, spec), refuseToWriteLeader(ctx, spec))
	}
	if err == nil && l.Creates {
		err = l.provide(ctx)
	}
	if err == nil {
		err = preflight.Check(ctx, l.Checking(false)).Err()
	}
	if err != nil {
		return nil, Refusal{err}
	}
	return l, nil
}

// EnrolSources gives a key to each source shard that has none.
func (l *Link) EnrolSources(ctx context.Context) error {
	for i, shard := range l.From.Shards {
		if l.Keys[i] != "" {
			continue
		}
		peer := Peer{Name: shard.Name, Address: shard.Address()}
		err := shard.Briefly(ctx, func(conn *pgx.Conn) (err error) {
			if err := pg.Migrate(ctx, conn, SourceTables, schema.SourceComponent); err != nil {
				return err
			}
			peer.Identity, err = pg.Identity(ctx, conn)
			return err
		})
		if err != nil {
			return err
		}
		peer.Key = peer.Identity
		if slices.ContainsFunc(l.Sources, func(p Peer) bool { return p.Key == peer.Key }) {
			peer.Key = strings.ToLower(rand.Text()) // a physical copy shares its original's identity
		}
		l.Keys[i], l.Sources = peer.Key, append(l.Sources, peer)
	}
	return nil
}
