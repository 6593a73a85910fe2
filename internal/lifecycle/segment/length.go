package segment

import (
	"fmt"
	"time"
)

const day = 24 * time.Hour

// Length is a segment's length on the wall clock: a day is from midnight to
// midnight, however many hours that is. Exactly one field is set.
type Length struct {
	Months int
	Span   time.Duration
}

// Valid reports whether the length is whole months or whole minutes.
func (l Length) Valid() bool {
	return l.Months > 0 && l.Span == 0 || l.Months == 0 && l.Span > 0 && l.Span%time.Minute == 0
}

// Longest is the most that a segment can span on the wall clock.
func (l Length) Longest() time.Duration { return l.Span + time.Duration(l.Months)*31*day }

func (l Length) String() string {
	switch {
	case l.Months > 0:
		return fmt.Sprintf("%dmo", l.Months)
	case l.Span%day == 0:
		return fmt.Sprintf("%dd", l.Span/day)
	case l.Span%time.Hour == 0:
		return fmt.Sprintf("%dh", l.Span/time.Hour)
	case l.Span%time.Minute == 0:
		return fmt.Sprintf("%dm", l.Span/time.Minute)
	}
	return l.Span.String()
}
