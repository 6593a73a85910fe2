package lifecycle

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
)

// mirrors reports that a shard only repeats a table's rows. A table in no
// placement is on every shard, and the first that has it supplies them.
func (st *stage) mirrors(sh *shard, name pg.Name) bool {
	return !st.places(name) && sh != st.holder(name)
}

// removeMirrors comes first, while the rows that account for them are still in place.
func (m *move) removeMirrors(ctx context.Context) error {
	for _, p := range m.seg.parts {
		if !p.mirror {
			continue
		}
		err := m.visit(ctx, p, !p.whole())
		if err == nil && p.accounted != nil {
			err = m.drop(ctx, p)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// maxLateRows bounds the memory for comparing a mirror row by row.
const maxLateRows = 2_000_000

var errNotMirrored = errors.New("a table in no placement must have the same rows on every shard")

// requireMirrored accounts for a mirror's rows by finding them on the shard that supplies them.
func (p *part) requireMirrored(ctx context.Context, tx pgx.Tx, supplier *shard, columns *pg.Table) error {
	mirror := reconcile.Selection{Conn: tx.Conn(), Rows: p.rows(), Columns: columns.Columns}
	original := reconcile.Selection{Conn: supplier.control, Rows: p.table.During(p.Window), Columns: columns.Columns}
	own, err := mirror.Digest(ctx)
	if err != nil {
		return err
	}
	supplied, err := original.Digest(ctx)
	if err != nil || own == supplied {
		return err
	}
	// A mirror that went first, while the supplier's part stayed, has only the rows that came since.
	if own.Rows < supplied.Rows && own.Rows <= maxLateRows {
		if within, err := mirror.Within(ctx, original); err != nil || within {
			return err
		}
	}
	return &pg.UserError{
		What: fmt.Sprintf("its %d rows differ from the %d on %s", own.Rows, supplied.Rows, supplier.Name),
		Next: fmt.Sprintf("add %s to a placement if each shard has rows of its own, or else make them equal", p.table.Name),
		Err:  errNotMirrored,
	}
}
