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

	"github.com/valyala/fasthttp"
)

const (
	idleLife = time.Minute

	// A request of this size fits the socket's buffer, so writing it cannot wait for a receiver that has answered early.
	directBytes = 16 << 10

	maxHeaderBytes = 1 << 20
)

// direct makes small plain HTTP requests to one address in the caller's goroutine. An http.Client passes each through
// two more, which costs more than the rest of a delivery. TLS, proxies, passwords and large bodies are left to it.
// fasthttp writes the requests and parses the usual answers; its own client cannot be interrupted.
type direct struct {
	dial           func(ctx context.Context, network, address string) (net.Conn, error)
	address        string
	host, resource string

	mu   sync.Mutex
	idle []*line // the last is the freshest
}

// line is a connection that is kept between requests.
type line struct {
	net.Conn
	reader   *bufio.Reader
	writer   *bufio.Writer
	request  fasthttp.RequestHeader
	response fasthttp.Response
	usedAt   time.Time
}

// newDirect returns nil if requests to the address need the general transport.
func newDirect(general *http.Transport, to *url.URL) *direct {
	if proxy, err := general.Proxy(&http.Request{URL: to}); to.Scheme != "http" || to.User != nil || proxy != nil || err != nil {
		return nil
	}
	address := net.JoinHostPort(to.Hostname(), cmp.Or(to.Port(), "80"))
	return &direct{dial: general.DialContext, address: address, host: to.Host, resource: to.RequestURI()}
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
	fresh := &line{Conn: conn, reader: bufio.NewReader(conn), writer: bufio.NewWriter(conn)}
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
	l.request.Reset()
	l.request.DisableNormalizing()
	l.request.DisableSpecialHeader() // or it would rewrite a cookie
	l.request.SetMethod(http.MethodPost)
	l.request.SetRequestURI(d.resource)
	l.request.Set("Host", d.host)
	l.request.Set("Content-Length", strconv.Itoa(len(payload)))
	headers(func(name, value string) { l.request.Set(http.CanonicalHeaderKey(name), value) })

	spare := context.AfterFunc(ctx, func() { _ = l.Close() }) // which fails the read or the write
	a, reusable, err := l.ask(payload)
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

func (l *line) ask(payload []byte) (a answer, reusable bool, err error) {
	if err = l.request.Write(l.writer); err == nil {
		_, err = l.writer.Write(payload)
	}
	if err == nil {
		err = l.writer.Flush()
	}
	if err == nil {
		_, err = l.reader.Peek(1)
	}
	if err != nil {
		return a, false, errHungUp
	}
	start, _ := l.reader.Peek(l.reader.Buffered()) // it needs no read
	defer l.response.Reset()
	l.response.StreamBody = true // so that a long one need not be read to its end
	// fasthttp takes status 0 for 200, and waits for ever after a bare line feed. What it refuses, it leaves unread.
	if bytes.HasPrefix(start, []byte("HTTP/1.1 2")) && bytes.Contains(start, []byte("\r\n\r\n")) && l.response.Read(l.reader) == nil {
		header := &l.response.Header
		a.status, reusable = header.StatusCode(), !header.ConnectionClose()
		if body := l.response.BodyStream(); body != nil && header.ContentLength() != 0 {
			reusable = a.readBody(body) && reusable
		}
	} else if a, reusable, err = l.readUnusual(bytes.Clone(start)); err != nil {
		return a, false, err
	}
	if a.status == http.StatusRequestTimeout && !l.usedAt.IsZero() {
		return a, false, errHungUp // how some servers say goodbye to an idle connection
	}
	// Bytes beyond the answer must never pass for the next one's.
	return a, reusable && l.reader.Buffered() == 0, nil
}

// readUnusual judges an answer as the general transport would. start is quoted if it is none.
func (l *line) readUnusual(start []byte) (a answer, reusable bool, err error) {
	reader := bufio.NewReader(io.LimitReader(l.reader, maxHeaderBytes))
	for {
		response, err := http.ReadResponse(reader, nil) //nolint:bodyclose // that would read a long body to its end
		if err != nil {
			return answer{body: start}, false, fmt.Errorf("%w: %w", errGarbled, err)
		}
		if response.StatusCode/100 == 1 && response.StatusCode != http.StatusSwitchingProtocols {
			continue // an interim answer has no body
		}
		a = answer{status: response.StatusCode, retryAfter: response.Header.Get("Retry-After")}
		whole := a.readBody(response.Body)
		return a, whole && a.status >= http.StatusOK && !response.Close && reader.Buffered() == 0, nil
	}
}

func (d *direct) closeIdle() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, l := range d.idle {
		_ = l.Close() // nothing is in flight
	}
	d.idle = nil
}
