package health

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/link/state"
)

// The source's home shard keeps a memo of what the targets store, so that any process can tell it while they are away.

const memoVersion = 1

// memo quotes no row, since a monitor may read it.
type memo struct {
	Version    int        `json:"version"`
	ReadAt     time.Time  `json:"read_at"`
	Diverged   bool       `json:"diverged"`
	Totals     Totals     `json:"totals"`
	SafeTime   *time.Time `json:"safe_time"`
	VerifiedAt *time.Time `json:"verified_at"`
	Lanes      []laneMemo `json:"lanes"`

	NotFollowed    int     `json:"not_followed"`
	HistorySeconds float64 `json:"history_seconds"`
	HistoryBytes   int64   `json:"history_bytes"`
}

type laneMemo struct {
	From         string             `json:"from"`
	To           string             `json:"to"`
	Cursor       change.LSN         `json:"cursor"`
	RowsApplied  int64              `json:"rows_applied"`
	LastShipTime *time.Time         `json:"last_ship_time"`
	VerifiedAt   *time.Time         `json:"verified_at"`
	Differences  []state.Difference `json:"differences"`
}

func memoOf(s Status) memo {
	m := memo{
		Version: memoVersion, ReadAt: s.ReadAt, Diverged: s.Health == Diverged, Totals: s.Totals,
		SafeTime: s.SafeTime, VerifiedAt: s.VerifiedAt, HistorySeconds: s.HistorySeconds, HistoryBytes: s.HistoryBytes,
		NotFollowed: len(s.NotFollowed),
	}
	for _, lane := range s.Lanes {
		kept := laneMemo{
			From: lane.From, To: lane.To, Cursor: lane.Cursor, RowsApplied: lane.RowsApplied,
			LastShipTime: lane.LastShipTime, VerifiedAt: lane.VerifiedAt,
		}
		for _, d := range lane.Differences {
			counts := state.Difference{Table: d.Table, Missing: d.Missing, Extra: d.Extra, Changed: d.Changed}
			if d.Detail != "" {
				counts.Detail = "in something other than its rows"
			}
			kept.Differences = append(kept.Differences, counts)
		}
		m.Lanes = append(m.Lanes, kept)
	}
	return m
}

// status is as much of the last one as Recalling takes.
func (m memo) status(now Status) Status {
	last := Status{
		From: now.From, Ignored: now.Ignored, NotFollowed: now.NotFollowed, NotStreamed: now.NotStreamed, Remarks: now.Remarks,
		ReadAt: m.ReadAt, Totals: m.Totals,
		SafeTime: m.SafeTime, VerifiedAt: m.VerifiedAt, HistorySeconds: m.HistorySeconds, HistoryBytes: m.HistoryBytes,
	}
	for len(last.NotFollowed) < m.NotFollowed {
		last.NotFollowed = append(slices.Clip(last.NotFollowed), "a schema change that only the target can name")
	}
	var differing []string
	for _, lane := range m.Lanes {
		last.Lanes = append(last.Lanes, Lane{
			Cursor: lane.Cursor, RowsApplied: lane.RowsApplied, LastShipTime: lane.LastShipTime, VerifiedAt: lane.VerifiedAt, Differences: lane.Differences,
		})
		for _, d := range lane.Differences {
			differing = append(differing, d.Table)
		}
	}
	if m.Diverged {
		last.Health, last.Reason = Diverged, "it differed from its source"
	}
	if len(differing) > 0 {
		last.Reason += " in " + listed(slices.Compact(slices.Sorted(slices.Values(differing))), ", ")
	}
	return last
}

// Remember renews a link's memo, if all of its targets answer. A failure only leaves an older one.
func Remember(ctx context.Context, l *state.Link) {
	status := AsWritten(ctx, l.Spec)
	if status.TargetUnread {
		return
	}
	text, err := json.Marshal(memoOf(status))
	if err == nil {
		err = errors.Join(state.Glance(ctx, l.From.Shards[:1], func(ctx context.Context, _ int, conn *pgx.Conn) error {
			return state.StoreMemo(ctx, conn, l.ID, text)
		})...)
	}
	if err != nil {
		slog.Debug("could not note the link's status on its source", "cause", err)
	}
}

// RemembersDifference reports a memo that a clean verification would outdate.
func RemembersDifference(ctx context.Context, spec state.Spec) bool {
	return readMemo(ctx, spec).Diverged
}

// readMemo returns the zero memo if there is none to be had.
func readMemo(ctx context.Context, spec state.Spec) (m memo) {
	failures := state.Glance(ctx, spec.From.Shards[:1], func(ctx context.Context, _ int, conn *pgx.Conn) error {
		readers, err := state.RegisteredFor(ctx, conn, spec)
		if err != nil || len(readers) != 1 || readers[0].Memo == nil {
			return err
		}
		return json.Unmarshal(readers[0].Memo, &m)
	})
	if failures[0] != nil || m.Version != memoVersion {
		return memo{}
	}
	return m
}

// withMemo fills in what a target that is away has stored, if the source can tell.
func (s Status) withMemo(ctx context.Context, spec state.Spec) Status {
	if !s.TargetUnread || s.SourceUnread {
		return s
	}
	m := readMemo(ctx, spec)
	// The one lane of a plain link has other names in a file than on the command line.
	same := func(then laneMemo, now Lane) bool {
		return len(s.Lanes) == 1 || then.From == now.From && then.To == now.To
	}
	if !slices.EqualFunc(m.Lanes, s.Lanes, same) {
		return s
	}
	return s.Recalling(m.status(s))
}
