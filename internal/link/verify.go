package link

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// VerifyOptions say how far a verification goes.
type VerifyOptions struct {
	Repair   bool `json:"repair"`
	RowsOnly bool `json:"rows_only"` // leave out the index checks

	// Only narrows the comparison to some of the link's tables. Such a one cannot make the link healthy.
	Only schema.Selection `json:"only"`
}

func (o VerifyOptions) partial() bool { return len(o.Only.Tables)+len(o.Only.Exclude) > 0 }

// Verify compares a link's two sides. After a repair, the report lists what still differs.
// An error means that there is no verdict.
func Verify(ctx context.Context, spec Spec, options VerifyOptions) (*reconcile.Report, error) {
	spec, err := current(ctx, spec)
	if err != nil {
		return nil, err
	}
	l, err := find(ctx, spec)
	linked := !errors.Is(err, errNoLink)
	if linked && err != nil {
		return nil, err
	}
	if linked && l.reselects() {
		options.Only = l.patterns()
		l.keepSelection()
		if err := l.checkCovered(ctx, options.Only); err != nil {
			return nil, err
		}
	}
	if !linked && options.Repair {
		if err := refuseToWriteSource(ctx, spec); err != nil {
			return nil, err
		}
	}
	if !linked {
		return verifyShares(spec, func(source, target int) (*reconcile.Report, error) {
			return verifyUnlinked(ctx, spec, source, target, options)
		})
	}
	// Lanes are compared in turn, so a range that goes to one that is done has been seen by none.
	var repaired reconcile.Outcome
	for range maxLooks {
		before, err := l.owners(ctx)
		if err != nil {
			return nil, err
		}
		report, err := verifyShares(spec, func(source, target int) (*reconcile.Report, error) { return l.verifyLane(ctx, source, target, options) })
		if err != nil {
			return nil, err
		}
		report.Repaired.Add(repaired)
		repaired = report.Repaired
		if after, err := l.owners(ctx); err != nil || slices.EqualFunc(before, after, slices.Equal) {
			return report, err
		}
	}
	return nil, &pg.UserError{What: "could not compare every range", Cause: "they move faster than they can be read", Next: "try again when the moves have ended"}
}

func verifyShares(spec Spec, verify func(source, target int) (*reconcile.Report, error)) (*reconcile.Report, error) {
	total := &reconcile.Report{}
	for source := range spec.From.Shards {
		for target := range spec.To.Shards {
			report, err := verify(source, target)
			if err != nil {
				return nil, err
			}
			tables := max(total.TablesCompared, report.TablesCompared) // lanes compare shares of the same tables
			total.Merge(report)
			total.TablesCompared = tables
		}
	}
	return total, nil
}

// owners lists the keys of each shard in each placement of both sites.
func (l *link) owners(ctx context.Context) (owned []keyspace.Set, err error) {
	for _, s := range []site.Site{l.From, l.To} {
		m, err := s.Load(ctx)
		if errors.Is(err, site.ErrNoMap) {
			continue // a lane will store it
		} else if err != nil {
			return nil, err
		}
		for _, placed := range m.Placements() {
			for _, shard := range s.ShardNames() {
				owned = append(owned, placed.Owned(shard))
			}
		}
	}
	return owned, nil
}

// checkCovered refuses patterns for which "equal" would say less than was asked.
func (l *link) checkCovered(ctx context.Context, asked schema.Selection) error {
	if err := asked.Validate(); err != nil {
		return err
	}
	return l.From.Home().Briefly(ctx, func(conn *pgx.Conn) error {
		leaves, err := listLeaves(ctx, conn, asked)
		if err != nil {
			return err
		}
		covered := func(leaf schema.Leaf) bool { return l.selection().Includes(leaf.Name, leaf.Root) }
		if !slices.ContainsFunc(leaves, covered) {
			return &pg.UserError{What: "no table of this link matches the patterns", Next: "check --table and --exclude-table"}
		}
		// Exclusions alone, given as flags, only narrow the link's own choice.
		if others := slices.DeleteFunc(leaves, covered); len(others) > 0 && (len(asked.Tables) > 0 || l.Name != "") {
			return &pg.UserError{What: fmt.Sprintf("table %s is not part of the link", others[0].Name), Next: "leave it out, or add it to the link's tables and sync"}
		}
		return nil
	})
}

// verifyLane asks the lane's owner, or does the work itself if there is none.
func (l *link) verifyLane(ctx context.Context, source, target int, options VerifyOptions) (*reconcile.Report, error) {
	if l.keys[source] == "" {
		return nil, &pg.UserError{What: l.From.Shards[source].String() + " is not part of the link yet", Next: "run " + l.Command("sync", "--once") + " first"}
	}
	for patience := nodePatience; ; {
		report, err := l.verifyIdle(ctx, source, target, options, patience > 0 && !l.Paused)
		if errors.Is(err, errNodeAbout) {
			if patience, err = l.awaitOwner(ctx, source, target, patience); err != nil {
				return nil, err
			}
		} else if !errors.Is(err, errOwned) {
			return report, err
		}
		reply, err := l.ask(ctx, source, target, question{Kind: askVerify, Verify: options}, whileOwned)
		if !errors.Is(err, errUnowned) {
			return reply.Report, err
		}
	}
}

