package lifecycle

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/archive"
	"waybill/internal/pg"
)

// mostVanished tells a registry that was emptied or half loaded from one that
// lost a few subjects. It has listed names, and lacks gone of the seen ones.
func mostVanished(gone, seen, listed int) bool {
	few := min(max(3, listed/10), listed)
	return 2*gone > seen && gone > few
}

// requireFewVanished adds a part's subjects to the run's, and holds the run if
// most are missing. Those that the run before found missing are no news.
func (j *judge) requireFewVanished(ctx context.Context, names, gone []string) error {
	for _, name := range names {
		j.seen[name] = true
	}
	if len(gone) == 0 || j.session.Options.AcceptOrphans {
		return nil
	}
	listed, where, err := j.countListed(ctx)
	if err != nil {
		return err
	}
	earlier, err := j.earlierOrphans(ctx)
	if err != nil {
		return err
	}
	for _, name := range gone {
		if listed == 0 || !earlier[archive.SubjectName(name)] {
			j.vanished[name] = true
		} else {
			delete(j.seen, name)
		}
	}
	seen := len(j.seen)
	if j.subjects == nil {
		seen = len(j.session.Tables)
	}
	if !mostVanished(len(j.vanished), seen, listed) {
		return nil
	}
	return &pg.UserError{
		What: fmt.Sprintf("held, because %d of %d subjects are missing from %s, such as %q", len(j.vanished), seen, where, gone[0]),
		Next: "put them back; or, to " + string(j.session.Options.Policy) + " their rows as orphans, run " + j.session.Command("run", "--accept-orphans"),
	}
}

// countListed says how many subjects exist, and where they are listed.
func (j *judge) countListed(ctx context.Context) (listed int, where string, err error) {
	switch first := j.session.stages[0]; {
	case j.subjects == nil:
		for _, name := range j.session.Tables {
			if first.holder(name) != nil {
				listed++
			}
		}
		return listed, "site " + first.Site.Name, nil
	case j.snapshot != nil:
		listed = j.snapshot.Len()
	default:
		listed, err = j.subjects.Count(ctx)
	}
	return listed, "the registry " + j.subjects.Table.String(), err
}

const earlierOrphansSQL = `SELECT DISTINCT jsonb_object_keys(orphans) FROM waybill.lifecycle_parts
	WHERE group_name = $1 AND jsonb_typeof(orphans) = 'object'
	AND pass = (SELECT max(pass) FROM waybill.lifecycle_parts WHERE group_name = $1 AND pass < $2)`

// earlierOrphans is the subjects that were orphans in the last finished pass that had work on each shard.
func (j *judge) earlierOrphans(ctx context.Context) (map[string]bool, error) {
	s := j.session
	if j.earlier != nil || !s.home().installed {
		return j.earlier, nil
	}
	var pass int64 // a dry run has not read it
	err := s.home().control.QueryRow(ctx, "SELECT coalesce(max(pass), 0) FROM waybill.lifecycle_groups WHERE name = $1", s.Name).Scan(&pass)
	if err != nil {
		return nil, err
	}
	j.earlier = map[string]bool{}
	for _, st := range s.stages {
		for _, sh := range st.shards {
			if !sh.installed {
				continue
			}
			var name string
			rows, _ := sh.control.Query(ctx, earlierOrphansSQL, s.Name, pass) // ForEachRow reports the error
			if _, err := pgx.ForEachRow(rows, []any{&name}, func() error { j.earlier[name] = true; return nil }); err != nil {
				return nil, fmt.Errorf("%s: %w", sh.Name, err)
			}
		}
	}
	return j.earlier, nil
}
