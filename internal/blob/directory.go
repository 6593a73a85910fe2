package blob

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	// partialPrefix names a file that is still being written.
	partialPrefix = ".partial-"
	// A partial file untouched for this long belongs to a process that died.
	abandonedAfter = 24 * time.Hour
)

type directory struct{ root string }

func openDirectory(location string) (Store, error) {
	root, err := filepath.Abs(location)
	return directory{root}, err
}

func (d directory) path(key string) string { return filepath.Join(d.root, filepath.FromSlash(key)) }

func (d directory) Put(ctx context.Context, key string, r io.Reader, size int64) error {
	if err := errors.Join(checkKey(key), ctx.Err()); err != nil {
		return err
	}
	final := d.path(key)
	folder := filepath.Dir(final)
	if err := makeFolder(folder); err != nil {
		return err
	}
	file, err := os.CreateTemp(folder, partialPrefix+"*")
	if err != nil {
		return err
	}
	if err = errors.Join(fill(file, r, size), file.Close(), ctx.Err()); err == nil {
		err = os.Rename(file.Name(), final)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("write %s: %w", final, err), os.Remove(file.Name()))
	}
	return syncFolder(folder)
}

func fill(file *os.File, r io.Reader, size int64) error {
	written, err := io.Copy(file, r)
	if err != nil {
		return err
	}
	if size >= 0 && written != size {
		return fmt.Errorf("got %d bytes of %d", written, size)
	}
	return file.Sync()
}

// makeFolder is os.MkdirAll that also makes each new entry durable.
func makeFolder(folder string) error {
	if _, err := os.Stat(folder); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	parent := filepath.Dir(folder)
	if err := makeFolder(parent); err != nil {
		return err
	}
	if err := os.Mkdir(folder, 0o750); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncFolder(parent)
}

func syncFolder(folder string) error {
	file, err := os.Open(folder)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

type fileObject struct {
	*os.File
	size int64
}

func (f fileObject) Size() int64 { return f.size }

func (d directory) Open(_ context.Context, key string) (Object, error) {
	if err := checkKey(key); err != nil {
		return nil, err
	}
	file, err := os.Open(d.path(key))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s: %w", d.path(key), ErrNotFound)
	}
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return fileObject{file, info.Size()}, nil
}

func (d directory) List(ctx context.Context, prefix string) ([]Info, error) {
	if err := checkPrefix(prefix); err != nil {
		return nil, err
	}
	var found []Info
	err := fs.WalkDir(os.DirFS(d.root), path.Dir(prefix+"x"), func(key string, entry fs.DirEntry, err error) error {
		var info fs.FileInfo
		if err == nil && !entry.IsDir() && strings.HasPrefix(key, prefix) {
			info, err = entry.Info()
		}
		switch {
		case errors.Is(err, fs.ErrNotExist): // never made, or deleted during the walk
		case err != nil:
			return fmt.Errorf("list %s: %w", d.root, err)
		case info == nil:
		case !strings.HasPrefix(entry.Name(), partialPrefix):
			found = append(found, Info{Key: key, Size: info.Size(), Modified: info.ModTime()})
		case time.Since(info.ModTime()) > abandonedAfter:
			_ = os.Remove(d.path(key)) // only to free space: a reader may lack the right
		}
		return ctx.Err()
	})
	slices.SortFunc(found, func(a, b Info) int { return strings.Compare(a.Key, b.Key) })
	return found, err
}

func (d directory) Delete(_ context.Context, key string) error {
	if err := checkKey(key); err != nil {
		return err
	}
	err := os.Remove(d.path(key))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return syncFolder(filepath.Dir(d.path(key)))
}
