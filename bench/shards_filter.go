package main

import (
	"context"
	"errors"
)

// filtered holds a link against the same link with a filter. Every row passes it, so none of its cost is hidden by less to write.
func filtered(ctx context.Context, e *env) (err error) {
	b := &fanOutBench{env: e, accounts: e.scaled(100_000) * 6}
	if b.whole, err = b.loadAccounts(ctx, b.source, 0, b.accounts); err != nil {
		return err
	}
	const rules = `, rules: {account: {where: "id >= 0"}, entry: {where: "id BETWEEN 0 AND 999999999"}}`
	source := []*db{b.whole}
	err = errors.Join(b.addLink(ctx, "no filter", source, 1, ""), b.addLink(ctx, "filtered", source, 1, rules))
	if err != nil {
		return err
	}
	figures, err := e.hold(contest{
		before: func() error { return b.write(ctx) }, contenders: b.contenders(ctx), after: func() error { return b.check(ctx) },
	})
	if err != nil {
		return err
	}
	e.faster(figures[1], figures[0], 0.9)
	return b.tearDown(ctx)
}
