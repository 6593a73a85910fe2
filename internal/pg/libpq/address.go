// Package libpq reads the address of a database as libpq, and so psql, does:
// its keywords, the PG* variables, and the service, password and certificate files.
//
// Invariant: a setting that bears on security, or on which server is reached,
// is honoured or refused by name. No error quotes a secret.
package libpq

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Address is a checked address. The files that it names are read anew for each connection.
type Address struct {
	Hosts []Host // never empty

	given, all keywords
	driver     *pgx.ConnConfig
}

// Host is one entry of an address's list of servers.
type Host struct {
	Name string // a host name, an IP address or a socket's folder; empty if there is only hostaddr
	IP   string // hostaddr, which saves looking Name up
	Port uint16
}

// Reached is where a connection goes.
func (h Host) Reached() string { return cmp.Or(h.IP, h.Name) }

// Local reports that the host is a Unix socket. A name that starts with @ is in the abstract namespace.
func (h Host) Local() bool { return strings.IndexAny(h.Reached(), "/@") == 0 }

// SettingError refuses one keyword.
type SettingError struct {
	Keyword, Fault, Next string
}

func (e *SettingError) Error() string {
	if variable := variables[e.Keyword]; os.Getenv(variable) != "" {
		return fmt.Sprintf("%s (or %s) %s; %s", e.Keyword, variable, e.Fault, e.Next)
	}
	return fmt.Sprintf("%s %s; %s", e.Keyword, e.Fault, e.Next)
}

// Parse reads a URL, or a list of keyword=value settings.
func Parse(text string) (*Address, error) {
	given, err := split(text)
	if err != nil {
		return nil, err
	}
	a := &Address{given: given}
	if a.all, err = given.withDefaults(); err != nil {
		return nil, err
	}
	if err := a.all.check(); err != nil {
		return nil, err
	}
	if a.driver, err = a.all.driver(); err != nil {
		return nil, err
	}
	if a.Hosts, err = a.all.hosts(a.driver.Host); err != nil {
		return nil, err
	}
	for _, host := range a.Hosts {
		if _, err := a.TLS(host); err != nil {
			return nil, err
		}
	}
	return a, nil
}

// Get returns a keyword's value, or "".
func (a *Address) Get(keyword string) string { return a.all[keyword] }

// User is the role to log in as.
func (a *Address) User() string { return a.driver.User }

// Database is the database's name.
func (a *Address) Database() string { return cmp.Or(a.driver.Database, a.driver.User) }

// InDatabase returns the address of another database on the same server.
func (a *Address) InDatabase(name string) *Address {
	other := &Address{Hosts: a.Hosts, given: a.given, all: maps.Clone(a.all), driver: a.Driver()}
	other.all["dbname"], other.driver.Database = name, name
	return other
}

// WithoutSecrets is the whole address as keywords, less passwords and passphrases.
func (a *Address) WithoutSecrets() string {
	shown := maps.Clone(a.all)
	for _, keyword := range slices.Concat(secrets, []string{"service", "servicefile"}) {
		delete(shown, keyword)
	}
	return shown.join()
}

// Driver returns pgx's settings for all but the way to a server: the host, TLS and the password.
func (a *Address) Driver() *pgx.ConnConfig { return a.driver.Copy() }

var (
	tlsVersions      = []string{"TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"}
	protocolVersions = []string{"3.0", "3.2", "latest"}

	choices = map[string][]string{
		"sslmode":              {"disable", "allow", "prefer", "require", "verify-ca", "verify-full"},
		"sslnegotiation":       {"postgres", "direct"},
		"sslcertmode":          {"disable", "allow", "require"},
		"channel_binding":      {"disable", "prefer", "require"},
		"gssencmode":           {"disable", "prefer", "require"},
		"load_balance_hosts":   {"disable", "random"},
		"target_session_attrs": {"any", "read-write", "read-only", "primary", "standby", "prefer-standby"},
		"min_protocol_version": protocolVersions, "max_protocol_version": protocolVersions,
	}
	numbers = []string{
		"connect_timeout", "tcp_user_timeout", "keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count",
	}
)

