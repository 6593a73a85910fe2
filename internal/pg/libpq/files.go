package libpq

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
)

// inHome is "" for a user without a home.
func inHome(name string) string {
	home := os.Getenv("HOME")
	if home == "" {
		account, err := user.Current()
		if err != nil {
			return ""
		}
		home = account.HomeDir
	}
	return filepath.Join(home, name)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// findService looks in the user's file, and then in the machine's. It adds servicefile, for the one that had it.
func findService(name, userFile string) (keywords, error) {
	if userFile != "" && !exists(userFile) {
		return nil, &SettingError{"servicefile", "names " + userFile + ", which does not exist", "correct the path"}
	}
	// The machine's folder is compiled into libpq. These are Debian's and Red Hat's.
	folders := []string{"/etc/postgresql-common", "/etc/sysconfig/pgsql"}
	if folder := os.Getenv("PGSYSCONFDIR"); folder != "" {
		folders = []string{folder}
	}
	paths := []string{cmp.Or(userFile, inHome(".pg_service.conf"))}
	for _, folder := range folders {
		paths = append(paths, filepath.Join(folder, "pg_service.conf"))
	}
	for _, path := range paths {
		if !exists(path) {
			continue
		}
		if service, err := readService(path, name); service != nil || err != nil {
			return service, err
		}
	}
	return nil, &SettingError{"service", fmt.Sprintf("is %q, and no file has a line [%[1]s]", name),
		"add it to " + strings.Join(paths, " or ")}
}

// readService is nil if the file lacks the service. The first of two sections or values counts.
func readService(path, name string) (service keywords, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, &SettingError{"service", "cannot be read", err.Error()}
	}
	for i, line := range strings.Split(string(text), "\n") {
		line = strings.TrimSpace(line)
		keyword, value, isPair := strings.Cut(line, "=")
		_, known := variables[keyword]
		_, repeated := service[keyword]
		switch {
		case service == nil && strings.HasPrefix(line, "["+name+"]"):
			service = keywords{"servicefile": path}
		case service == nil, line == "", line[0] == '#', repeated:
		case line[0] == '[':
			return service, nil
		case !isPair || !known || keyword == "service":
			return nil, &SettingError{"service", fmt.Sprintf("cannot be read at line %d of %s", i+1, path),
				"write one of libpq's keywords there as keyword=value, with no space around the ="}
		default:
			service[keyword] = value
		}
	}
	return service, nil
}

// Password is the one for a host as of now, or "" if there is none.
func (a *Address) Password(host Host) string {
	password := a.all["password"]
	if a.all["service"] != "" {
		if now, err := a.given.withDefaults(); err == nil { // a file that is being replaced keeps its last value
			password = now["password"]
		}
	}
	if password != "" {
		return password
	}
	name := cmp.Or(host.Name, host.IP)
	if name == a.driver.Host { // the default socket
		name = "localhost"
	}
	text := readPasswords(cmp.Or(a.all["passfile"], inHome(".pgpass")))
	return findPassword(text, name, strconv.Itoa(int(host.Port)), a.Database(), a.User())
}

// warned has the password files that the log has complained of.
var warned sync.Map

func readPasswords(path string) string {
	var text []byte
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist), path == os.DevNull:
		return ""
	case err != nil:
	case !info.Mode().IsRegular():
		err = errors.New("it is not a plain file")
	case info.Mode().Perm()&0o077 != 0:
		err = errors.New("other users have access to it; run chmod 600 on it")
	default:
		text, err = os.ReadFile(path)
	}
	if err == nil {
		return string(text)
	}
	if _, again := warned.LoadOrStore(path, true); !again {
		slog.Warn("ignoring the password file, as psql does", "file", path, "cause", err)
	}
	return ""
}

var passwordField = regexp.MustCompile(`^(?:\\.?|[^:\\])*`)

// findPassword returns the password of the first line whose leading fields match.
func findPassword(text string, fields ...string) string {
	for line := range strings.Lines(text) {
		rest, matches := strings.TrimRight(line, "\r\n"), !strings.HasPrefix(line, "#")
		for i := 0; matches && i < len(fields); i++ {
			rest, matches = cutField(rest, fields[i])
		}
		if matches {
			return escaped.ReplaceAllString(passwordField.FindString(rest), "$1")
		}
	}
	return ""
}

// cutField takes a field off a line, if it is want or *. As in libpq, the colons of an IPv6 address may go unescaped.
func cutField(line, want string) (rest string, matches bool) {
	if rest, matches = strings.CutPrefix(line, "*:"); matches {
		return rest, true
	}
	for _, letter := range []byte(want) {
		line = strings.TrimPrefix(line, `\`)
		if line == "" || line[0] != letter {
			return "", false
		}
		line = line[1:]
	}
	return strings.CutPrefix(line, ":")
}
