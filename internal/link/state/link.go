package state

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/link/share"
	"waybill/internal/pg"
	"waybill/internal/preflight"
	"waybill/internal/reconcile"
	"waybill/internal/rows"
	"waybill/internal/schema"
)

// Row is a row of waybill.link.
type Row struct {
	ID            string        `json:"id"`
	Label         string        `json:"name"`
	Sources       []Peer        `json:"sources"`
	Included      []string      `json:"tables"`
	Excluded      []string      `json:"exclude_tables"`
	Followed      []string      `json:"followed"` // patterns for tables that were renamed out of Included
	Ignored       pg.IgnoreList `json:"ignored"`
	Ruled         rows.Rules    `json:"rules"`
	Creates       bool          `json:"creates"`
	Reverses      bool          `json:"reverses"` // a handover made it, so its source's shards were once alike
	Adopts        bool          `json:"adopts"`
	VerifyEveryMS int64         `json:"verify_every_ms"`
	HistoryMS     int64         `json:"history_ms"` // negative once it has been turned off
	Paused        bool          `json:"paused"`
	Dropping      bool          `json:"dropping"`
}

// ReadRows lists the links into a database.
func ReadRows(ctx context.Context, q pg.Querier) ([]Row, error) {
	return pg.Stored[Row](ctx, q, TargetTables, "SELECT to_jsonb(l) FROM waybill.link l ORDER BY id")
}

// Patterns is the tables as the user chose them.
func (r Row) Patterns() schema.Selection {
	return schema.Selection{Tables: r.Included, Exclude: r.Excluded}
}

// Selection is the tables that the link carries.
func (r Row) Selection() schema.Selection {
	s := r.Patterns()
	s.Ignore, s.Rules = r.Ignored, r.Ruled
	if len(s.Tables) > 0 {
		s.Tables = slices.Concat(s.Tables, r.Followed)
	}
	return s
}

// Covers reports whether the link carries a table.
func (r Row) Covers(leaf schema.Leaf) bool { return r.Selection().Includes(leaf.Name, leaf.Root) }

// KeepsHistory reports whether the target keeps old rows.
func (r Row) KeepsHistory() bool { return r.HistoryMS > 0 }

// HistoryKeep is for how long.
func (r Row) HistoryKeep() time.Duration {
	return time.Duration(max(0, r.HistoryMS)) * time.Millisecond
}

// Publication is the name of the link's publication on each source shard.
func (r Row) Publication() string { return "waybill_" + r.ID }

// Lanes names the link's lanes into any one target shard.
func (r Row) Lanes() []LaneKey {
	keys := make([]LaneKey, len(r.Sources))
	for i, source := range r.Sources {
		keys[i] = LaneKey{r.ID, source.Key}
	}
	return keys
}

// TargetComponents is all that every link stores on a target shard.
var TargetComponents = []pg.Component{TargetTables, schema.MirrorComponent, reconcile.Component}

// Store is Write for a shard that may lack the tables.
func (r Row) Store(ctx context.Context, conn *pgx.Conn) error {
	if err := pg.Migrate(ctx, conn, TargetComponents...); err != nil {
		return err
	}
	return r.Write(ctx, conn)
}

// Write writes the row on one target shard, leaving its flags as they are, and adding to the tables that it follows.
func (r Row) Write(ctx context.Context, q pg.Querier) error {
	_, err := q.Exec(ctx, `INSERT INTO waybill.link AS old SELECT * FROM json_populate_record(NULL::waybill.link, $1)
		ON CONFLICT (id) DO UPDATE SET name = excluded.name, sources = excluded.sources, tables = excluded.tables,
			exclude_tables = excluded.exclude_tables, verify_every_ms = excluded.verify_every_ms, ignored = excluded.ignored,
			rules = excluded.rules, creates = excluded.creates, adopts = excluded.adopts, history_ms = excluded.history_ms,
			followed = CASE WHEN old.tables <@ excluded.tables
				THEN ARRAY(SELECT DISTINCT unnest(old.followed || excluded.followed) ORDER BY 1) END`, pg.Once, asJSON(r))
	return err
}

// Link is a Spec laid over what its target shards have stored about it.
type Link struct {
	Spec
	Row
	Keys []string // each source shard's key, in the Spec's order; "" for one not yet known

	stored Row // before the Spec was laid over it
}

