package trust

import "slices"

// Seat is where a database was found. A job stores it there, so a copy carries its original's and finds itself elsewhere.
// So does a promoted standby or a database that has moved: nothing tells those from a copy.
type Seat struct {
	Identity  string   `json:"identity"`
	Server    string   `json:"server"`    // one run of one server, and the database within it
	Addresses []string `json:"addresses"` // all that have led there

	// Lineage is shared by the shards that are known to belong together.
	Lineage string `json:"lineage"`
}

// Keeps reports whether a database that stored s, and is found at now, is still the one that stored it.
func (s Seat) Keeps(now Seat) bool {
	return s.Identity == now.Identity && s.samePlace(now)
}

func (s Seat) samePlace(now Seat) bool {
	return s.Server == now.Server || slices.Contains(s.Addresses, now.Addresses[0])
}

// Updated is what to store in place of s, for a database that is found at now and belongs to a lineage.
func (s Seat) Updated(now Seat, lineage string) Seat {
	if s.Keeps(now) {
		now.Addresses = slices.Compact(slices.Sorted(slices.Values(slices.Concat(s.Addresses, now.Addresses))))
	}
	now.Lineage = lineage
	return now
}
