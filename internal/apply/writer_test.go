package apply

import (
	"context"
	"errors"
	"fmt"
	"net"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

const accounts = `CREATE TABLE account (id int PRIMARY KEY, balance int);
	INSERT INTO account SELECT i, 0 FROM generate_series(1, 50) i;`

const cursorTable = "CREATE TABLE cursor (at text);"

func note(text string) []Statement {
	return []Statement{{SQL: "INSERT INTO public.cursor VALUES ($1)", Args: []string{text}}}
}

func rejection(t *testing.T, err error) *RejectedError {
	t.Helper()
	rejected, ok := errors.AsType[*RejectedError](err)
	if !ok {
		t.Fatalf("got %v, want a rejection", err)
	}
	return rejected
}

func TestDriftStopsApplyAndIsReportedByWrite(t *testing.T) {
	src, dst := pair(t, cursorTable+`
		CREATE TABLE keyed (id int, tag text, n int, list int[], PRIMARY KEY (tag, id));
		CREATE TABLE keyless (n int); ALTER TABLE keyless REPLICA IDENTITY FULL;
		CREATE TABLE bare (id int PRIMARY KEY);
		CREATE PROCEDURE refill() LANGUAGE sql AS $$ TRUNCATE keyed, keyless, bare;
			INSERT INTO keyed SELECT i, 'x', 0 FROM generate_series(1, 100) i;
			INSERT INTO keyless SELECT i / 2 FROM generate_series(1, 100) i;
			INSERT INTO bare SELECT generate_series(1, 100) $$`)
	for _, c := range []struct {
		sql  string
		rows int64
		keys [][]string
	}{
		{"UPDATE keyed SET n = 1 WHERE id = 7", 1, [][]string{{"x", "7"}}},
		{"UPDATE keyed SET n = 1", 2, [][]string{{"x", "7"}, {"x", "99"}}},
		{"UPDATE keyed SET id = -7 WHERE id = 7", 1, [][]string{{"x", "7"}, {"x", "-7"}}},
		{"DELETE FROM keyed WHERE id = 7", 1, [][]string{{"x", "7"}}},
		{"UPDATE keyed SET n = 1; DELETE FROM keyed", 2, [][]string{{"x", "7"}, {"x", "99"}}},
		{"DELETE FROM keyed; INSERT INTO keyed VALUES (7, 'x')", 2, [][]string{{"x", "7"}, {"x", "99"}}},
		{"UPDATE bare SET id = id", 1, [][]string{{"7"}}},
		{"DELETE FROM keyless WHERE n = 3", 1, nil},
		{"UPDATE keyless SET n = -n", 1, nil},
	} {
		dst.apply(src.changes("CALL refill()"))
		dst.Exec(`DELETE FROM keyed WHERE id IN (7, 99); DELETE FROM bare WHERE id = 7; TRUNCATE cursor;
			DELETE FROM keyless WHERE ctid = (SELECT min(ctid) FROM keyless WHERE n = 3)`)
		before := dst.Contents()
		changes := src.changes(c.sql)
		batch := dst.fill(NewBatch(), changes)

		if err := dst.Apply(t.Context(), note("head"), batch, note("tail")); !errors.Is(err, ErrDrift) {
			t.Fatalf("%s: got %v, want drift", c.sql, err)
		}
		pgtest.SameLines(t, before, dst.Contents())

		drift, err := dst.Write(t.Context(), note("head"), batch)
		pgtest.Must(t, err)
		relation := changes[0].Relation
		want := []Drift{{Table: pg.Name{Schema: "public", Name: relation.Name}, Source: relation.OID, Rows: c.rows, Keys: c.keys}}
		if !reflect.DeepEqual(drift, want) {
			t.Fatalf("%s: got %v, want %v", c.sql, drift, want)
		}
		pgtest.Must(t, dst.Finish(t.Context(), note("tail"), "COMMIT"))
		dst.Expect("SELECT at FROM cursor", "head\ntail")
	}
}

func TestDriftListsOnlyTheFirstKeys(t *testing.T) {
	src, dst := pair(t, accounts)
	src.changes("INSERT INTO account SELECT generate_series(51, 10050)")
	drift, err := dst.Write(t.Context(), nil, dst.fill(NewBatch(), src.changes("DELETE FROM account")))
	pgtest.Must(t, err)
	if len(drift) != 1 || drift[0].Rows != 10000 || len(drift[0].Keys) != MaxDriftKeys || drift[0].Keys[0][0] != "51" {
		t.Fatalf("got %.200v", fmt.Sprint(drift))
	}
}

func TestRejectionsNameTheKey(t *testing.T) {
	src, dst := pair(t, accounts)
	dst.Exec("INSERT INTO account VALUES (777, 1); ALTER TABLE account ADD CHECK (balance < 40)")
	before := dst.Contents()
	for _, c := range []struct {
		sql       string
		batch     *Batch
		key, code string
	}{
		// The COPY fails long before its data has been sent.
		{"INSERT INTO account SELECT generate_series(100, 40000)", NewBatch(), "(id)=(777)", pg.UniqueViolation},
		{"UPDATE account SET balance = id WHERE id <= 50", NewBatch(), "", "23514"},
		{"UPDATE account SET balance = id WHERE id <= 50", NewOrderedBatch(), "(id)=(40)", "23514"},
		{"INSERT INTO account VALUES (-1, 99)", NewBatch(), "(id)=(-1)", "23514"},
	} {
		changes := src.changes(c.sql)
		rejected := rejection(t, dst.Apply(t.Context(), nil, dst.fill(c.batch, changes), nil))
		if rejected.Key != c.key || pg.Code(rejected) != c.code || rejected.Table.Name != "account" || rejected.Source != changes[0].Relation.OID {
			t.Errorf("%s: got %v", c.sql, rejected)
		}
		if dst.Finish(t.Context(), nil, "COMMIT") == nil {
			t.Fatal("Finish reported success after a rejection")
		}
		pgtest.Must(t, dst.Rollback(t.Context()))
	}
	pgtest.SameLines(t, before, dst.Contents())
}

func TestRepeatedKeyIsNotFoldedAway(t *testing.T) {
	src := newSource(t, pgtest.Source(t), "CREATE TABLE account (id int, balance int); ALTER TABLE account REPLICA IDENTITY FULL")
	dst := newTarget(t, "CREATE TABLE account (id int PRIMARY KEY, balance int)")
	err := dst.try(src.changes(`INSERT INTO account SELECT i, 0 FROM generate_series(1, 20) i;
		INSERT INTO account VALUES (5, 1); DELETE FROM account WHERE id = 5 AND balance = 0`))
	if key := rejection(t, err).Key; key != "(id)=(5)" {
		t.Fatalf("got key %s", key)
	}
}

func TestRowSecurityIsAnErrorAndNeverAFilter(t *testing.T) {
	src, owner := pair(t, accounts)
	role := owner.Name + "_writer"
	owner.Exec("CREATE ROLE " + role + "; GRANT ALL ON account TO " + role + `;
		ALTER TABLE account ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON account USING (id < 5) WITH CHECK (true)`)
	dst := connectTarget(t, owner.DB, "SET ROLE "+role)
	for _, sql := range []string{"UPDATE account SET balance = 1", "DELETE FROM account WHERE id = 9", "INSERT INTO account SELECT generate_series(100, 200)"} {
		_, err := dst.Write(t.Context(), nil, dst.fill(NewBatch(), src.changes(sql)))
		if code := pg.Code(rejection(t, err)); code != pg.InsufficientPrivilege {
			t.Fatalf("%s: got %v", sql, err)
		}
		pgtest.Must(t, dst.Rollback(t.Context()))
	}
}

func TestPassingTroubleIsNoRejection(t *testing.T) {
	src, dst := pair(t, accounts+cursorTable)
	batch := dst.fill(NewBatch(), src.changes("UPDATE account SET balance = 1"))
	expect := func(err error, code string) {
		t.Helper()
		if _, rejected := errors.AsType[*RejectedError](err); rejected || pg.Code(err) != code {
			t.Fatalf("got %v, want a plain error %s", err, code)
		}
		pgtest.Must(t, dst.Rollback(t.Context()))
		dst.Expect("SELECT sum(balance) FROM account", "0")
	}
	failing := []Statement{{SQL: "SELECT 1 / $1::int", Args: []string{"0"}}}
	expect(dst.Apply(t.Context(), failing, batch, nil), "22012")
	expect(dst.Apply(t.Context(), nil, batch, failing), "22012")

	holder := dst.Session()
	holder.Exec("BEGIN; SELECT FROM account WHERE id = 30 FOR UPDATE")
	expect(dst.Apply(t.Context(), []Statement{{SQL: "SET LOCAL lock_timeout = 10"}}, batch, nil), pg.LockNotAvailable)
	expect(dst.Apply(t.Context(), []Statement{{SQL: "SET TRANSACTION READ ONLY"}}, batch, nil), "25006")

	const waiting = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
	result := make(chan error)
	ctx, cancel := context.WithCancel(t.Context())
	go func() { result <- dst.Apply(ctx, nil, batch, nil) }()
	dst.Await("SELECT count(*) "+waiting, "1")
	cancel()
	if err := <-result; !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v after cancelling", err)
	}
	dst.Await("SELECT count(*) "+waiting, "0")

	dst = connectTarget(t, dst.DB, "SELECT")
	go func() { result <- dst.Apply(t.Context(), nil, batch, nil) }()
	dst.Await("SELECT pg_terminate_backend(pid) "+waiting, "t")
	for _, err := range []error{<-result, dst.Apply(t.Context(), nil, batch, nil)} {
		if _, rejected := errors.AsType[*RejectedError](err); rejected || !pg.Unavailable(err) {
			t.Fatalf("got %v from a lost connection", err)
		}
	}
}

