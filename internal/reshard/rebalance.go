package reshard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/site"
)

const (
	// tolerance is how far the largest and the smallest shard may be apart, as a share of the mean.
	tolerance = 0.1

	// A rebalance measures again after its moves, at most this often.
	balancingRounds = 3
)

// Transfer is one step of a rebalance: keys that change shard. Its sizes are estimates.
type Transfer struct {
	Placement string `json:"placement"`
	Start     string `json:"start"`
	End       string `json:"end"`
	From      string `json:"from"`
	To        string `json:"to"`
	Rows      int64  `json:"rows"`
	Bytes     int64  `json:"bytes"`

	keys keyspace.Interval
}

// Rebalanced is what a rebalance did, or would do.
type Rebalanced struct {
	Site   string           `json:"site"`
	DryRun bool             `json:"dry_run"`
	Moves  []Transfer       `json:"moves"`
	Bytes  map[string]int64 `json:"bytes"` // of each shard, afterwards

	// Uneven names the placements that stay out of balance, since the rows of one key cannot be divided.
	Uneven []string `json:"uneven,omitempty"`
}

// Rebalance evens out each placement over the site's shards. It keeps no plan: run again, it finishes
// the moves that are under way, and measures anew. A dry run changes nothing, and needs no stored map.
func Rebalance(ctx context.Context, s site.Site, dryRun bool) (Rebalanced, error) {
	result := Rebalanced{Site: s.Name, DryRun: dryRun, Moves: []Transfer{}}
	for round := 0; ; round++ {
		m, err := currentOrFirstMap(ctx, s)
		if err != nil {
			return result, err
		}
		due, err := result.plan(ctx, s, m)
		switch {
		case err != nil:
			return result, err
		case dryRun:
			result.Moves = append(result.Moves, due...)
			return result, nil
		case len(due) == 0:
			return result, nil
		case round == balancingRounds:
			return result, &pg.UserError{What: "the shards' sizes change faster than ranges move", Next: "run this again"}
		}
		if err := result.carryOut(ctx, s, due); err != nil {
			return result, err
		}
	}
}

func (r *Rebalanced) plan(ctx context.Context, s site.Site, m *site.Map) (due []Transfer, err error) {
	r.Bytes, r.Uneven = map[string]int64{}, nil
	for _, p := range m.Placements() {
		sampled, failures := weigh(ctx, s, p)
		if err := errors.Join(failures...); err != nil {
			return nil, err
		}
		b := &balance{placed: p, sampled: sampled, shards: s.ShardNames()}
		due = append(due, b.plan()...)
		for _, shard := range b.shards {
			r.Bytes[shard] += whole(b.load(shard))
		}
		if _, _, even := b.extremes(); !even {
			r.Uneven = append(r.Uneven, p.Name)
		}
	}
	return due, nil
}

func (r *Rebalanced) carryOut(ctx context.Context, s site.Site, due []Transfer) error {
	task := progress.Start(ctx, "rebalancing "+s.Name, int64(len(due)), progress.Steps)
	defer task.Done()
	for i, t := range due {
		slog.Info(fmt.Sprintf("move %d of %d", i+1, len(due)), "placement", t.Placement, "start", t.Start, "end", t.End,
			"from", t.From, "to", t.To, "rows", t.Rows)
		if err := isolate(ctx, s, t); err != nil {
			return err
		}
		if _, err := Move(ctx, s, Key{Placement: t.Placement, At: t.Start}, t.To); err != nil {
			return err
		}
		r.Moves = append(r.Moves, t)
		task.Add(1)
	}
	return nil
}

// isolate makes a transfer's keys a range of their own.
func isolate(ctx context.Context, s site.Site, t Transfer) error {
	return edit(ctx, s, func(e *site.Editor, m *site.Map) error {
		before := m.Named(t.Placement)
		p := before
		for _, at := range []keyspace.Position{t.keys.Start, t.keys.End} {
			switch next, err := p.Split(at); {
			case err == nil:
				p = next
			case !errors.Is(err, site.ErrIsBound):
				return &pg.UserError{What: "cannot split " + p.Name, Err: err, Next: remedy(s, p, at, err)}
			}
		}
		if p == before {
			return nil
		}
		if err := e.Commit(ctx, s.Home().Name, m.With(p), nil); err != nil {
			return err
		}
		return e.Publish(ctx)
	})
}

