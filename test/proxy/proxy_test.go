package proxy_test

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/test/proxy"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestDelayCutAndMend(t *testing.T) {
	db := pgtest.Source(t)
	p, err := proxy.New(db.Server.Port)
	pgtest.Must(t, err)
	defer p.Close()
	conn, err := pgx.Connect(t.Context(), p.Via(db.URL()))
	pgtest.Must(t, err)
	defer pg.Close(conn)

	const roundTrip = 50 * time.Millisecond
	p.SetRoundTrip(roundTrip)
	began := time.Now()
	pgtest.Must(t, conn.Ping(t.Context()))
	if took := time.Since(began); took < roundTrip {
		t.Errorf("a round trip took only %s", took)
	}

	p.Cut()
	if conn.Ping(t.Context()) == nil {
		t.Error("a cut connection still works")
	}
	if _, err := pgx.Connect(t.Context(), p.Via(db.URL())); err == nil {
		t.Error("a cut proxy took a connection")
	}
	p.Mend()
	conn, err = pgx.Connect(t.Context(), p.Via(db.URL()))
	pgtest.Must(t, err)
	pg.Close(conn)
}

func TestAChainCountsQuestionsThatOverlapOnce(t *testing.T) {
	db := pgtest.Source(t)
	p, err := proxy.New(db.Server.Port)
	pgtest.Must(t, err)
	defer p.Close()
	var chain proxy.Chain
	p.CountIn(&chain)
	var conns [2]*pgx.Conn
	for i := range conns {
		conns[i], err = pgx.Connect(t.Context(), p.Via(db.URL()))
		pgtest.Must(t, err)
		defer pg.Close(conns[i])
	}
	before := chain.Length()

	db.Exec("SELECT pg_advisory_lock(1)")
	slow := conns[0].PgConn().Exec(t.Context(), "SELECT pg_advisory_lock(1)")
	db.Await("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'", "1")
	for range 3 {
		pgtest.Must(t, conns[1].Ping(t.Context()))
	}
	db.Exec("SELECT pg_advisory_unlock(1)")
	pgtest.Must(t, slow.Close())
	if got := chain.Length() - before; got != 3 {
		t.Errorf("three questions in a row, and one beside them, counted as %d", got)
	}
}
