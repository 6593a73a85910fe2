package reconcile

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
)

const (
	throughIndex = `SET LOCAL enable_seqscan = off; SET LOCAL enable_incremental_sort = off; SET LOCAL enable_tidscan = off;
		SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_indexscan = on;
		SET LOCAL enable_indexonlyscan = off; SET LOCAL enable_bitmapscan = off;`
	throughHeap = `SET LOCAL enable_seqscan = on; SET LOCAL enable_indexscan = off; SET LOCAL enable_indexonlyscan = off;
		SET LOCAL enable_bitmapscan = off`

	placesDigest = "sum(hashtidextended(ctid, 0))"
	wrongRows    = "has entries that lead to the wrong rows"
)

// probe is a query that reads through an index. It returns a count, a sum that
// the heap must give as well, and the number of entries out of order.
type probe struct {
	node     string // the plan node that must name the index
	setting  string
	sql      string
	heapSum  string
	mismatch string // what is wrong if only the sums differ
}

// probes is how one index is checked against the heap's rows that match covers.
type probes struct {
	covers string
	list   []probe
}

// btreeProbes first follows every entry to its row, which finds missing entries,
// and rows out of order after a change of collation. A stale key that keeps its
// rank passes that, so an index-only scan then reads the values that are stored.
func (x index) btreeProbes(h hasher) probes {
	var values, order, lagged []string
	for i, key := range x.keys {
		nulls := "LAST"
		if key.NullsFirst {
			nulls = "FIRST"
		}
		values = append(values, fmt.Sprintf("%s AS k%d", key.Value, i))
		order = append(order, fmt.Sprintf("%d USING %s NULLS %s", i+1, key.Operator, nulls))
		lagged = append(lagged, fmt.Sprintf("k%d, lag(k%[1]d) OVER () AS p%[1]d", i))
	}
	if slices.ContainsFunc(x.keys, func(key indexKey) bool { return !key.NotNull }) {
		lagged = append(lagged, "lag(true) OVER () AS follows")
	}
	ordered := func(column string) string {
		return fmt.Sprintf("(SELECT %s, %s FROM ONLY %s WHERE %s ORDER BY %s OFFSET 0) entries",
			strings.Join(values, ", "), column, x.confinement().Table().SQL(), x.predicate, strings.Join(order, ", "))
	}
	checks := probes{covers: x.predicate, list: []probe{{
		node:    "Index Scan",
		setting: "SET LOCAL enable_indexonlyscan = off",
		sql: fmt.Sprintf("SELECT count(*), %s, count(*) FILTER (WHERE %s) FROM (SELECT ctid, %s FROM %s) pairs",
			placesDigest, x.outOfOrder(), strings.Join(lagged, ", "), ordered("ctid")),
		heapSum:  placesDigest,
		mismatch: wrongRows,
	}}}
	if stored := x.storedColumns(); stored != nil {
		checks.list = append(checks.list, probe{
			node:     "Index Only Scan",
			setting:  "SET LOCAL enable_indexonlyscan = on",
			sql:      "SELECT count(*), sum(hash), 0 FROM " + ordered(h.key(stored)+" AS hash"),
			heapSum:  "sum(" + h.key(stored) + ")",
			mismatch: "holds values that its table's rows do not have",
		})
	}
	return checks
}

func (x index) storedColumns() (stored []pg.Column) {
	for _, name := range x.columns {
		c := x.table.Column(name)
		if c == nil {
			return nil // added since the survey
		}
		stored = append(stored, *c)
	}
	return stored
}

// outOfOrder is the condition that keys k0, k1, ... come before their predecessors p0, p1, ...
func (x index) outOfOrder() string {
	var cases []string
	for i, key := range x.keys {
		k, p := fmt.Sprintf("k%d", i), fmt.Sprintf("p%d", i)
		cases = append(cases, "WHEN "+key.before(k, p)+" THEN true")
		if i < len(x.keys)-1 {
			cases = append(cases, "WHEN "+key.before(p, k)+" THEN false")
		}
	}
	return "CASE " + strings.Join(cases, " ") + " END"
}

func (key indexKey) before(a, b string) string {
	compared := a + " " + key.Operator + " " + b
	if key.NotNull {
		return compared
	}
	if !key.NullsFirst {
		a, b = b, a
	}
	// IS NULL would also hold for a record whose fields are all null.
	return fmt.Sprintf("coalesce(%s, follows AND num_nulls(%s) > num_nulls(%s))", compared, a, b)
}

// hashProbes looks each distinct value up, which must lead to every row once.
func (x index) hashProbes() probes {
	key := x.keys[0]
	covers := x.predicate + " AND num_nulls(" + key.Value + ") = 0"
	return probes{covers: covers, list: []probe{{
		node:    "Index Scan",
		setting: "SET LOCAL enable_indexonlyscan = off",
		sql: fmt.Sprintf(`SELECT count(*), %s, 0 FROM (SELECT DISTINCT %s AS waybill_value FROM ONLY %s WHERE %s) wanted,
			LATERAL (SELECT ctid FROM ONLY %[3]s WHERE %[5]s AND %[2]s %[6]s waybill_value OFFSET 0) entries`,
			placesDigest, key.Value, x.confinement().Table().SQL(), covers, x.predicate, key.Operator),
		heapSum:  placesDigest,
		mismatch: wrongRows,
	}}}
}

