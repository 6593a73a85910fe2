package state

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"waybill/internal/pg"
)

// Verdict is a lane's last verification. The counters are the lane's at its sync
// point: a later recovery, drift or new range outdates it.
type Verdict struct {
	VerifiedAt   time.Time    `json:"verified_at"`
	Age          float64      `json:"age"` // seconds
	Differences  []Difference `json:"differences"`
	Remarks      []pg.Finding `json:"remarks"`
	Recoveries   int64        `json:"recoveries"`
	RowsDrifted  int64        `json:"rows_drifted"`
	RangesGained int64        `json:"ranges_gained"`
}

// Difference sums up how one table differs.
type Difference struct {
	Table   string   `json:"table"`
	Missing int64    `json:"missing"`
	Extra   int64    `json:"extra"`
	Changed int64    `json:"changed"`
	Detail  string   `json:"detail,omitempty"` // for a difference that is not in the rows
	Keys    []string `json:"keys,omitempty"`   // the first few

	Fix    string    `json:"fix,omitempty"`
	Ignore pg.Ignore `json:"ignore,omitzero"` // set only for a definition

	Advice string `json:"advice,omitempty"` // added by status, since each reader may know the link by another file
}

// IsOf reports a difference in some kind of object, such as pg.KindIndex.
func (d Difference) IsOf(kind pg.Kind) bool { return strings.HasPrefix(d.Detail, string(kind)+":") }

// Overlook takes out what an ignore list covers, which may be newer than the verdict.
func (v *Verdict) Overlook(ignored pg.IgnoreList) {
	v.Differences = slices.DeleteFunc(v.Differences, func(d Difference) bool { return ignored.Covers(d.Ignore) })
	v.Remarks = ignored.Without(v.Remarks)
}

// ReadVerdict returns nil if the lane was never verified.
func (k LaneKey) ReadVerdict(ctx context.Context, q pg.Querier) (verdict *Verdict, err error) {
	err = q.QueryRow(ctx, `SELECT (SELECT to_jsonb(v) || jsonb_build_object('age', extract(epoch FROM clock_timestamp() - verified_at))
		FROM waybill.verdict v WHERE link = $1 AND source = $2)`, pg.Once, k.Link, k.Source).Scan(&verdict)
	if err != nil {
		return nil, fmt.Errorf("read the last verdict: %w", err)
	}
	return verdict, nil
}

// StoreVerdict dates a new verdict by its Age, on the clock of the target.
func (k LaneKey) StoreVerdict(ctx context.Context, tx pgx.Tx, v Verdict) error {
	_, err := tx.Exec(ctx, `INSERT INTO waybill.verdict VALUES ($1, $2, coalesce($3, clock_timestamp() - make_interval(secs => $4)), $5, $6, $7, $8, $9)
		ON CONFLICT (link, source) DO UPDATE SET verified_at = excluded.verified_at, differences = $5, recoveries = $6,
			rows_drifted = $7, ranges_gained = $8, remarks = $9`,
		k.Link, k.Source, zeronull.Timestamptz(v.VerifiedAt), v.Age, asJSON(v.Differences), v.Recoveries, v.RowsDrifted, v.RangesGained,
		asJSON(v.Remarks))
	if err != nil {
		return fmt.Errorf("store the verdict: %w", err)
	}
	return nil
}
