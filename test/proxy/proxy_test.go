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
