package link

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

// glanceTimeout bounds a look at one shard, so that one that hangs cannot hide the rest.
const glanceTimeout = 5 * time.Second

// link is a Spec together with what its target shards have stored about it.
type link struct {
	Spec
	stored
	keys []string // each source shard's key, in the Spec's order; "" for one not yet known

	// As they were before the Spec was laid over them.
	storedSelection schema.Selection
	storedSources   []peer
}

// stored is a row of waybill.link.
type stored struct {
	ID            string        `json:"id"`
	Label         string        `json:"name"`
	Sources       []peer        `json:"sources"`
	Included      []string      `json:"tables"`
	Excluded      []string      `json:"exclude_tables"`
	Followed      []string      `json:"followed"` // patterns for tables that were renamed out of Included
	Ignored       pg.IgnoreList `json:"ignored"`
	VerifyEveryMS int64         `json:"verify_every_ms"`
	Paused        bool          `json:"paused"`
	Dropping      bool          `json:"dropping"`
}

// peer is how one side of a link recognises a shard of the other.
type peer struct {
	Key      string `json:"key,omitempty"` // a source shard's first identity, which never changes
	Identity string `json:"identity"`
	Name     string `json:"name"`
	Address  string `json:"address"`
	Cluster  string `json:"cluster,omitempty"` // a target's system identifier, if the role may read it
}

// errNoLink reports that every target shard was read, and none knows the link.
var errNoLink = errors.New("no link joins these databases")

func (s Spec) noLink() error {
	return &pg.UserError{
		What: fmt.Sprintf("cannot find a link from %s to %s", s.From.Home(), s.To.Home()),
		Next: "check the addresses, or start one with " + s.Command("sync"), Err: errNoLink,
	}
}

// find looks for the link that a Spec means. One reachable target shard is enough.
func find(ctx context.Context, spec Spec) (*link, error) {
	var sources []peer
	var identifying sync.WaitGroup
	identifying.Go(func() { sources = identify(ctx, spec.From.Shards) })
	links := make([][]stored, len(spec.To.Shards))
	failures := glance(ctx, spec.To.Shards, func(ctx context.Context, i int, conn *pgx.Conn) (err error) {
		links[i], err = readLinks(ctx, conn)
		return err
	})
	identifying.Wait()
	for _, candidates := range links {
		if row, ok := choose(spec, sources, candidates); ok {
			return newLink(spec, row, sources), nil
		}
	}
	return nil, cmp.Or(errors.Join(failures...), spec.noLink())
}

// glance visits shards at once, and returns each one's error. A visit must leave nothing on its session.
func glance(ctx context.Context, shards []pg.Endpoint, visit func(context.Context, int, *pgx.Conn) error) []error {
	ctx, cancel := context.WithTimeout(ctx, glanceTimeout)
	defer cancel()
	failures := make([]error, len(shards))
	var visits sync.WaitGroup
	for i, shard := range shards {
		visits.Go(func() {
			failures[i] = shard.Briefly(ctx, func(conn *pgx.Conn) error { return visit(ctx, i, conn) })
		})
	}
	visits.Wait()
	return failures
}

func readLinks(ctx context.Context, q pg.Querier) ([]stored, error) {
	return pg.Stored[stored](ctx, q, targetComponent, "SELECT to_jsonb(l) FROM waybill.link l ORDER BY id")
}

// choose picks the link from these sources. Names and patterns matter only
// because two links may join the same databases with different tables.
func choose(spec Spec, sources []peer, candidates []stored) (stored, bool) {
	keep := func(same func(ours, theirs peer) bool) []stored {
		return slices.DeleteFunc(slices.Clone(candidates), func(c stored) bool { return !anyPair(sources, c.Sources, same) })
	}
	related := keep(sameIdentity)
	if len(related) == 0 {
		related = keep(sameAddress)
	}
	for _, fits := range []func(stored) bool{
		func(c stored) bool { return spec.Name != "" && c.Label == spec.Name },
		func(c stored) bool {
			return slices.Equal(c.Included, spec.Tables) && slices.Equal(c.Excluded, spec.ExcludeTables)
		},
		func(c stored) bool { return len(related) == 1 && (spec.Name == "" || c.Label == "") },
	} {
		if i := slices.IndexFunc(related, fits); i >= 0 {
			return related[i], true
		}
	}
	return stored{}, false
}

func sameIdentity(a, b peer) bool { return a.Identity != "" && a.Identity == b.Identity }
func sameAddress(a, b peer) bool  { return a.Address == b.Address }
func sameName(a, b peer) bool     { return a.Name == b.Name }

// newLink lays the Spec over the stored row. Flags that were left out keep their stored values.
func newLink(spec Spec, row stored, sources []peer) *link {
	l := &link{Spec: spec, stored: row, keys: make([]string, len(sources))}
	l.Sources, l.storedSources, l.storedSelection = slices.Clone(row.Sources), row.Sources, l.patterns()
	for _, same := range []func(a, b peer) bool{sameIdentity, sameAddress, sameName} {
		for i, ours := range sources {
			at := slices.IndexFunc(l.Sources, func(theirs peer) bool { return same(ours, theirs) && !slices.Contains(l.keys, theirs.Key) })
			if l.keys[i] == "" && at >= 0 {
				l.keys[i], l.Sources[at].Name, l.Sources[at].Address = l.Sources[at].Key, ours.Name, ours.Address
				l.Sources[at].Identity = cmp.Or(ours.Identity, l.Sources[at].Identity)
			}
		}
	}
	fromFile := spec.Name != ""
	if fromFile || len(spec.Tables)+len(spec.ExcludeTables) > 0 {
		l.Included, l.Excluded = spec.Tables, spec.ExcludeTables
	}
	if fromFile || len(spec.Ignore) > 0 {
		l.Ignored = spec.Ignore
	}
	l.From.Ignore, l.To.Ignore = slices.Concat(l.From.Ignore, l.Ignored), slices.Concat(l.To.Ignore, l.Ignored)
	if fromFile || spec.VerifyEvery != 0 || l.VerifyEveryMS == 0 {
		l.VerifyEveryMS = cmp.Or(spec.VerifyEvery, DefaultVerifyEvery).Milliseconds()
	}
	l.Label = cmp.Or(spec.Name, row.Label)
	return l
}

