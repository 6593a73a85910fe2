package pg

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pg/libpq"
)

// hostFailure is why one server of an address could not be used.
type hostFailure struct {
	host libpq.Host
	err  error
}

// unreachable says in plain words what went wrong on each host. The last failure decides the next step.
func (e Endpoint) unreachable(failures ...hostFailure) error {
	var causes []string
	for _, f := range failures {
		cause := plainCause(f.err)
		if len(e.address.Hosts) > 1 && f.host != (libpq.Host{}) {
			cause = hostAndPort(f.host) + ": " + cause
		}
		if !slices.Contains(causes, cause) {
			causes = append(causes, cause)
		}
	}
	last := failures[len(failures)-1].err
	return &UserError{
		What: "cannot connect to " + e.String(), Cause: strings.Join(causes, "; "), Next: e.remedy(last),
		Err: &connectError{last},
	}
}

// driverPreamble is what pgx puts before a cause: the role, the host twice, and the step, such as "tls error".
var driverPreamble = regexp.MustCompile("(?m)^failed to connect to `.*?`:\\s+.*? \\(.*?\\): [^:]*: ")

func plainCause(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Message
	}
	if command, ok := errors.AsType[*commandError](err); ok {
		return command.Error()
	}
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return "cannot look up the name: " + lookup.Err
	}
	errno, isErrno := errors.AsType[syscall.Errno](err)
	switch {
	case timedOut(err):
		return "it did not answer in time"
	case errors.Is(err, context.Canceled):
		return "the attempt was interrupted"
	case isErrno:
		return errno.Error()
	case hungUp(err):
		return "it closed the connection"
	case offersNoTLS(err):
		return "it does not offer TLS, which sslmode demands"
	case strings.Contains(err.Error(), "GSSAPI"), strings.Contains(err.Error(), "does not support SCRAM"):
		return "it asks for GSSAPI or OAuth, and Waybill logs in only by password or certificate"
	}
	attempts := strings.Split(driverPreamble.ReplaceAllString(err.Error(), ""), "\n") // with and without TLS
	return strings.Join(slices.Compact(attempts), "; ")
}

func (e Endpoint) remedy(err error) string {
	switch Code(err) {
	case invalidAuthorization, "28P01":
		return fmt.Sprintf("check the password of role %s, and the server's pg_hba.conf", Ident(e.User()))
	case "3D000":
		return "correct the name, or run CREATE DATABASE " + Ident(e.Database()) + " there"
	case InsufficientPrivilege:
		return "run waybill check to list the rights that are missing"
	case TooManyConnections:
		return "close some connections, or raise max_connections and max_wal_senders"
	}
	if _, ok := errors.AsType[*libpq.SettingError](err); ok {
		return "" // it has its own
	}
	if _, ok := errors.AsType[*libpq.CertificateError](err); ok {
		return "check the host's name, and sslrootcert"
	}
	if _, ok := errors.AsType[*commandError](err); ok {
		return "run the command by hand to see its output, which Waybill never shows"
	}
	return "check the address, and that the server is running"
}

func timedOut(err error) bool {
	network, ok := errors.AsType[net.Error](err)
	return ok && network.Timeout() || errors.Is(err, context.DeadlineExceeded)
}

func hungUp(err error) bool { return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) }
