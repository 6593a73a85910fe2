package sink

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"sync"
	"time"
)

const (
	idleLife = time.Minute

	// A request of this size fits the socket's buffer, so writing it cannot wait for a receiver that has answered early.
	directBytes = 16 << 10

	maxHeaderBytes = 1 << 20
)

// direct makes small plain HTTP requests to one address in the caller's goroutine. An http.Client passes each through
// two more, which costs more than the rest of a delivery. TLS, proxies, passwords and large bodies are left to it.
type direct struct {
	dial    func(ctx context.Context, network, address string) (net.Conn, error)
	address string
	opening string // of each request, up to its length

	mu   sync.Mutex
	idle []*line // the last is the freshest
}

// line is a connection that is kept between requests.
type line struct {
	net.Conn
	limit  io.LimitedReader // on one answer
	reader *bufio.Reader
	writer *bufio.Writer
	header http.Header
	usedAt time.Time
}

// newDirect returns nil if requests to the address need the general transport.
func newDirect(general *http.Transport, to *url.URL) *direct {
	if proxy, err := general.Proxy(&http.Request{URL: to}); to.Scheme != "http" || to.User != nil || proxy != nil || err != nil {
		return nil
	}
	address := net.JoinHostPort(to.Hostname(), cmp.Or(to.Port(), "80"))
	opening := fmt.Sprintf("POST %s HTTP/1.1\r\nHost: %s\r\nContent-Length: ", to.RequestURI(), to.Host)
	return &direct{dial: general.DialContext, address: address, opening: opening}
}

var (
	errHungUp  = errors.New("the receiver closed the connection without an answer")
	errGarbled = errors.New("the receiver's answer is cut short, or is not HTTP")
)

func (d *direct) post(ctx context.Context, payload []byte, headers headerSource) (answer, error) {
	if kept := d.take(); kept != nil {
		// The receiver may close an idle connection at any time. If it did get the message, it gets the same id again.
		if a, err := d.exchange(ctx, kept, payload, headers); !errors.Is(err, errHungUp) {
			return a, err
		}
	}
	conn, err := d.dial(ctx, "tcp", d.address)
	if err != nil {
		return answer{}, err
	}
	fresh := &line{Conn: conn, limit: io.LimitedReader{R: conn}, writer: bufio.NewWriter(conn), header: http.Header{}}
	fresh.reader = bufio.NewReader(&fresh.limit)
	return d.exchange(ctx, fresh, payload, headers)
}

func (d *direct) take() *line {
	d.mu.Lock()
	defer d.mu.Unlock()
	for len(d.idle) > 0 && time.Since(d.idle[0].usedAt) > idleLife {
		_ = d.idle[0].Close() // nothing is in flight
		d.idle = d.idle[1:]
	}
	if len(d.idle) == 0 {
		return nil
	}
	last := d.idle[len(d.idle)-1]
	d.idle = d.idle[:len(d.idle)-1]
	return last
}

// exchange keeps the line for another request, or closes it.
func (d *direct) exchange(ctx context.Context, l *line, payload []byte, headers headerSource) (answer, error) {
	clear(l.header)
	headers(l.header.Set)
	spare := context.AfterFunc(ctx, func() { _ = l.Close() }) // which fails the read or the write
	a, reusable, err := l.ask(d.opening, payload)
	if spare() && reusable {
		l.usedAt = time.Now()
		d.mu.Lock()
		defer d.mu.Unlock()
		d.idle = append(d.idle, l)
		return a, nil
	}
	_ = l.Close() // the answer is in hand, or lost
	if err != nil {
		return a, cmp.Or(ctx.Err(), err)
	}
	return a, nil
}

func (l *line) send(opening string, payload []byte) error {
	// The writer keeps its first error for Flush.
	_, _ = l.writer.WriteString(opening + strconv.Itoa(len(payload)) + "\r\n")
	_ = l.header.Write(l.writer)
	_, _ = l.writer.WriteString("\r\n")
	_, _ = l.writer.Write(payload)
	return l.writer.Flush()
}

func (l *line) ask(opening string, payload []byte) (a answer, reusable bool, err error) {
	l.limit.N = maxHeaderBytes
	if err = l.send(opening, payload); err == nil {
		_, err = l.reader.Peek(1)
	}
	if err != nil {
		return a, false, errHungUp
	}
	start, _ := l.reader.Peek(l.reader.Buffered()) // it needs no read
	start = bytes.Clone(start)
	var response *http.Response
	for response == nil || isInterim(response.StatusCode) {
		if response, err = http.ReadResponse(l.reader, nil); err != nil { //nolint:bodyclose // that would read a long body to its end
			return answer{body: start}, false, fmt.Errorf("%w: %w", errGarbled, err)
		}
	}
	if response.StatusCode == http.StatusRequestTimeout && !l.usedAt.IsZero() {
		return a, false, errHungUp // how some servers say goodbye to an idle connection
	}
	a = answer{status: response.StatusCode, retryAfter: response.Header.Get("Retry-After")}
	whole := response.Body == http.NoBody || a.readBody(response.Body)
	// Bytes beyond the answer must never pass for the next one's.
	return a, whole && a.status >= http.StatusOK && !response.Close && l.reader.Buffered() == 0, nil
}

func isInterim(status int) bool { return status/100 == 1 && status != http.StatusSwitchingProtocols }

func (d *direct) closeIdle() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, l := range d.idle {
		_ = l.Close() // nothing is in flight
	}
	d.idle = nil
}
