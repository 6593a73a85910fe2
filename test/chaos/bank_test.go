//go:build linux

package chaos

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"waybill/internal/pgtest"
)

const (
	branches          = 20
	accountsPerBranch = 50
)

// A branch lies on one source shard, and its accounts on all three target
// shards. Each change to an account raises its version, and leaves an entry.
const bankSchema = `
CREATE TABLE currency (code text PRIMARY KEY, name text);
INSERT INTO currency VALUES ('EUR', 'euro'), ('JPY', 'yen');
CREATE TABLE account (branch int, id int, balance bigint NOT NULL DEFAULT 0, version int NOT NULL DEFAULT 0,
  currency text NOT NULL DEFAULT 'JPY' REFERENCES currency, PRIMARY KEY (branch, id));
CREATE TABLE entry (branch int, id int, version int, amount int NOT NULL, receipt bigserial,
  PRIMARY KEY (branch, id, version), FOREIGN KEY (branch, id) REFERENCES account);
CREATE TABLE statement (branch int, id int, page text, PRIMARY KEY (branch, id), FOREIGN KEY (branch, id) REFERENCES account);
INSERT INTO account SELECT i / %[1]d, i FROM generate_series(%[2]d * %[1]d, %[3]d * %[1]d - 1) i`

// transfer returns no row on a shard that has given the branch away.
const transfer = `WITH changed AS (
	  UPDATE account SET balance = balance + CASE id WHEN %[2]d THEN %[4]d ELSE -%[4]d END, version = version + 1
	  WHERE branch = %[1]d AND id IN (%[2]d, %[3]d) RETURNING branch, id, version)
	INSERT INTO entry (branch, id, version, amount) SELECT *, CASE id WHEN %[2]d THEN %[4]d ELSE -%[4]d END FROM changed
	RETURNING id, version, amount`

type bank struct {
	*world
	claims       claims
	transfers    atomic.Int64
	acknowledged sync.Map    // of entries, as "id|version|amount"
	forked       atomic.Bool // since the last audit a promotion may have undone commits that nobody was told of
}

func newBank(w *world) *bank {
	for i, db := range w.east {
		db.Exec(fmt.Sprintf(bankSchema, accountsPerBranch, i*branches/2, (i+1)*branches/2))
	}
	b := &bank{world: w}
	b.claims.bank = b
	return b
}

func sessions(shards []*pgtest.DB) (own []*pgtest.DB) {
	for _, db := range shards {
		own = append(own, db.Session())
	}
	return own
}

// teller makes one transfer each time it is called. A refusal sends it to the other shard next time.
func (b *bank) teller() func() {
	shards, random := sessions(b.east), rand.New(rand.NewPCG(b.random.Uint64(), 0))
	var owner [branches]int
	return func() {
		branch, pair := random.IntN(branches), random.Perm(accountsPerBranch)
		first := branch * accountsPerBranch
		entries, err := shards[owner[branch]].TryQuery(fmt.Sprintf(transfer, branch, first+pair[0], first+pair[1], 1+random.IntN(100)))
		if err != nil || len(entries) == 0 {
			owner[branch] = 1 - owner[branch]
			return
		}
		b.transfers.Add(1)
		for _, entry := range entries {
			b.acknowledged.Store(entry, true)
			b.claims.acknowledge(entry)
		}
	}
}

// clerk changes the reference table on the home each time it is called.
func (b *bank) clerk() func() {
	home := b.east[0].Session()
	return func() { _ = home.Try("UPDATE currency SET name = 'yen at ' || now() WHERE code = 'JPY'") } // its server may be down
}

// printStatements rewrites one shard's statements in a single transaction of some megabytes.
func (b *bank) printStatements(db *pgtest.DB) {
	// Its shard may be down, or giving a range away.
	_ = db.Try(`DELETE FROM statement; INSERT INTO statement
		SELECT branch, id, (SELECT string_agg(md5(random()::text || id), '') FROM generate_series(1, 400)) FROM account`)
}

// watchOrder reads the target each time it is called. No account may go back to an earlier version
// while its server runs. A crash may take the last rows back, together with their cursor.
func (b *bank) watchOrder() func() {
	shards, newest := sessions(b.west), map[string]int{}
	return func() {
		for _, db := range shards {
			// Its server may be down.
			rows, _ := db.TryQuery("SELECT format('account %s of %s since %s', id, current_database(), pg_postmaster_start_time()), version FROM account")
			if b.forked.Load() {
				clear(newest)
				return
			}
			for _, row := range rows {
				account, text, _ := strings.Cut(row, "|")
				version, _ := strconv.Atoi(text) // a failure reads as 0, which the next line reports
				if version < newest[account] {
					b.t.Errorf("%s went back from version %d to %d", account, newest[account], version)
				}
				newest[account] = version
			}
		}
	}
}

func (b *bank) audit() {
	for _, sql := range []string{"SELECT to_jsonb(a) FROM account a", "SELECT to_jsonb(e) FROM entry e", "SELECT branch, id, md5(page) FROM statement"} {
		pgtest.SameLines(b.t, gather(b.east, sql), gather(b.west, sql))
	}
	for _, db := range b.west {
		for _, sql := range []string{"TABLE currency", "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'"} {
			pgtest.SameLines(b.t, b.east[0].Query(sql), db.Query(sql))
		}
		db.Expect(`SELECT id FROM account a, LATERAL (SELECT count(*) n, coalesce(sum(amount), 0) total FROM entry e WHERE (e.branch, e.id) = (a.branch, a.id)) e
			WHERE (version, balance) <> (n, total)`, "")
	}
	const rates = "SELECT string_agg(c::text, ' ' ORDER BY code) FROM currency c"
	if b.east[1].Value("SELECT count(*) FROM account") != "0" { // a shard without a range keeps no copy
		b.east[1].Await(rates, b.east[0].Value(rates))
	}
	for _, db := range slices.Concat(b.east, b.west) {
		db.Expect("SELECT branch, id FROM entry UNION SELECT branch, id FROM statement EXCEPT SELECT branch, id FROM account", "")
	}
	receipts := slices.Sorted(slices.Values(gather(b.east, "SELECT receipt FROM entry")))
	if all := len(receipts); len(slices.Compact(receipts)) != all {
		b.t.Fatal("two entries have the same receipt")
	}
	if n := len(gather(b.east, "SELECT id FROM account")); n != branches*accountsPerBranch {
		b.t.Fatalf("the source has %d accounts", n)
	}
	arrived := map[string]bool{}
	for _, entry := range gather(b.west, "SELECT id, version, amount FROM entry") {
		arrived[entry] = true
	}
	for entry := range b.acknowledged.Range {
		if !arrived[entry.(string)] {
			b.t.Fatalf("the acknowledged entry %s is lost", entry)
		}
	}
	b.forked.Store(false)
}
