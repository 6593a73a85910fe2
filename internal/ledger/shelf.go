package ledger

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"

	"waybill/internal/blob"
	"waybill/internal/bucket"
)

const (
	blockCacheBytes = 16 << 20
	indexCacheBytes = 8 << 20
)

// Shelf is one topic's ledgers in a store. It is safe for concurrent use.
type Shelf struct {
	store   blob.Store
	prefix  string
	indexes *cache[Ref, *index]
	blocks  *cache[blockKey, []Message]
}

type blockKey struct {
	Ref
	number int
}

// NewShelf keeps ledgers under a prefix, which ends in a slash.
func NewShelf(store blob.Store, prefix string) *Shelf {
	return &Shelf{store, prefix, newCache[Ref, *index](indexCacheBytes), newCache[blockKey, []Message](blockCacheBytes)}
}

func (s *Shelf) key(ref Ref) string { return s.prefix + ref.String() }

func (s *Shelf) failure(ref Ref, err error) error {
	if errors.Is(err, blob.ErrNotFound) {
		err = fmt.Errorf("%w: it is missing from the store", ErrDamaged)
	}
	if err != nil {
		return fmt.Errorf("ledger %s: %w", s.key(ref), err)
	}
	return nil
}

// Write stores a ledger, reads it back, and returns its size.
func (s *Shelf) Write(ctx context.Context, l *Ledger) (int64, error) {
	if err := l.check(); err != nil {
		return 0, err
	}
	object, err := encode(l)
	if err == nil {
		err = s.store.Put(ctx, s.key(l.Ref), bytes.NewReader(object), int64(len(object)))
	}
	if err != nil {
		return 0, s.failure(l.Ref, err)
	}
	stored, err := blob.Read(ctx, s.store, s.key(l.Ref))
	if err == nil && !bytes.Equal(stored, object) {
		err = errors.New("the store returned other bytes than it was given")
	}
	return int64(len(object)), s.failure(l.Ref, err)
}

// Read returns a whole ledger from the store, having checked every byte.
func (s *Shelf) Read(ctx context.Context, ref Ref) (*Ledger, error) {
	object, err := blob.Read(ctx, s.store, s.key(ref))
	if err != nil {
		return nil, s.failure(ref, err)
	}
	l, err := decode(object, ref)
	return l, s.failure(ref, err)
}

// Entries indexes a ledger for a tracker, without reading its messages.
func (s *Shelf) Entries(ctx context.Context, ref Ref) (entries []bucket.Entry, err error) {
	err = s.with(ctx, ref, func(object blob.Object, x *index) error {
		d, err := x.schedule.Read(object)
		if err == nil {
			entries, err = decodeSchedule(d, ref.ID)
		}
		return err
	})
	return entries, err
}

// Cached returns a message if that needs no I/O. The caller must not change its bytes.
func (s *Shelf) Cached(ref Ref, message uint32) (Message, bool) {
	if x, found := s.indexes.get(ref); found {
		number := x.blockOf(message)
		if messages, found := s.blocks.get(blockKey{ref, number}); found && int(message) < x.count {
			return messages[message-x.blocks[number].first], true
		}
	}
	return Message{}, false
}

// Message returns one message. The caller must not change its bytes.
func (s *Shelf) Message(ctx context.Context, ref Ref, message uint32) (Message, error) {
	m, found := s.Cached(ref, message)
	if found {
		return m, nil
	}
	err := s.with(ctx, ref, func(object blob.Object, x *index) error {
		number := x.blockOf(message)
		if number < 0 || int(message) >= x.count {
			return fmt.Errorf("%w: it has no message %d", ErrDamaged, message)
		}
		messages, err := x.blocks[number].read(object)
		if err != nil {
			return err
		}
		size := 0
		for _, m := range messages {
			size += m.Size()
		}
		s.blocks.put(blockKey{ref, number}, messages, size)
		m = messages[message-x.blocks[number].first]
		return nil
	})
	return m, err
}

func (s *Shelf) with(ctx context.Context, ref Ref, use func(blob.Object, *index) error) error {
	object, err := s.store.Open(ctx, s.key(ref))
	if err != nil {
		return s.failure(ref, err)
	}
	x, found := s.indexes.get(ref)
	if !found {
		x, err = readIndex(object, object.Size(), ref)
	}
	if err == nil {
		s.indexes.put(ref, x, 256+24*len(x.blocks))
		err = use(object, x)
	}
	return s.failure(ref, errors.Join(err, object.Close()))
}

// List returns the size of every ledger in the store.
func (s *Shelf) List(ctx context.Context) (map[Ref]int64, error) {
	objects, err := s.store.List(ctx, s.prefix)
	if err != nil {
		return nil, fmt.Errorf("list ledgers: %w", err)
	}
	sizes := make(map[Ref]int64, len(objects))
	for _, object := range objects {
		if ref, ok := parseRef(strings.TrimPrefix(object.Key, s.prefix)); ok {
			sizes[ref] = object.Size
		}
	}
	return sizes, nil
}

// Tidy removes what killed writers left half written. Nothing else may be writing.
func (s *Shelf) Tidy() error { return blob.Tidy(s.store, s.prefix+rollName) }

// Delete removes a ledger, if it exists.
func (s *Shelf) Delete(ctx context.Context, ref Ref) error {
	return s.failure(ref, s.store.Delete(ctx, s.key(ref)))
}
