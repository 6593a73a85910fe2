package proxy

import "sync"

// Chain counts round trips in a row: what a distant server's delay would be multiplied by.
// A question is one longer than the longest that has been answered, on any connection,
// so questions that are under way together count once. It reads no clock.
type Chain struct {
	mu      sync.Mutex
	longest int
}

// Length is the longest chain so far.
func (c *Chain) Length() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.longest
}

// follow returns what one connection calls when its client speaks, and when its server does.
func (c *Chain) follow() (asked, answered func()) {
	var open int // the unanswered question's place in the chain, or 0
	asked = func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if open == 0 {
			open = c.longest + 1
		}
	}
	answered = func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.longest, open = max(c.longest, open), 0
	}
	return asked, answered
}
