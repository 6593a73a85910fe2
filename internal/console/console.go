// Package console serves a node's web page, status and metrics.
//
// Invariant: it only reads, and it answers nobody but those who named this
// host and, off loopback, brought the token.
package console

import (
	"cmp"
	"context"
	"crypto/tls"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"syscall"
	"time"

	"waybill/internal/config"
	"waybill/internal/node"
	"waybill/internal/pg"
	"waybill/internal/task"
)

//go:embed page
var page embed.FS

// Console is a listening server.
type Console struct {
	listener net.Listener
	url      string
	guard    guard
	sources  sources
}

// Listen takes the console's address. The error wraps syscall.EADDRINUSE if it is taken.
func Listen(file *config.File, n *node.Node) (*Console, error) {
	return listen(file.Console, sourcesOf(file, n))
}

func listen(settings config.Console, s sources) (*Console, error) {
	address := cmp.Or(settings.Listen, config.DefaultListen)
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, &pg.UserError{What: "cannot listen on " + address, Next: "correct listen", Err: err}
	}
	if !resolved.IP.IsLoopback() && settings.Token == "" {
		return nil, &pg.UserError{What: "the console needs a token to listen on " + address, Cause: "that address is not loopback",
			Next: "add console: {token: ${WAYBILL_TOKEN}} to the file, or listen on 127.0.0.1"}
	}
	secure, err := tlsConfig(settings)
	if err != nil {
		return nil, err
	}
	tcp, err := net.ListenTCP("tcp", resolved)
	if err != nil {
		failure := &pg.UserError{What: "cannot listen on " + address, Next: "choose another address with --listen, or none with --listen off", Err: err}
		if errors.Is(err, syscall.EADDRINUSE) {
			failure.Cause = "the address is already in use, perhaps by another node"
		}
		return nil, failure
	}
	c := &Console{listener: tcp, url: "http://" + tcp.Addr().String(), guard: newGuard(settings, address), sources: s}
	if secure != nil {
		c.listener, c.url = tls.NewListener(tcp, secure), "https://"+tcp.Addr().String()
	} else if !resolved.IP.IsLoopback() {
		slog.Warn("the console's token crosses the network in the clear; set tls_cert and tls_key under console")
	}
	return c, nil
}

// tlsConfig is nil for plain HTTP. The files are read at each handshake, so a
// renewed certificate needs no restart.
func tlsConfig(settings config.Console) (*tls.Config, error) {
	if settings.CertFile == "" {
		return nil, nil
	}
	load := func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(settings.CertFile, settings.KeyFile)
		return &pair, err
	}
	if _, err := load(nil); err != nil {
		return nil, &pg.UserError{What: "cannot load the console's certificate", Next: "check tls_cert and tls_key under console", Err: err}
	}
	return &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: load}, nil
}

// URL is where the page is.
func (c *Console) URL() string { return c.url }

// Run serves until ctx ends.
func (c *Console) Run(ctx context.Context) error {
	watcher := newWatcher(ctx, c.sources)
	defer watcher.close()
	server := &http.Server{
		Handler:           c.guard.wrap(routes(watcher)),
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ErrorLog:          slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
		ReadHeaderTimeout: 10 * time.Second,
		WriteTimeout:      time.Minute,
		IdleTimeout:       2 * time.Minute,
	}
	stopSampling := task.Background(ctx, watcher.sample)
	defer stopSampling()
	stopClosing := context.AfterFunc(ctx, func() { _ = server.Close() }) // answers only read, so there is nothing to finish
	defer stopClosing()
	err := server.Serve(c.listener)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return fmt.Errorf("serve the console: %w", err)
}

func routes(w *watcher) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+healthPath, func(out http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(out, "ok\n") })
	mux.HandleFunc("GET /api/status", func(out http.ResponseWriter, _ *http.Request) { writeJSON(out, w.status(pagePatience)) })
	mux.HandleFunc("GET /api/extras", func(out http.ResponseWriter, _ *http.Request) { writeJSON(out, w.extras.read(pagePatience)) })
	mux.HandleFunc("GET /api/history", func(out http.ResponseWriter, _ *http.Request) { writeJSON(out, w.history.all()) })
	mux.Handle("GET /metrics", metricsHandler(w))
	mux.HandleFunc("GET /{$}", func(out http.ResponseWriter, r *http.Request) { http.ServeFileFS(out, r, page, "page/index.html") })
	mux.HandleFunc("GET /{file}", func(out http.ResponseWriter, r *http.Request) {
		http.ServeFileFS(out, r, page, "page/"+r.PathValue("file"))
	})
	return mux
}

func writeJSON[T any](out http.ResponseWriter, body T) {
	out.Header().Set("Content-Type", "application/json")
	if err := json.NewEncoder(out).Encode(body); err != nil {
		slog.Debug("could not answer a console request", "error", err)
	}
}