func TestWriteLeavesTheConnectionToTheCaller(t *testing.T) {
	src, dst := pair(t, accounts+cursorTable)
	write := func(sql string) {
		_, err := dst.Write(t.Context(), note("head"), dst.fill(NewBatch(), src.changes(sql)))
		pgtest.Must(t, err)
	}
	write("UPDATE account SET balance = 1")
	var changed int
	pgtest.Must(t, dst.conn.QueryRow(t.Context(), `SELECT count(*) FROM pg_settings
		WHERE category LIKE 'Query Tuning%' AND name <> 'jit' AND setting <> reset_val`).Scan(&changed))
	if changed != 0 {
		t.Fatalf("%d planner settings are left changed", changed)
	}
	const alter = "ALTER TABLE public.account ALTER balance TYPE numeric;"
	_, err := dst.conn.Exec(t.Context(), alter)
	pgtest.Must(t, err)
	dst.Forget()
	write(alter + "UPDATE account SET balance = 1.5")
	pgtest.Must(t, dst.Finish(t.Context(), note("tail"), "PREPARE TRANSACTION 'batch'"))
	dst.Expect("SELECT count(*) FROM cursor", "0")
	dst.Exec("COMMIT PREPARED 'batch'")
	dst.Expect("SELECT at FROM cursor", "head\ntail")
	dst.Expect("SELECT sum(balance) FROM account", "75.0")
}