// New lays a Spec over a row. Flags that were left out keep their stored values. sources may be nil.
func New(spec Spec, row Row, sources []Peer) *Link {
	l := &Link{Spec: spec, Row: row, Keys: make([]string, len(spec.From.Shards)), stored: row}
	l.Sources = slices.Clone(row.Sources)
	for _, same := range []func(a, b Peer) bool{SameIdentity, sameAddress, sameName} {
		for i, ours := range sources {
			at := slices.IndexFunc(l.Sources, func(theirs Peer) bool { return same(ours, theirs) && !slices.Contains(l.Keys, theirs.Key) })
			if l.Keys[i] == "" && at >= 0 {
				theirs := &l.Sources[at]
				l.Keys[i] = theirs.Key
				theirs.Name, theirs.Address, theirs.Identity = ours.Name, ours.Address, cmp.Or(ours.Identity, theirs.Identity)
			}
		}
	}
	fromFile := spec.Name != ""
	if fromFile || len(spec.Tables)+len(spec.ExcludeTables) > 0 {
		l.Included, l.Excluded = spec.Tables, spec.ExcludeTables
	}
	if !l.Patterns().HasPatterns(row.Included) {
		l.Followed = nil // the user has taken away a pattern, and with it the tables that were renamed out of it
	}
	if fromFile {
		l.Ruled = spec.Rules.Replacing(row.Ruled)
	}
	if fromFile || len(spec.Ignore) > 0 {
		l.Ignored = spec.Ignore
	}
	l.From.Ignore, l.To.Ignore = slices.Concat(l.From.Ignore, l.Ignored), slices.Concat(l.To.Ignore, l.Ignored)
	if fromFile || spec.VerifyEvery != 0 || l.VerifyEveryMS == 0 {
		l.VerifyEveryMS = cmp.Or(spec.VerifyEvery, DefaultVerifyEvery).Milliseconds()
	}
	switch {
	case spec.History > 0:
		l.HistoryMS = max(1, spec.History.Milliseconds())
	case (fromFile || spec.History == HistoryOff) && row.HistoryMS != 0:
		l.HistoryMS = -1
	}
	l.Creates = spec.Create || !fromFile && row.Creates
	l.Adopts = spec.Adopt || row.Adopts
	l.Label = cmp.Or(spec.Name, row.Label)
	return l
}

// Reselects reports that the Spec chooses other tables than the link has so far.
func (l *Link) Reselects() bool {
	return !slices.Equal(l.Included, l.stored.Included) || !slices.Equal(l.Excluded, l.stored.Excluded)
}

// ChangesRules reports that the Spec has other rules than the link has so far.
func (l *Link) ChangesRules() bool { return !l.Ruled.SaySame(l.stored.Ruled) }

// LearnRules must come before a link with new rules is stored or run.
func (l *Link) LearnRules(ctx context.Context) error {
	learnt, err := share.Learn(ctx, l.From, l.To, l.Ruled)
	if err == nil {
		l.Ruled = learnt
	}
	return err
}

// StoredName is the link's name so far, whatever the Spec calls it.
func (l *Link) StoredName() string { return l.stored.Label }

// StoredSources is the source's shards as the target last saw them, whatever is at their addresses now.
func (l *Link) StoredSources() []Peer { return l.stored.Sources }

// RefusePartial fails for a link whose target lacks rows or columns, by the rules that it has or is about to have.
func (l *Link) RefusePartial() error {
	rules := slices.Concat(l.stored.Ruled, l.Rules).Active()
	if len(rules) == 0 {
		return nil
	}
	return &pg.UserError{
		What:  l.To.Name + " cannot take the writes",
		Cause: fmt.Sprintf("it has only part of %s", pg.Name{Schema: rules[0].Schema, Name: rules[0].Table}),
		Next:  "remove the link's rules, and first run " + l.Command("sync", "--once"),
	}
}

// KeepSelection is for commands other than sync, whose patterns must not become the link's.
func (l *Link) KeepSelection() {
	l.Included, l.Excluded, l.Followed = l.stored.Included, l.stored.Excluded, l.stored.Followed
	l.HistoryMS = l.stored.HistoryMS
	l.Tables, l.ExcludeTables, l.Ignored = l.Included, l.Excluded, l.stored.Ignored
	l.Ruled = l.stored.Ruled
}

// VerifyInterval is the time between two verifications in the background.
func (l *Link) VerifyInterval() time.Duration {
	return time.Duration(l.VerifyEveryMS) * time.Millisecond
}

// Slot is the name of a source shard's slot.
func (l *Link) Slot(source int) string { return l.Publication() + "_" + l.Keys[source][:8] }

// Lane names the lanes from a source shard.
func (l *Link) Lane(source int) LaneKey { return LaneKey{l.ID, l.Keys[source]} }

// Origin is a source shard's identity as last seen.
func (l *Link) Origin(source int) pg.Origin {
	i := slices.IndexFunc(l.Sources, func(p Peer) bool { return p.Key == l.Keys[source] })
	return pg.Origin(l.Sources[i].Identity)
}

// RequireSources fails if a source shard has yet to join the link.
func (l *Link) RequireSources() error {
	if i := slices.Index(l.Keys, ""); i >= 0 {
		return &pg.UserError{What: l.From.Shards[i].String() + " is not part of the link yet", Next: "first run " + l.Command("sync", "--once")}
	}
	return nil
}

// Comparison compares the definitions of one target shard with those of the source's home.
func (l *Link) Comparison(target int) schema.Comparison {
	return schema.Comparison{
		Source: l.From.Home(), Target: l.To.Shards[target], Selection: l.Selection(),
		Sharded: len(l.From.Shards)+len(l.To.Shards) > 2, Link: l.ID, Shard: l.Keys[0],
	}
}

// Checking is what a check of the link looks at. linked says that the link has run before.
func (l *Link) Checking(linked bool) preflight.Input {
	return preflight.Input{
		From: l.From, To: l.To, Selection: l.Selection(), Atomic: l.Consistency == Atomic, Linked: linked,
		Create: l.Creates, Adopt: l.Adopts, Link: l.ID, HomeKey: l.Keys[0],
	}
}
