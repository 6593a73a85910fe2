package pg_test

import (
	"errors"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestStepsTakeTurnsAndGetTheirOwnAnswers(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("CREATE SEQUENCE public.turns")
	ctx, conn := t.Context(), db.Connect()
	var order [4]int
	draw := func(slots ...int) pg.Step {
		return func(q pg.Querier) error {
			for _, slot := range slots {
				if err := q.QueryRow(ctx, "SELECT nextval('public.turns') * $1::int", 10).Scan(&order[slot]); err != nil {
					return err
				}
			}
			return nil
		}
	}
	nested := func(q pg.Querier) error { return pg.Together(ctx, q, draw(2), draw(3)) }
	err := pg.Together(ctx, conn, draw(0, 1), pg.Do(ctx, "SELECT 1 / 0"), nested)
	if pg.Code(err) != "22012" || order != [4]int{10, 40, 20, 30} {
		t.Errorf("got %v and %v", order, err)
	}
}

func TestATransactionOfStepsCommitsAllOrNothing(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("CREATE TABLE t (id int PRIMARY KEY)")
	ctx, conn := t.Context(), db.Connect()
	insert := func(id int) pg.Step { return pg.Do(ctx, "INSERT INTO public.t VALUES ($1)", id) }
	transact := func(first, last pg.Step) error {
		return pg.Transact(ctx, conn, []pg.Step{pg.Do(ctx, "BEGIN"), first}, func() ([]pg.Step, error) { return []pg.Step{last}, nil })
	}
	pgtest.Must(t, transact(insert(1), insert(2)))
	if err := transact(insert(3), insert(1)); pg.Code(err) != "23505" {
		t.Errorf("a failure that travelled with the commit gave %v", err)
	}
	heedless := func(q pg.Querier) error {
		_ = insert(1)(q)
		return nil
	}
	if err := transact(insert(4), heedless); !errors.Is(err, pgx.ErrTxCommitRollback) {
		t.Errorf("a commit that rolled back gave %v", err)
	}
	if err := transact(insert(5), pg.Do(ctx, "SELECT $1::int", make(chan int))); err == nil {
		t.Error("an argument that cannot be sent gave no error")
	}
	var ids string
	pgtest.Must(t, conn.QueryRow(ctx, "SELECT array_agg(id ORDER BY id)::text FROM public.t").Scan(&ids))
	if ids != "{1,2}" {
		t.Errorf("the table holds %s", ids)
	}
}