// verifyUnlinked compares a share of two sites that something else keeps alike. Unless it repairs, it only reads.
func verifyUnlinked(ctx context.Context, spec Spec, source, target int, options VerifyOptions) (report *reconcile.Report, err error) {
	u := unlinked{
		source: spec.From.Shards[source], target: spec.To.Shards[target], sourceHome: spec.From.Home(), options: options,
		selection: schema.Selection{Tables: spec.Tables, Exclude: spec.ExcludeTables},
	}
	u.shardName, u.home = u.source.Name, source == 0
	if err := u.selection.Validate(); err != nil {
		return nil, err
	}
	err = u.source.With(ctx, func(conn *pgx.Conn) (err error) {
		for _, side := range []struct {
			site   site.Site
			placed **site.Map
		}{{spec.From, &u.from}, {spec.To, &u.to}} {
			if *side.placed, err = side.site.Plan(ctx, conn); err != nil {
				return err
			}
		}
		u.leaves, err = listLeaves(ctx, conn, u.selection)
		return err
	})
	if err != nil {
		return nil, err
	}
	if len(u.leaves) == 0 && len(spec.Tables) > 0 {
		return nil, &pg.UserError{What: fmt.Sprintf("no table on %s matches %q", u.source, spec.Tables), Next: "check the patterns"}
	}
	if report, err = u.compare(ctx); err != nil || !options.Repair || report.Equal() {
		return report, err
	}
	outcome, err := u.repair(ctx, spec.DataDir, report)
	if err != nil {
		return nil, err
	}
	if report, err = u.compare(ctx); err == nil {
		report.Repaired = outcome
	}
	return report, err
}

type unlinked struct {
	placing
	source, target pg.Endpoint
	sourceHome     pg.Endpoint
	selection      schema.Selection
	leaves         []schema.Leaf
	options        VerifyOptions
}

func (u unlinked) compare(ctx context.Context) (*reconcile.Report, error) {
	// Read first and checked last, so that a tool which follows sequences has time to.
	sequences, err := readSequences(ctx, u.source, u.selection)
	if err != nil {
		return nil, err
	}
	options := reconcile.CompareOptions{RowsOnly: u.options.RowsOnly, MaxKeys: listedKeys}
	report, err := reconcile.CompareUnlinked(ctx, u.source, u.target, u.scopes(u.leaves, u.target.Name), options)
	if err != nil {
		return nil, err
	}
	left, err := homeLacks(ctx, u.source, u.sourceHome, u.unsupplied(u.leaves))
	if err != nil {
		return nil, err
	}
	report.Objects = append(report.Objects, left...)
	if err := u.addStrays(ctx, reconcile.Side{Endpoint: u.target}, u.leaves, report); err != nil {
		return nil, err
	}
	return report, u.target.With(ctx, func(conn *pgx.Conn) error {
		behind, err := sequencesBehind(ctx, conn, sequences, u.target.Name)
		report.Objects = append(report.Objects, behind...)
		return err
	})
}

func (u unlinked) repair(ctx context.Context, dataDir string, report *reconcile.Report) (outcome reconcile.Outcome, err error) {
	target, err := u.target.Connect(ctx)
	if err != nil {
		return outcome, err
	}
	defer pg.Close(target)
	if allowed, err := pg.EnterReplicaMode(ctx, target); err != nil || !allowed {
		return outcome, &pg.UserError{
			What: "cannot repair " + u.target.String() + " without firing its triggers", Err: err,
			Next: "connect as a role that may set session_replication_role",
		}
	}
	// The marker needs the waybill schema, for the length of the repair.
	if err := pg.Migrate(ctx, target); err != nil {
		return outcome, err
	}
	saver := reconcile.NewSaver(dataDir, "repair")
	err = u.source.With(ctx, func(conn *pgx.Conn) error {
		snapshot, err := pg.ExportSnapshot(ctx, conn)
		if err == nil {
			outcome, err = u.mendRows(ctx, reconcile.Job{
				Source: reconcile.Side{Endpoint: u.source, Snapshot: snapshot}, Target: reconcile.Side{Endpoint: u.target},
				Origin: "repair", Saver: saver,
			}, report, u.leaves)
		}
		return err
	})
	if err = errors.Join(err, saver.Close(), pg.Remove(ctx, target)); err != nil {
		return outcome, err
	}
	return outcome, mendObjects(ctx, u.source, u.target, u.selection, report)
}
