package blobtest

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"testing"

	"waybill/internal/pgtest"
)

// Front stands before the service that S3 has started, for what only a cloud's would do.
// Stores that are opened later send their requests to handle, which may pass them on.
func Front(t testing.TB, handle func(w http.ResponseWriter, r *http.Request, service http.Handler)) {
	t.Helper()
	behind, err := url.Parse(os.Getenv("AWS_ENDPOINT_URL"))
	pgtest.Must(t, err)
	service := httputil.NewSingleHostReverseProxy(behind)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handle(w, r, service) }))
	t.Cleanup(front.Close)
	t.Setenv("AWS_ENDPOINT_URL_S3", front.URL)
}

// Refuse answers as S3 does, with an error's code.
func Refuse(w http.ResponseWriter, code string) {
	w.WriteHeader(http.StatusForbidden)
	fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
}

// Archived is a Front's handler for a bucket whose objects have all moved to a class such as Glacier.
func Archived(w http.ResponseWriter, r *http.Request, service http.Handler) {
	if r.Method == http.MethodGet && strings.HasPrefix(r.URL.Path, "/"+bucket+"/test/") {
		Refuse(w, "InvalidObjectState")
		return
	}
	service.ServeHTTP(w, r)
}
