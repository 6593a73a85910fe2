package ledger

import (
	"container/list"
	"sync"
)

// cache keeps the most recently used values, up to a number of bytes.
type cache[K comparable, V any] struct {
	mu    sync.Mutex
	room  int
	order list.List // of cached, most recent first
	items map[K]*list.Element
}

type cached[K comparable, V any] struct {
	key   K
	value V
	bytes int
}

func newCache[K comparable, V any](bytes int) *cache[K, V] {
	return &cache[K, V]{room: bytes, items: map[K]*list.Element{}}
}

func (c *cache[K, V]) get(key K) (value V, found bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	element := c.items[key]
	if element == nil {
		return value, false
	}
	c.order.MoveToFront(element)
	return element.Value.(cached[K, V]).value, true
}

func (c *cache[K, V]) put(key K, value V, bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.items[key] != nil {
		return
	}
	c.items[key] = c.order.PushFront(cached[K, V]{key, value, bytes})
	for c.room -= bytes; c.room < 0; {
		oldest := c.order.Remove(c.order.Back()).(cached[K, V])
		delete(c.items, oldest.key)
		c.room += oldest.bytes
	}
}
