package sink

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	idleLife = time.Minute

	// A request of this size fits the socket's buffer, so writing it cannot wait for a receiver that has answered early.
	directBytes = 16 << 10

	maxHeaderBytes = 1 << 20
)

// direct makes small plain HTTP requests to one host in the caller's goroutine. An http.Transport passes each
// through two more, which costs more than the rest of a delivery. TLS, proxies and large bodies are left to it.
type direct struct {
	general *http.Transport
	address string

	mu   sync.Mutex
	idle []*line // the last is the freshest
}

// line is a connection that is kept between requests.
type line struct {
	net.Conn
	limit  io.LimitedReader // on one answer
	reader *bufio.Reader
	writer *bufio.Writer
	usedAt time.Time
}

// shortcut returns general itself unless requests like this one can go direct.
func shortcut(general *http.Transport, like *http.Request) http.RoundTripper {
	if proxy, err := general.Proxy(like); like.URL.Scheme != "http" || proxy != nil || err != nil {
		return general
	}
	return &direct{general: general, address: net.JoinHostPort(like.URL.Hostname(), cmp.Or(like.URL.Port(), "80"))}
}

// errHungUp reports a connection that ended before any of the answer came.
var errHungUp = errors.New("the receiver closed the connection without an answer")

// RoundTrip implements http.RoundTripper. The body that it returns has at most maxAnswerBytes.
func (d *direct) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.ContentLength > directBytes {
		return d.general.RoundTrip(request)
	}
	if kept := d.take(); kept != nil {
		response, err := d.exchange(kept, request)
		if !errors.Is(err, errHungUp) {
			return response, err
		}
		// The receiver may close an idle connection at any time. If it did get the message, it gets the same id again.
		request = request.Clone(request.Context())
		if request.Body, err = request.GetBody(); err != nil {
			return nil, err
		}
	}
	conn, err := d.general.DialContext(request.Context(), "tcp", d.address)
	if err != nil {
		return nil, err
	}
	fresh := &line{Conn: conn, limit: io.LimitedReader{R: conn}, writer: bufio.NewWriter(conn)}
	fresh.reader = bufio.NewReader(&fresh.limit)
	return d.exchange(fresh, request)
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
func (d *direct) exchange(l *line, request *http.Request) (*http.Response, error) {
	ctx := request.Context()
	spare := context.AfterFunc(ctx, func() { _ = l.Close() }) // which fails the read or the write
	response, reusable, err := l.ask(request)
	if spare() && reusable {
		l.usedAt = time.Now()
		d.mu.Lock()
		defer d.mu.Unlock()
		d.idle = append(d.idle, l)
		return response, nil
	}
	_ = l.Close() // the answer is in hand, or lost
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return response, nil
}

func (l *line) ask(request *http.Request) (response *http.Response, reusable bool, err error) {
	l.limit.N = maxHeaderBytes
	if err = request.Write(l.writer); err == nil {
		err = l.writer.Flush()
	}
	if err == nil {
		_, err = l.reader.Peek(1)
	}
	if err != nil {
		return nil, false, errHungUp
	}
	for response == nil || response.StatusCode/100 == 1 { // an interim answer has no body
		if response, err = http.ReadResponse(l.reader, request); err != nil {
			return nil, false, err
		}
	}
	if response.StatusCode == http.StatusRequestTimeout && !l.usedAt.IsZero() {
		return nil, false, errHungUp // how some servers say goodbye to an idle connection
	}
	reusable = !response.Close
	if response.Body != http.NoBody {
		body, err := io.ReadAll(io.LimitReader(response.Body, maxAnswerBytes)) // the status is the answer all the same
		reusable = reusable && err == nil && len(body) < maxAnswerBytes
		response.Body = io.NopCloser(bytes.NewReader(body))
	}
	// Bytes beyond the answer must never pass for the next one's.
	return response, reusable && l.reader.Buffered() == 0, nil
}

// CloseIdleConnections is called by an http.Client.
func (d *direct) CloseIdleConnections() {
	d.general.CloseIdleConnections()
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, l := range d.idle {
		_ = l.Close() // nothing is in flight
	}
	d.idle = nil
}
