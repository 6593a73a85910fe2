package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

func init() {
	register(
		workload{name: "fanout", family: "shards", run: fanOut, about: "a backlog of 200,000 transactions from 1 shard to 1, 1 to 3 and 2 to 3"},
		workload{name: "filter", family: "shards", run: filtered, about: "the same backlog with a rule's filter, against none"},
		workload{name: "routing", family: "shards", run: routing, about: "routing and folding 1 million changes to 64 lanes, with no server"},
		workload{name: "move", family: "shards", run: moveRange, about: "a move of 1 million rows at 500 writes a second"},
		workload{name: "takeover", family: "shards", run: takeover, about: "a second node takes over from one that is killed or frozen"},
	)
}

const (
	ledgerSchema = `CREATE TABLE account (id int PRIMARY KEY, balance int, filler char(84));
		CREATE TABLE entry (id int, n int, amount int, PRIMARY KEY (id, n));
		CREATE TABLE mark (id int PRIMARY KEY, n bigint)`

	// transfers stay within one half of the accounts, so that two source shards can run the very same ones.
	transfers = `DO $$
DECLARE payer int; payee int;
BEGIN
  FOR i IN %d..%d LOOP
    payer := %d + abs(hashint4(i) %% %d); payee := %[3]d + abs(hashint4(-i) %% %[4]d);
    UPDATE account SET balance = balance - 1 WHERE id = payer;
    UPDATE account SET balance = balance + 1 WHERE id = payee;
    INSERT INTO entry VALUES (payer, i, 1);
    COMMIT;
  END LOOP;
END $$`
)

// topology is one link, or one set of subscriptions, with targets of its own.
type topology struct {
	name     string
	from, to []*db
	file     string
}

// fanOutBench is the sources that the topologies share: all accounts in one database, and in two.
type fanOutBench struct {
	*env
	accounts int
	whole    *db
	halves   []*db
	links    []*topology
	builtIn  []replica
	written  int
}

func fanOut(ctx context.Context, e *env) error {
	b := &fanOutBench{env: e, accounts: e.scaled(100_000) * 6}
	if err := b.setUp(ctx); err != nil {
		return err
	}
	contenders := b.contenders(ctx)
	contenders = append(contenders, contender{"built-in, 3 row filters", func() (sample, error) { return b.drainBuiltIn(ctx) }})
	figures, err := e.hold(contest{before: func() error { return b.write(ctx) }, contenders: contenders, after: func() error { return b.check(ctx) }})
	if err != nil {
		return err
	}
	e.faster(figures[1], figures[0], 0.7)
	e.faster(figures[2], figures[0], 0.7)
	e.faster(figures[3], figures[0], 0.6)
	e.faster(figures[1], figures[4])
	return b.tearDown(ctx)
}

func (b *fanOutBench) contenders(ctx context.Context) (contenders []contender) {
	for _, l := range b.links {
		contenders = append(contenders, contender{l.name, func() (sample, error) {
			if err := l.to[0].exec(ctx, "CHECKPOINT"); err != nil {
				return sample{}, err
			}
			return b.waybill(ctx, "sync", "--once", "-c", l.file)
		}})
	}
	return contenders
}

func (b *fanOutBench) setUp(ctx context.Context) (err error) {
	if b.whole, err = b.loadAccounts(ctx, b.source, 0, b.accounts); err != nil {
		return err
	}
	for half := range 2 {
		// A cluster for each, or every reader would have to pass over the others' WAL.
		server, err := b.newServer(ctx, "shared_buffers=256MB")
		if err != nil {
			return err
		}
		d, err := b.loadAccounts(ctx, server, half*b.accounts/2, (half+1)*b.accounts/2)
		if b.halves = append(b.halves, d); err != nil {
			return err
		}
	}
	one := []*db{b.whole}
	return errors.Join(
		b.addLink(ctx, "1 to 1", one, 1, ""), b.addLink(ctx, "1 to 3", one, 3, ""), b.addLink(ctx, "2 to 3", b.halves, 3, ""),
		b.addLink(ctx, "1 to 3, atomic", one, 3, ", consistency: atomic"), b.subscribe(ctx))
}

func (e *env) loadAccounts(ctx context.Context, on *server, from, to int) (*db, error) {
	d, err := e.newDB(ctx, on)
	if err != nil {
		return nil, err
	}
	return d, d.exec(ctx, ledgerSchema, "INSERT INTO mark VALUES (1, 0)",
		fmt.Sprintf("INSERT INTO account SELECT i, 0, '' FROM generate_series(%d, %d) i", from, to-1), "VACUUM ANALYZE")
}

// siteYAML describes shards that own equal parts of the accounts.
func siteYAML(name string, shards []*db, accounts int) string {
	if len(shards) == 1 {
		return fmt.Sprintf("  %s: %q\n", name, shards[0].url())
	}
	text, starts := "  "+name+":\n    shards:\n", []string{"s0: min"}
	for i, shard := range shards {
		if text += fmt.Sprintf("      s%d: %q\n", i, shard.url()); i > 0 {
			starts = append(starts, fmt.Sprintf("s%d: [%d]", i, i*accounts/len(shards)))
		}
	}
	return text + "    placements:\n      accounts: {tables: [account, entry], range: [id asc], starts: {" + strings.Join(starts, ", ") + "}}\n"
}

