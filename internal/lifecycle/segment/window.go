// Package segment is the arithmetic of time segments: their lengths, their
// boundaries in a time zone, and how a column's values stand for times. It
// does no I/O and reads no clock.
//
// Invariant: a grid's cells cover all time without overlap, so every row
// belongs to exactly one.
package segment

import (
	"slices"
	"time"
)

// Min and Max stand for MINVALUE and MAXVALUE, the infinities, and any time
// outside the years 1 to 9999.
var (
	Min = time.Date(0, 1, 1, 0, 0, 0, 0, time.UTC)
	Max = time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC)
)

// Window is the interval [From, To).
type Window struct{ From, To time.Time }

// Always holds every finite time.
var Always = Window{Min, Max}

// Empty reports that the window holds no time.
func (w Window) Empty() bool { return !w.From.Before(w.To) }

// Contains reports whether t is in the window.
func (w Window) Contains(t time.Time) bool { return !t.Before(w.From) && t.Before(w.To) }

// Equal reports whether both windows have the same ends.
func (w Window) Equal(other Window) bool { return w.From.Equal(other.From) && w.To.Equal(other.To) }

// Overlaps reports whether some time is in both windows.
func (w Window) Overlaps(other Window) bool { return !w.Intersect(other).Empty() }

// Intersect is what both windows hold.
func (w Window) Intersect(other Window) Window {
	if other.From.After(w.From) {
		w.From = other.From
	}
	if other.To.Before(w.To) {
		w.To = other.To
	}
	return w
}

// Compare orders windows by start, and then by end.
func (w Window) Compare(other Window) int {
	if c := w.From.Compare(other.From); c != 0 {
		return c
	}
	return w.To.Compare(other.To)
}

// Without lists, in order, the pieces of w that no taken window covers.
func (w Window) Without(taken []Window) []Window {
	var free []Window
	for _, t := range slices.SortedFunc(slices.Values(taken), Window.Compare) {
		if !t.Overlaps(w) {
			continue
		}
		if t.From.After(w.From) {
			free = append(free, Window{w.From, t.From})
		}
		w.From = t.To
	}
	if !w.Empty() {
		free = append(free, w)
	}
	return free
}

func clamp(t time.Time) time.Time {
	switch {
	case t.Year() < 1:
		return Min
	case !t.Before(Max):
		return Max
	}
	return t
}

func open(t time.Time) bool { return !t.After(Min) || !t.Before(Max) }

// Seconds is the window's ends in Unix time, rounded outwards.
func (w Window) Seconds() (from, to int64) {
	return w.From.Unix(), w.To.Add(time.Second - time.Nanosecond).Unix()
}

// Between is the window whose ends are given in Unix time.
func Between(from, to int64) Window { return Window{time.Unix(from, 0).UTC(), time.Unix(to, 0).UTC()} }
