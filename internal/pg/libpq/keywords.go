package libpq

import (
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
)

// keywords is an address's settings, by libpq's names for them.
type keywords map[string]string

// variables has every keyword of libpq 14 to 18, and the variable that stands in for it, if any.
var variables = map[string]string{
	"host": "PGHOST", "hostaddr": "PGHOSTADDR", "port": "PGPORT", "dbname": "PGDATABASE", "user": "PGUSER",
	"service": "PGSERVICE", "servicefile": "PGSERVICEFILE", "options": "PGOPTIONS",
	"target_session_attrs": "PGTARGETSESSIONATTRS", "load_balance_hosts": "PGLOADBALANCEHOSTS",
	"application_name": "PGAPPNAME", "fallback_application_name": "",
	"min_protocol_version": "PGMINPROTOCOLVERSION", "max_protocol_version": "PGMAXPROTOCOLVERSION",

	"connect_timeout": "PGCONNECT_TIMEOUT", "tcp_user_timeout": "",
	"keepalives": "", "keepalives_idle": "", "keepalives_interval": "", "keepalives_count": "",

	"password": "PGPASSWORD", "passfile": "PGPASSFILE", "requirepeer": "PGREQUIREPEER",
	"require_auth": "PGREQUIREAUTH", "channel_binding": "PGCHANNELBINDING",

	"sslmode": "PGSSLMODE", "sslnegotiation": "PGSSLNEGOTIATION", "sslsni": "PGSSLSNI", "sslkeylogfile": "",
	"sslrootcert": "PGSSLROOTCERT", "sslcrl": "PGSSLCRL", "sslcrldir": "PGSSLCRLDIR",
	"sslcert": "PGSSLCERT", "sslkey": "PGSSLKEY", "sslpassword": "PGSSLPASSWORD", "sslcertmode": "PGSSLCERTMODE",
	"ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION", "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION",

	// These matter only to ways of logging in that fail here in any case. See check.
	"gssencmode": "PGGSSENCMODE", "krbsrvname": "PGKRBSRVNAME", "gsslib": "PGGSSLIB", "gssdelegation": "PGGSSDELEGATION",
	"oauth_issuer": "", "oauth_client_id": "", "oauth_client_secret": "", "oauth_scope": "",
	"scram_client_key": "", "scram_server_key": "",

	// Waybill chooses these itself, and no server compresses TLS.
	"client_encoding": "PGCLIENTENCODING", "replication": "", "sslcompression": "PGSSLCOMPRESSION",
}

var secrets = []string{"password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key"}

// withDefaults returns what was given, over its service, over the environment.
func (given keywords) withDefaults() (keywords, error) {
	all := keywords{}
	if strings.HasPrefix(os.Getenv("PGREQUIRESSL"), "1") {
		all["sslmode"] = "require"
	}
	for keyword, variable := range variables {
		if value := os.Getenv(variable); value != "" {
			all[keyword] = value
		}
	}
	maps.Copy(all, given)
	if all["service"] == "" {
		return all, nil
	}
	service, err := findService(all["service"], all["servicefile"])
	maps.Copy(all, service)
	maps.Copy(all, given)
	return all, err
}

var (
	keywordPair = regexp.MustCompile(
		`(?s)^([^\s\v=]+)[\s\v]*=[\s\v]*(?:'((?:\\.|[^'\\])*)'|((?:\\.|[^\s\v\\'])(?:\\.|[^\s\v\\])*)|$)[\s\v]*`)
	escaped = regexp.MustCompile(`(?s)\\(.)`)

	// This is not net/url's grammar: there may be several hosts, and ? and # may be in the password.
	urlParts = regexp.MustCompile(`(?s)^\w+://(?:([^:@/]*)(?::([^@/]*))?@)?([^/?]*)(?:/([^?]*))?(?:\?(.*))?$`)
	hostPort = regexp.MustCompile(`(?s)^(?:\[([^\]]+)\]|([^:\[]*))(?::(.*))?$`)

	badEscape   = regexp.MustCompile(`%(00|.?$|[^[:xdigit:]]|.[^[:xdigit:]])`)
	keywordLike = regexp.MustCompile(`^[a-zA-Z_.]{3,}$`)
)