// balance plans one placement's transfers. It does no I/O.
type balance struct {
	placed  *site.Placed // as the transfers so far leave it
	sampled weights
	shards  []string
}

func (b *balance) plan() (due []Transfer) {
	for _, r := range b.placed.Ranges {
		if r.Move != nil {
			due = append(due, b.transfer(r.Interval, r.Move.From, r.Move.To))
		}
	}
	// Each transfer lessens the sum of the loads' squares, so this ends.
	for {
		_, lightest, even := b.extremes()
		if even {
			return due
		}
		from, keys, found := b.donor(lightest)
		if !found {
			return due
		}
		due = append(due, b.transfer(keys, from, lightest))
	}
}

func (b *balance) load(shard string) (bytes float64) {
	for _, r := range b.placed.Ranges {
		if r.Shard == shard {
			bytes += b.sampled.within(r.Interval).sum().bytes
		}
	}
	return bytes
}

func (b *balance) mean() float64 { return b.sampled.sum().bytes / float64(len(b.shards)) }

// extremes lists the shards from the heaviest down, and names the lightest.
func (b *balance) extremes() (byLoad []string, lightest string, even bool) {
	byLoad = slices.Clone(b.shards)
	slices.SortStableFunc(byLoad, func(x, y string) int { return cmp.Compare(b.load(y), b.load(x)) })
	lightest = byLoad[len(byLoad)-1]
	return byLoad, lightest, b.load(byLoad[0])-b.load(lightest) <= tolerance*b.mean()
}

// donor finds keys for the lightest shard, on the heaviest that has any to spare.
func (b *balance) donor(lightest string) (from string, keys keyspace.Interval, found bool) {
	byLoad, _, _ := b.extremes()
	mean, least := b.mean(), b.load(lightest)
	for _, shard := range byLoad {
		gap := b.load(shard) - least
		if gap <= tolerance*mean {
			break
		}
		wanted := min(b.load(shard)-mean, mean-least)
		if wanted <= 0 {
			wanted = gap / 2 // a heavier shard has a key that cannot be divided
		}
		// A move that changes little is not worth its pause.
		const slightest = tolerance / 10
		if keys, bytes := b.closest(shard, wanted); min(bytes, gap-bytes) > slightest*mean {
			return shard, keys, true
		}
	}
	return "", keyspace.Interval{}, false
}

// closest is the range of a shard, or the start or the end of one, whose size is nearest to what is wanted.
func (b *balance) closest(shard string, wanted float64) (best keyspace.Interval, bytes float64) {
	consider := func(keys keyspace.Interval, size float64) {
		if size > 0 && (bytes == 0 || math.Abs(size-wanted) < math.Abs(bytes-wanted)) {
			best, bytes = keys, size
		}
	}
	for _, r := range b.placed.Ranges {
		if r.Shard != shard {
			continue
		}
		sampled := b.sampled.within(r.Interval)
		total, below := sampled.sum().bytes, 0.0
		consider(r.Interval, total)
		for i, w := range sampled {
			if i > 0 && w.at != sampled[i-1].at {
				consider(keyspace.Interval{Start: w.at, End: r.End}, total-below)
				consider(keyspace.Interval{Start: r.Start, End: w.at}, below)
			}
			below += w.bytes
		}
	}
	return best, bytes
}

// transfer gives keys, which are within one range, to another shard.
func (b *balance) transfer(keys keyspace.Interval, from, to string) Transfer {
	for _, at := range []keyspace.Position{keys.Start, keys.End} {
		if next, err := b.placed.Split(at); err == nil { // or else a range starts there already
			b.placed = next
		}
	}
	r := b.placed.Ranges[b.placed.Find(keys.Start)]
	r.Shard, r.Move = to, nil
	b.placed = b.placed.WithRange(r)
	size, key := b.sampled.within(keys).sum(), b.placed.Key
	return Transfer{
		Placement: b.placed.Name, Start: key.Format(keys.Start), End: key.FormatEnd(keys.End), From: from, To: to,
		Rows: whole(size.rows), Bytes: whole(size.bytes), keys: keys,
	}
}
