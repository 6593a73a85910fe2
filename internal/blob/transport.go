package blob

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"time"
)

// silenceLimit is how long one try of a request may move no bytes. The client makes four.
var silenceLimit = 15 * time.Second

// watchedTransport gives up a request that has stopped making progress. It returns a reply only once
// all of it has come, so that the client's retries also cover one that stops halfway. No reply is
// larger than a page of a listing, or than the buffer that the caller is about to fill.
type watchedTransport struct{ *http.Transport }

func (t watchedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	limit := silenceLimit
	if request.Method == http.MethodPost && request.URL.Query().Has("uploadId") {
		limit *= 4 // the service joins the parts of an upload before it answers
	}
	silent := fmt.Errorf("%s was silent for %s", request.URL.Host, limit)
	ctx, cancel := context.WithCancelCause(request.Context())
	defer cancel(nil)
	timer := time.AfterFunc(limit, func() {
		t.CloseIdleConnections() // they have probably gone the same way
		cancel(silent)
	})
	defer timer.Stop()
	moved := func() { timer.Reset(limit) }

	request = request.WithContext(ctx)
	if request.Body != nil && request.Body != http.NoBody {
		request.Body = noticed{request.Body, moved}
	}
	response, err := t.Transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var body bytes.Buffer
	if request.Method == http.MethodGet {
		body.Grow(int(min(max(response.ContentLength, 0), partBytes)) + bytes.MinRead)
	}
	moved()
	if _, err := body.ReadFrom(noticed{response.Body, moved}); err != nil {
		return nil, err
	}
	whole := *response
	whole.Body = io.NopCloser(&body)
	return &whole, nil
}

// noticed calls moved after each read.
type noticed struct {
	io.ReadCloser
	moved func()
}

func (n noticed) Read(data []byte) (int, error) {
	defer n.moved()
	return n.ReadCloser.Read(data)
}
