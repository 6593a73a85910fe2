package pg

import (
	"net/url"
	"regexp"
	"strings"
)

var (
	secretKeyword = regexp.MustCompile(`(^|\s)password\s*=\s*('(\\.|[^'\\])*'|(\\.|\S)*)`)
	secretQuery   = regexp.MustCompile(`([?&])password=[^&]*&?`)
)

// ToolConnection returns how a libpq program such as pg_dump reaches this
// database: a value for --dbname with no password in it, and variables to add
// to the program's environment.
func (e Endpoint) ToolConnection() (dbname string, env []string) {
	if e.config.Password != "" {
		env = append(env, "PGPASSWORD="+e.config.Password)
	}
	if severalHosts(e.config) {
		env = append(env, "PGTARGETSESSIONATTRS=primary")
	}
	scheme, rest, isURL := strings.Cut(*e.connString, "://")
	if !isURL || !strings.HasPrefix(scheme, "postgres") || strings.ContainsAny(scheme, " =") {
		return secretKeyword.ReplaceAllString(*e.connString, " "), env
	}
	end := strings.IndexAny(rest+"/", "/?")
	if at := strings.LastIndex(rest[:end], "@"); at >= 0 {
		rest = url.User(e.config.User).String() + rest[at:]
	}
	return scheme + "://" + strings.TrimRight(secretQuery.ReplaceAllString(rest, "$1"), "?&"), env
}
