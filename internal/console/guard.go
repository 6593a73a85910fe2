package console

import (
	"crypto/sha256"
	"crypto/subtle"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"

	"waybill/internal/config"
)

// healthPath tells only that the process answers, so probes need no token.
const healthPath = "/healthz"

var headers = map[string]string{
	"Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
	"X-Content-Type-Options":       "nosniff",
	"Referrer-Policy":              "no-referrer",
	"Cross-Origin-Resource-Policy": "same-origin",
	"Cache-Control":                "no-store",
}

// guard decides who gets an answer.
type guard struct {
	hosts []string
	token config.Secret
}

func newGuard(settings config.Console, address string) guard {
	g := guard{token: settings.Token}
	names := slices.Concat([]string{"localhost", address}, settings.Hosts)
	if machine, err := os.Hostname(); err == nil && settings.Token != "" {
		names = append(names, machine)
	}
	for _, name := range names {
		if host := bareHost(name); host != "" {
			g.hosts = append(g.hosts, host)
		}
	}
	return g
}

// bareHost drops the port, which a tunnel or a proxy may have changed.
func bareHost(hostPort string) string {
	return strings.ToLower(strings.TrimSuffix((&url.URL{Host: hostPort}).Hostname(), "."))
}

func (g guard) wrap(next http.Handler) http.Handler {
	return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		for name, value := range headers {
			out.Header().Set(name, value)
		}
		switch {
		case !g.ownHost(r):
			http.Error(out, "This is not one of the console's host names. If it should be, list it in hosts under console.", http.StatusForbidden)
		case r.URL.Path != healthPath && !g.authorized(r):
			out.Header().Set("WWW-Authenticate", `Basic realm="Waybill: any user name, and the token as the password"`)
			http.Error(out, "Send the console's token: as a bearer token, or as the password of any user.", http.StatusUnauthorized)
		default:
			next.ServeHTTP(out, r)
		}
	})
}

// ownHost keeps out a page from elsewhere whose name has been pointed at this address.
func (g guard) ownHost(r *http.Request) bool {
	host := bareHost(r.Host)
	if slices.Contains(g.hosts, host) {
		return true
	}
	ip, err := netip.ParseAddr(host)
	local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	return err == nil && (ip.IsLoopback() || ok && ip.Unmap() == local.AddrPort().Addr().Unmap())
}

func (g guard) authorized(r *http.Request) bool {
	if g.token == "" {
		return true
	}
	_, offered, _ := r.BasicAuth()
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		offered = token
	}
	got, want := sha256.Sum256([]byte(offered)), sha256.Sum256([]byte(g.token))
	return subtle.ConstantTimeCompare(got[:], want[:]) == 1
}
