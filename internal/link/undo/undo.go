package undo

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/history"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// listedConflicts is how many are named. All are counted.
const listedConflicts = 100

// Options says how far an undo goes. With neither, it only plans.
type Options struct {
	Apply         bool
	SkipConflicts bool
}

// Result is an undo's plan, and what came of it.
type Result struct {
	Transactions  []string      `json:"transactions"`
	Tables        []Writes      `json:"tables"`
	Rows          int64         `json:"rows"` // that are written, which leaves out the conflicts
	Conflicts     []Conflict    `json:"conflicts"`
	ConflictCount int64         `json:"conflict_count"`
	Warnings      []string      `json:"warnings"` // of what the transactions may have done that history cannot know
	Gaps          []history.Gap `json:"gaps"`     // since the first of the transactions
	Complete      bool          `json:"complete"` // there is no conflict and no warning
	Applied       bool          `json:"applied"`
}

// Writes is what an undo does to one table.
type Writes struct {
	Table  pg.Name `json:"table"`
	Insert int64   `json:"insert"`
	Update int64   `json:"update"`
	Delete int64   `json:"delete"`
}

// Conflict is something that cannot be taken back.
type Conflict struct {
	Table  pg.Name `json:"table,omitzero"`
	Key    string  `json:"key,omitempty"` // such as (id)=(7); empty if it is not about one row
	Reason string  `json:"reason"`
}

func (r *Result) conflict(c Conflict) {
	if c.Key == "" && slices.Contains(r.Conflicts, c) {
		return
	}
	if r.ConflictCount++; len(r.Conflicts) < listedConflicts {
		r.Conflicts = append(r.Conflicts, c)
	}
}

func (r *Result) warn(format string, arguments ...any) {
	if text := fmt.Sprintf(format, arguments...); !slices.Contains(r.Warnings, text) {
		r.Warnings = append(r.Warnings, text)
	}
}

// undoing is one run of the command.
type undoing struct {
	Options
	result  *Result
	archive *archive
	txns    []*transaction // oldest first

	shards   []*shard // of the source
	ranges   *site.Map
	tables   map[pg.Name]*table
	mappings map[*history.Shape]*mapping // nil for a shape that cannot be taken back
	buffered int                         // bytes that the stages have yet to send
}

// Run plans how to take some transactions back, and with Apply does so on the side that takes the writes now.
func Run(ctx context.Context, spec state.Spec, ids []string, options Options) (*Result, error) {
	a, err := openArchive(ctx, spec)
	if err != nil {
		return nil, err
	}
	defer a.close()
	u := &undoing{
		Options: options, archive: a, tables: map[pg.Name]*table{}, mappings: map[*history.Shape]*mapping{},
		result: &Result{Tables: []Writes{}, Conflicts: []Conflict{}, Warnings: []string{}, Gaps: []history.Gap{}},
	}
	defer u.close()
	if u.txns, err = a.named(ctx, ids); err != nil {
		return nil, err
	}
	for _, step := range []func(context.Context) error{u.admitLimits, u.connect, u.mapTables, u.admitDoubts, u.stage, u.check, u.write} {
		if err := step(ctx); err != nil {
			return nil, err
		}
	}
	u.result.Complete = u.result.ConflictCount == 0 && len(u.result.Warnings) == 0
	return u.result, nil
}

// Has reports whether a link's history has all of some transactions.
func Has(ctx context.Context, spec state.Spec, ids []string) (bool, error) {
	a, err := openArchive(ctx, spec)
	if err == nil {
		defer a.close()
		_, err = a.named(ctx, ids)
	}
	if errors.Is(err, ErrNotKept) || errors.Is(err, state.ErrNoLink) {
		return false, nil
	}
	return err == nil, err
}

// admitLimits reports what history does not know of the transactions.
func (u *undoing) admitLimits(ctx context.Context) error {
	a, r := u.archive, u.result
	for _, t := range u.txns {
		r.Transactions = append(r.Transactions, t.id())
		holes, err := a.holes(ctx, t)
		if err != nil {
			return err
		}
		for _, reason := range holes {
			r.conflict(Conflict{Reason: reason})
		}
		for _, omission := range t.Omissions {
			r.warn("%s, so any changes there stay", omission)
		}
		for _, gap := range a.gaps {
			if gap.Tables != nil && gap.Kept == "" && gap.Covers(t.Source, t.Time) {
				r.warn("%s did not stream at the time, so any changes there stay", strings.Join(gap.Tables, ", "))
			}
		}
		if last := a.way.Last; last != nil && !last.Planned && t.Link == last.Retired.ID && len(a.way.From.Shards) > 1 &&
			(last.SafeTime == nil || t.Time.After(*last.SafeTime)) {
			r.warn("%s is later than the failover's safe time, so some shards may never have got their part of it", t.id())
		}
	}
	for _, gap := range a.gaps {
		if gap.Until.After(u.txns[0].Time) {
			r.Gaps = append(r.Gaps, gap)
		}
	}
	return nil
}

