package keyspace

import (
	"bytes"
	"fmt"
	"math"
	"time"
)

// PostgreSQL counts days and microseconds from the year 2000, and keeps the
// extremes of each integer for the infinities.
const (
	epochUnix     = 946_684_800
	secondsPerDay = 86_400
	microsPerSec  = 1_000_000
	microsPerDay  = secondsPerDay * microsPerSec

	firstDay         = -2_451_545    // 4714-11-24 BC
	lastDateDay      = 2_145_031_948 // 5874897-12-31
	lastTimestampDay = 106_751_982   // 294276-12-31
)

func (t Type) infinity() int64 {
	if t == Date {
		return math.MaxInt32
	}
	return math.MaxInt64
}

// parseTime reads PostgreSQL's ISO output, and RFC 3339. No zone means UTC.
func (t Type) parseTime(text []byte) (int64, bool) {
	switch string(text) {
	case "infinity":
		return t.infinity(), true
	case "-infinity":
		return -t.infinity() - 1, true
	}
	text, bc := bytes.CutSuffix(text, []byte(" BC"))
	s := scanner{rest: text}
	day := s.date(bc)
	var micros, offset int64
	if s.skip(' ') || s.skip('T') {
		micros, offset = s.clock(), s.zone()
	}
	switch {
	case s.failed || len(s.rest) > 0 || day < firstDay:
		return 0, false
	case t == Date:
		return day, day <= lastDateDay
	case t == TimestampTZ:
		micros -= offset * microsPerSec
	}
	micros += day * microsPerDay
	return micros, day <= lastTimestampDay && firstDay*microsPerDay <= micros && micros < (lastTimestampDay+1)*microsPerDay
}

// scanner reads the fields of a time, and remembers whether any was malformed.
type scanner struct {
	rest   []byte
	failed bool
}

func (s *scanner) skip(c byte) bool {
	found := len(s.rest) > 0 && s.rest[0] == c
	if found {
		s.rest = s.rest[1:]
	}
	return found
}

func (s *scanner) number(fewest, most int, limit int64) (n int64) {
	digits := 0
	for ; digits < min(most, len(s.rest)) && s.rest[digits]-'0' < 10; digits++ {
		n = n*10 + int64(s.rest[digits]-'0')
	}
	s.rest = s.rest[digits:]
	s.failed = s.failed || digits < fewest || n > limit
	return n
}

// field reads the two digits after a separator.
func (s *scanner) field(separator byte, limit int64) int64 {
	s.failed = !s.skip(separator) || s.failed
	return s.number(2, 2, limit)
}

func (s *scanner) date(bc bool) (day int64) {
	year, month, dayOfMonth := s.number(4, 7, math.MaxInt32), s.field('-', 12), s.field('-', 31)
	s.failed = s.failed || year == 0 || month == 0
	if bc {
		year = 1 - year
	}
	date := time.Date(int(year), time.Month(month), int(dayOfMonth), 0, 0, 0, 0, time.UTC)
	s.failed = s.failed || date.Day() != int(dayOfMonth)
	return (date.Unix() - epochUnix) / secondsPerDay
}

func (s *scanner) clock() (micros int64) {
	seconds := s.number(2, 2, 23)*3600 + s.field(':', 59)*60
	if s.skip(':') {
		seconds += s.number(2, 2, 59)
	}
	if s.skip('.') {
		before := len(s.rest)
		micros = s.number(1, 6, microsPerSec)
		for range 6 - (before - len(s.rest)) {
			micros *= 10
		}
	}
	return seconds*microsPerSec + micros
}

func (s *scanner) zone() (seconds int64) {
	west := s.skip('-')
	if !west && !s.skip('+') {
		s.skip('Z')
		return 0
	}
	seconds = s.number(2, 2, 15) * 3600
	for unit := int64(60); unit > 0 && s.skip(':'); unit /= 60 {
		seconds += s.number(2, 2, 59) * unit
	}
	if west {
		return -seconds
	}
	return seconds
}

func (t Type) formatTime(n int64) string {
	switch n {
	case t.infinity():
		return "infinity"
	case -t.infinity() - 1:
		return "-infinity"
	}
	moment := time.Unix(epochUnix+n/microsPerSec, n%microsPerSec*1000).UTC()
	layout := "-01-02 15:04:05.999999"
	if t == Date {
		moment, layout = time.Unix(epochUnix+n*secondsPerDay, 0).UTC(), "-01-02"
	}
	year, suffix := moment.Year(), ""
	if t == TimestampTZ {
		suffix = "+00"
	}
	if year < 1 {
		year, suffix = 1-year, suffix+" BC"
	}
	return fmt.Sprintf("%04d%s%s", year, moment.Format(layout), suffix)
}
