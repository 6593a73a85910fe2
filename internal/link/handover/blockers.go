package handover

import (
	"context"
	"log/slog"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/link/fence"
	"waybill/internal/pg"
)

const lookForBlockersEvery = 200 * time.Millisecond

// blockers bounds every wait for a lock, whichever step or process waits. Work may take as long as it needs.
type blockers struct {
	patience time.Duration
	refuse   func(error)

	mu   sync.Mutex
	open map[string][]string // by server, the sessions that were in the way at the last look
}

// byServer groups the databases of both sides.
func byServer(moves []*move) map[string][]pg.Endpoint {
	servers := map[string][]pg.Endpoint{}
	for _, m := range moves {
		for _, shard := range slices.Concat(m.From.Shards, m.To.Shards) {
			servers[serverOf(shard)] = append(servers[serverOf(shard)], shard)
		}
	}
	return servers
}

func serverOf(shard pg.Endpoint) string {
	host, port := shard.Server()
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

// run watches one server until ctx ends.
func (b *blockers) run(ctx context.Context, shards []pg.Endpoint) {
	var databases []string
	for _, shard := range shards {
		databases = append(databases, shard.Database())
	}
	since := map[string]time.Time{}
	err := shards[0].With(ctx, func(conn *pgx.Conn) error {
		for pg.Sleep(ctx, lookForBlockersEvery) == nil {
			found, err := fence.Blockers(ctx, conn, databases, slices.Collect(maps.Keys(since)))
			if err != nil {
				return err
			}
			since = b.note(serverOf(shards[0]), found, since)
		}
		return nil
	})
	slog.Debug("stopped looking for sessions in the way", "cause", err) // the steps themselves report an outage
}

// note returns the time at which each transaction was first found.
func (b *blockers) note(server string, found []fence.Blocker, earlier map[string]time.Time) map[string]time.Time {
	since := map[string]time.Time{}
	var sessions []string
	for _, blocker := range found {
		session := blocker.Session + " on " + server
		first, known := earlier[blocker.Transaction]
		if !known {
			first = time.Now()
		}
		if time.Since(first) > b.patience {
			b.refuse(&fence.BusyError{Sessions: []string{session}})
		}
		since[blocker.Transaction], sessions = first, append(sessions, session)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.open[server] = sessions
	return since
}

// seen names the sessions that are in the way now. It is nil if there are none.
func (b *blockers) seen() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if sessions := slices.Concat(slices.Collect(maps.Values(b.open))...); len(sessions) > 0 {
		return &fence.BusyError{Sessions: sessions}
	}
	return nil
}
