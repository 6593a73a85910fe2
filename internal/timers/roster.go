package timers

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// roster is the home's list of the other shards that have a topic. Each takes sends, and has a slot, until it is dropped.
type roster []member

type member struct {
	Shard int
	Name  string
	Mark  int64 // see spares
}

// readRoster returns none from a database that is not migrated. o must be the home.
func (o outbox) readRoster(ctx context.Context, q pg.Querier) (roster, error) {
	var exists bool
	if err := q.QueryRow(ctx, "SELECT to_regclass('waybill.topic_shard') IS NOT NULL").Scan(&exists); err != nil || !exists {
		return nil, err
	}
	rows, _ := q.Query(ctx, "SELECT shard, name, mark FROM waybill.topic_shard WHERE topic = $1 ORDER BY shard",
		o.number) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowToStructByPos[member])
}

// enlist puts a shard on the roster. A home that was restored may never have heard of its number.
func (o outbox) enlist(ctx context.Context, q pg.Querier, shard int, name string) error {
	_, err := q.Exec(ctx, `WITH numbered AS (UPDATE waybill.topic_state SET last_shard = $2 WHERE topic = $1 AND last_shard < $2)
		INSERT INTO waybill.topic_shard VALUES ($1, $2, $3)
		ON CONFLICT (topic, shard) DO UPDATE SET name = $3 WHERE topic_shard.name <> $3`, o.number, shard, name)
	return err
}

func (o outbox) delist(ctx context.Context, q pg.Querier, shard int) error {
	_, err := q.Exec(ctx, "DELETE FROM waybill.topic_shard WHERE topic = $1 AND shard = $2", o.number, shard)
	return err
}

func (r roster) mark(shard int) int64 {
	if at := slices.IndexFunc(r, func(m member) bool { return m.Shard == shard }); at >= 0 {
		return r[at].Mark
	}
	return 0
}

// absent lists the members that the file does not lead to. found has the outbox of each of its shards, the home first.
// A shard that could not be read has an empty one, and goes by its name.
func (r roster) absent(spec Spec, found []outbox) roster {
	left := slices.Clone(r)
	for i, o := range found {
		left = slices.DeleteFunc(left, func(m member) bool {
			return o.id == found[0].id && o.shard == m.Shard || o.id == "" && spec.Site.Shards[i].Name == m.Name
		})
	}
	return left
}

func (m member) stranded(spec Spec) error {
	return &pg.UserError{
		What: fmt.Sprintf("shard %s has left the file, but still takes messages that nobody delivers, and its slot keeps WAL", m.Name),
		Next: fmt.Sprintf("put it back, and to retire it run %s; if its database is gone for good, add --lost", spec.command("drop", "--shard", m.Name)),
	}
}

// refuseAbsent fails unless the file leads to every shard that has the topic.
func refuseAbsent(ctx context.Context, spec Spec) error {
	absent, err := findAbsent(ctx, spec)
	for _, m := range absent {
		err = errors.Join(err, m.stranded(spec))
	}
	return err
}

func findAbsent(ctx context.Context, spec Spec) (roster, error) {
	var r roster
	found := make([]outbox, len(spec.Site.Shards))
	err := eachShard(ctx, spec.Site, func(i int, conn *pgx.Conn) (err error) {
		found[i], err = findOutbox(ctx, conn, spec.Name)
		switch {
		case i > 0 && errors.Is(err, ErrNotSetUp):
			found[i].id = "none" // so its name proves nothing
			return nil
		case i == 0 && err == nil:
			r, err = found[0].readRoster(ctx, conn)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return r.absent(spec, found), nil
}
