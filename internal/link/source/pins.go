package source

import (
	"sync"

	"waybill/internal/change"
	"waybill/internal/cursor"
)

// Pins records how much of the slot's WAL each of a reader's lanes still needs.
type Pins struct {
	mu        sync.Mutex
	lanes     []pin
	handedOut change.LSN // the furthest position that the slot may have been told
}

type pin struct {
	at       change.LSN // 0 until the lane's cursor has been read: it may need everything
	landmark cursor.Landmark
	fed      bool // a stream is feeding the lane
	givenUp  bool // the WAL budget has overruled the pin, so the lane will recover
}

func newPins(lanes int) *Pins { return &Pins{lanes: make([]pin, lanes)} }

// Confirmable is how far the slot may move.
func (p *Pins) Confirmable() change.LSN {
	p.mu.Lock()
	defer p.mu.Unlock()
	var lowest change.LSN
	first := true
	for _, lane := range p.lanes {
		if !lane.givenUp && (first || lane.at < lowest) {
			lowest, first = lane.at, false
		}
	}
	p.handedOut = max(p.handedOut, lowest)
	return lowest
}

// HoldSlot pins a lane where the slot stands, counting a confirmation still on its way.
func (p *Pins) HoldSlot(lane int, confirmed change.LSN) change.LSN {
	p.mu.Lock()
	defer p.mu.Unlock()
	at := max(confirmed, p.handedOut)
	p.lanes[lane].at, p.lanes[lane].givenUp = at, false
	return at
}

// Move records a position that is durable on the lane's target.
func (p *Pins) Move(lane int, at change.LSN, mark cursor.Landmark) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lanes[lane].at, p.lanes[lane].landmark = max(at, p.lanes[lane].at), mark
}

// SetFed reports false for a lane that was given up, since the slot may have passed what it needs.
func (p *Pins) SetFed(lane int, fed bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lanes[lane].fed = fed && !p.lanes[lane].givenUp
	return !p.lanes[lane].givenUp
}

// AllFed reports that no absent lane holds the slot back.
func (p *Pins) AllFed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, lane := range p.lanes {
		if !lane.fed && !lane.givenUp {
			return false
		}
	}
	return true
}

// GiveUpUnfed frees the WAL that only absent lanes need. It reports false if
// there are none, or if no lane would be left to move the slot.
func (p *Pins) GiveUpUnfed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	var fed, freed bool
	for _, lane := range p.lanes {
		fed = fed || lane.fed
	}
	for i := range p.lanes {
		if lane := &p.lanes[i]; fed && !lane.fed && !lane.givenUp {
			lane.givenUp, freed = true, true
		}
	}
	return freed
}

// Global is the oldest landmark of all lanes, given one lane's newest. It reports false while any is unknown.
func (p *Pins) Global(lane int, own cursor.Landmark) (cursor.Landmark, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, other := range p.lanes {
		if i != lane && other.landmark.Horizon < own.Horizon {
			own = other.landmark
		}
	}
	return own, own.Horizon != 0
}

// Heartbeats lists those that the lanes' cursors rest on, with "" for one that is not known.
func (p *Pins) Heartbeats() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	ids := make([]string, len(p.lanes))
	for i, lane := range p.lanes {
		ids[i] = lane.landmark.Heartbeat
	}
	return ids
}