func (b *fanOutBench) addLink(ctx context.Context, name string, from []*db, targets int, settings string) error {
	l := &topology{name: name, from: from, file: filepath.Join(b.dir, fmt.Sprintf("fanout-%d.yaml", len(b.links)))}
	for range targets {
		d, err := b.newDB(ctx, b.target)
		if l.to = append(l.to, d); err != nil {
			return err
		}
	}
	text := "sites:\n" + siteYAML("east", l.from, b.accounts) + siteYAML("west", l.to, b.accounts) +
		fmt.Sprintf("links:\n  link%d: {from: east, to: west%s}\n", len(b.links), settings)
	b.links = append(b.links, l)
	if err := os.WriteFile(l.file, []byte(text), 0o600); err != nil {
		return err
	}
	_, err := b.waybill(ctx, "sync", "--once", "-c", l.file)
	return err
}

func (b *fanOutBench) subscribe(ctx context.Context) error {
	for third := range 3 {
		r, err := b.newReplica(ctx, b.whole)
		if err != nil {
			return err
		}
		filter := fmt.Sprintf("WHERE (id >= %d AND id < %d)", third*b.accounts/3, (third+1)*b.accounts/3)
		b.builtIn = append(b.builtIn, r)
		err = errors.Join(r.from.exec(ctx, fmt.Sprintf("CREATE PUBLICATION %s FOR TABLE account %s, entry %[2]s, mark", r.to.name, filter)),
			r.to.exec(ctx, ledgerSchema, fmt.Sprintf("CREATE SUBSCRIPTION %s CONNECTION '%s' PUBLICATION %[1]s WITH (binary)", r.to.name, r.from.url())))
		if err == nil {
			err = r.to.await(ctx, "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel")
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (b *fanOutBench) drainBuiltIn(ctx context.Context) (sample, error) {
	all := func(do func(replica, context.Context) error) error {
		return each(make([]*db, len(b.builtIn)), func(i int, _ *db) error { return do(b.builtIn[i], ctx) })
	}
	if err := b.target.admin().exec(ctx, "CHECKPOINT"); err != nil {
		return sample{}, err
	}
	s, err := timed(func() error { return errors.Join(all(replica.enable), all(replica.awaitMark)) })
	return s, errors.Join(err, all(replica.disable))
}

// write leaves every contender the same backlog, and no earlier WAL to read again.
func (b *fanOutBench) write(ctx context.Context) error {
	sources := append([]*db{b.whole}, b.halves...)
	checkpoint := func() error { return each(sources, func(_ int, d *db) error { return d.exec(ctx, "CHECKPOINT") }) }
	for range 2 {
		_, err := b.drainBuiltIn(ctx)
		err = errors.Join(err, checkpoint())
		for _, l := range b.links {
			_, errLink := b.waybill(ctx, "sync", "--once", "-c", l.file)
			err = errors.Join(err, errLink)
		}
		if err != nil {
			return err
		}
	}
	first, half := b.written+1, b.accounts/2
	b.written += b.scaled(100_000)
	err := each(append([]*db{b.whole}, sources...), func(i int, d *db) error {
		return d.exec(ctx, "SET synchronous_commit = off; SET enable_seqscan = off", fmt.Sprintf(transfers, first, b.written, i%2*half, half))
	})
	return errors.Join(err, checkpoint())
}

func (b *fanOutBench) check(ctx context.Context) error {
	subscribers := &topology{name: "built-in"}
	for _, r := range b.builtIn {
		subscribers.to = append(subscribers.to, r.to)
	}
	want, err := ledgerDigest(ctx, b.whole)
	for _, l := range slices.Concat(b.links, []*topology{subscribers}) {
		if len(l.to) == 0 {
			continue // the workload has no subscribers
		}
		got, errTarget := ledgerDigest(ctx, l.to...)
		if err = errors.Join(err, errTarget); err == nil && got != want {
			return fmt.Errorf("%s: the targets have %v, and the source has %v", l.name, got, want)
		}
	}
	return err
}

// ledgerDigest is the count and the sum of hashes of the rows of several shards together.
func ledgerDigest(ctx context.Context, shards ...*db) (total [2]int64, err error) {
	for _, d := range shards {
		var rows, hash int64
		err = errors.Join(err, d.scan(ctx, `SELECT count(*), coalesce(sum(hashtext(text)), 0)
			FROM (SELECT a::text FROM account a UNION ALL SELECT e::text FROM entry e) t(text)`, &rows, &hash))
		total[0], total[1] = total[0]+rows, total[1]+hash
	}
	return total, err
}

func (b *fanOutBench) tearDown(ctx context.Context) (err error) {
	for _, r := range b.builtIn {
		err = errors.Join(err, r.unsubscribe(ctx))
	}
	for _, l := range b.links {
		_, errDrop := b.waybill(ctx, "drop", "-c", l.file)
		err = errors.Join(err, errDrop, each(l.to, func(_ int, d *db) error { return d.drop(ctx) }))
	}
	for _, half := range b.halves {
		err = errors.Join(err, half.server.Stop())
	}
	return errors.Join(err, b.whole.drop(ctx))
}