func (k keywords) check() error {
	for _, keyword := range slices.Sorted(maps.Keys(k)) {
		if allowed := choices[keyword]; allowed != nil && !slices.Contains(allowed, k[keyword]) {
			return &SettingError{keyword, "has an unknown value", "write one of " + strings.Join(allowed, ", ")}
		}
		if _, err := strconv.ParseInt(strings.TrimSpace(k[keyword]), 10, 32); err != nil && slices.Contains(numbers, keyword) {
			return &SettingError{keyword, "is not a whole number", "write it without a unit"}
		}
		if strings.HasPrefix(keyword, "scram_") && k[keyword] != "" {
			return &SettingError{keyword, "is not supported", "give the role's password instead"}
		}
	}
	if k["gssencmode"] == "require" {
		return &SettingError{"gssencmode", "is require, and Waybill has no GSSAPI", "encrypt with sslmode instead"}
	}
	return k.checkTLS()
}

// number is 0 for a keyword that is absent.
func (k keywords) number(keyword string) int {
	n, _ := strconv.Atoi(strings.TrimSpace(k[keyword])) // check has seen it
	return n
}

// driver hands pgx the keywords on which it agrees with libpq. It reads the
// environment too, so every keyword that it might refuse there has a value.
func (k keywords) driver() (*pgx.ConnConfig, error) {
	agreed := keywords{
		"host": "", "port": "", "connect_timeout": "0", "target_session_attrs": "any", "passfile": "", "password": "",
		"sslmode": "disable", "sslrootcert": "", "sslcertmode": cmp.Or(k["sslcertmode"], "allow"),
	}
	for _, keyword := range []string{
		"user", "dbname", "sslnegotiation", "channel_binding", "require_auth", "min_protocol_version", "max_protocol_version",
	} {
		agreed[keyword] = k[keyword]
	}
	if os.Getenv("PGSERVICE") != "" { // pgx insists on finding it
		agreed["service"], agreed["servicefile"] = k["service"], k["servicefile"]
	}
	config, err := pgx.ParseConfig(agreed.join())
	if err != nil {
		_, cause, _ := strings.Cut(err.Error(), "`: ")
		return nil, errors.New(cause)
	}
	config.RuntimeParams = map[string]string{
		"application_name": cmp.Or(k["application_name"], k["fallback_application_name"], "waybill"),
	}
	if k["options"] != "" { // a pooler may refuse even an empty one
		config.RuntimeParams["options"] = k["options"]
	}
	return config, nil
}

func (k keywords) hosts(defaultFolder string) ([]Host, error) {
	names, ips, ports := strings.Split(k["host"], ","), strings.Split(k["hostaddr"], ","), strings.Split(k["port"], ",")
	switch {
	case k["hostaddr"] == "":
		ips = make([]string, len(names))
	case k["host"] == "":
		names = make([]string, len(ips))
	case len(names) != len(ips):
		return nil, &SettingError{"hostaddr", "and host differ in length", "give an IP address for each host"}
	}
	if len(ports) == 1 {
		ports = slices.Repeat(ports, len(names))
	}
	if len(ports) != len(names) {
		return nil, &SettingError{"port", "and host differ in length", "give one port, or one for each host"}
	}
	hosts := make([]Host, len(names))
	for i := range hosts {
		port, err := strconv.ParseUint(cmp.Or(strings.TrimSpace(ports[i]), "5432"), 10, 16)
		if err != nil || port == 0 {
			return nil, errors.New("its port is not a number from 1 to 65535")
		}
		if _, err := netip.ParseAddr(ips[i]); err != nil && ips[i] != "" {
			return nil, &SettingError{"hostaddr", "is not an IP address", "put a name in host"}
		}
		hosts[i] = Host{Name: names[i], IP: ips[i], Port: uint16(port)}
		if hosts[i].Reached() == "" {
			hosts[i].Name = defaultFolder
		}
	}
	return hosts, nil
}