// counted counts the writes to a connection.
type counted struct {
	net.Conn
	writes *atomic.Int64
}

func (c counted) Write(data []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(data)
}

func TestABatchIsOneWrite(t *testing.T) {
	src, dst := pair(t, accounts+cursorTable)
	var writes atomic.Int64
	conn, err := dst.Endpoint("target").ConnectWith(t.Context(), func(d pg.Driver) {
		dial := d.DialFunc
		d.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			return counted{conn, &writes}, err
		}
	})
	pgtest.Must(t, err)
	defer pg.Close(conn)
	writer := NewWriter(conn, false)
	for _, sql := range []string{
		"UPDATE account SET balance = 1 WHERE id = 1; DELETE FROM account WHERE id = 2; INSERT INTO account VALUES (0)",
		"UPDATE account SET balance = 2; DELETE FROM account WHERE id > 30; INSERT INTO account SELECT generate_series(100, 600)",
	} {
		batch := dst.fill(NewBatch(), src.changes(sql))
		writes.Store(0)
		pgtest.Must(t, writer.Apply(t.Context(), note("head"), batch, note("tail")))
		if n := writes.Load(); n != 1 {
			t.Errorf("%s: took %d writes", sql, n)
		}
	}
	dst.Exec("TRUNCATE cursor")
	pgtest.Equal(t, src.DB, dst.DB)
}

