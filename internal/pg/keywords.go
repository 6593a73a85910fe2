package pg

import (
	"cmp"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/jackc/pgservicefile"
)

// keywords is an address in libpq's terms. pgx reads the same text, but keeps
// what it found to itself, and does not know every keyword.
type keywords map[string]string

// variables stand in for the keywords that Waybill looks at itself.
var variables = map[string]string{
	"service": "PGSERVICE", "servicefile": "PGSERVICEFILE", "target_session_attrs": "PGTARGETSESSIONATTRS",
	"sslmode": "PGSSLMODE", "sslrootcert": "PGSSLROOTCERT", "sslcrl": "PGSSLCRL", "sslcrldir": "PGSSLCRLDIR",
	"sslcert": "PGSSLCERT", "sslkey": "PGSSLKEY", "sslpassword": "PGSSLPASSWORD", "sslsni": "PGSSLSNI",
	"sslcertmode": "PGSSLCERTMODE", "sslnegotiation": "PGSSLNEGOTIATION",
	"channel_binding": "PGCHANNELBINDING", "require_auth": "PGREQUIREAUTH",
}

// readKeywords reads an address that pgx has accepted. The address overrides its service, and that the environment.
func readKeywords(address string) (keywords, error) {
	given := pairKeywords(address)
	if strings.HasPrefix(address, "postgres://") || strings.HasPrefix(address, "postgresql://") {
		given = urlKeywords(address)
	}
	all := keywords{}
	for keyword, variable := range variables {
		if value := os.Getenv(variable); value != "" {
			all[keyword] = value
		}
	}
	maps.Copy(all, given)
	if name := all["service"]; name != "" {
		file, err := pgservicefile.ReadServicefile(cmp.Or(all["servicefile"], inHome(".pg_service.conf")))
		if err != nil {
			return nil, err
		}
		service, err := file.GetService(name)
		if err != nil {
			return nil, err
		}
		maps.Copy(all, service.Settings)
		maps.Copy(all, given)
	}
	delete(all, "service")
	delete(all, "servicefile")
	return all, nil
}

// inHome is "" for a user without a home.
func inHome(name string) string {
	home, err := os.UserHomeDir()
	if err != nil {
		return ""
	}
	return filepath.Join(home, name)
}

var (
	keywordPair = regexp.MustCompile(`(?s)([^\s\v=]+)[\s\v]*=[\s\v]*(?:'((?:\\.|[^'\\])*)'|((?:\\.|[^\s\v\\])*))`)
	escaped     = regexp.MustCompile(`(?s)\\(.)`)

	// This is not net/url's grammar: there may be several hosts, and ? and # may be in the password.
	urlParts = regexp.MustCompile(`(?s)^\w+://(?:([^:@/]*)(?::([^@/]*))?@)?([^/?]*)(?:/([^?]*))?(?:\?(.*))?$`)
	hostPort = regexp.MustCompile(`(?s)^(?:\[(.*)\]|([^:]*))(?::(.*))?$`)
)

func pairKeywords(address string) keywords {
	k := keywords{}
	for _, pair := range keywordPair.FindAllStringSubmatch(address, -1) {
		k[pair[1]] = escaped.ReplaceAllString(pair[2]+pair[3], "$1")
	}
	return k
}

func urlKeywords(address string) keywords {
	parts := urlParts.FindStringSubmatch(address)
	var hosts, ports []string
	for server := range strings.SplitSeq(parts[3], ",") {
		match := hostPort.FindStringSubmatch(server)
		hosts, ports = append(hosts, match[1]+match[2]), append(ports, match[3])
	}
	k := keywords{
		"user": unescape(parts[1]), "password": unescape(parts[2]), "dbname": unescape(parts[4]),
		"host": unescape(strings.Join(hosts, ",")), "port": unescape(strings.Join(ports, ",")),
	}
	maps.DeleteFunc(k, func(_, value string) bool { return value == "" })
	for parameter := range strings.SplitSeq(parts[5], "&") {
		keyword, value, found := strings.Cut(parameter, "=")
		keyword, value = unescape(keyword), unescape(value)
		if keyword == "ssl" && value == "true" {
			keyword, value = "sslmode", "require"
		}
		if found {
			k[keyword] = value
		}
	}
	return k
}

func unescape(text string) string {
	plain, _ := url.PathUnescape(strings.Trim(text, " ")) // pgx has refused a bad escape
	return plain
}
