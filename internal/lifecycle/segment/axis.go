package segment

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"strconv"
	"strings"
	"time"
)

// Kind is the type of a time column.
type Kind int

// The types that a table can be partitioned by.
const (
	Timestamptz Kind = iota + 1
	Timestamp
	Date
	Int4
	Int8
)

// Axis says how one column's values stand for times. Its methods speak in
// points: for timestamp and date a point is the wall clock in Zone, written
// as a time in UTC, and for the other kinds it is the moment itself.
type Axis struct {
	Column string // quoted for SQL
	Kind   Kind
	Unit   time.Duration // of an epoch integer
	Zone   *time.Location
}

// Epoch reports whether the column is an integer.
func (a Axis) Epoch() bool { return a.Kind == Int4 || a.Kind == Int8 }

func (a Axis) local() bool { return a.Kind == Timestamp || a.Kind == Date }

// Grid is the grid of points for segments of the given length.
func (a Axis) Grid(length Length) Grid {
	if a.local() {
		return Grid{length, time.UTC}
	}
	return Grid{length, a.Zone}
}

// Point is the point for a moment.
func (a Axis) Point(moment time.Time) time.Time {
	if a.local() && !open(moment) {
		return wallClock(moment, a.Zone)
	}
	return moment.UTC()
}

// Moment is the moment for a point.
func (a Axis) Moment(point time.Time) time.Time {
	if a.local() && !open(point) {
		return instant(point, a.Zone)
	}
	return point.UTC()
}

// Points is Point for both ends of a window.
func (a Axis) Points(w Window) Window { return Window{a.Point(w.From), a.Point(w.To)} }

// Moments is Moment for both ends of a window.
func (a Axis) Moments(w Window) Window { return Window{a.Moment(w.From), a.Moment(w.To)} }

// Name names a window by the wall clock at its start, such as 20260601 or 2026060118.
func (a Axis) Name(w Window) string {
	if !w.From.After(Min) {
		return "00000000"
	}
	wall := w.From.UTC()
	if !a.local() {
		wall = wallClock(wall, a.Zone)
	}
	name := wall.Format("20060102150405")
	for len(name) > len("20060102") && strings.HasSuffix(name, "00") {
		name = strings.TrimSuffix(name, "00")
	}
	return name
}

// ParseName returns the wall clock at which a segment of that Name starts.
func ParseName(name string) (time.Time, error) {
	const layout = "20060102150405"
	return time.Parse(layout[:min(len(name), len(layout))], name)
}

// Parse reads a value as PostgreSQL writes it under Waybill's pinned settings.
func (a Axis) Parse(text string) (time.Time, error) {
	if a.Epoch() {
		return a.parseEpoch(text)
	}
	switch {
	case text == "-infinity" || strings.HasSuffix(text, " BC"):
		return Min, nil
	case text == "infinity" || strings.IndexByte(text, '-') > len("9999"):
		return Max, nil
	}
	t, err := time.Parse(layouts[a.Kind], text)
	if err != nil {
		return time.Time{}, fmt.Errorf("%q is not a time", text)
	}
	return clamp(t.UTC()), nil
}

var layouts = [...]string{
	Timestamptz: "2006-01-02 15:04:05.999999-07",
	Timestamp:   "2006-01-02 15:04:05.999999",
	Date:        time.DateOnly,
}

func (a Axis) parseEpoch(text string) (time.Time, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return time.Time{}, fmt.Errorf("%q is not an integer", text)
	}
	perSecond := int64(time.Second / a.Unit)
	seconds := min(max(n/perSecond, Min.Unix()), Max.Unix()+1)
	return clamp(time.Unix(seconds, n%perSecond*int64(a.Unit)).UTC()), nil
}

// Bound is the SQL for the first value at or after a point, as a partition bound.
func (a Axis) Bound(point time.Time) string {
	switch {
	case !point.After(Min):
		return minValue
	case !point.Before(Max):
		return maxValue
	case a.Epoch():
		return a.epochBound(point)
	case a.Kind == Date:
		point = point.Add(day - time.Nanosecond)
	default:
		point = point.Add(time.Microsecond - time.Nanosecond)
	}
	return "'" + point.UTC().Format(layouts[a.Kind]) + "'"
}

func (a Axis) epochBound(point time.Time) string {
	n := big.NewInt(point.Unix())
	n.Mul(n, big.NewInt(int64(time.Second/a.Unit)))
	n.Add(n, big.NewInt(int64((time.Duration(point.Nanosecond())+a.Unit-1)/a.Unit)))
	switch fits := n.IsInt64() && (a.Kind == Int8 || n.Int64() >= math.MinInt32 && n.Int64() <= math.MaxInt32); {
	case fits:
		return "'" + n.String() + "'"
	case n.Sign() < 0:
		return minValue
	}
	return maxValue
}

// Where is the SQL condition for the rows in a window.
func (a Axis) Where(w Window) string {
	from, to := a.Bound(w.From), a.Bound(w.To)
	if from == maxValue || to == minValue {
		return "false"
	}
	condition := a.Column + " IS NOT NULL"
	if from != minValue {
		condition = a.Column + " >= " + from
	}
	if to != maxValue {
		condition += " AND " + a.Column + " < " + to
	}
	return condition
}

// ErrNoUnit reports that integers do not look like times in any one unit.
var ErrNoUnit = errors.New("the values are not times between 1990 and 2200 in any one unit")

// GuessUnit finds the unit in which all values but zero are times between 1990
// and 2200. Those spans are far apart for the four units, so at most one fits.
// With no values to go by it returns zero.
func GuessUnit(values []string) (time.Duration, error) {
	var found time.Duration
	for _, text := range values {
		if text == "0" {
			continue
		}
		unit := unitOf(text)
		if unit == 0 || found != 0 && unit != found {
			return 0, ErrNoUnit
		}
		found = unit
	}
	return found, nil
}

func unitOf(text string) time.Duration {
	for unit := time.Second; unit > 0; unit /= 1000 {
		t, err := Axis{Kind: Int8, Unit: unit}.Parse(text)
		if err == nil && t.Year() >= 1990 && t.Year() < 2200 {
			return unit
		}
	}
	return 0
}
