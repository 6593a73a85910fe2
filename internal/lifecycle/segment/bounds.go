package segment

import (
	"fmt"
	"regexp"
	"strings"
	"time"
)

const (
	minValue = "MINVALUE"
	maxValue = "MAXVALUE"
)

// Bounds are the ends of a range partition: each a value as text, MINVALUE or MAXVALUE.
type Bounds struct{ From, To string }

var boundsPattern = regexp.MustCompile(`^FOR VALUES FROM \(('[^']+'|[\w-]+)\) TO \(('[^']+'|[\w-]+)\)$`)

// ParseBounds reads what pg_get_expr gives for a partition with a one-column range.
func ParseBounds(text string) (Bounds, error) {
	m := boundsPattern.FindStringSubmatch(text)
	if m == nil {
		return Bounds{}, fmt.Errorf("%q is not the range of one column", text)
	}
	return Bounds{strings.Trim(m[1], "'"), strings.Trim(m[2], "'")}, nil
}

// Values lists the ends that are values.
func (b Bounds) Values() []string {
	var values []string
	for _, end := range []string{b.From, b.To} {
		if end != minValue && end != maxValue {
			values = append(values, end)
		}
	}
	return values
}

// Window is the points between the bounds.
func (a Axis) Window(b Bounds) (Window, error) {
	from, err := a.end(b.From)
	if err != nil {
		return Window{}, err
	}
	to, err := a.end(b.To)
	return Window{from, to}, err
}

func (a Axis) end(text string) (time.Time, error) {
	switch text {
	case minValue:
		return Min, nil
	case maxValue:
		return Max, nil
	}
	return a.Parse(text)
}

// Clause is the FOR VALUES clause for a window. It is "" if the column's type has no value there.
func (a Axis) Clause(w Window) string {
	from, to := a.Bound(w.From), a.Bound(w.To)
	if from == to {
		return ""
	}
	return "FOR VALUES FROM (" + from + ") TO (" + to + ")"
}
