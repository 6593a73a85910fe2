package pg

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
)

// fileSecrets are the secrets for which libpq has no variable.
var fileSecrets = []string{"sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key"}

var quoteValue = strings.NewReplacer(`\`, `\\`, `'`, `\'`)

// WithoutSecrets is the whole address as libpq's keywords, less passwords and passphrases.
func (e Endpoint) WithoutSecrets() string {
	var pairs []string
	for _, keyword := range slices.Sorted(maps.Keys(*e.keywords)) {
		value := (*e.keywords)[keyword]
		if value == "" || strings.ContainsAny(value, " \t\n\r\v\f'\\") {
			value = "'" + quoteValue.Replace(value) + "'"
		}
		if keyword != "password" && !slices.Contains(fileSecrets, keyword) {
			pairs = append(pairs, keyword+"="+value)
		}
	}
	return strings.Join(pairs, " ")
}

// RunTool runs a libpq program such as pg_dump on this database, and returns its
// output. Every user of the machine can read a command line, so no secret is on it.
func (e Endpoint) RunTool(command *exec.Cmd) ([]byte, error) {
	command.Env = command.Environ()
	if e.config.Password != "" {
		command.Env = append(command.Env, "PGPASSWORD="+e.config.Password)
	}
	if severalHosts(e.config) {
		command.Env = append(command.Env, "PGTARGETSESSIONATTRS=primary")
	}
	var secrets string
	for _, keyword := range fileSecrets {
		if value := (*e.keywords)[keyword]; value != "" {
			secrets += keyword + "=" + value + "\n"
		}
	}
	if secrets != "" {
		file, err := namelessFile("[waybill]\n" + secrets)
		if err != nil {
			return nil, fmt.Errorf("hand over the key's passphrase: %w", err)
		}
		defer file.Close()
		command.ExtraFiles = []*os.File{file}
		command.Env = append(command.Env, "PGSERVICEFILE=/dev/fd/3", "PGSERVICE=waybill")
	}
	command.Args = append(command.Args, "--dbname="+e.WithoutSecrets())
	return command.Output()
}

// namelessFile is unlinked before it holds anything, so not even a kill leaves the text behind.
func namelessFile(text string) (*os.File, error) {
	file, err := os.CreateTemp("", "waybill")
	if err != nil {
		return nil, err
	}
	if err = os.Remove(file.Name()); err == nil {
		_, err = file.WriteAt([]byte(text), 0)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
