package pg

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"waybill/internal/task"
)

// RunTool runs a libpq program that sends plain queries, such as pg_dump, on this database, and returns its output.
//
// The program connects to a relay on loopback, and Waybill makes the real connection. So whatever its version,
// it reaches the same server with the same trust and the same bound on silence, and it sees no credential.
// Of the PG* variables only PGOPTIONS reaches it, and adds to the address's options.
func (e Endpoint) RunTool(ctx context.Context, command *exec.Cmd) ([]byte, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, fmt.Errorf("listen on loopback for %s: %w", command.Path, err)
	}
	r := relay{e, rand.Text()}
	command.Env = slices.DeleteFunc(command.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "PG") && !strings.HasPrefix(variable, "PGOPTIONS=")
	})
	command.Env = append(command.Env, "PGHOST=127.0.0.1", fmt.Sprint("PGPORT=", listener.Addr().(*net.TCPAddr).Port),
		"PGDATABASE="+e.Database(), "PGUSER="+e.User(), "PGPASSWORD="+r.secret, "PGSSLMODE=disable", "PGGSSENCMODE=disable")

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	serving := task.Go(func() error { return r.accept(ctx, listener) })
	output, err := command.Output()
	cancel()
	_ = listener.Close() // ends accept
	if relayErr := serving.Wait(); err != nil {
		return output, cmp.Or(relayErr, err)
	}
	return output, nil
}

// relay carries a program's sessions to an endpoint.
type relay struct {
	endpoint Endpoint
	secret   string // keeps out the machine's other users
}

// accept returns the first failure of a connection to the server.
func (r relay) accept(ctx context.Context, listener net.Listener) error {
	var sessions task.Group
	for {
		client, err := listener.Accept()
		if err != nil {
			return sessions.Wait()
		}
		sessions.Go(func() error {
			defer client.Close()
			stop := context.AfterFunc(ctx, func() { _ = client.Close() })
			defer stop()
			err := r.serve(ctx, pgproto3.NewBackend(client, client))
			if errors.Is(err, context.Canceled) {
				return nil // the program has ended
			}
			return err
		})
	}
}

// reported are the settings that libpq and its programs expect to be told at the start.
var reported = []string{
	"server_version", "server_encoding", "client_encoding", "standard_conforming_strings", "integer_datetimes",
	"is_superuser", "session_authorization", "in_hot_standby", "default_transaction_read_only",
}

func (r relay) serve(ctx context.Context, tool *pgproto3.Backend) error {
	asked, admitted := r.admit(tool)
	if !admitted {
		return nil
	}
	addOptions := func(d Driver) {
		if options := strings.TrimSpace(d.RuntimeParams["options"] + " " + asked["options"]); options != "" {
			d.RuntimeParams["options"] = options
		}
	}
	conn, err := r.endpoint.makingRoom(ctx, func() (*pgx.Conn, error) { return r.endpoint.InDatabase(asked["database"]).open(ctx, addOptions) })
	if err != nil {
		return err
	}
	defer Close(conn)
	server := conn.PgConn()
	if err := server.Exec(ctx, socketOf(server).markSQL()).Close(); err != nil {
		return err
	}
	tool.Send(&pgproto3.AuthenticationOk{})
	for _, name := range reported {
		tool.Send(&pgproto3.ParameterStatus{Name: name, Value: server.ParameterStatus(name)})
	}
	tool.Send(&pgproto3.BackendKeyData{ProcessID: server.PID(), SecretKey: make([]byte, 4)})
	tool.Send(&pgproto3.ReadyForQuery{TxStatus: 'I'})
	for tool.Flush() == nil {
		request, _ := tool.Receive() // the program reports its own failure
		query, isQuery := request.(*pgproto3.Query)
		if !isQuery {
			break
		}
		if err := relayQuery(ctx, query, server, tool); err != nil {
			return err
		}
	}
	return nil
}

// admit returns the program's startup parameters, if it knows the secret.
func (r relay) admit(tool *pgproto3.Backend) (asked map[string]string, admitted bool) {
	tool.SetMaxBodyLen(1 << 10)
	defer tool.SetMaxBodyLen(0)
	first, _ := tool.ReceiveStartupMessage() // nil after an error
	startup, ok := first.(*pgproto3.StartupMessage)
	if !ok {
		return nil, false
	}
	tool.Send(&pgproto3.AuthenticationCleartextPassword{})
	if tool.Flush() != nil || tool.SetAuthType(pgproto3.AuthTypeCleartextPassword) != nil {
		return nil, false
	}
	second, _ := tool.Receive()
	answer, ok := second.(*pgproto3.PasswordMessage)
	return startup.Parameters, ok && subtle.ConstantTimeCompare([]byte(answer.Password), []byte(r.secret)) == 1
}

// relayQuery leaves the end of the reply unflushed.
func relayQuery(ctx context.Context, query *pgproto3.Query, server *pgconn.PgConn, tool *pgproto3.Backend) error {
	const flushEvery = 256 // messages
	server.Frontend().Send(query)
	if err := server.Frontend().Flush(); err != nil {
		return err
	}
	for count := 1; ; count++ {
		reply, err := server.ReceiveMessage(ctx)
		if err != nil {
			return err
		}
		tool.Send(reply)
		if _, done := reply.(*pgproto3.ReadyForQuery); done {
			return nil
		}
		if count%flushEvery == 0 {
			_ = tool.Flush() // it fails again at the end
		}
	}
}
