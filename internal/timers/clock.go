package timers

import (
	"sync/atomic"
	"time"
)

// clockDrift is how far the two clocks are taken to part between observations.
const clockDrift = 50 * time.Microsecond

// clock is the earlier of this machine's time and the home database's, so that
// a message is early by neither. One goroutine observes; any may read.
type clock struct {
	observed bool
	ahead    atomic.Int64 // the most by which this machine can be ahead, in nanoseconds
}

// observe takes the database's time, which it read between two local times.
func (c *clock) observe(before, database, after time.Time) {
	atLeast, atMost := before.Sub(database), after.Sub(database)
	// A slow answer says little, so the tighter bound stands unless this one contradicts it.
	if known := time.Duration(c.ahead.Load()) + clockDrift; c.observed && atLeast <= known {
		atMost = min(atMost, known)
	}
	c.observed = true
	c.ahead.Store(int64(atMost))
}

// now is in microseconds since 1970.
func (c *clock) now() int64 {
	return time.Now().Add(-max(time.Duration(c.ahead.Load()), 0)).UnixMicro()
}