// broadSearches make a GIN index walk all of its entries, by the type that it indexes.
var broadSearches = map[string]string{"anyarray": "@> '{}'", "jsonb": "@> '{}'", "tsvector": "@@ '!waybill'::tsquery", "text": "LIKE '%'"}

// searchProbes asks for nearly every row, of an index that has no order. That
// finds rows with no entry, but not an entry with a stale key.
func (x index) searchProbes(search string) probes {
	covers := x.predicate + " AND " + x.keys[0].Value + " " + search
	return probes{covers: covers, list: []probe{{
		node:     "Bitmap Index Scan",
		setting:  "SELECT set_config('enable_indexscan', 'off', true), set_config('enable_bitmapscan', 'on', true)",
		sql:      fmt.Sprintf("SELECT count(*), %s, 0 FROM ONLY %s WHERE %s", placesDigest, x.confinement().Table().SQL(), covers),
		heapSum:  placesDigest,
		mismatch: wrongRows,
	}}}
}

// planNode is a node of EXPLAIN's JSON.
type planNode struct {
	Type     string     `json:"Node Type"`
	Index    string     `json:"Index Name"`
	Children []planNode `json:"Plans"`
}

func (n planNode) has(nodeType, index string) bool {
	return n.Type == nodeType && n.Index == index || slices.ContainsFunc(n.Children, func(child planNode) bool { return child.has(nodeType, index) })
}

// confinement is how queries on the index run, since they evaluate its expressions.
func (x index) confinement() pg.Confinement { return x.table.Confinement(pg.AllColumns) }

// question is a query for one value, under planner settings.
type question struct {
	settings, sql string
	via           pg.Confinement
	answer        string
}

// answer takes one round trip for all questions that need no confinement.
func (s *session) answer(ctx context.Context, questions []*question) (err error) {
	var plain []*question
	var messages []string
	for _, q := range questions {
		if !q.via.Needed() {
			plain, messages = append(plain, q), append(messages, q.settings+";"+q.sql)
			continue
		}
		if err := s.exec(ctx, q.settings); err != nil {
			return err
		}
		if q.answer, err = q.via.Value(ctx, s.conn.PgConn(), q.sql); err != nil {
			return err
		}
	}
	replies, err := pg.Exchange(ctx, s.conn.PgConn(), messages...)
	for i, reply := range replies {
		if reply.Err != nil {
			return reply.Err
		}
		plain[i].answer = reply.Results[len(reply.Results)-1].Value
	}
	return err
}

// scan checks an index with nothing but the right to read its table. It asks for plans, and
// then for numbers. A nil scan stands for a check by other means, which has found nothing.
type scan struct {
	index
	probes

	plans  []*question // of each probe
	usable []probe
	found  []*question // by each usable probe
	heap   *question
}

func (s *scan) askPlans() []*question {
	for _, p := range s.list {
		explain := "EXPLAIN (FORMAT JSON, COSTS off) " + p.sql
		s.plans = append(s.plans, &question{settings: throughIndex + p.setting, sql: explain, via: s.confinement()})
	}
	return s.plans
}

// askNumbers keeps the probes whose plan reads the index. Where the planner cannot
// use it, it sorts the heap instead, and the check would pass whatever the index holds.
func (s *scan) askNumbers() ([]*question, error) {
	if s == nil {
		return nil, nil
	}
	for i, p := range s.list {
		var explained []struct {
			Plan planNode `json:"Plan"`
		}
		if err := json.Unmarshal([]byte(s.plans[i].answer), &explained); err != nil {
			return nil, fmt.Errorf("read a plan: %w", err)
		}
		if len(explained) == 1 && explained[0].Plan.has(p.node, s.name.Name) {
			s.usable = append(s.usable, p)
		}
	}
	if len(s.usable) == 0 || s.usable[0] != s.list[0] {
		return nil, nil
	}
	heap := "SELECT count(*)"
	for _, p := range s.usable {
		heap += ", " + p.heapSum
		s.found = append(s.found, s.numbers(throughIndex+p.setting, p.sql))
	}
	s.heap = s.numbers(throughHeap, heap+" FROM ONLY "+s.confinement().Table().SQL()+" WHERE "+s.covers)
	return append(slices.Clone(s.found), s.heap), nil
}

func (s *scan) numbers(settings, sql string) *question {
	return &question{settings: settings, sql: "SELECT ROW(numbers.*)::text FROM (" + sql + ") numbers", via: s.confinement()}
}

func (q *question) numbers() [][]byte {
	return bytes.Split(bytes.Trim([]byte(q.answer), "()"), []byte(","))
}

func (s *scan) verdict() verdict {
	switch {
	case s == nil:
		return verdict{}
	case len(s.list) == 0:
		return verdict{unchecked: "no scan can compare this " + s.method + " index with its table"}
	case s.heap == nil:
		return verdict{unchecked: "the planner will not scan it, as when another index has the same keys"}
	}
	want := s.heap.numbers()
	for i, p := range s.usable {
		switch got := s.found[i].numbers(); {
		case wrapped(got[0]) != wrapped(want[0]):
			return verdict{fault: fmt.Sprintf("leads to %s rows of table %s, which has %s", got[0], s.table.Name, want[0])}
		case wrapped(got[2]) != 0:
			return verdict{fault: fmt.Sprintf("has entries out of order (%s), as after a change of collation", got[2])}
		case wrapped(got[1]) != wrapped(want[i+1]):
			return verdict{fault: p.mismatch}
		}
	}
	return verdict{}
}
