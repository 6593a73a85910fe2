package blob

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// Tidy removes the half-written files that killed writers left beside key. The
// caller must be the only writer there. S3 shows no such objects.
func Tidy(store Store, key string) error {
	if g, ok := store.(guarded); ok {
		if err := g.allowed(); err != nil {
			return err
		}
		store = g.Store
	}
	d, local := store.(directory)
	if err := checkKey(key); err != nil || !local {
		return err
	}
	folder := filepath.Dir(d.path(key))
	entries, err := os.ReadDir(folder)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), partialPrefix) {
			err = errors.Join(err, os.Remove(filepath.Join(folder, entry.Name())))
		}
	}
	return err
}
