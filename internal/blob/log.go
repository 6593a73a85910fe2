package blob

import (
	"errors"
	"io"
	"os"
	"path/filepath"
)

// Log is a private local file that grows. What was written is durable once Sync has returned.
type Log interface {
	io.WriteCloser
	Sync() error
	Name() string // its path
}

// CreateLog starts a Log in a folder of root. The last "*" in name is replaced, so that the file is a new one.
func CreateLog(root, folder, name string) (Log, error) {
	folder = filepath.Join(root, folder)
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(folder, name)
	if err != nil {
		return nil, err
	}
	// The file's name is durable only with its folder, which may be new as well, like root.
	for _, path := range []string{folder, root, filepath.Join(root, "..")} {
		// A folder that we may not read is not one that we just made.
		if err := syncFolder(filepath.Clean(path)); err != nil && !errors.Is(err, os.ErrPermission) {
			return nil, errors.Join(err, file.Close())
		}
	}
	return file, nil
}