// split reads the text of an address. Its errors quote no value: in a malformed address, any might be the password.
func split(text string) (keywords, error) {
	switch {
	case strings.ContainsRune(text, 0):
		return nil, errors.New("it holds a NUL character")
	case strings.HasPrefix(text, "postgres://"), strings.HasPrefix(text, "postgresql://"):
		return splitURL(text)
	}
	return splitPairs(text)
}

func splitPairs(text string) (keywords, error) {
	k := keywords{}
	for text = strings.TrimLeft(text, " \t\n\r\v\f"); text != ""; {
		pair := keywordPair.FindStringSubmatch(text)
		if pair == nil {
			return nil, errors.New("it is neither a URL nor a list of keyword=value settings")
		}
		if err := k.set(pair[1], escaped.ReplaceAllString(pair[2]+pair[3], "$1")); err != nil {
			return nil, err
		}
		text = text[len(pair[0]):]
	}
	return k, nil
}

func splitURL(text string) (keywords, error) {
	if badEscape.MatchString(text) {
		return nil, errors.New("it has a % that does not encode a character")
	}
	parts := urlParts.FindStringSubmatch(text)
	var hosts, ports []string
	for server := range strings.SplitSeq(parts[3], ",") {
		match := hostPort.FindStringSubmatch(server)
		if match == nil {
			return nil, errors.New("its host is not a name, nor an IPv6 address in brackets")
		}
		hosts, ports = append(hosts, match[1]+match[2]), append(ports, match[3])
	}
	k := keywords{
		"user": unescape(parts[1]), "password": unescape(parts[2]), "dbname": unescape(parts[4]),
		"host": unescape(strings.Join(hosts, ",")), "port": unescape(strings.Join(ports, ",")),
	}
	maps.DeleteFunc(k, func(_, value string) bool { return value == "" })
	if parts[5] == "" {
		return k, nil
	}
	for parameter := range strings.SplitSeq(strings.TrimSuffix(parts[5], "&"), "&") {
		if strings.Count(parameter, "=") != 1 {
			return nil, errors.New("each parameter after the ? needs exactly one =")
		}
		keyword, value, _ := strings.Cut(parameter, "=")
		keyword, value = unescape(keyword), unescape(value)
		if keyword == "ssl" && value == "true" {
			keyword, value = "sslmode", "require"
		}
		if err := k.set(keyword, value); err != nil {
			return nil, err
		}
	}
	return k, nil
}

func unescape(text string) string {
	plain, _ := url.PathUnescape(strings.Trim(text, " ")) // splitURL has refused a bad escape
	return plain
}

func (k keywords) set(keyword, value string) error {
	_, known := variables[keyword]
	switch {
	case known:
		k[keyword] = value
	case keyword == "requiressl" && strings.HasPrefix(value, "1"):
		k["sslmode"] = "require"
	case keyword == "requiressl":
		k["sslmode"] = "prefer"
	case keywordLike.MatchString(keyword):
		return &SettingError{keyword, "is not one of libpq's keywords",
			"correct it, or pass a setting of the server as options='-c name=value'"}
	default:
		return errors.New("it has a keyword that libpq does not know")
	}
	return nil
}

var quoteValue = strings.NewReplacer(`\`, `\\`, `'`, `\'`)

// join is the inverse of splitPairs.
func (k keywords) join() string {
	var pairs []string
	for _, keyword := range slices.Sorted(maps.Keys(k)) {
		value := k[keyword]
		if value == "" || strings.ContainsAny(value, " \t\n\r\v\f'\\") {
			value = "'" + quoteValue.Replace(value) + "'"
		}
		pairs = append(pairs, fmt.Sprintf("%s=%s", keyword, value))
	}
	return strings.Join(pairs, " ")
}
