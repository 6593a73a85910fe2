package pg

import (
	"cmp"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// ForeignServer is the OPTIONS with which postgres_fdw reaches this database as
// the address does: by the same hosts, and with the same demands on them.
func (e Endpoint) ForeignServer() string {
	k := *e.keywords
	hosts, ports := []string{e.config.Host}, []string{strconv.Itoa(int(e.config.Port))}
	for _, other := range e.config.Fallbacks { // a host is there twice if TLS is optional
		port := strconv.Itoa(int(other.Port))
		if other.Host != hosts[len(hosts)-1] || port != ports[len(ports)-1] {
			hosts, ports = append(hosts, other.Host), append(ports, port)
		}
	}
	var options []string
	add := func(keyword, value string) {
		if value != "" {
			options = append(options, keyword+" "+Literal(value))
		}
	}
	add("host", strings.Join(hosts, ","))
	add("port", strings.Join(ports, ","))
	add("dbname", e.Database())
	if len(hosts) > 1 {
		add("target_session_attrs", cmp.Or(k["target_session_attrs"], "primary"))
	}
	if k["sslrootcert"] == "system" {
		add("sslmode", "verify-full")
	} else {
		add("sslmode", cmp.Or(k["sslmode"], "prefer"))
	}
	files := []string{"sslrootcert", "sslcrl", "sslcrldir", "sslcert", "sslkey"}
	for _, keyword := range append(files, "sslcertmode", "sslsni", "sslnegotiation", "channel_binding", "require_auth") {
		value := k[keyword]
		if value != "" && value != "system" && slices.Contains(files, keyword) {
			absolute, _ := filepath.Abs(value) // the server would look in its data directory
			value = cmp.Or(absolute, value)
		}
		add(keyword, value)
	}
	return strings.Join(options, ", ")
}

// KeyPassphrase unlocks the client's key. Like the password, it belongs in a user mapping.
func (e Endpoint) KeyPassphrase() string { return (*e.keywords)["sslpassword"] }