func (u *undoing) connect(ctx context.Context) (err error) {
	source := u.archive.way.From
	for _, endpoint := range source.Shards {
		s := &shard{Endpoint: endpoint, stages: map[*table]*stage{}}
		u.shards = append(u.shards, s)
		if err := s.begin(ctx, u.Apply, u.archive.read); err != nil {
			return fmt.Errorf("%s: %w", endpoint, err)
		}
	}
	if len(source.Placements) == 0 {
		return nil
	}
	if u.ranges, err = source.Load(ctx); err != nil {
		return err
	}
	for _, placed := range u.ranges.Placements() {
		if slices.ContainsFunc(placed.Ranges, func(r site.Range) bool { return r.Move != nil }) {
			return &pg.UserError{What: "a range of " + placed.Name + " is moving", Next: "let the move end, or abort it, and try again"}
		}
	}
	u.ranges, err = u.ranges.In(ctx, u.shards[0].tx)
	return err
}

func (u *undoing) close() {
	for _, s := range u.shards {
		s.close()
	}
}

// check takes the rows that conflict out of the stages, and counts the rest.
func (u *undoing) check(ctx context.Context) error {
	repeated, err := u.hasUndone(ctx)
	if err == nil {
		err = u.eachShard(func(s *shard) error { return s.check(ctx, u, repeated) })
	}
	if err == nil {
		err = u.spareReferenceRows(ctx)
	}
	if err == nil && u.result.ConflictCount > 0 && len(u.shards) > 1 {
		err = u.eachShard(func(s *shard) error { return s.giveUpSplitRows(ctx, u.result) })
		if err == nil {
			err = u.spareReferenceRows(ctx) // for the rows that stay after all
		}
	}
	if err != nil {
		return err
	}
	r := u.result
	return u.eachShard(func(s *shard) error {
		for _, st := range s.ordered {
			if err := st.recount(ctx); err != nil {
				return err
			}
			at := slices.IndexFunc(r.Tables, func(w Writes) bool { return w.Table == st.Root })
			if at < 0 {
				at, r.Tables = len(r.Tables), append(r.Tables, Writes{Table: st.Root})
			}
			r.Tables[at].Insert += st.inserts
			r.Tables[at].Update += st.updates
			r.Tables[at].Delete += st.deletes
			r.Rows += st.inserts + st.updates + st.deletes
		}
		return nil
	})
}

// eachShard visits those that have rows to write.
func (u *undoing) eachShard(step func(*shard) error) error {
	for _, s := range u.shards {
		if len(s.ordered) == 0 {
			continue
		}
		err := step(s)
		if pg.Locked(err) {
			return &pg.UserError{What: "another transaction holds rows or tables on " + s.String() + ", so nothing was changed", Next: "try again", Err: err}
		}
		if err != nil {
			return fmt.Errorf("%s: %w", s.Endpoint, err)
		}
	}
	return nil
}

// write commits on no shard until every shard has taken its rows and checked its constraints.
func (u *undoing) write(ctx context.Context) error {
	r := u.result
	if !u.Apply || r.ConflictCount > 0 && !u.SkipConflicts {
		return nil
	}
	err := u.eachShard(func(s *shard) error { return s.write(ctx, u.txns) })
	if refused, ok := refusal(err); ok {
		r.Conflicts = slices.Insert(r.Conflicts, 0, refused)
		r.ConflictCount++
		return nil
	}
	if err != nil {
		return err
	}
	var done []string
	err = u.eachShard(func(s *shard) error {
		if err := s.tx.Commit(context.WithoutCancel(ctx)); err != nil {
			return err
		}
		done = append(done, s.Name)
		return nil
	})
	if err != nil && done != nil {
		return &pg.UserError{
			What: "the undo has committed only on " + strings.Join(done, ", "), Err: err,
			Next: "history lists that part as new transactions; undo those, and then run this again",
		}
	}
	r.Applied = err == nil
	return err
}
