package segment

import (
	"fmt"
	"regexp"
	"strconv"
	"time"
)

const (
	day        = 24 * time.Hour
	longest    = 100 * 366 * day
	mostMonths = 1200
)

// Length is a segment's length on the wall clock: a day is from midnight to
// midnight, however many hours that is. Exactly one field is set.
type Length struct {
	Months int
	Span   time.Duration
}

var (
	monthsPattern = regexp.MustCompile(`^(\d{1,4})(mo|y)$`)
	daysPattern   = regexp.MustCompile(`^(\d{1,5})([dw])(\d.*)?$`)
)

// ParseLength reads a length such as 6h, 1d, 2w, 1mo or 1y.
func ParseLength(text string) (Length, error) {
	if m := monthsPattern.FindStringSubmatch(text); m != nil {
		months, _ := strconv.Atoi(m[1]) // the pattern admits only a few digits
		if m[2] == "y" {
			months *= 12
		}
		if months > 0 && months <= mostMonths {
			return Length{Months: months}, nil
		}
	}
	span, err := ParseAge(text)
	if err != nil || span%time.Minute != 0 {
		return Length{}, fmt.Errorf("%q is not a segment length: write whole minutes or more, such as 6h, 1d, 2w or 1mo", text)
	}
	return Length{Span: span}, nil
}

// ParseAge reads a positive duration such as 90m, 7d, 1d12h or 2w. A day is 24 hours.
func ParseAge(text string) (time.Duration, error) {
	var whole time.Duration
	rest := text
	if m := daysPattern.FindStringSubmatch(text); m != nil {
		days, _ := strconv.Atoi(m[1]) // the pattern admits only a few digits
		if m[2] == "w" {
			days *= 7
		}
		whole, rest = time.Duration(min(days, int(longest/day)+1))*day, m[3]+"0s"
	}
	age, err := time.ParseDuration(rest)
	if err != nil || age > longest || whole+age <= 0 || whole+age > longest {
		return 0, fmt.Errorf("%q is not a duration above zero and up to 100 years, such as 12h, 7d or 2w", text)
	}
	return whole + age, nil
}

// Valid reports whether the length could have come from ParseLength.
func (l Length) Valid() bool {
	return l.Months > 0 && l.Span == 0 || l.Months == 0 && l.Span > 0 && l.Span%time.Minute == 0
}

func (l Length) String() string {
	if l.Months > 0 {
		return strconv.Itoa(l.Months) + "mo"
	}
	return FormatAge(l.Span)
}

// FormatAge writes a duration in the largest unit that divides it.
func FormatAge(d time.Duration) string {
	switch {
	case d%day == 0:
		return fmt.Sprintf("%dd", d/day)
	case d%time.Hour == 0:
		return fmt.Sprintf("%dh", d/time.Hour)
	case d%time.Minute == 0:
		return fmt.Sprintf("%dm", d/time.Minute)
	}
	return d.String()
}
