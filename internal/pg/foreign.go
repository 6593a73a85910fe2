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
	var names, ips, ports []string
	for _, host := range e.address.Hosts {
		names, ips, ports = append(names, host.Name), append(ips, host.IP), append(ports, strconv.Itoa(int(host.Port)))
	}
	var options []string
	add := func(keyword, value string) {
		if value != "" {
			options = append(options, keyword+" "+Literal(value))
		}
	}
	add("host", strings.Join(names, ","))
	if e.address.Get("hostaddr") != "" {
		add("hostaddr", strings.Join(ips, ","))
	}
	add("port", strings.Join(ports, ","))
	add("dbname", e.Database())
	if len(names) > 1 {
		add("target_session_attrs", cmp.Or(e.address.Get("target_session_attrs"), "primary"))
	}
	add("sslmode", e.address.SSLMode())
	files := []string{"sslrootcert", "sslcrl", "sslcrldir", "sslcert", "sslkey"}
	for _, keyword := range append(files, "sslcertmode", "sslsni", "sslnegotiation", "channel_binding", "require_auth",
		"ssl_min_protocol_version", "ssl_max_protocol_version", "requirepeer") {
		value := e.address.Get(keyword)
		if value != "" && value != "system" && slices.Contains(files, keyword) {
			absolute, _ := filepath.Abs(value) // the server would look in its data directory
			value = cmp.Or(absolute, value)
		}
		add(keyword, value)
	}
	return strings.Join(options, ", ")
}

// KeyPassphrase unlocks the client's key. Like the password, it belongs in a user mapping.
func (e Endpoint) KeyPassphrase() string { return e.address.Get("sslpassword") }
