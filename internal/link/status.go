package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// sourceFacts is what status reads from one source shard.
type sourceFacts struct {
	err  error
	now  time.Time
	slot capture.Slot
}

// laneFacts is what status reads about one lane from its target.
type laneFacts struct {
	from, to string
	err      error // the target could not be read
	source   sourceFacts

	cursor  cursor
	record  record
	owned   bool
	report  *ownerReport
	verdict *verdict
}

// ownerReport is a row of waybill.lane_status.
type ownerReport struct {
	Owner   string  `json:"owner"`
	State   State   `json:"state"`
	Reason  string  `json:"reason"`
	InQueue int64   `json:"in_queue"`
	Silence float64 `json:"silence"` // seconds
}

// verdict is a row of waybill.verdict.
type verdict struct {
	VerifiedAt   time.Time    `json:"verified_at"`
	Age          float64      `json:"age"` // seconds
	Differences  []Difference `json:"differences"`
	Recoveries   int64        `json:"recoveries"`
	RowsDrifted  int64        `json:"rows_drifted"`
	RangesGained int64        `json:"ranges_gained"`
}

// GetStatus describes a link from what its databases hold, whether or not a node is running.
func GetStatus(ctx context.Context, spec Spec) Status {
	// Most links run as they are written, so a shard that hangs need not be waited for twice.
	guessCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	guess := make(chan Status, 1)
	go func() { guess <- getStatus(guessCtx, spec) }()
	b := orient(ctx, spec)
	if b.turned {
		cancel()
	}
	status := <-guess
	if b.turned {
		status = getStatus(ctx, b.Spec)
	}
	return b.annotate(status)
}

func getStatus(ctx context.Context, spec Spec) Status {
	l, findErr := find(ctx, spec)
	if findErr != nil {
		l = newLink(spec, stored{}, make([]peer, len(spec.From.Shards)))
	}
	sources := make([]sourceFacts, len(spec.From.Shards))
	var reading sync.WaitGroup
	reading.Go(func() {
		for i, err := range glance(ctx, l.From.Shards, func(ctx context.Context, i int, conn *pgx.Conn) error {
			return l.readSource(ctx, conn, i, &sources[i])
		}) {
			sources[i].err = err
		}
	})

	targets := len(l.To.Shards)
	lanes := make([]laneFacts, len(sources)*targets)
	unfollowed := make([][]string, targets)
	failures := slices.Repeat([]error{findErr}, targets)
	if findErr == nil {
		failures = glance(ctx, l.To.Shards, func(ctx context.Context, target int, conn *pgx.Conn) error {
			return pg.IfInstalled(ctx, conn, targetComponent, func() (err error) {
				for source := range sources {
					if err := lanes[source*targets+target].read(ctx, conn, l.lane(source)); err != nil {
						return err
					}
				}
				unfollowed[target], err = schema.NotFollowed(ctx, conn, l.ID)
				return err
			})
		})
	}
	reading.Wait()
	for i := range lanes {
		f := &lanes[i]
		f.from, f.to, f.source = l.From.Shards[i/targets].Name, l.To.Shards[i%targets].Name, sources[i/targets]
		if !errors.Is(findErr, errNoLink) {
			f.err = failures[i%targets]
		}
		unfollowed = append(unfollowed, f.record.Polled)
	}

	status := assess(spec, lanes, l.Paused, l.verifyEvery())
	status.Name, status.From, status.To = cmp.Or(l.Label, l.From.Name+"-to-"+l.To.Name), l.From.Name, l.To.Name
	for _, source := range sources {
		status.RetainedWALBytes += source.slot.Retained
	}
	status.NotFollowed = slices.Compact(slices.Sorted(slices.Values(slices.Concat(unfollowed...))))
	if errors.Is(findErr, errNoLink) && status.Health != Unavailable {
		status.Health, status.Reason = Unverified, "no link joins these databases yet; start one with "+spec.Command("sync")
	}
	return status
}

func (l *link) readSource(ctx context.Context, conn *pgx.Conn, shard int, facts *sourceFacts) (err error) {
	var slot string
	if l.keys[shard] != "" {
		slot = l.slot(shard)
	} else if readers, err := registeredFor(ctx, conn, l.Spec); err != nil {
		return err
	} else if len(readers) == 1 {
		slot = readers[0].Slot // the target is away, which is when retained WAL matters most
	}
	if facts.slot, err = capture.ReadSlot(ctx, conn, slot); err != nil {
		return err
	}
	return conn.QueryRow(ctx, "SELECT clock_timestamp()").Scan(&facts.now)
}

func (f *laneFacts) read(ctx context.Context, conn *pgx.Conn, key laneKey) (err error) {
	if f.cursor, f.record, _, err = readPosition(ctx, conn, key); err != nil {
		return fmt.Errorf("read a lane's position: %w", err)
	}
	if f.owned, err = isOwned(ctx, conn, key); err != nil {
		return err
	}
	return conn.QueryRow(ctx, `SELECT
		(SELECT to_jsonb(s) || jsonb_build_object('silence', extract(epoch FROM clock_timestamp() - seen_at))
			FROM waybill.lane_status s WHERE link = $1 AND source = $2),
		(SELECT to_jsonb(v) || jsonb_build_object('age', extract(epoch FROM clock_timestamp() - verified_at))
			FROM waybill.verdict v WHERE link = $1 AND source = $2)`, key.link, key.source).Scan(&f.report, &f.verdict)
}
