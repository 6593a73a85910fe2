package segment

import "time"

// Grid cuts time into cells of one Length, counted on Zone's wall clock from
// the start of 1970.
type Grid struct {
	Length Length
	Zone   *time.Location
}

// Cell is the cell that holds t. One cell holds everything before the year 1,
// and one everything from the year 10000.
func (g Grid) Cell(t time.Time) Window {
	switch {
	case t.Year() < 1:
		t = time.Date(0, 12, 31, 23, 59, 59, 0, time.UTC)
	case !t.Before(Max):
		t = Max.Add(-time.Second)
	}
	// In the hour that autumn repeats, the wall clock points at a cell that has already ended.
	i := g.index(wallClock(t, g.Zone))
	for !g.boundary(i + 1).After(t) {
		i++
	}
	return Window{clamp(g.boundary(i)), clamp(g.boundary(i + 1))}
}

func (g Grid) index(wall time.Time) int64 {
	if g.Length.Months > 0 {
		return floorDiv(int64(wall.Year()-1970)*12+int64(wall.Month()-1), int64(g.Length.Months))
	}
	return floorDiv(wall.Unix(), int64(g.Length.Span/time.Second))
}

func (g Grid) boundary(i int64) time.Time {
	if g.Length.Months > 0 {
		return instant(time.Date(1970, time.Month(1+i*int64(g.Length.Months)), 1, 0, 0, 0, 0, time.UTC), g.Zone)
	}
	return instant(time.Unix(i*int64(g.Length.Span/time.Second), 0), g.Zone)
}

// wallClock is what zone's clocks show at t, as a time in UTC.
func wallClock(t time.Time, zone *time.Location) time.Time {
	_, offset := t.In(zone).Zone()
	return t.UTC().Add(time.Duration(offset) * time.Second)
}

// instant is the first moment at which zone's clocks show wall or later.
// Unlike time.Date it never goes backwards where the clocks skip or repeat.
func instant(wall time.Time, zone *time.Location) time.Time {
	for t := wall.Add(-2 * day).In(zone); ; {
		_, offset := t.Zone()
		_, end := t.ZoneBounds()
		if !end.IsZero() && !end.After(t) {
			// ZoneBounds ends a leap year a day early where it extrapolates a zone's rules.
			end = t.Add(day)
		}
		moment := wall.Add(-time.Duration(offset) * time.Second)
		if moment.Before(t) {
			return t.UTC()
		}
		if end.IsZero() || moment.Before(end) {
			return moment.UTC()
		}
		t = end.In(zone)
	}
}

func floorDiv(a, b int64) int64 {
	if a%b < 0 {
		return a/b - 1
	}
	return a / b
}
