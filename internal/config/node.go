package config

import (
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"

	"waybill/internal/certs"
)

const (
	// DefaultListen is where the console listens when the file does not say.
	DefaultListen = "127.0.0.1:7480"

	// ListenOff is the listen address of a node without a console.
	ListenOff = "off"

	defaultEtcdPrefix = "/waybill"
)

// Secret is text that prints as a mask.
type Secret string

// Format hides the secret from every formatting verb.
func (Secret) Format(f fmt.State, _ rune) { _, _ = f.Write([]byte("<secret>")) }

// Console says where and to whom a node serves its page and metrics.
type Console struct {
	Listen            string // host:port, ListenOff, or "" for DefaultListen if that is free
	Token             Secret
	Hosts             []string // further names that the Host header may carry
	CertFile, KeyFile string
}

// Etcd says how nodes reach the cluster through which they share out their work.
type Etcd struct {
	Endpoints []string
	Prefix    string
	Username  string
	Password  Secret
	TLS       certs.Files
}

// ParseListen reads host:port, a bare port on loopback, or "off".
func ParseListen(text string) (string, error) {
	text = strings.TrimSpace(text)
	if strings.EqualFold(text, ListenOff) {
		return ListenOff, nil
	}
	if !strings.Contains(text, ":") {
		text = "127.0.0.1:" + text
	}
	_, port, err := net.SplitHostPort(text)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil {
		return "", fmt.Errorf("this is not an address to listen on; write host:port, such as %s, or off", DefaultListen)
	}
	return text, nil
}

func readConsole(listen, v value) Console {
	keys := v.fields("token", "hosts", "tls_cert", "tls_key")
	c := Console{Listen: parsed(listen, ParseListen), Token: Secret(keys.get("token").text()), Hosts: keys.get("hosts").texts()}
	c.CertFile, c.KeyFile = readKeyPair(keys)
	return c
}

func readKeyPair(keys fields) (certFile, keyFile string) {
	if !keys.get("tls_cert").present() && !keys.get("tls_key").present() {
		return "", ""
	}
	return keys.require("tls_cert").path(), keys.require("tls_key").path()
}

func readClientTLS(keys fields) certs.Files {
	files := certs.Files{CA: keys.get("tls_ca").path()}
	files.Cert, files.Key = readKeyPair(keys)
	return files
}

func readEtcd(v value) *Etcd {
	if !v.present() {
		return nil
	}
	if v.kind != mapping {
		return &Etcd{Endpoints: readEtcdEndpoints(v), Prefix: defaultEtcdPrefix}
	}
	keys := v.fields("endpoints", "prefix", "username", "password", "tls_ca", "tls_cert", "tls_key")
	e := &Etcd{Endpoints: readEtcdEndpoints(keys.require("endpoints")), Prefix: defaultEtcdPrefix, TLS: readClientTLS(keys)}
	if prefix := keys.get("prefix").text(); prefix != "" {
		e.Prefix = strings.TrimSuffix(prefix, "/")
	}
	if keys.get("username").present() || keys.get("password").present() {
		e.Username, e.Password = keys.require("username").text(), Secret(keys.require("password").text())
	}
	for _, endpoint := range e.Endpoints {
		if e.TLS.Any() && strings.HasPrefix(endpoint, "http://") {
			v.fail("etcd has TLS files, and an http:// endpoint that would not use them", "write its endpoints with https://")
		}
	}
	return e
}

func readEtcdEndpoints(v value) []string {
	endpoints := v.texts()
	if len(endpoints) == 0 {
		v.fail("etcd has no endpoints", "list some, or remove the key to run without etcd")
	}
	for _, endpoint := range endpoints {
		if _, isURL := urlScheme(endpoint); !isURL {
			endpoint = "http://" + endpoint
		}
		u, err := url.Parse(endpoint)
		switch {
		case err != nil || u.Port() == "" || u.Scheme != "http" && u.Scheme != "https":
			v.fail("cannot read an endpoint of etcd", "write it as http://host:2379 or https://host:2379")
		case u.User != nil:
			v.fail("an endpoint of etcd holds a user name", "use the keys endpoints, username and password under etcd")
		}
	}
	return endpoints
}
