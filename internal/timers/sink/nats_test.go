package sink_test

import (
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"waybill/internal/localpg"
	"waybill/internal/pgtest"
	"waybill/internal/timers/sink"
)

func TestNATSCountsOnlyWhatAStreamHasStored(t *testing.T) {
	t.Parallel()
	port, err := localpg.FreePort()
	pgtest.Must(t, err)
	broker, err := server.NewServer(&server.Options{Host: "127.0.0.1", Port: port, JetStream: true, StoreDir: t.TempDir(), NoSigs: true, Authorization: "token"})
	pgtest.Must(t, err)
	defer broker.Shutdown()
	target := sink.NATS{Servers: []string{"nats://token@" + broker.ClientURL()[len("nats://"):]}, Subject: "shop.reminders"}
	n := startNode(t, target, 10*time.Second)
	n.await(0, "no servers available")
	broker.Start()
	n.await(0, "no JetStream stream stores subject shop.reminders")

	conn, err := nats.Connect(target.Servers[0])
	pgtest.Must(t, err)
	defer conn.Close()
	js, err := jetstream.New(conn)
	pgtest.Must(t, err)
	stream, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "shop", Subjects: []string{"shop.>"}})
	pgtest.Must(t, err)
	n.await(1, "")
	stored, err := stream.GetMsg(t.Context(), 1)
	pgtest.Must(t, err)
	n.checkMessage(stored.Data, stored.Header.Get)

	out, err := target.Open()
	pgtest.Must(t, err)
	defer out.Close()
	for attempt := range 2 {
		pgtest.Must(t, out.Send(t.Context(), sink.Message{ID: -1, Attempt: attempt}))
	}
	if info, err := stream.Info(t.Context()); err != nil || info.State.Msgs != 2 {
		t.Errorf("a repeat was stored: %+v, %v", info, err)
	}
}
