package sink_test

import (
	"crypto/tls"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nkeys"

	"waybill/internal/certs"
	"waybill/internal/lease/leasetest"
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

// identity is a key of NATS's chain of trust: an operator, an account or a user.
type identity struct {
	nkeys.KeyPair
	id string
}

func newIdentity(t *testing.T, kind nkeys.PrefixByte) identity {
	pair, err := nkeys.CreatePair(kind)
	pgtest.Must(t, err)
	id, err := pair.PublicKey()
	pgtest.Must(t, err)
	return identity{pair, id}
}

func (i identity) sign(t *testing.T, claims jwt.Claims) string {
	token, err := claims.Encode(i)
	pgtest.Must(t, err)
	return token
}

// writeCredentials makes a user of an account, and its .creds file.
func writeCredentials(t *testing.T, path string, account identity) {
	user := newIdentity(t, nkeys.PrefixByteUser)
	seed, err := user.Seed()
	pgtest.Must(t, err)
	text, err := jwt.FormatUserConfig(account.sign(t, jwt.NewUserClaims(user.id)), seed)
	pgtest.Must(t, err)
	pgtest.Must(t, os.WriteFile(path, text, 0o600))
}

func TestNATSOverTLSWithCredentialsThatRotate(t *testing.T) {
	t.Parallel()
	operator := newIdentity(t, nkeys.PrefixByteOperator)
	system, shop := newIdentity(t, nkeys.PrefixByteAccount), newIdentity(t, nkeys.PrefixByteAccount)
	accounts, claims := &server.MemAccResolver{}, jwt.NewAccountClaims(shop.id)
	claims.Limits.JetStreamLimits = jwt.JetStreamLimits{DiskStorage: -1, Streams: -1, Consumer: -1}
	pgtest.Must(t, accounts.Store(shop.id, operator.sign(t, claims)))
	pgtest.Must(t, accounts.Store(system.id, operator.sign(t, jwt.NewAccountClaims(system.id))))
	certificate := leasetest.NewCertificate(t)
	broker, err := server.NewServer(&server.Options{
		Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, StoreDir: t.TempDir(), NoSigs: true,
		TrustedKeys: []string{operator.id}, AccountResolver: accounts, SystemAccount: system.id,
		TLSConfig: &tls.Config{Certificates: certificate.Client.Certificates}, TLSTimeout: 60, AuthTimeout: 60,
	})
	pgtest.Must(t, err)
	defer broker.Shutdown()
	broker.Start()
	broker.ReadyForConnections(pgtest.Patience)

	target := sink.NATS{
		Servers: []string{broker.ClientURL()}, Subject: "shop.reminders",
		Credentials: filepath.Join(t.TempDir(), "user.creds"), Files: certs.Files{CA: certificate.CertFile},
	}
	writeCredentials(t, target.Credentials, newIdentity(t, nkeys.PrefixByteAccount))
	out := open(t, target)
	awaitRefusal(t, target, sink.Message{}, broker.Addr().String()+": nats: Authorization Violation")

	writeCredentials(t, target.Credentials, shop)
	conn, err := nats.Connect(broker.ClientURL(), nats.UserCredentials(target.Credentials), nats.RootCAs(certificate.CertFile))
	pgtest.Must(t, err)
	defer conn.Close()
	js, err := jetstream.New(conn)
	pgtest.Must(t, err)
	_, err = js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "shop", Subjects: []string{"shop.>"}})
	pgtest.Must(t, err)
	pgtest.Must(t, out.Send(t.Context(), sink.Message{}))
	awaitRefusal(t, target, sink.Message{Payload: make([]byte, 2<<20)}, "raise max_payload of the NATS server")
}