// findOrCreate also registers source shards that are new to the link.
func findOrCreate(ctx context.Context, spec Spec) (*link, error) {
	l, err := find(ctx, spec)
	if err == nil && !slices.Contains(l.keys, "") {
		return l, nil
	}
	if err != nil && !errors.Is(err, errNoLink) {
		return nil, err
	}
	err = spec.To.Home().With(ctx, func(conn *pgx.Conn) error {
		if _, err := conn.Exec(ctx, "SELECT pg_advisory_lock($1, 0)", linkLock); err != nil {
			return err
		}
		if l, err = find(ctx, spec); errors.Is(err, errNoLink) {
			l, err = propose(ctx, spec)
		}
		if err != nil {
			return err
		}
		if err := l.enrolSources(ctx); err != nil {
			return err
		}
		l.storedSelection = l.patterns()
		return l.store(ctx, conn)
	})
	return l, err
}

func propose(ctx context.Context, spec Spec) (*link, error) {
	row := stored{ID: strings.ToLower(rand.Text()[:12])}
	switch b := orient(ctx, spec); {
	case b.turned:
		return nil, refusal{b.handedOver()}
	case b.last != nil:
		row = b.last.successor() // to a database that has replaced the old source
		row.Paused = false
	}
	l := newLink(spec, row, make([]peer, len(spec.From.Shards)))
	if err := l.selection().Validate(); err != nil {
		return nil, refusal{err}
	}
	if err := cmp.Or(refuseTwinTarget(ctx, spec), refuseToWriteSource(ctx, spec), l.check(ctx, false).Err()); err != nil {
		return nil, refusal{err}
	}
	return l, nil
}

func (l *link) enrolSources(ctx context.Context) error {
	for i, shard := range l.From.Shards {
		if l.keys[i] != "" {
			continue
		}
		err := shard.With(ctx, func(conn *pgx.Conn) (err error) {
			if err = pg.Migrate(ctx, conn, sourceComponent); err == nil {
				l.keys[i], err = pg.Identity(ctx, conn)
			}
			return err
		})
		if err != nil {
			return err
		}
		key := l.keys[i]
		if slices.ContainsFunc(l.Sources, func(p peer) bool { return p.Key == key }) {
			l.keys[i] = strings.ToLower(rand.Text()) // a physical copy shares its origin's identity
		}
		l.Sources = append(l.Sources, peer{Key: l.keys[i], Identity: key, Name: shard.Name, Address: shard.Address()})
	}
	return nil
}

// store writes the link's row on one target shard, leaving its flags as they are.
func (l *link) store(ctx context.Context, conn *pgx.Conn) error {
	if err := pg.Migrate(ctx, conn, targetComponent); err != nil {
		return err
	}
	row := l.stored
	row.Followed = l.selection().Tables[len(l.Included):]
	_, err := conn.Exec(ctx, `INSERT INTO waybill.link AS old SELECT * FROM json_populate_record(NULL::waybill.link, $1)
		ON CONFLICT (id) DO UPDATE SET name = excluded.name, sources = excluded.sources, tables = excluded.tables,
			exclude_tables = excluded.exclude_tables, verify_every_ms = excluded.verify_every_ms, ignored = excluded.ignored,
			followed = CASE WHEN old.tables <@ excluded.tables
				THEN ARRAY(SELECT DISTINCT unnest(old.followed || excluded.followed) ORDER BY 1) END`, asJSON(row))
	return err
}

func (l *link) patterns() schema.Selection {
	return schema.Selection{Tables: l.Included, Exclude: l.Excluded}
}

// selection adds the renamed tables to the patterns, until the user takes one of those away.
func (l *link) selection() schema.Selection {
	s := l.patterns()
	if len(s.Tables) > 0 && s.HasPatterns(l.storedSelection.Tables) {
		s.Tables = slices.Concat(s.Tables, l.Followed)
	}
	return s
}

// reselects reports that the Spec chooses other tables than the link has so far.
func (l *link) reselects() bool {
	return !slices.Equal(l.Included, l.storedSelection.Tables) || !slices.Equal(l.Excluded, l.storedSelection.Exclude)
}

// keepSelection is for commands other than sync, whose patterns must not become the link's.
func (l *link) keepSelection() {
	l.Included, l.Excluded = l.storedSelection.Tables, l.storedSelection.Exclude
	l.Tables, l.ExcludeTables = l.Included, l.Excluded
}

func (l *link) verifyEvery() time.Duration { return time.Duration(l.VerifyEveryMS) * time.Millisecond }
func (l *link) publication() string        { return publicationOf(l.ID) }
func (l *link) slot(source int) string     { return l.publication() + "_" + l.keys[source][:8] }
func (l *link) lane(source int) laneKey    { return laneKey{l.ID, l.keys[source]} }

// origin is a source shard's identity as last seen.
func (l *link) origin(source int) pg.Origin {
	i := slices.IndexFunc(l.Sources, func(p peer) bool { return p.Key == l.keys[source] })
	return pg.Origin(l.Sources[i].Identity)
}

func publicationOf(linkID string) string { return "waybill_" + linkID }
