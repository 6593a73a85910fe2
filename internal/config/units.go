package config

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var (
	// A comma or a point before three digits means different things in different countries.
	countPattern = regexp.MustCompile(`^\+?\d+(_\d+)*$`)
	quantity     = regexp.MustCompile(`^(\d+(?:\.\d+)?) *([a-zµ]*) *`)
)

// As in postgresql.conf, 1GB is 1024MB.
var sizeUnits = map[string]float64{
	"b": 1,
	"k": 1 << 10, "kb": 1 << 10, "ki": 1 << 10, "kib": 1 << 10,
	"m": 1 << 20, "mb": 1 << 20, "mi": 1 << 20, "mib": 1 << 20,
	"g": 1 << 30, "gb": 1 << 30, "gi": 1 << 30, "gib": 1 << 30,
	"t": 1 << 40, "tb": 1 << 40, "ti": 1 << 40, "tib": 1 << 40,
}

const day = 24 * time.Hour

var durationUnits = map[string]time.Duration{
	"ms": time.Millisecond,
	"s":  time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hr": time.Hour, "hrs": time.Hour, "hour": time.Hour, "hours": time.Hour,
	"d": day, "day": day, "days": day,
	"w": 7 * day, "week": 7 * day, "weeks": 7 * day,
	// Away from a calendar these are as long as they can be, so that nothing expires early.
	"mo": 31 * day, "month": 31 * day, "months": 31 * day,
	"y": 366 * day, "year": 366 * day, "years": 366 * day,
}

// ParseCount reads a whole number that is not negative.
func ParseCount(text string) (int64, error) {
	trimmed := strings.TrimSpace(text)
	n, err := strconv.ParseInt(strings.ReplaceAll(trimmed, "_", ""), 10, 64)
	if err != nil || !countPattern.MatchString(trimmed) {
		return 0, fmt.Errorf("%s is not a whole number of 0 or more; write digits only, such as 5000", show(text, "this"))
	}
	return n, nil
}

// ParseSize reads a positive number of bytes, such as 64MiB, 1.5 GB or 1048576.
func ParseSize(text string) (int64, error) {
	lower := strings.ToLower(strings.TrimSpace(text))
	if match := quantity.FindStringSubmatch(lower); match != nil && match[0] == lower {
		number, err := strconv.ParseFloat(match[1], 64)
		bytes := number * sizeUnits[match[2]]
		if match[2] == "" {
			if number > 0 && number < 1<<10 {
				return 0, fmt.Errorf("%s has no unit; write %sMiB or %[2]sGiB", show(text, "this"), match[1])
			}
			bytes = number
		}
		if err == nil && bytes >= 1 && bytes < math.MaxInt64 {
			return int64(bytes), nil
		}
	}
	return 0, fmt.Errorf("%s is not a size; write a number above 0 and one of KiB, MiB, GiB and TiB, such as 64MiB", show(text, "this"))
}

// ParseWALLimit is ParseSize for a limit on WAL. PostgreSQL's own settings count
// that in megabytes, and as bytes such a number would give up the slot at once.
func ParseWALLimit(text string) (int64, error) {
	const walFile = 16 << 20
	number, err := ParseCount(text)
	if err == nil && number > 0 && number < walFile {
		return 0, fmt.Errorf("%s has no unit, and as bytes it is less than one WAL file; write %dMiB", show(text, "this"), number)
	}
	return ParseSize(text)
}

// ParseDuration reads a positive length of time, such as 90s, 1h30m or 7d.
func ParseDuration(text string) (time.Duration, error) {
	trimmed := strings.TrimSpace(text)
	if strings.HasSuffix(trimmed, "M") {
		return 0, fmt.Errorf("%s could be minutes or months; write m for minutes, or mo for months", show(text, "this"))
	}
	var total float64
	for rest := strings.ToLower(trimmed); rest != ""; {
		match := quantity.FindStringSubmatch(rest)
		if match == nil || durationUnits[match[2]] == 0 {
			return 0, notDuration(text)
		}
		number, err := strconv.ParseFloat(match[1], 64)
		if err != nil {
			return 0, notDuration(text)
		}
		total += number * float64(durationUnits[match[2]])
		rest = rest[len(match[0]):]
	}
	if total < 1 || total >= math.MaxInt64 {
		return 0, notDuration(text)
	}
	return time.Duration(math.Round(total)), nil
}

func notDuration(text string) error {
	return fmt.Errorf("%s is not a duration; write a number above 0 and one of ms, s, m, h, d, w, mo and y, such as 90s or 7d", show(text, "this"))
}
