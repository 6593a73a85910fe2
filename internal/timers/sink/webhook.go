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
	client := &http.Client{Transport: shortcut(transport, &http.Request{URL: address}), CheckRedirect: refuse}
	return &webhookSink{url: w.URL, signer: signer, client: client}, nil
}

func newSigner(secret string) (*standardwebhooks.Webhook, error) {
	if secret == "" {
		return nil, nil
	}
	signer, err := standardwebhooks.NewWebhook(secret)
	switch {
	case err == nil:
		return signer, nil
	case strings.HasPrefix(secret, "whsec_"):
		return nil, errors.New("the secret is not base64 after whsec_; make one with: echo whsec_$(openssl rand -base64 32)")
	}
	return standardwebhooks.NewWebhookRaw([]byte(secret))
}

type webhookSink struct {
	url    string
	signer *standardwebhooks.Webhook // nil without a secret
	client *http.Client
}

func (s *webhookSink) Close() { s.client.CloseIdleConnections() }

func (s *webhookSink) Send(ctx context.Context, m Message) error {
	request, err := s.request(ctx, m)
	if err != nil {
		return err
	}
	response, err := s.client.Do(request)
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		err = urlErr.Err // without the URL
	}
	if err != nil && ctx.Err() != nil {
		s.client.CloseIdleConnections() // if they have gone silent too, each would cost an attempt
		return fmt.Errorf("%s: %w", request.URL.Host, err)
	}
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode/100 == 2 {
		_, _ = io.CopyN(io.Discard, response.Body, maxAnswerBytes) // the status is the answer
		return nil
	}
	err = fmt.Errorf("the webhook answered %d %s%s", response.StatusCode, http.StatusText(response.StatusCode), s.quote(response, m))
	if wait := retryAfter(response.Header.Get("Retry-After"), time.Now()); wait > 0 {
		return &RetryAfterError{Wait: wait, Err: err}
	}
	return err
}

// quote returns the start of a refusal on one line, after a colon, or "" if it has no text.
func (s *webhookSink) quote(response *http.Response, m Message) string {
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxAnswerBytes)) // a part will do
	reply := m.Headers.redact(string(body))
	// A page that says "not found" often quotes the path, which may be the credential.
	for _, part := range []string{response.Request.URL.RawQuery, response.Request.URL.EscapedPath()} {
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

func (s *webhookSink) request(ctx context.Context, m Message) (*http.Request, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url, bytes.NewReader(m.Payload))
	if err != nil {
		return nil, err
	}
	id, now := strconv.FormatInt(m.ID, 10), time.Now()
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "waybill")
	m.headers(request.Header.Set)
	request.Header.Set(standardwebhooks.HeaderWebhookID, id)
	request.Header.Set(standardwebhooks.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	if s.signer == nil {
		return request, nil
	}
	signature, err := s.signer.Sign(id, now, m.Payload)
	request.Header.Set(standardwebhooks.HeaderWebhookSignature, signature)
	return request, err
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
