package timers

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// If this process freezes in such a transaction, the time-out frees its locks.
var briefTx = pgx.TxOptions{BeginQuery: "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'"}

// leafRows is what one leaf of the outbox held when it was read.
type leafRows struct {
	turn  int
	rows  rowSet
	count int64
	check int64 // the XOR of their ids
}

// round proves that the outbox's rows are in sealed ledgers, and truncates the
// leaves that nobody is writing to. catchUp must take at least the rows it is
// given. The effort is the time that the shard spent listing them.
func (in *intake) round(ctx context.Context, catchUp func(context.Context, rowSet) error) (effort time.Duration, err error) {
	current, used, err := in.rotate(ctx)
	if err != nil {
		return 0, err
	}
	began, found := time.Now(), rowSet{}
	contents := make([]leafRows, len(used))
	for i, turn := range used {
		if contents[i], err = in.readLeaf(ctx, turn); err != nil {
			return 0, err
		}
		found.addAll(contents[i].rows)
	}
	effort = time.Since(began)
	if err := catchUp(ctx, found); err != nil {
		return 0, err
	}
	if !in.hasTaken(found) {
		return 0, errGap
	}
	if err := in.seal(ctx); err != nil {
		return 0, err
	}
	if in.spares != nil {
		if err := in.spares.update(ctx); err != nil {
			return 0, fmt.Errorf("keep spares of the shard's messages: %w", err)
		}
	}
	for _, leaf := range contents {
		if leaf.turn == current {
			continue
		}
		if err := in.truncate(ctx, leaf); err != nil && pg.Code(err) != pg.LockNotAvailable {
			return 0, fmt.Errorf("empty %s: %w", in.o.leaf(leaf.turn), err)
		}
	}
	return effort, nil
}

func (in *intake) hasTaken(rows rowSet) (taken bool) {
	in.s.journal.at(in.o.shard, func(p *position) { taken = p.Taken.covers(rows) })
	return taken
}

// rotate points senders at an empty leaf, if theirs is used and there is one. It returns their leaf, and the used ones.
func (in *intake) rotate(ctx context.Context) (current int, used []int, err error) {
	err = in.conn.QueryRow(ctx, `SELECT coalesce(pg_sequence_last_value($1::text::regclass), 0), array_agg(n - 1)
		FROM unnest($2::text[]) WITH ORDINALITY u(leaf, n) WHERE pg_relation_size(leaf) > 0`, in.o.turn(), in.o.leaves()).Scan(&current, &used)
	if err != nil || !slices.Contains(used, current) {
		return current, used, err
	}
	for step := 1; step < leaves; step++ {
		if next := (current + step) % leaves; !slices.Contains(used, next) {
			_, err := in.conn.Exec(ctx, fmt.Sprintf("SELECT setval('%s', %d)", in.o.turn(), next))
			return next, used, err
		}
	}
	return current, used, nil
}

func (in *intake) readLeaf(ctx context.Context, turn int) (leafRows, error) {
	leaf := leafRows{turn: turn, rows: rowSet{}}
	var run time.Time
	var id int64
	rows, _ := in.conn.Query(ctx, "SELECT run, id FROM "+in.o.leaf(turn)) // ForEachRow reports the error
	_, err := pgx.ForEachRow(rows, []any{&run, &id}, func() error {
		leaf.rows.add(run.UnixMicro(), id)
		leaf.count, leaf.check = leaf.count+1, leaf.check^id
		return nil
	})
	return leaf, err
}

// truncate empties a leaf if it still holds just the rows that were read. A
// bare TRUNCATE would wait for an open sender, and then destroy its row.
func (in *intake) truncate(ctx context.Context, leaf leafRows) error {
	name := in.o.leaf(leaf.turn)
	var same bool
	err := pgx.BeginTxFunc(ctx, in.conn, briefTx, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "LOCK "+name+" IN ACCESS EXCLUSIVE MODE NOWAIT"); err != nil {
			return err
		}
		err := tx.QueryRow(ctx, "SELECT count(*) = $1 AND coalesce(bit_xor(id), 0) = $2 FROM "+name, leaf.count, leaf.check).Scan(&same)
		if err == nil && same {
			_, err = tx.Exec(ctx, "TRUNCATE "+name)
		}
		return err
	})
	if err == nil && same {
		in.swept.addAll(leaf.rows)
	}
	return err
}
