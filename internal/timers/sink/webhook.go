package sink

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
)

const (
	// maxRetryAfter keeps a mistaken header from parking a message for years.
	maxRetryAfter = 24 * time.Hour
	// A longer answer is not read to its end, at the price of the connection.
	maxAnswerBytes = 64 << 10
	// quotedBytes of a refusal go into the message's error.
	quotedBytes = 200
)

// Webhook POSTs each payload to a URL, with Standard Webhooks headers.
type Webhook struct {
	URL string
	// Secret signs the requests. It is base64, usually after "whsec_"; any other text is the key itself.
	Secret string
}

// String leaves out all but the host, since a path or query often is the credential.
func (w Webhook) String() string {
	address, err := url.Parse(w.URL)
	if err != nil {
		return "webhook"
	}
	return "webhook " + address.Host
}

// Open implements Target.
func (w Webhook) Open() (Sink, error) {
	address, err := url.Parse(w.URL)
	if err != nil || address.Hostname() == "" || address.Scheme != "http" && address.Scheme != "https" {
		return nil, errors.New("the webhook is not an HTTP address; write it as https://host/path")
	}
	signer, err := newSigner(w.Secret)
	if err != nil {
		return nil, err
	}
	// The subscription's concurrency is what bounds the connections.
	transport := &http.Transport{
		Proxy: http.ProxyFromEnvironment, MaxIdleConnsPerHost: 1 << 16, IdleConnTimeout: idleLife,
		// A connection goes on being made after its attempt has ended, and under HTTP/2 goes on being used.
		DialContext: (&net.Dialer{Timeout: connectTimeout}).DialContext, TLSHandshakeTimeout: connectTimeout,
		ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{SendPingTimeout: pingEvery, PingTimeout: pingEvery},
	}
	// A redirect would turn the POST into a GET, whose success says nothing about the message.
	refuse := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	client := &http.Client{Transport: transport, CheckRedirect: refuse}
	return &webhookSink{address: address, signer: signer, client: client, direct: newDirect(transport, address)}, nil
}

type webhookSink struct {
	address *url.URL
	signer  *standardwebhooks.Webhook // nil without a secret
	client  *http.Client
	direct  *direct // nil if all requests need the client
}

// answer is as much of a response as matters.
type answer struct {
	status     int
	retryAfter string
	body       []byte // up to maxAnswerBytes
}

// readBody takes what it can, since the status is the answer all the same. It reports whether that was all.
func (a *answer) readBody(body io.Reader) bool {
	var err error
	a.body, err = io.ReadAll(io.LimitReader(body, maxAnswerBytes))
	return err == nil && len(a.body) < maxAnswerBytes
}

func (s *webhookSink) Close() {
	s.client.CloseIdleConnections()
	if s.direct != nil {
		s.direct.closeIdle()
	}
}

func (s *webhookSink) Send(ctx context.Context, m Message) error {
	post := s.post
	if s.direct != nil && len(m.Payload) <= directBytes {
		post = s.direct.post
	}
	a, err := post(ctx, m.Payload, func(set func(name, value string)) { s.headers(m, set) })
	switch {
	case err != nil && ctx.Err() != nil:
		s.Close() // if the idle connections have gone silent too, each would cost an attempt
		return fmt.Errorf("%s: %w", s.address.Host, err)
	case errors.Is(err, errGarbled): // the parser's own words quote the answer, and cut secrets short
		return fmt.Errorf("%w%s", errGarbled, s.quote(a.body, m))
	case err != nil || a.status/100 == 2:
		return err
	}
	err = fmt.Errorf("the webhook answered %d %s%s", a.status, http.StatusText(a.status), s.quote(a.body, m))
	if wait := retryAfter(a.retryAfter, time.Now()); wait > 0 {
		return &RetryAfterError{Wait: wait, Err: err}
	}
	return err
}

// headerSource gives set each header of a request.
type headerSource func(set func(name, value string))

func (s *webhookSink) post(ctx context.Context, payload []byte, headers headerSource) (answer, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.address.String(), bytes.NewReader(payload))
	if err != nil {
		return answer{}, err
	}
	headers(request.Header.Set)
	response, err := s.client.Do(request)
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		err = urlErr.Err // without the URL
	}
	if err != nil {
		return answer{}, err
	}
	defer response.Body.Close()
	a := answer{status: response.StatusCode, retryAfter: response.Header.Get("Retry-After")}
	a.readBody(response.Body)
	return a, nil
}

// quote returns the start of a refusal on one line, after a colon, or "" if it has no text.
func (s *webhookSink) quote(body []byte, m Message) string {
	reply := m.Headers.redact(string(body))
	// A page that says "not found" often quotes the path, which may be the credential.
	for _, part := range []string{s.address.RawQuery, s.address.EscapedPath()} {
		if len(part) >= shortestSecret {
			reply = strings.ReplaceAll(reply, part, "[hidden]")
		}
	}
	reply = strings.Join(strings.Fields(reply), " ")
	if len(reply) > quotedBytes {
		reply = reply[:quotedBytes] + "..."
	}
	if reply == "" {
		return ""
	}
	return ": " + strings.ToValidUTF8(reply, "?")
}

func (s *webhookSink) headers(m Message, set func(name, value string)) {
	id, now := strconv.FormatInt(m.ID, 10), time.Now()
	set("Content-Type", "application/json")
	set("User-Agent", "waybill")
	m.headers(set)
	set("Webhook-Id", id)
	set("Webhook-Timestamp", strconv.FormatInt(now.Unix(), 10))
	if s.signer != nil {
		signature, _ := s.signer.Sign(id, now, m.Payload) // it has no way to fail
		set("Webhook-Signature", signature)
	}
}

// retryAfter reads a number of seconds or a date. Anything else is no wait.
func retryAfter(header string, now time.Time) time.Duration {
	if seconds, err := strconv.ParseUint(header, 10, 31); err == nil || errors.Is(err, strconv.ErrRange) {
		return min(time.Duration(seconds)*time.Second, maxRetryAfter)
	}
	if date, err := http.ParseTime(header); err == nil {
		return min(max(date.Sub(now), 0), maxRetryAfter)
	}
	return 0
}
