// Package blob keeps immutable objects in a directory or on S3-compatible storage,
// and logs in local files.
//
// Invariant: an object is whole or absent, and durable once Put has returned.
// ErrNotFound means that the store answered and has no such object; a failure
// to ask is never reported that way.
package blob

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"time"
)

// ErrNotFound reports that a store has no object under a key.
var ErrNotFound = errors.New("no such object")

// ErrArchived reports an object that exists, but cannot be read until someone restores it.
var ErrArchived = errors.New("the object is in an archive class such as Glacier; restore it first, as with aws s3api restore-object")

// Store holds objects under keys: relative paths with forward slashes and no
// empty, "." or ".." element. Its methods are safe for concurrent use.
type Store interface {
	// Put stores r under key, replacing any object there. size is -1 if unknown.
	Put(ctx context.Context, key string, r io.Reader, size int64) error
	// Open returns an object, whose reads last as long as ctx.
	Open(ctx context.Context, key string) (Object, error)
	// List returns the objects whose keys start with prefix, in key order.
	List(ctx context.Context, prefix string) ([]Info, error)
	// Delete removes an object. Deleting one that is absent succeeds.
	Delete(ctx context.Context, key string) error
}

// Object is an open object.
type Object interface {
	io.ReaderAt
	io.Closer
	Size() int64
}

// Info describes a stored object.
type Info struct {
	Key      string
	Size     int64
	Modified time.Time
}

// Open addresses a directory, or s3://bucket/prefix. It contacts nothing and
// creates nothing: a directory is made by the first Put.
func Open(_ context.Context, location string) (Store, error) {
	scheme, rest, isURL := strings.Cut(location, "://")
	switch {
	case isURL && scheme == "s3":
		return openS3(rest)
	case isURL:
		return nil, fmt.Errorf("a store cannot be a %s:// address; name a directory, or s3://bucket/prefix", scheme)
	case location == "":
		return nil, errors.New("a store needs a location; name a directory, or s3://bucket/prefix")
	}
	return openDirectory(location)
}

// Read returns the whole of an object.
func Read(ctx context.Context, store Store, key string) ([]byte, error) {
	object, err := store.Open(ctx, key)
	if err != nil {
		return nil, err
	}
	data := make([]byte, object.Size())
	_, err = io.ReadFull(io.NewSectionReader(object, 0, object.Size()), data)
	if err = errors.Join(err, object.Close()); err != nil {
		return nil, fmt.Errorf("read %s: %w", key, err)
	}
	return data, nil
}

func checkKey(key string) error {
	if !fs.ValidPath(key) || key == "." || strings.ContainsRune(key, 0) {
		return fmt.Errorf("%q is not an object key: it must be a relative path that stays inside the store", key)
	}
	return nil
}

// checkPrefix accepts any start of a valid key.
func checkPrefix(prefix string) error {
	if checkKey(prefix+"x") != nil {
		return fmt.Errorf("%q is not the start of an object key", prefix)
	}
	return nil
}
