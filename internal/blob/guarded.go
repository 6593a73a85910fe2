package blob

import (
	"context"
	"errors"
	"io"
)

// Guarded returns a store that changes nothing unless allowed returns nil just before.
func Guarded(store Store, allowed func() error) Store { return guarded{store, allowed} }

type guarded struct {
	Store
	allowed func() error
}

func (g guarded) Put(ctx context.Context, key string, r io.Reader, size int64) error {
	if err := g.allowed(); err != nil {
		return err
	}
	if size < 0 { // a stream can take long, and replaces the object only at its end
		r = io.MultiReader(r, guardedEnd(g.allowed))
	}
	return g.Store.Put(ctx, key, r, size)
}

func (g guarded) Delete(ctx context.Context, key string) error {
	if err := g.allowed(); err != nil {
		return err
	}
	return g.Store.Delete(ctx, key)
}

type guardedEnd func() error

func (allowed guardedEnd) Read([]byte) (int, error) {
	if err := allowed(); err != nil {
		// Not err itself: a store would take an io.ErrUnexpectedEOF for the object's end.
		return 0, errors.New(err.Error())
	}
	return 0, io.EOF
}
