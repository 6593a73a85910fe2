// Package config reads waybill.yaml.
//
// Invariant: a file is either understood in full or refused with the line and
// the likely fix. No message repeats text that could be a password.
package config

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"waybill/internal/lifecycle"
	"waybill/internal/link"
	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/timers"
)

const (
	// DefaultPath is the file that commands read when none is named.
	DefaultPath = "waybill.yaml"

	// DefaultDataDir holds the spool, ledgers, archives and reports.
	DefaultDataDir = "waybill-data"

	// MaxFileBytes is the size of the largest file that Load reads.
	MaxFileBytes = 1 << 20
)

// File is a checked waybill.yaml. Its paths are absolute, and its lists are in
// the order of the file.
type File struct {
	Path    string
	DataDir string
	Node    string // "" lets the node name itself

	Sites  map[string]site.Site
	Links  []link.Spec
	Groups []lifecycle.Spec
	Topics []timers.Spec

	Console Console
	Etcd    *Etcd // nil if nodes do not share out their work
}

// Load reads and checks a file. It connects to nothing.
func Load(path string) (*File, error) {
	data, err := readLimited(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, data)
}

// Parse is Load for contents that were read from path.
func Parse(path string, data []byte) (*File, error) {
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, fmt.Errorf("find the folder of %s: %w", path, err)
	}
	doc := &document{path: path, dir: dir}
	f := &File{Path: path}
	f.read(doc.parse(data))
	if doc.err != nil {
		return nil, doc.err
	}
	return f, nil
}

func (f *File) read(root value) {
	top := root.fields("data_dir", "node", "listen", "console", "etcd", "sites", "links", "groups", "lifecycle", "topics")
	f.DataDir = top.get("data_dir").pathOr(DefaultDataDir)
	f.Node = top.get("node").text()
	f.Console = readConsole(top.get("listen"), top.get("console"))
	f.Etcd = readEtcd(top.get("etcd"))

	f.readSites(top.require("sites"))

	f.readLinks(top.get("links"))
	f.readGroups(top.get("groups"), top.get("lifecycle"))
	f.readTopics(top.get("topics"))
}

func readLimited(path string) ([]byte, error) {
	failure := &pg.UserError{What: "cannot read " + path, Next: "name the file with -c"}
	if _, isURL := urlScheme(path); isURL {
		failure.What, failure.Cause, failure.Next = "cannot read the file", "-c was given a URL", "give URLs with --from and --to"
		return nil, failure
	}
	var data []byte
	file, err := os.Open(path)
	if err == nil {
		data, err = io.ReadAll(io.LimitReader(file, MaxFileBytes+1))
		err = errors.Join(err, file.Close())
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		failure.Err = pathErr.Err
		if errors.Is(err, fs.ErrNotExist) {
			failure.Next += ", or write one with waybill init"
		}
		return nil, failure
	}
	if len(data) > MaxFileBytes {
		failure.Cause, failure.Next = "it is larger than the limit of 1 MiB", "check that this is the right file"
		return nil, failure
	}
	return data, err
}