// Each row makes the server send as much as it received, so both directions fill up.
func TestLongPipelineDoesNotDeadlock(t *testing.T) {
	src, dst := pair(t, "CREATE TABLE page (id int PRIMARY KEY, body text)")
	dst.Exec(`CREATE FUNCTION echo() RETURNS trigger LANGUAGE plpgsql SET log_min_messages = error
			AS $$ BEGIN RAISE WARNING '%', NEW.body; RETURN NEW; END $$;
		CREATE TRIGGER echo BEFORE INSERT ON page FOR EACH ROW EXECUTE FUNCTION echo(); ALTER TABLE page ENABLE ALWAYS TRIGGER echo`)
	dst.apply(src.changes("INSERT INTO page SELECT i, repeat('x', 100000) FROM generate_series(1, 300) i"))
	dst.Expect("SELECT count(*), sum(length(body)) FROM page", "300|30000000")
}

func TestPreparedStatementsAreBounded(t *testing.T) {
	dst := newTarget(t, "")
	held := func() (n int) {
		pgtest.Must(t, dst.conn.QueryRow(t.Context(), `SELECT count(*) FROM pg_prepared_statements WHERE name LIKE 'waybill%'`).Scan(&n))
		return n
	}
	many := make([]Statement, cacheCapacity+500)
	for i := range many {
		many[i].SQL = fmt.Sprint("SELECT ", i)
	}
	for range 2 {
		pgtest.Must(t, dst.Apply(t.Context(), many, NewBatch(), nil))
		if n := held(); n != cacheCapacity {
			t.Fatalf("the server holds %d statements", n)
		}
	}
	// What follows a failure is skipped, the closing of statements included.
	if dst.Apply(t.Context(), []Statement{{SQL: "nonsense"}}, NewBatch(), many) == nil {
		t.Fatal("nonsense was accepted")
	}
	pgtest.Must(t, dst.Rollback(t.Context()))
	pgtest.Must(t, dst.Apply(t.Context(), many[len(many)-1:], NewBatch(), nil))
	if n := held(); n > 5 {
		t.Fatalf("the server still holds %d statements", n)
	}
}

func TestBindRefusesWhatCannotBeWritten(t *testing.T) {
	src := newSource(t, pgtest.Source(t), "CREATE TABLE t (id int PRIMARY KEY, at timestamp)")
	relation := src.changes("INSERT INTO t VALUES (1)")[0].Relation
	dst := newTarget(t, "")
	for columns, want := range map[string]string{
		"id int":                 `no column "at"`,
		"id int, at timestamptz": "timestamp with time zone",
		"id int, at timestamp, g int GENERATED ALWAYS AS (id + 1) STORED, PRIMARY KEY (id, g)": "REPLICA IDENTITY FULL",
	} {
		dst.Exec("DROP TABLE IF EXISTS t; CREATE TABLE t (" + columns + ")")
		_, err := dst.bind(relation)
		if _, ok := errors.AsType[*MismatchError](err); !ok || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want a mismatch about %s", columns, err, want)
		}
	}
}

func TestUnusableChangesWriteNothing(t *testing.T) {
	src, dst := pair(t, "CREATE TABLE keyed (id int PRIMARY KEY, body text); CREATE TABLE keyless (id int, body text)")
	good := src.changes("INSERT INTO keyed VALUES (1); INSERT INTO keyless VALUES (1)")
	keyed, keyless := good[0].Relation, good[1].Relation
	one, unsent := change.Value{Kind: change.Text, Data: []byte("1")}, change.Value{Kind: change.Unchanged}
	for _, bad := range []change.Change{
		{Op: change.Insert, Relation: keyed, New: change.NewTuple(one, unsent)},
		{Op: change.Update, Relation: keyed, New: change.NewTuple(unsent, one)},
		{Op: change.Insert, Relation: keyed, New: change.NewTuple(one)},
		{Op: change.Delete, Relation: keyed},
		{Op: change.Delete, Relation: keyless, Old: change.NewTuple(one, one)},
	} {
		if _, ok := errors.AsType[*MismatchError](dst.try(append(good[:2:2], bad))); !ok {
			t.Errorf("%c of %q was not refused", bad.Op, bad.New)
		}
	}
	dst.Expect("SELECT count(*) FROM keyed", "0")
}
