package link

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// spansShards reports a batch that must commit on several shards or on none.
func (a *applier) spansShards() bool {
	writers := 0
	for _, l := range a.lanes {
		if l.writing() {
			writers++
		}
	}
	return writers > 1
}

// commitAtomically writes and prepares in shard order, so that readers cannot
// deadlock. The first shard's commit is the decision, and its cursor records it.
func (a *applier) commitAtomically(ctx context.Context) error {
	first, decision := a.lanes[0], rand.Text()
	var prepared []*lane
	for _, l := range a.lanes {
		if l != first && !l.writing() {
			continue
		}
		if err := l.write(ctx, l.head()); err != nil {
			return l.explain(ctx, err)
		}
		if l != first {
			prepared = append(prepared, l)
		}
	}
	for _, l := range prepared {
		if err := l.writer.Finish(ctx, l.tail(), "PREPARE TRANSACTION "+pg.Literal(l.key.gid(l.index, decision))); err != nil {
			return fmt.Errorf("prepare on %s: %w", l.target.Name, err)
		}
	}
	// Once anything is prepared, finishing is quicker than leaving it to a successor.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commandPatience)
	defer cancel()
	first.cursor.decision = decision
	if err := first.writer.Finish(ctx, append(first.tail(), durably), "COMMIT"); err != nil {
		return fmt.Errorf("commit on %s: %w", first.target.Name, err)
	}
	first.committed()
	return errors.Join(eachLane(prepared, func(l *lane) error {
		if _, err := l.conn.Exec(ctx, "COMMIT PREPARED "+pg.Literal(l.key.gid(l.index, decision))); err != nil {
			return fmt.Errorf("commit on %s: %w", l.target.Name, err)
		}
		l.committed()
		return nil
	})...)
}

// gid names the shard too, since prepared transactions' names are shared by a cluster's databases.
func (k laneKey) gid(target int, decision string) string {
	return fmt.Sprintf("%s%d:%s", k.gidPrefix(), target, decision)
}

func (k laneKey) gidPrefix() string { return "waybill:" + k.link + ":" + k.source + ":" }

func (l *lane) settleInDoubt(ctx context.Context) error {
	return settleInDoubt(ctx, l.conn, l.link.To.Home(), l.key)
}

// settleInDoubt finishes what an earlier owner left prepared on one target shard.
func settleInDoubt(ctx context.Context, conn *pgx.Conn, first pg.Endpoint, key laneKey) error {
	rows, _ := conn.Query(ctx, "SELECT gid FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, $1)",
		key.gidPrefix()) // CollectRows reports the error
	inDoubt, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil || len(inDoubt) == 0 {
		return err
	}
	var decision string
	err = first.With(ctx, func(conn *pgx.Conn) error {
		// The new epoch makes the decision final: its owner can no longer commit.
		return conn.QueryRow(ctx, "UPDATE waybill.cursor SET epoch = epoch + 1 WHERE link = $1 AND source = $2 RETURNING decision",
			key.link, key.source).Scan(&decision)
	})
	if err != nil {
		return fmt.Errorf("read the fate of a prepared transaction from %s: %w", first.Name, err)
	}
	for _, gid := range inDoubt {
		command := "ROLLBACK PREPARED "
		if strings.HasSuffix(gid, ":"+decision) {
			command = "COMMIT PREPARED "
		}
		if _, err := conn.Exec(ctx, command+pg.Literal(gid)); err != nil {
			return fmt.Errorf("settle prepared transaction %s: %w", gid, err)
		}
	}
	return nil
}
